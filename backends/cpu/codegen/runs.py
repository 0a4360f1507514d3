"""Works out at run time how many elements, from a position in a row, keep to their steps.

The index analysis (index/steps.py) says which steps are limited, and what must not wrap. This writes the tests. It
reads each such value's first element as the kernel computes it, wrapped, and ends the stretch before it would wrap
again. The arithmetic here is in 64 bits, and cannot overflow: a step is below 2^31, and a row is shorter than 2^31.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ....compiler.analysis.index.views import is_view
from ....compiler.ir import Op, Value
from ....compiler.ir.elementwise import COMPARISONS
from ....compiler.ir.types import int64
from ....compiler.llvm.writer import Typed
from ..analysis.indexing import At, through
from .elements import Elements
from .writer import ZERO, i64

_FAR = i64(1 << 40)  # longer than any row


class Runs:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.w, self.steps = elements, elements.w, elements.plan.steps
        self._seen: set[tuple[Value, At]] = set()

    def length(self, values: Iterable[Value], at: At, most: Typed) -> Typed:
        """It is 0 or less where a step does not hold at all."""
        self._seen.clear()
        return self.w.least(most, *(limit for value in values for limit in self._limits(value, at)))

    def _limits(self, value: Value, at: At) -> Iterator[Typed]:
        step, op = self.steps.along(value, at.axis), value.op
        if not (op and step and (step.limited or step.widened)) or (value, at) in self._seen:
            return
        self._seen.add((value, at))
        for operand in op.operands:
            yield from self._limits(operand, through(op, at) if is_view(op) else at)
        yield from (self._until_overflow(doubtful, at) for doubtful in step.must_not_wrap)
        if not is_view(op) and any(self._amount(operand, at) for operand in op.operands):
            yield from self._own_limits(op, at)

    def _amount(self, value: Value, at: At) -> int:
        step = self.steps.along(value, at.axis)
        assert step
        return step.amount

    def _first(self, value: Value, at: At) -> Typed:
        return self.w.cast(self.elements.of(value, at.first), value.dtype, int64)

    def _own_limits(self, op: Op, at: At) -> Iterator[Typed]:
        w, name, left, right = self.w, op.name, op.operands[0], op.operands[-1]
        if name == "mul":
            factor = right if self._amount(left, at) else left
            if factor.constant is None:
                yield w.select(w.test("eq", self._first(factor, at), 1), _FAR, ZERO)
        elif name == "select":
            if self._amount(op.operands[1], at) != self._amount(right, at):
                yield w.select(self.elements.of(left, at.first), _FAR, ZERO)
        elif name in ("rem", "quot"):
            dividend, divisor = self._first(left, at), self._first(right, at)
            result = self._first(op.result, at)
            remainder = result if name == "rem" else w.binary("sub", dividend, w.binary("mul", result, divisor))
            usual = w.all_of([w.test("sge", dividend, 0), w.test("sgt", divisor, 0)])
            yield w.select(usual, w.binary("sub", divisor, remainder), ZERO)
        elif name in COMPARISONS or name in ("min", "max"):
            yield self._until_crossing(name, left, right, at)
            if name in ("min", "max"):
                moving = left if self._amount(left, at) else right
                yield w.select(w.test("eq", self._first(op.result, at), self._first(moving, at)), _FAR, ZERO)

    def _difference(self, left: Typed, right: Typed) -> Typed:
        """Clamped, so that further arithmetic on it cannot overflow."""
        w = self.w
        return w.intrinsic("smax", w.least(w.intrinsic("ssub.sat", left, right), i64(1 << 62)), i64(-(1 << 62)))

    def _within(self, room: Typed, amount: int) -> Typed:
        """The number of elements that have moved no further than `room`; unlimited if that is negative."""
        w = self.w
        count = w.add(w.binary("udiv", room, amount) if amount > 1 else room, 1)
        return w.select(w.test("slt", room, 0), _FAR, count)

    def _until_overflow(self, value: Value, at: At) -> Typed:
        amount, dtype = self._amount(value, at), value.dtype
        if dtype.bits == 64:
            # Being this far from either end, a row cannot reach it.
            return self.w.select(
                self.w.test("ult", self.w.binary("add", self._first(value, at), 1 << 62), 1 << 63), _FAR, ZERO
            )
        first = self._first(value, at)
        ends = (i64(dtype.get_int_max_value()), first) if amount > 0 else (first, i64(dtype.get_int_min_value()))
        return self._within(self.w.binary("sub", *ends), abs(amount))

    def _until_crossing(self, name: str, left: Value, right: Value, at: At) -> Typed:
        """How long a comparison keeps the value that it has."""
        w, slope = self.w, self._amount(left, at) - self._amount(right, at)
        if not slope:
            return _FAR
        ends = [self._first(value, at) for value in ((right, left) if slope > 0 else (left, right))]
        gap = self._difference(*ends) if left.dtype.bits == 64 else w.binary("sub", *ends)  # it closes as we go
        before_equal, up_to_equal = self._within(w.add(gap, -1), abs(slope)), self._within(gap, abs(slope))
        if name in ("lt", "le"):
            return before_equal if (name == "lt") == (slope > 0) else up_to_equal
        return up_to_equal if name in ("min", "max") else w.select(w.test("eq", gap, 0), i64(1), before_equal)
