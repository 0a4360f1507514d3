"""Leaves out a proxy fence, or an arrival of copies, that another follows before anything could depend on it.

    store A; fence; store B; fence; barrier          →    store A; store B; fence; barrier
    copy A; they arrive; copy B; they arrive; commit →    copy A; copy B; they arrive; commit

A fence waits for the thread's accesses that are under way, so each one between two stores makes them take turns.

It assumes that only another warp, TMA or a tensor core could miss one, and that an operation with an effect tells each.
"""

from __future__ import annotations

from ....compiler.ir import Effect, Function, Op, compiler_pass

_INDIFFERENT = ("shared.store", "nv.stmatrix", "global.store", "nv.cp_async", "nv.cp_async_commit", "nv.cp_async_wait")


@compiler_pass
def merge_proxy_fences(lanes: Function) -> None:
    """In place, after barriers are placed."""
    for block in lanes.body.blocks():
        kept, is_covered = [], False
        for op in reversed(block.ops):
            if op.name == "nv.proxy_fence" and is_covered:
                continue
            is_indifferent = op.name in _INDIFFERENT or op.effect is not Effect.WRITE and not op.regions
            is_covered = op.name == "nv.proxy_fence" or is_covered and is_indifferent and op.name != "nv.wgmma"
            kept.append(op)
        block.ops = kept[::-1]


@compiler_pass
def merge_copy_arrivals(lanes: Function) -> None:
    """In place. An arrival holds a slot's phase back for all of the thread's earlier copies, and the phase cannot end
    before the warp's own commit. So only the last one before that is needed, with the barrier that follows it."""
    for block in lanes.body.blocks():
        kept: list[Op] = []
        last = None
        for op in reversed(block.ops):
            if op.name == "nv.cp_async_arrive" and last and op.operands[1] is last.operands[1]:
                if kept[-1].name == "subgroup_barrier":
                    kept.pop()
                continue
            if op.name == "nv.cp_async_arrive":
                last = op if op.operands[0].constant else None
            elif any(inner.name.startswith("nv.mbarrier_arrive") for inner in op.walk()):
                last = None
            kept.append(op)
        block.ops = kept[::-1]
