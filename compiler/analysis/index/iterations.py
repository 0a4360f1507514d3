"""In which iterations of a `for` loop a comparison holds: the first alone, all but the last, or all up to a point."""

from __future__ import annotations

from collections import Counter
from itertools import permutations
from typing import NamedTuple

from ...ir import Builder, Op, Value
from ...ir.types import int32, int64
from ..sources import SHAPE_CHANGES, is_arithmetic, sources
from .addresses import terms_of
from .facts import IndexAnalysis

_LARGEST_FACTOR = 1 << 24  # so that the sums below cannot overflow 64 bits
_MOST_TERMS = 16


def _is_index(value: Value, index: Value) -> bool:
    """A very long loop counts in 64 bits, and takes its variable from the low half."""
    cast = value.made_by("cast")
    return value is index or cast is not None and cast.source is index and value.dtype.bits >= 32


def _start_and_step(variable: Value, index: Value, inside: set[Value]) -> tuple[Value | None, int | None] | None:
    """If this is the loop's own variable: where it starts, or None for 0; and its step, if that is a constant."""
    if variable is index:
        return None, 1
    bounded = variable.made_by("bounded")
    if not bounded or not inside.isdisjoint(bounded.operands[1:]):  # it may be left from an inner loop
        return None
    start, moved = None, bounded.operands[0]
    if total := moved.made_by("add"):
        start, moved = total.operands
    if _is_index(moved, index):
        return start, 1
    product = moved.made_by("mul")
    return (start, product.right.constant) if product and _is_index(product.left, index) else None


def _first_and_later(test: Op, index: Value, inside: set[Value]) -> tuple[bool, bool] | None:
    """It assumes that the variable only moves away from its start: a range does not wrap, and a step of 0 runs
    nothing."""
    for variable, other in permutations(test.operands):
        if not (found := _start_and_step(variable, index, inside)):
            continue
        (start, step), limit = found, other.constant
        origin = start.constant if start else 0
        gap = 0 if other is start else None if origin is None or limit is None else limit - origin
        if test.name in ("eq", "ne"):
            return (test.name == "eq", test.name == "ne") if gap == 0 else None
        if gap is not None and step:
            sign = 1 if variable is test.left else -1
            first, second = (sign * (gap - moved) + (test.name == "le") > 0 for moved in (0, step))
            return first, second
    return None


def first_iteration_only(loop: Op) -> dict[Value, tuple[object, object]]:
    """The scalars that have one value in the first iteration and another in all the rest, with those two: comparisons
    of the loop's variable, and flags that it carries and tests."""
    body, inside, found = loop.body, loop.body.defined(), dict[Value, tuple[object, object]]()
    for test in (op for op in body.walk() if op.name in ("eq", "ne", "lt", "le") and not op.result.shape):
        if outcomes := _first_and_later(test, body.args[0], inside):
            found[test.result] = outcomes
    tested = {value for op in body.walk() if op.name == "if" or is_arithmetic(op) for value in op.operands}
    for flag, first, later in zip(body.args[1:], loop.operands[1:], body.yields):
        if (
            flag in tested
            and not flag.shape
            and flag.dtype.is_int()
            and first.constant is not None
            and later.constant is not None
        ):
            found[flag] = first.constant, later.constant
    return {value: (first, later) for value, (first, later) in found.items() if first != later}


def _scalar_in(tile: Value) -> Value:
    """Or the tile itself, without its changes of shape."""
    while view := tile.made_by(*SHAPE_CHANGES):
        tile = view.source
    return tile


def _step_of(variable: Value, loop: Op) -> int:
    """By how much it grows from one iteration to the next, or 0 if it is not the loop's own variable."""
    bounded, inside, counter = variable.made_by("bounded"), loop.body.defined(), loop.body.args[0]
    if not bounded or variable.shape or bounded not in loop.body.ops or bounded.operands[2] in inside:
        return 0
    terms = terms_of(variable)
    return terms[counter] if inside.isdisjoint(terms.keys() - {counter}) else 0


def holds_until_the_last(test: Op, loop: Op, facts: IndexAnalysis) -> bool:
    """Whether it is `variable + offsets < end`, with offsets of less than a step."""
    total, end = _scalar_in(test.left).made_by("add"), _scalar_in(test.right)
    for spread, offsets in (total.operands, total.operands[::-1]) if total else ():
        variable, (low, high) = _scalar_in(spread), facts[offsets].interval
        if variable.op and 0 <= low <= high < _step_of(variable, loop):
            limit = variable.op.operands[2]
            return limit is end or limit.constant is not None and limit.constant == end.constant
    return False


class _Line(NamedTuple):
    """But for wrapping, each element is `Σ scalar × factor + slope × iteration`, plus from `low` to `high`."""

    terms: tuple[tuple[Value, int], ...] = ()
    slope: int = 0
    low: int = 0
    high: int = 0

    def plus(self, other: _Line) -> _Line:
        terms = Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return _Line(tuple(terms.items()), self.slope + other.slope, self.low + other.low, self.high + other.high)

    def times(self, factor: int) -> _Line:
        terms = tuple((scalar, own * factor) for scalar, own in self.terms)
        return _Line(terms, self.slope * factor, *sorted((self.low * factor, self.high * factor)))

    @property
    def is_small(self) -> bool:
        largest = max(map(abs, (self.slope, *(factor for _, factor in self.terms))))
        return largest <= _LARGEST_FACTOR and len(self.terms) <= _MOST_TERMS and max(-self.low, self.high) < 1 << 32


class LeadingIterations:
    """`tests` are the loop's comparisons of int32 that may hold at first, and fail from some iteration on."""

    def __init__(self, loop: Op) -> None:
        self.loop, self.inside = loop, loop.body.defined()
        self.lines = {loop.body.args[0]: _Line(slope=1)}
        for own, first, following in zip(loop.body.args[1:], loop.operands[1:], loop.body.yields):
            step = following.made_by("add")
            if step and step.left is own and not own.shape and isinstance(step.right.constant, int):
                self.lines[own] = _Line(((first, 1),), step.right.constant)
        self.tests: dict[Op, tuple[_Line, _Line]] = {}
        for test in (op for op in loop.body.walk() if op.name in ("lt", "le") and op.left.dtype is int32):
            left, right = map(self._line, test.operands)
            if left and right and left.slope >= 0 >= right.slope and left.slope != right.slope:
                self.tests[test] = left, right

    def _line(self, value: Value) -> _Line | None:
        def is_open(op: Op) -> bool:
            return len(op.results) == 1 and not op.regions and op.result.dtype is int32 and not self._known(op.result)

        for op in sources([value], is_open):
            if (line := self._of(op)) and line.is_small:
                self.lines[op.result] = line
        return self._known(value)

    def _known(self, value: Value) -> _Line | None:
        if value.dtype is not int32:
            return None
        if value.constant is not None:
            return _Line(low=value.constant, high=value.constant)
        return self.lines.get(value) or (None if value.shape or value in self.inside else _Line(((value, 1),)))

    def _of(self, op: Op) -> _Line | None:
        lines = [self._known(value) for value in op.operands]
        if _is_index(op.result, self.loop.body.args[0]):
            return _Line(slope=1)
        if op.name == "arange":
            return _Line(high=op.attrs["size"] - 1)
        if op.name in (*SHAPE_CHANGES, "bounded"):
            return lines[0]
        if op.name not in ("add", "sub", "mul") or not (lines[0] and lines[1]):
            return None
        if op.name != "mul":
            return lines[0].plus(lines[1].times(1 if op.name == "add" else -1))
        if op.left.constant is not None:
            return lines[1].times(op.left.constant)
        return None if op.right.constant is None else lines[0].times(op.right.constant)

    def count(self, b: Builder, mapping: dict[Value, Value]) -> Value:
        """Of the iterations in which every test holds of every element. The two sides only approach each other, so if
        neither has wrapped in the first of these then neither does in any."""

        def at_first(line: _Line, extra: int) -> Value:
            total = b.constant(extra, int64)
            for scalar, factor in line.terms:
                total = b.add(total, b.mul(b.cast(mapping.get(scalar, scalar), int64), factor))
            return total

        count = b.cast(mapping.get(self.loop.iterations, self.loop.iterations), int64)
        for test, (left, right) in self.tests.items():
            slope = left.slope - right.slope
            gap = b.sub(at_first(right, right.low + (test.name == "le")), at_first(left, left.high))
            lowest, highest = at_first(left, left.low), at_first(right, right.high)
            fits = b.and_(b.le(int32.get_int_min_value(), lowest), b.le(highest, int32.get_int_max_value()))
            count = b.min(count, b.select(fits, b.quot(b.add(gap, slope - 1), slope), 0))
        return b.cast(b.max(count, 0), self.loop.iterations.dtype)
