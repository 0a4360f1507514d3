"""Finds the loops over rows that may stop where a mask such as `columns < n` ends.

A store may, since it writes nothing further on. A sum, max or min may if its operand has one value from there on, as
`exp(x - peak)` has when `x` was loaded under the mask: the loop then takes in the first such element, which stands for
the rest. And a stored tile may if all the loops that read it do.

Where the comparison is not one true stretch and then one false one, as when its index wraps, a test at run time sends
the whole row down the general path.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ....compiler.analysis.along import conjuncts
from ....compiler.analysis.index import AffineReader, Steps
from ....compiler.analysis.index.views import is_view, source_axis
from ....compiler.ir import Block, Builder, Function, Op, Value
from .combiners import plain_combiner
from .indexing import row_axis
from .plan import Plan, Reader, has_formula

_SHORTEST_ROW = 4  # vectors


@dataclass(frozen=True)
class Bound:
    comparison: Value
    count: Value  # of the elements at the start of every row for which it is known to be true
    end: Value  # from which it is known to be false. The two differ only where an index wraps or is clamped.


def is_only(mask: Value, bound: Bound) -> bool:
    """Whether a mask is the bound's comparison, in another shape at most."""
    parts = [part for part, _ in conjuncts((mask, row_axis(mask.shape)))] if mask.dtype.is_bool() else []
    return bound.comparison in parts and not any(part.made_by("and") for part in parts)


def find_bounds(function: Function, steps: Steps) -> dict[Value, Bound]:
    """By their comparisons. It adds the counts to the function in place. Nothing uses them, so no pass may follow."""
    ops, bounds = list(function.body.walk()), {}

    def counting(op: Op) -> list[Op]:
        if op.name not in ("lt", "le") or op.result not in steps.without_data:
            return []
        axis = row_axis(op.result.shape)
        size, reader = op.result.shape[axis], AffineReader(b := Builder(), steps.facts)
        box = reader.box(op.result) if op.result.type.numel == size else None
        if box is None or not box.alive.constant or box.counts[axis].constant is not None:
            return []
        holds, count = reader.all_of(box.conditions), box.counts[axis]
        bounds[op.result] = Bound(op.result, b.select(holds, count, 0), b.select(holds, count, size))
        return b.block.ops

    has_dot = any(op.name == "dot" for op in ops)  # trimming would split the loops between products
    if not has_dot and function.allows("loop-trimming"):
        for block in (function.body, *(region for op in ops for region in op.regions)):
            block.ops[:] = [new for op in block.ops for new in (op, *counting(op))]
    return bounds


class _Trimmer:
    def __init__(self, function: Function, plan: Plan, bounds: Mapping[Value, Bound]) -> None:
        self.plan, self.bounds = plan, bounds
        self.trims: dict[Op, Bound] = {}
        self.level_beyond: dict[Value, list[Bound]] = {}  # where a tile has one value to the end of each row
        self.level: set[Value] = set()  # the tiles that have one all along
        self.place = {op: n for n, op in enumerate(function.body.walk())}
        for op in function.body.walk():
            if len(op.results) == 1 and op.result.shape and has_formula(op):
                self._classify(op)

    def _bounds_of(self, mask: Value) -> list[Bound]:
        """Those beyond which a mask is false."""
        if not mask.shape or not mask.dtype.is_bool():
            return []
        return [self.bounds[part] for part, _ in conjuncts((mask, row_axis(mask.shape))) if part in self.bounds]

    def _is_level(self, value: Value, bound: Bound) -> bool:
        return value in self.level or bound in self.level_beyond.get(value, ())

    def _classify(self, op: Op) -> None:
        result, operands = op.result, op.operands
        is_spread = is_view(op) and source_axis(op, row_axis(result.shape)) is None
        if is_spread or op.name == "constant" or op.definition.elementwise and self.level.issuperset(operands):
            self.level.add(result)
            return
        found = self._bounds_of(result) if result in self.plan.steps.indices else []
        if op.name in ("load", "select"):
            found += [b for b in self._bounds_of(operands[op.name == "load"]) if self._is_level(operands[2], b)]
        if op.definition.elementwise:
            inherited = (bound for value in operands for bound in self.level_beyond.get(value, ()))
            found += [bound for bound in inherited if all(self._is_level(value, bound) for value in operands)]
        self.level_beyond[result] = list(dict.fromkeys(found))

    def _trim_of(self, reader: Reader) -> Bound | None:
        ops = reader.block.ops
        return self.trims.get(ops[reader.position]) if reader.aligned and reader.position < len(ops) else None

    def _choices(self, op: Op) -> list[Bound | None]:
        if op.name == "store":
            return [*self._bounds_of(op.operands[1])]
        if op.name == "reduce":
            along_rows = op.attrs["axis"] == row_axis(op.operands[0].shape)
            is_simple = plain_combiner(op) in ("add", "max", "min") and op.results[0].dtype.bits >= 32
            return [*self.level_beyond.get(op.operands[0], ())] if along_rows and is_simple else []
        if not (op.definition.elementwise or op.name == "load") or not op.result.dtype.is_floating():
            return []
        wanted = set(map(self._trim_of, self.plan.readers[op.result]))
        return list(wanted) if op.result in self.plan.stored and len(wanted) == 1 else []

    def visit(self, block: Block) -> None:
        for op in reversed(block.ops):
            for region in op.regions:
                self.visit(region)
            bound = next(iter(self._choices(op)), None)
            # The count must be known by then.
            if bound and bound.comparison.op and self.place[bound.comparison.op] < self.place[op]:
                self.trims[op] = bound


def find_trims(function: Function, plan: Plan, bounds: Mapping[Value, Bound], lanes: int) -> dict[Op, Bound]:
    """For each store, reduction and maker of a stored tile whose loop may stop early."""
    long = {mask: bound for mask, bound in bounds.items() if mask.type.numel % (_SHORTEST_ROW * lanes) == 0}
    trimmer = _Trimmer(function, plan, long)
    trimmer.visit(function.body)
    return trimmer.trims
