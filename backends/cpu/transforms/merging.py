"""Lets an elementwise kernel run several neighbouring programs as one, whose rows are that much longer.

    store(p + program_id * 64 + arange(64), …)   →   store(p + program_id * 64 + arange(64 * merged), …)

That is possible where column `c` of the next program is, in every respect, column `c + size` of this one. A value's
*drift* is how much the first exceeds the second. It is 1 for the program's number and `-size` for an `arange` of
columns, so it is 0 for `program_id * size + arange`, and for anything computed from that.

A drift is a step (index/steps.py) in that direction, and follows the same rules. It holds modulo the size of a type.
Where a value with a drift is compared, widened or added to a pointer, it must not wrap in any of the programs, nor in
the longer row: its interval proves that, or its affine form is tested before each run. Programs are unordered, so it is
assumed that none writes what another reads or writes. A kernel with an atomic, a volatile load or a print is not
merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.analysis.index.affine import is_index_type
from ....compiler.analysis.index.intervals import Interval
from ....compiler.analysis.index.steps import linear_step, read_in_full, step_up_to_a_multiple
from ....compiler.analysis.index.views import is_view, source_axis
from ....compiler.analysis.sources import sources
from ....compiler.ir import Block, Function, Op, Rewriter, Value
from ....compiler.ir.elementwise import COMPARISONS
from ....compiler.ir.types import Shape
from ..analysis.indexing import row_axis

# In elements. One row needs only to outweigh the work of starting it, but several should each be a long stream.
_ONE_ROW, _EACH_ROW = 2048, 8192
# With one store nearly everything is computed in its loop. Otherwise tiles pass through scratch, and must stay cached.
_FUSED_TILE, _STORED_TILE = 1 << 19, 1 << 15

Use = tuple[Value, int | None]  # a value, and which of its axes runs along the columns


@dataclass(frozen=True)
class Merge:
    axis: int = 0  # of the grid
    size: int = 0  # of one program's rows
    most: int = 1  # programs. Tiles have room for this many, and how many there are is known only at run time.
    # A scalar that says how many may run as one from this program on, where the drifts hold only for so many.
    limit: Value | None = None


class _Unmergeable(Exception):
    pass


def _operand_uses(op: Op, axis: int | None) -> list[Use]:
    return [(value, source_axis(op, axis) if is_view(op) else axis) for value in op.operands]


def _drift(op: Op, drifts: Sequence[int]) -> int:
    if not any(drifts):
        return 0
    if not all(is_index_type(value.dtype) for value in op.operands):
        raise _Unmergeable
    if op.name in COMPARISONS and drifts[0] == drifts[1]:
        return 0
    drift = linear_step(op, drifts)
    if drift is None or not is_index_type(op.result.dtype):
        raise _Unmergeable
    return drift


class _Merger(Rewriter):
    """One `arange` may serve as both rows and columns, so a value is built once for each of its uses."""

    def __init__(self, facts: IndexAnalysis, merge: Merge, columns: int) -> None:
        super().__init__(facts.function)
        self.merge, self.columns = merge, columns
        self.axes: defaultdict[Value, dict[int | None, None]] = defaultdict(dict)
        for op in reversed(self.function.body.ops):
            for axis in self._axes_of(op):
                for value, inner in _operand_uses(op, axis):
                    self.axes[value][inner] = None
        self.built: dict[Use, Value] = {}
        self.drifts: dict[Use, int] = {}
        self.facts, self.reader = facts, AffineReader(self, facts)

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        for new, old in zip(args, block.args):
            self.facts.inherit(new, old)
        return super().inline(block, args)

    def _axes_of(self, op: Op) -> list[int | None]:
        return list(self.axes[op.result]) if op.results else [self.columns]

    def _longer(self, shape: Shape, axis: int | None) -> Shape:
        return tuple(size * self.merge.most if n == axis else size for n, size in enumerate(shape))

    def _limit(self, programs: Value) -> None:
        if programs.constant == 1:
            raise _Unmergeable
        if programs.constant != self.merge.most:
            self.merge = replace(self.merge, limit=self.min(self.merge.limit or programs, programs))

    def _stop_at_multiples(self, number: Value, period: Value) -> None:
        self._limit(self.select(self.lt(0, period), self.sub(period, self.rem(number, period)), 1))

    def _forbid_wrapping(self, value: Value, drift: int) -> None:
        """Programs run singly unless a new value stays within its type when each one's drift is added to it."""
        reach, limits = drift * (self.merge.most - 1), Interval.of_type(value.dtype)
        if limits.contains(self.facts[value].interval.plus(Interval.around(0, reach))):
            return
        if abs(reach) > limits.high or not (form := self.reader.exact(value)):
            raise _Unmergeable
        if drift > 0:
            fits = self.le(self.reader.extreme(form, value.shape, "max"), limits.high - reach)
        else:
            fits = self.le(limits.low - reach, self.reader.extreme(form, value.shape, "min"))
        self._limit(self.select(self.reader.all_of([*form.conditions, fits]), self.merge.most, 1))

    def _limit_first(self, body: Block) -> None:
        """Moves the limit ahead of every tile, whose rows it cuts."""
        needed = set(sources([self.merge.limit] if self.merge.limit else [], lambda op: True))
        has_stored = False
        for op in body.ops:
            if op in needed and (op.result.shape or op.name == "load" and has_stored):
                raise _Unmergeable
            has_stored |= op.name == "store"
        body.ops.sort(key=lambda op: op not in needed)

    def run(self) -> Function:
        merged = super().run()
        self._limit_first(merged.body)
        return merged

    def _build(self, op: Op, axis: int | None) -> None:
        uses, attrs = _operand_uses(op, axis), dict(op.attrs)
        operands = [self.built[use] if use[0].op else self[use[0]] for use in uses]
        drifts = [self.drifts.get(use, 0) for use in uses]
        if (drift := step_up_to_a_multiple(op, drifts)) is not None and op.left.made_by("program_id"):
            self._stop_at_multiples(*operands)
        else:
            drift = _drift(op, drifts)
            for old, value, own in zip(op.operands, operands, drifts):
                if own and old in read_in_full(op):
                    self._forbid_wrapping(value, own)
        if op.name == "program_id":
            drift = int(attrs["axis"] == self.merge.axis)
        elif op.name == "arange" and axis is not None:
            drift, attrs["size"] = -self.merge.size, self.merge.size * self.merge.most
        elif op.name == "constant":
            attrs["type"] = op.result.dtype.with_shape(self._longer(op.result.shape, axis))
        elif op.name in ("broadcast", "reshape"):
            attrs["shape"] = self._longer(op.result.shape, axis)
        for old, new in zip(op.results, self.emit(op.name, *operands, **attrs).results):
            if axis is not None and axis != row_axis(new.shape):
                raise _Unmergeable  # as in a transposition: only the loops along rows can end at run time
            self.built[old, axis], self.drifts[old, axis] = new, drift

    def visit(self, op: Op) -> Sequence[Value]:
        for axis in self._axes_of(op):
            self._build(op, axis)
        return op.results


def _is_elementwise(op: Op) -> bool:
    if op.name in ("load", "store"):
        return not op.attrs.get("volatile")
    sources = ("constant", "arange", "program_id", "num_programs")
    return op.definition.elementwise or op.name in sources or is_view(op)


def merge_programs(function: Function) -> tuple[Function, Merge]:
    ops = function.body.ops
    stored = [op.operands[0].type for op in ops if op.name == "store"]
    if len({tile.shape for tile in stored}) != 1 or not stored[0].shape or not all(map(_is_elementwise, ops)):
        return function, Merge()
    columns, numel = row_axis(stored[0].shape), stored[0].numel
    size = stored[0].shape[columns]
    longest, largest = _ONE_ROW if size == numel else _EACH_ROW, _FUSED_TILE if len(stored) == 1 else _STORED_TILE
    most = min(longest // size, largest // numel)
    # Loops know a merged row by its length, and take it in vectors that divide one program's part.
    is_distinct = all(size * most not in value.shape for op in ops for value in op.results)
    if most < 2 or size < 2 or size & size - 1 or not is_distinct or not function.allows("program-merging"):
        return function, Merge()
    facts = IndexAnalysis(function)
    for axis in sorted({op.attrs["axis"] for op in ops if op.name == "program_id"}):
        merger = _Merger(facts, Merge(axis, size, most), columns)
        try:
            return merger.run(), merger.merge
        except _Unmergeable:
            continue
    return function, Merge()
