"""Leaves out a proxy fence that another follows before anything could depend on it.

    store A; fence; store B; fence; barrier    →    store A; store B; fence; barrier

A fence waits for the thread's accesses that are under way, so each one between two stores makes them take turns.
"""

from __future__ import annotations

from ....compiler.ir import Effect, Function, compiler_pass

_INDIFFERENT = ("shared.store", "nv.stmatrix", "global.store", "nv.cp_async", "nv.cp_async_commit", "nv.cp_async_wait")


@compiler_pass
def merge_proxy_fences(lanes: Function) -> None:
    """In place, after barriers are placed."""
    for block in (lanes.body, *(region for op in lanes.body.walk() for region in op.regions)):
        kept, is_covered = [], False
        for op in reversed(block.ops):
            if op.name == "nv.proxy_fence" and is_covered:
                continue
            is_indifferent = op.name in _INDIFFERENT or op.effect is not Effect.WRITE and not op.regions
            is_covered = op.name == "nv.proxy_fence" or is_covered and is_indifferent and op.name != "nv.wgmma"
            kept.append(op)
        block.ops = kept[::-1]
