"""Splits a long sum, such as a product's loop over K, among the blocks of a cluster, where a grid leaves most of the
card idle.

    total = for n trips: total + ...            mine = for this block's share of the trips: mine + ...
    epilogue(total)                      →      total = nv.cluster_sum mine
                                                if this is the cluster's first block: epilogue(total)

The shares are added in a fixed tree, so a launch always gives the same bits. It assumes that a sum may be taken in any
order, and needs a loop that does nothing but load and add, with nothing written before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....compiler.ir import Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.types import float32, float64, int32, int64
from ....compiler.passes.program_order import may_talk
from .shapes import SHARES

_MOST_BYTES = 64 << 10  # of sums, which pass through shared memory
# Each of these gives blocks to programs in a way of its own.
_OTHER_SHAPES = frozenset({"persistent-programs", "longest-first", "multicast"})


class LongSum(NamedTuple):
    loop: Op
    steps: dict[int, Op]  # for each carried value that is not a sum, by its place: the addition that advances it


def _is_sum(start: Value, end: Value, loop: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether `end` is `start` plus terms, and nothing else sees the values between them."""
    value = start
    while value is not end and len(users[value]) == 1:
        op = users[value][0]
        if not (op.name == "add" or op.name == "dot" and op.c is value or op.name == "sub" and op.operands[0] is value):
            return False
        value = op.result
    return value is end and users[end] == [loop] and start.dtype in (float32, float64, int32, int64)


def _step_of(start: Value, end: Value, inside: set[Value]) -> Op | None:
    op = end.made_by("add", "sub", "offset")
    if op is None or start.shape or start.dtype.is_floating() or op.operands[0] is not start:
        return None
    return op if op.operands[1] not in inside or op.operands[1].constant is not None else None


def find_long_sum(function: Function) -> LongSum | None:
    """In prepared IR."""
    top, users = function.body.ops, function.body.users()
    loops = [op for op in top if op.name == "for"]
    if len(loops) != 1 or any(may_talk(op, users) or op.name == "inline_asm" for op in function.body.walk()):
        return None
    loop, end = loops[0], top.index(loops[0]) + 1
    if any(op.effect is Effect.WRITE and not op.regions for outer in top[:end] for op in outer.walk()):
        return None
    # A producer warp that fetched for a later dot would never reach the cluster's barriers.
    if any(op.name == "dot" for outer in top[end:] for op in outer.walk()):
        return None
    steps, size, inside = {}, 0, loop.body.defined()
    for place, (start, last, result) in enumerate(zip(loop.body.args[1:], loop.body.yields, loop.results)):
        if not users[result] and (step := _step_of(start, last, inside)):
            steps[place] = step
        elif _is_sum(start, last, loop, users):
            size += result.type.numel * result.dtype.itemsize
        else:
            return None
    return LongSum(loop, steps) if 0 < size <= _MOST_BYTES else None


class _Splitter(Rewriter):
    def __init__(self, function: Function, found: LongSum) -> None:
        super().__init__(function)
        self.found = found

    def run(self) -> Function:
        old, end = self.function.body, self.function.body.ops.index(self.found.loop) + 1

        def kernel(*args: Value) -> None:
            self.mapping.update(zip(old.args, args))
            self.location = self.function.location
            self.rank, self.shares = self._place("rank", 0, SHARES[0] - 1), self._place("size", 1, SHARES[0])
            self.copy_ops(old.ops[:end])
            self.branch(self.eq(self.rank, 0), lambda: self.copy_ops(old.ops[end:]))

        body = self.region([arg.type for arg in old.args], kernel)
        return replace(self.function, body=body, disabled=self.function.disabled | _OTHER_SHAPES)

    def _place(self, what: str, low: int, high: int) -> Value:
        return self.bounded(self.op("nv.cluster_place", what=what), low, high)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("program_id", "num_programs") and op.attrs["axis"] == 0:
            is_count = op.name == "num_programs"
            return [self._place("count" if is_count else "id", is_count, self.function.most_programs - 1 + is_count)]
        return self._share_of(op) if op is self.found.loop else self.copy(op)

    def _share_of(self, loop: Op) -> list[Value]:
        trips = self.max(self[loop.operands[0]], 0)
        rank, shares = (self.cast(value, trips.dtype) for value in (self.rank, self.shares))
        each, extra = self.quot(trips, shares), self.rem(trips, shares)
        first = self.add(self.mul(rank, each), self.min(rank, extra))
        count = self.add(each, self.cast(self.lt(rank, extra), trips.dtype))
        initial = [self._initial(place, self[value], first) for place, value in enumerate(loop.operands[1:])]

        def trip(index: Value, *carried: Value) -> list[Value]:
            return self.inline(loop.body, [self.bounded(self.add(first, index), 0, self.sub(trips, 1)), *carried])

        results = self.loop(count, initial, trip, **loop.attrs)
        places = [place for place in range(len(results)) if place not in self.found.steps]
        totals = self.emit("nv.cluster_sum", *(results[n] for n in places), passes_through=len(places)).results
        return [dict(zip(places, totals)).get(place, value) for place, value in enumerate(results)]

    def _initial(self, place: int, value: Value, first: Value) -> Value:
        if not (step := self.found.steps.get(place)):
            nothing = -0.0 if value.dtype.is_floating() else 0  # adding +0.0 would turn a sum of -0.0 into +0.0
            return value if value.constant == 0 else self.select(self.eq(self.rank, 0), value, nothing)
        amount, dtype = step.operands[1], int64 if value.dtype.is_ptr() else value.dtype
        amount = self[amount] if amount.constant is None else self.constant(amount.constant, amount.dtype)
        return self.op(step.name, value, self.mul(self.cast(amount, dtype), self.cast(first, dtype)))


@compiler_pass
def split_sums(function: Function, found: LongSum) -> Function:
    """The launch then starts a cluster, of any size up to 8, along the first axis for each program."""
    function.remark("grid", "split-K: the blocks of a cluster share this loop", found.loop.location)
    return _Splitter(function, found).run()
