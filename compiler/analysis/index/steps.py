"""By how much a tile of indices steps from one element to the next along an axis, for code that walks it row by row.

An affine form (affine.py) describes a whole tile, or fails. A step describes one row at a time, so rows that were
gathered, or that wrap round with `%`, are still found contiguous. It may hold only for a stretch of the row, whose
length the code must then work out when it runs.

A step holds modulo the size of the value's type, so sums and products keep it even where they wrap. Whatever reads the
number itself (a comparison, a division, a clamp, a conversion, an unsigned offset) needs a stretch in which the number
does not wrap, unless its interval shows that it never does. One thing is assumed: the sums and products of an int32 on
its way to an address do not wrap between the start of a stretch and a live element in it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import Op, Value
from ...ir.elementwise import COMPARISONS
from ...ir.types import int32
from .facts import IndexAnalysis
from .views import is_view, source_axis

_MOST_OPERATIONS = 96  # in an expression that is recomputed wherever it is needed
_TOWARDS_ADDRESSES = ("add", "sub", "mul", "shl", "offset", "cast", "select")


class Step(NamedTuple):
    amount: int  # for a bool, 0: it keeps its value
    limited: bool = False  # it holds only for a stretch
    guessed: bool = False  # it takes a stride that is given at run time to be 1
    widened: bool = False  # it fails where an int32 wraps before it becomes an int64, which an address may not do
    must_not_wrap: tuple[Value, ...] = ()  # what its own operation needs of its operands or its result


def linear_step(op: Op, amounts: Sequence[int]) -> int | None:
    """How far a sum, or a product with a constant, moves when its operands move by these amounts. It holds modulo the
    size of its type, provided that none of `read_in_full` wraps."""
    if op.name in ("add", "offset") or is_view(op):
        return sum(amounts)
    if op.name == "sub":
        return amounts[0] - amounts[1]
    if op.name == "cast" and op.result.dtype.is_int() and op.result.dtype.bits >= 32:
        return amounts[0]
    if op.name == "mul" and (factors := [value.constant for value in op.operands if value.constant is not None]):
        return sum(amounts) * factors[0]
    if op.name == "shl" and op.right.constant in range(31):
        return amounts[0] << op.right.constant
    return None


def read_in_full(op: Op) -> list[Value]:
    """The operands of which an operation reads the number itself, and not just the low bits."""
    if op.name in ("cast", "offset"):
        return [value for value in op.operands if value.dtype.bits < op.result.dtype.bits]
    return op.operands if op.name in COMPARISONS or op.name in ("min", "max", "quot", "rem") else []


def step_up_to_a_multiple(op: Op, amounts: Sequence[int]) -> int | None:
    """How far a quotient or a remainder moves as its dividend counts up by one. It holds from a dividend that is not
    negative until the next multiple of a positive divisor."""
    return int(op.name == "rem") if op.name in ("rem", "quot") and tuple(amounts) == (1, 0) else None


def step_of_quotient(op: Op, axis: int, run: int, facts: IndexAnalysis) -> int:
    """Every `run`-th of some consecutive numbers, divided by a factor of `run`, counts up by this. Otherwise 0."""
    if op.name not in ("quot", "shr") or op.right.constant not in range(run + 1):
        return 0
    dividend, divisor = facts[op.left], op.right.constant if op.name == "quot" else 1 << op.right.constant
    counts_up = dividend.non_negative and dividend.axes[axis].contiguity == op.result.shape[axis]
    return run // divisor if counts_up and divisor and run % divisor == 0 else 0


def _step_in_stretches(op: Op, amounts: Sequence[int]) -> Step | None:
    """That of an operation which has a moving operand, and is not linear."""
    name, left, right = op.name, amounts[0], amounts[-1]
    if name == "mul" and not (left and right):
        return Step(left + right, limited=True, guessed=True)
    if name == "select":  # if the two differ, while the condition is true, as in where(mask, offsets, 0)
        return Step(amounts[1], limited=amounts[1] != right)
    if op.operands[0].dtype.bits == 64 and not op.operands[0].dtype.is_int_signed():
        return None
    if name in COMPARISONS:
        return Step(0, limited=True)
    if (amount := step_up_to_a_multiple(op, amounts)) is not None:
        return Step(amount, limited=True)
    if name in ("min", "max") and not (left and right):
        return Step(left + right, limited=True)  # until it is clamped
    return None


class Steps:
    def __init__(self, facts: IndexAnalysis) -> None:
        self.facts = facts
        self._size: dict[Value, int] = {}
        self._steps: dict[tuple[Value, int], Step | None] = {}
        self.indices: set[Value] = set()  # the tiles that are short expressions in integers, pointers and bools
        self.without_data: set[Value] = set()  # those that are made of scalars and `arange` alone
        for op in facts.function.body.walk():
            if len(op.results) == 1 and op.result.shape and not op.result.dtype.is_floating():
                self._classify(op)

    def _classify(self, op: Op) -> None:
        if is_view(op):
            size = 1 + (self._size[op.source] if op.source in self.indices else 0)
        elif op.definition.elementwise or op.name in ("arange", "constant"):
            floats = any(value.dtype.is_floating() for value in op.operands)
            size = 1 + floats * _MOST_OPERATIONS + sum(self._size.get(value, 0) for value in op.operands)
        else:
            return
        self._size[op.result] = min(size, _MOST_OPERATIONS + 1)
        if size <= _MOST_OPERATIONS:
            self.indices.add(op.result)
            if all(value in self.without_data or not value.shape for value in op.operands):
                self.without_data.add(op.result)

    def along(self, value: Value, axis: int | None) -> Step | None:
        if axis is None or value.shape[axis] == 1:
            return Step(0)
        if (value, axis) not in self._steps:
            self._steps[value, axis] = self._find(value.op, axis) if value.op and value in self.indices else None
        return self._steps[value, axis]

    def _may_wrap(self, value: Value, amount: int) -> bool:
        """Neighbours differ by `amount` modulo the size of the type. In a short interval, that leaves one choice."""
        low, high = self.facts[value].interval
        return amount != 0 and high - low + abs(amount) >= 1 << value.dtype.bits

    def _find(self, op: Op, axis: int) -> Step | None:
        if not op.operands:
            return Step(int(op.name == "arange"))
        if is_view(op):
            inner = self.along(op.source, source_axis(op, axis))
            return inner and Step(inner.amount, inner.limited, inner.guessed, inner.widened)
        steps = [step for value in op.operands if (step := self.along(value, axis))]
        if len(steps) < len(op.operands):
            return None
        own = self._own(op, [step.amount for step in steps])
        if own is None or abs(own.amount) >= 1 << min(31, op.result.dtype.bits - 1):
            return None
        steps.append(own)
        widened = any(step.widened for step in steps)
        # Only sums and products are on their way to an address. Anything else must see the numbers as they wrapped.
        limited = any(step.limited for step in steps) or widened and op.name not in _TOWARDS_ADDRESSES
        return Step(own.amount, limited, any(step.guessed for step in steps), widened, own.must_not_wrap)

    def _own(self, op: Op, amounts: Sequence[int]) -> Step | None:
        """The step of an operation, where those of its operands hold."""
        if not any(amounts):
            return Step(0)
        linear = linear_step(op, amounts)
        step = _step_in_stretches(op, amounts) if linear is None else Step(linear)
        if step is None or op.name == "offset" and op.operands[1].dtype is int32:
            return step
        moving = {**dict(zip(op.operands, amounts)), op.result: step.amount}
        # Dropping bits, or reading them as signed, is no overflow. So the kernel may well mean such an int32 to wrap.
        watched = [op.result] if op.name == "cast" and op.result.dtype is int32 else read_in_full(op)
        doubtful = tuple(value for value in watched if self._may_wrap(value, moving[value]))
        if op.name == "cast" and op.source.dtype is int32:
            return Step(step.amount, widened=bool(doubtful), must_not_wrap=doubtful)
        return Step(step.amount, step.limited or bool(doubtful), step.guessed, must_not_wrap=doubtful)
