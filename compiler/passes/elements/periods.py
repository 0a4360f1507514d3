"""Computes one period of a tile that repeats itself, and broadcasts it.

    c = cos(load(angles + index % 32))    →    c = cos(load(angles + index[:32] % 32)), 32 times over

Over a flattened tensor, that is how a rotary embedding spreads a position's few angles over all of its heads. The
period becomes a tile of its own, which layout choice can share out among lanes.

The index analysis proves that `index` counts up from a multiple of the period. Each load of the period stands where
the whole one stood, and reads addresses that it read too, so nothing else is assumed.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...analysis.index import IndexAnalysis
from ...ir import Block, Function, Op, Rewriter, Value, compiler_pass

_FEWEST_REPEATS = 4
_LONGEST = 128  # elements; of a longer period, each lane has its own vector already
_LEAST_WORK = 12  # operations on floats, for each load; fewer cost less than handing their results round


def _modulus(op: Op) -> int | None:
    """The power of two by which it takes a row's remainder, if it does."""
    if op.name not in ("rem", "and") or len(op.result.shape) != 1 or op.right.constant is None:
        return None
    modulus = op.right.constant + (op.name == "and")
    return modulus if modulus.bit_count() == 1 and 1 < modulus < op.result.shape[0] else None


def _vote_of(op: Op) -> Op | None:
    """That of a branch of the maths library, which is elementwise as a whole."""
    return op.operands[0].made_by("anywhere") if op.name == "if" else None


class _Periods:
    """`of` has every row whose start can be computed without the rest of it. Its period may be its whole length."""

    def __init__(self, function: Function) -> None:
        self.facts = IndexAnalysis(function, trusts_contiguity_hints=False)
        self.of: dict[Value, int] = {}
        self.usual: list[Op] = []  # what makes those rows, outside the arms of a vote
        self._block(function.body, is_usual=True)

    def _block(self, block: Block, is_usual: bool) -> None:
        for op in block.ops:
            for region in op.regions:
                self._block(region, is_usual and not _vote_of(op))
            if op.results and all(len(result.shape) == 1 for result in op.results) and (period := self._period(op)):
                self.of |= dict.fromkeys(op.results, period)
                self.usual += [op] * is_usual

    def _longest(self, rows: Sequence[Value]) -> int | None:
        return max(self.of[row] for row in rows) if all(row in self.of for row in rows) else None

    def _period(self, op: Op) -> int | None:
        (size,) = op.results[0].shape
        if vote := _vote_of(op):
            inner = [each for arm in op.regions for each in arm.ops if each.name != "constant"]
            rows = [vote.source, *(value for arm in op.regions for value in arm.yields)]
            is_plain = all(each.results and each.results[0] in self.of for each in inner)
            return self._longest(rows) if is_plain and all(row.shape == (size,) for row in rows) else None
        if op.name in ("constant", "broadcast"):
            return 1
        if op.name == "arange":
            return size
        is_pure = op.name in ("load", "hint") and not op.attrs.get("volatile")
        if not (is_pure or op.definition.elementwise and op.name != "inline_asm") or not self._longest(op.operands):
            return None
        if self.facts[op.result].axes[0].constancy == size:
            return 1
        if modulus := _modulus(op):
            index = self.facts[op.left]
            if index.axes[0].contiguity == size and index.axes[0].divisor >= size and index.non_negative:
                return modulus
            if (inner_op := op.left.op) and (outer := _modulus(inner_op)) and self.of[op.left] == outer >= modulus:
                is_counting = index.non_negative and index.axes[0].contiguity >= outer
                return modulus if is_counting else outer
        return self._longest(op.operands)


class _Shortener(Rewriter):
    """Builds the first `length` elements of every row beside it. Those that nothing uses are dead code."""

    def __init__(self, function: Function, periods: _Periods, length: int) -> None:
        super().__init__(function)
        self.periods, self.usual, self.length = periods, set(periods.usual), length
        self.starts: dict[Value, Value] = {}
        self.repeated: set[Value] = set()  # the rows that their starts now stand for

    def _start(self, op: Op) -> None:
        def arm(region: Block) -> list[Value]:
            for inner in region.ops:
                self._start(inner)
            return [self.starts[value] for value in region.yields]

        operands = [self.starts.get(value) or self[value] for value in op.operands]
        shape = op.results[0].shape and (self.length,)
        if vote := _vote_of(op):
            then, otherwise = op.regions
            made = self.branch(self.op("anywhere", self.starts[vote.source]), lambda: arm(then), lambda: arm(otherwise))
        elif op.name == "constant":
            made = [self.constant(op.result.constant, op.result.type.with_shape(shape))]
        elif op.name == "arange":
            made = [self.op("arange", size=self.length)]
        elif op.name == "broadcast":
            made = [self.broadcast(operands[0], shape)]
        else:
            made = operands if op.name == "hint" else [self.op(op.name, *operands, **op.attrs)]
        self.starts |= zip(op.results, made)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.usual or (size := op.results[0].shape[0]) <= self.length:
            return self.copy(op)
        self._start(op)
        is_work = op.name == "load" or op.results[0].dtype.is_floating() or not self.repeated.isdisjoint(op.operands)
        if not 1 < self.periods.of[op.results[0]] <= self.length or not (is_work or op.regions):
            return self.copy(op)
        self.repeated.update(op.results)
        lines = (self.reshape(self.starts[result], (1, self.length)) for result in op.results)
        return [self.reshape(self.broadcast(line, (size // self.length, self.length)), (size,)) for line in lines]


@compiler_pass
def compute_one_period(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    if not function.allows("periodic-tiles") or not any(map(_modulus, function.body.walk())):
        return function
    periods = _Periods(function)
    plain = (op for op in periods.usual if not op.regions)
    short = [op for op in plain if 1 < periods.of[op.result] <= min(_LONGEST, op.result.shape[0] // _FEWEST_REPEATS)]
    work = [op for op in short if op.definition.elementwise and op.result.dtype.is_floating()]
    if len(work) < _LEAST_WORK * max(1, sum(op.name == "load" for op in short)):
        return function
    length = max(periods.of[op.result] for op in work)
    text = f"its elements repeat every {length}, so only that many are computed"
    function.remark("conversion", text, work[0].location)
    return _Shortener(function, periods, length).run()
