"""Builds scalars that bound a tile of int32 or int64 which is made of scalars and `arange` by sums and products."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from ....compiler.analysis.sources import sources
from ....compiler.ir import Builder, Op, Value
from ....compiler.ir.types import int1, int32, int64
from .indexing import is_view
from .steps import is_plain_signed

# For int64: the product of these two is too small to wrap round and look like a short range again.
_WIDEST, _LARGEST_FACTOR = 1 << 40, 1 << 22


class Range(NamedTuple):
    low: Value  # an int64, as `high` is
    high: Value
    holds: Value  # false if the tile may have wrapped on its way, and the bounds then mean nothing


class Ranges:
    """For straight-line code: what it builds is visible only from there on."""

    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self._found: dict[Value, Range | None] = {}

    def of(self, value: Value) -> Range | None:
        if not is_plain_signed(value):
            return None
        if not value.shape:
            return self._between(value, value)
        for op in sources([value], lambda op: op.result.shape and op.result not in self._found):
            self._found[op.result] = self._find(op) if is_plain_signed(op.result) else None
        return self._found[value]

    def _between(self, low: Value, high: Value) -> Range:
        b, wide = self.b, self.b.cast(low, int64)
        return Range(wide, wide if high is low else b.cast(high, int64), b.constant(True, int1))

    def _find(self, op: Op) -> Range | None:
        b, result = self.b, op.result
        if op.name == "constant":
            number = b.constant(result.constant, int64)
            return self._between(number, number)
        if op.name == "arange":
            return self._between(b.constant(0), b.constant(result.shape[0] - 1))
        if is_view(op) or op.name == "cast" and result.dtype is int64:
            return self.of(op.operands[0])
        if op.name not in ("add", "sub", "mul"):
            return None
        left, right = map(self.of, op.operands)
        if not left or not right:
            return None
        ends = [b.op(op.name, x, y) for x in dict.fromkeys(left[:2]) for y in dict.fromkeys(right[:2])]
        low, high = reduce(b.min, ends), reduce(b.max, ends)
        if result.dtype is int32:
            tests = [b.le(int32.get_int_min_value(), low), b.le(high, int32.get_int_max_value())]
        elif op.name != "mul" or any(
            v.constant is not None and abs(v.constant) <= _LARGEST_FACTOR for v in op.operands
        ):
            tests = [b.le(0, b.sub(high, low)), b.le(b.sub(high, low), _WIDEST)]
        else:
            return None
        return Range(low, high, reduce(b.and_, [left.holds, right.holds, *tests]))
