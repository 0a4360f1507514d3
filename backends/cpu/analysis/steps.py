"""Finds the tiles that are index arithmetic, and by how much each one steps from an element to the next in a row.

It looks at one row at a time, so rows that were gathered, or that wrap round with `%`, are still found contiguous.
A step may hold only for a stretch of the row: runs.py works out how far, when the kernel runs.

A step holds modulo the size of the value's type, so sums and products keep it even where they wrap. Whatever depends on
the number itself (a comparison, a division, a clamp, an unsigned offset) is `limited`, and is tested for wrapping. One
thing is assumed: a signed 32-bit offset on its way to an address does not wrap between the start of a stretch and a
live lane in it.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.elementwise import COMPARISONS
from ....compiler.ir.types import int32
from .indexing import is_view, result_axes

_MOST_OPERATIONS = 96  # in an expression that is recomputed wherever it is needed
_LINEAR = ("add", "sub", "mul", "shl", "offset", "cast", "select")


@dataclass(frozen=True)
class Step:
    amount: int  # for a bool, 0: it keeps its value
    limited: bool = False  # it holds only for a stretch
    guessed: bool = False  # it takes a stride that is given at run time to be 1
    widened: bool = False  # it fails where an int32 wraps before it becomes an int64, which an address may not do


def is_plain_signed(value: Value) -> bool:
    """Whether it is the kernel's own fault if such an offset overflows and is then used in a live access."""
    return value.dtype.is_int_signed() and value.dtype.bits >= 32


def widens_signed(op: Op) -> bool:
    """Whether it is a cast of an int32 that may have wrapped to 64 bits."""
    if op.name != "cast" or op.operands[0].dtype is not int32 or op.result.dtype.bits != 64:
        return False
    source = op.operands[0]
    while source.op and is_view(source.op):
        source = source.op.operands[0]
    return not source.made_by("arange")


class Steps:
    def __init__(self, function: Function) -> None:
        self._size: dict[Value, int] = {}
        self._steps: dict[tuple[Value, int], Step | None] = {}
        self.indices: set[Value] = set()
        self.without_data: set[Value] = set()  # the indices that are made of scalars and `arange` alone
        for op in function.body.walk():
            if len(op.results) == 1 and op.result.shape and not op.result.dtype.is_floating():
                self._classify(op)

    def _classify(self, op: Op) -> None:
        if is_view(op):
            size = 1 + (self._size[op.operands[0]] if op.operands[0] in self.indices else 0)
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

    def _find(self, op: Op, axis: int) -> Step | None:
        if not op.operands:
            return Step(int(op.name == "arange"))
        if is_view(op):
            axes = result_axes(op)
            return self.along(op.operands[0], axes.index(axis) if axis in axes else None)
        steps = [step for value in op.operands if (step := self.along(value, axis))]
        if len(steps) < len(op.operands):
            return None
        own = self._own(op, *(step.amount for step in steps)) if any(step.amount for step in steps) else Step(0)
        if own is None or abs(own.amount) >= 1 << min(31, op.result.dtype.bits - 1):
            return None
        steps.append(own)
        widened = any(step.widened for step in steps)
        # Only sums and products are on their way to an address. Anything else must see the numbers as they wrapped.
        limited = any(step.limited for step in steps) or widened and op.name not in _LINEAR
        return Step(own.amount, limited, any(step.guessed for step in steps), widened)

    def _own(self, op: Op, *amounts: int) -> Step | None:
        """The step of an operation that has a moving operand."""
        name, left, right = op.name, amounts[0], amounts[-1]
        if name in ("add", "sub"):
            return Step(left + right if name == "add" else left - right)
        if name == "offset":
            return Step(left + right, bool(right) and not is_plain_signed(op.operands[1]))
        if name == "cast":
            step = Step(left, not is_plain_signed(op.operands[0]), widened=widens_signed(op))
            return step if op.result.dtype.bits >= 32 else None
        if name == "mul" and not (left and right):
            factor = op.operands[bool(left)].constant
            return Step(left + right, True, True) if factor is None else Step((left + right) * factor)
        if name == "shl" and op.operands[1].constant in range(31):
            return Step(left << op.operands[1].constant)
        if name == "select" and amounts[1] == amounts[2]:
            return Step(right)
        if name == "select":
            return Step(amounts[1], True)  # while the condition is true, as in where(mask, offsets, 0)
        if op.operands[0].dtype.bits == 64 and not op.operands[0].dtype.is_int_signed():
            return None
        if name in COMPARISONS:
            return Step(0, True)
        if name in ("rem", "quot") and (left, right) == (1, 0):
            return Step(int(name == "rem"), True)  # up to the next multiple
        if name in ("min", "max") and not (left and right):
            return Step(left + right, True)  # until it is clamped
        return None
