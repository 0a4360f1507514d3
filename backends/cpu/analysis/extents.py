"""Finds how much of each `dot` matters at the ragged edge of a matrix, so that the rest can be skipped.

Rows and columns do not matter if all that they reach is masked out of every store. The end of the shared axis does
not matter if both operands were loaded with zeros there.

Zeros in just one operand would not do, since the other may hold an infinity. A mask counts only where its box's
conditions hold at run time. The destination is a guess, which serves only to prefetch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from ....compiler.analysis.along import Along, AxisLost, reach_of
from ....compiler.analysis.index import AffineReader, Steps
from ....compiler.ir import Block, Builder, Function, Op, Value


@dataclass(frozen=True)
class Destination:
    """Where the rows of a result will probably be stored."""

    origin: Value
    pitch: Value


@dataclass(frozen=True)
class Extents:
    """Scalars that count the leading elements that matter along each axis. None stands for all of them."""

    rows: Value | None = None
    columns: Value | None = None
    depth: Value | None = None
    destination: Destination | None = None


def _zero_filled(value: Value, axis: int) -> Along:
    """The mask outside which a tile is zero."""
    while op := value.op:
        if op.name == "load" and op.operands[2].constant == 0:
            return op.operands[1], axis
        if op.name not in ("cast", "permute"):
            break
        value, axis = op.operands[0], op.attrs["order"][axis] if op.name == "permute" else axis
    raise AxisLost


class _Finder:
    def __init__(self, function: Function, steps: Steps) -> None:
        self.function, self.steps, self.facts, self.users = function, steps, steps.facts, function.body.users()
        self.block_of = dict.fromkeys(function.body.ops, function.body)
        self.owner: dict[Block, Op] = {}
        for op in function.body.walk():
            for region in op.regions:
                self.owner[region] = op
                self.block_of.update(dict.fromkeys(region.ops, region))

    def _outward(self, op: Op | None) -> Iterator[Op]:
        while op:
            yield op
            op = self.owner.get(self.block_of[op])

    def _outermost(self, dot: Op, passed: set[Op]) -> Op:
        """The outermost loop that carries a result on its way, or else the dot itself."""
        return [op for op in self._outward(dot) if op is dot or op in passed][-1]

    def _bound(self, reader: AffineReader, mask: Value, axis: int) -> Value:
        b, size = reader.b, mask.shape[axis]
        if mask not in self.steps.indices:
            return b.constant(size)
        if both := mask.made_by("and"):
            return b.min(*(self._bound(reader, part, axis) for part in both.operands))
        box = reader.box(mask)
        return b.select(reader.all_of(box.conditions), box.counts[axis], size) if box else b.constant(size)

    def _count(self, masks: list[Along], before: Op) -> Value | None:
        reader = AffineReader(Builder(), self.facts)
        bounds = [self._bound(reader, *along) for along in masks]
        if not bounds or any(bound.constant is not None for bound in bounds):
            return None
        return self._placed(reduce(reader.b.max, bounds), before)

    def _placed(self, value: Value, before: Op) -> Value:
        """Inserts what is needed to compute a scalar ahead of an operation."""
        copies: dict[Value, Value] = {}
        for op in self._outward(before):
            block = self.block_of[op]
            earlier = [result for earlier in block.ops[: block.ops.index(op)] for result in earlier.results]
            copies.update({known: known for known in (*block.args, *earlier)})
        b, work = Builder(), [value]
        while work:
            made = work[-1].op
            if work[-1] in copies:
                work.pop()
            elif not made or not (
                made.definition.elementwise or made.name in ("constant", "program_id", "num_programs")
            ):
                raise AxisLost
            elif missing := [operand for operand in made.operands if operand not in copies]:
                work += missing
            else:
                copies[made.result] = b.emit(made.name, *map(copies.__getitem__, made.operands), **made.attrs).result
        ops = self.block_of[before].ops
        ops[ops.index(before) : ops.index(before)] = b.block.ops
        return copies[value]

    def extent(self, dot: Op, axis: int | None) -> Value | None:
        """Along an axis of the result; or, for None, along the shared one."""
        if not self.function.allows("dot-trimming"):
            return None
        a, b, _ = dot.operands
        try:
            if axis is None:
                return self._count([_zero_filled(a, len(a.shape) - 1), _zero_filled(b, len(b.shape) - 2)], dot)
            reach = reach_of((dot.result, len(a.shape) + axis), self.users)
            return self._count(reach.masks, self._outermost(dot, reach.passed))
        except AxisLost:
            return None

    def destination(self, dot: Op) -> Destination | None:
        try:
            passed = reach_of((dot.result, 0), self.users).passed
            pointers = [op.operands[0] for op in passed if op.name in ("store", "atomic")]
            if len(pointers) != 1 or pointers[0].shape != dot.result.shape or len(dot.result.shape) != 2:
                return None
            form, before = AffineReader(Builder(), self.facts).form(pointers[0]), self._outermost(dot, passed)
            if form is None:
                return None
            return Destination(self._placed(form.origin, before), self._placed(form.strides[0], before))
        except AxisLost:
            return None


def find_extents(function: Function, steps: Steps) -> dict[Op, Extents]:
    """It adds the scalars to the function in place. Nothing uses them, so no pass may follow."""
    dots = [op for op in function.body.walk() if op.name == "dot"]
    finder = _Finder(function, steps)
    return {
        dot: Extents(finder.extent(dot, -2), finder.extent(dot, -1), finder.extent(dot, None), finder.destination(dot))
        for dot in dots
    }
