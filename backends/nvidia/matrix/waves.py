"""Does a dot in waves, each a share of its rows, where the whole result would not fit beside the sum that it goes into.

    for ...:                                    for ...:
        part = wgmma(upper), wgmma(lower)           part = wgmma(upper); wait
        wait; release the slot             →        total[upper] += part * scale[upper]
        total += part * scale                       part = wgmma(lower); wait; release the slot
                                                    total[lower] += part * scale[lower]

A tile of 256 x 128 with block scales then needs 192 registers in each of 256 threads, and not 256.

It assumes that each register of the result is worked on by itself, up to the loop's end. The same operations then
compute each element, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.lanes import Buffer

# What `ring.release` is made of. All else that has an effect keeps the loop as it is.
_RELEASE = ("nv.proxy_fence", "subgroup_barrier", "cell.set", "nv.mbarrier_arrive", "nv.mbarrier_arrive_at")


class _Plan(NamedTuple):
    start: int  # the place in the body of the dot's first operation
    wait: Op
    waves: list[list[Value]]  # for each: what its chains of instructions end in
    dependent: set[Value]  # the vectors that are computed from the dot's result


def _dependents(block: Block, found: set[Value]) -> bool:
    """Adds those of the block to `found`. False if one of them mixes registers, or does more than compute."""
    for op in block.ops:
        if op.name == "if":
            if not all(_dependents(arm, found) for arm in op.regions):
                return False
            found.update(each for arm in op.regions for each, given in zip(op.results, arm.yields) if given in found)
        elif op.regions:
            return False
        elif not found.isdisjoint(op.operands):
            if not op.definition.elementwise:
                return False
            found.update(op.results)
    return True


def _is_scratch_work(op: Op) -> bool:
    """Whether all that it writes is shared memory of its own, as a change of layout does. So it may be done again."""
    own = {inner.attrs["buffer"] for inner in op.walk() if inner.name == "shared.base"}
    writes = (inner for inner in op.walk() if not inner.regions and inner.effect is Effect.WRITE)
    return all(
        inner.name in ("barrier", "subgroup_barrier") or own & {*inner.attrs.get("writes", ())} for inner in writes
    )


def _plan(loop: Op, room: int) -> _Plan | None:
    ops = loop.body.ops
    names = [op.name for op in loop.walk()]
    if names.count("nv.wgmma_commit") != 1 or not (waits := [op for op in ops if op.name == "nv.wgmma_wait"]):
        return None
    wait, dots = waits[0], [op for op in ops if op.name == "nv.wgmma"]
    ends = wait.operands[0].made_by("take") if len(waits) == len(wait.operands) == 1 else None
    if not ends or not dots or wait.attrs["pending"] or dots[0].attrs["accumulate"] or len(ends.operands) < 2:
        return None
    registers, chains = wait.result.type.numel, ends.operands
    if 2 * registers <= room or not all(end.made_by("nv.wgmma") for end in chains):
        return None
    after, dependent = ops[ops.index(wait) + 1 :], {wait.result}
    if not _dependents(Block(ops=after), dependent) or not all(
        op.name in _RELEASE or _is_scratch_work(op) for op in after
    ):
        return None
    size = next(len(chains) >> n for n in count(1) if registers + (registers >> n) <= room or len(chains) >> n == 1)
    start = next(n for n, op in enumerate(ops) if op.name == "nv.wgmma_fence")
    return _Plan(start, wait, [chains[n : n + size] for n in range(0, len(chains), size)], dependent)


class _Splitter(Rewriter):
    def __init__(self, function: Function, plans: Mapping[Block, _Plan]) -> None:
        super().__init__(function)
        self.plans = plans
        # While a wave is being built: the vectors of which it has only a share, which registers those are, and its own
        # copies of scratch buffers.
        self.dependent: set[Value] = set()
        self.share: tuple[int, ...] = ()
        self.buffers: dict[Buffer, Buffer] = {}

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if not (plan := self.plans.get(block)):
            return super().inline(block, args)
        self.mapping.update(zip(block.args, args))
        self.copy_ops(block.ops[: plan.start])
        order: list[int] = []
        shares: list[list[Value]] = []
        for chains in plan.waves:
            self._wave(block, plan, chains)
            order += self.share
            if chains is not plan.waves[-1]:
                self._end_wave(block, plan)
            shares.append(self.mapped(block.yields))
        back, self.dependent = tuple(sorted(range(len(order)), key=order.__getitem__)), set()
        whole = zip(block.yields, zip(*shares))
        return [self.op("take", *parts, indices=back) if old in plan.dependent else parts[-1] for old, parts in whole]

    def _wave(self, body: Block, plan: _Plan, chains: Sequence[Value]) -> None:
        is_first, is_last, end = chains is plan.waves[0], chains is plan.waves[-1], body.ops.index(plan.wait)
        own = set(chains)
        for op in reversed(body.ops[:end]):
            if op.name == "nv.wgmma" and op.result in own:
                own.add(op.c)
        if not is_first and any(op.name == "nv.ping_pong_wait" for op in body.ops):
            self.emit("nv.ping_pong_wait")
        (gathered,) = (op for op in body.ops if op.results == plan.wait.operands)
        for op in body.ops[plan.start : end]:
            is_repeated = op.name in ("nv.wgmma_fence", "nv.wgmma_commit", "nv.ping_pong_pass")
            if op.result in own if op.name == "nv.wgmma" else is_repeated or is_first and op is not gathered:
                self.copy_ops([op])
        first, size = gathered.operands.index(chains[0]) * chains[0].type.numel, len(chains) * chains[0].type.numel
        places = {n: index - first for n, index in enumerate(gathered.attrs["indices"]) if 0 <= index - first < size}
        running = self.op("take", *self.mapped(chains), indices=tuple(places.values()))
        self.mapping[plan.wait.result] = self.op(plan.wait.name, running, **plan.wait.attrs)
        self.dependent, self.share, self.buffers = plan.dependent, tuple(places), {}
        # Only the last wave is done with the slot.
        self.copy_ops(op for op in body.ops[end + 1 :] if is_last or op.name not in _RELEASE)

    def _end_wave(self, body: Block, plan: _Plan) -> None:
        """ptxas would start the next wave before this one's sums, and so hold both results after all, unless a branch
        lies between them."""
        for total in dict.fromkeys(body.yields):
            if total in plan.dependent and not total.made_by("if"):
                self.mapping[total] = self.op("nv.renew", self[total])

    def _share_of(self, value: Value) -> Value:
        return self[value] if value in self.dependent else self.op("take", self[value], indices=self.share)

    def _with_own_buffers(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """A buffer starts its life only once."""
        if "buffer" in attrs:
            return {"buffer": self.buffers.setdefault(attrs["buffer"], replace(attrs["buffer"]))}
        touched = (name for name in ("reads", "writes") if name in attrs)
        return {**attrs, **{name: tuple(self.buffers.get(old, old) for old in attrs[name]) for name in touched}}

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.dependent:
            return self.copy(op)
        if op.name == "if":

            def arm(block: Block) -> list[Value]:
                self.copy_ops(block.ops)
                given = zip(op.results, block.yields)
                return [self._share_of(value) if result in self.dependent else self[value] for result, value in given]

            arms = [self.region([], partial(arm, block)) for block in op.regions]
            return self.emit("if", self[op.condition], regions=arms, **op.attrs).results
        if self.dependent.isdisjoint(op.results):
            return self.emit(op.name, *self.mapped(op.operands), **self._with_own_buffers(op.attrs)).results
        return [self.op(op.name, *map(self._share_of, op.operands), **op.attrs)]


@compiler_pass
def split_into_waves(lanes: Function, room: int) -> Function:
    """Takes lane IR with no dead code. `room` is the registers that a thread has for tiles."""
    loops = [op for op in lanes.body.walk() if op.name == "for"] if lanes.allows("dot-waves") else []
    plans = {loop.body: plan for loop in loops if (plan := _plan(loop, room))}
    for plan in plans.values():
        text = f"done in {len(plan.waves)} waves, since registers cannot hold both its whole result and the accumulator"
        lanes.remark("dot", text, plan.wait.location)
    return _Splitter(lanes, plans).run() if plans else lanes
