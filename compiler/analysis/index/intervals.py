"""Interval arithmetic on integers that wrap: a result that might leave its type's range may be anything in it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...ir import Op
from ...ir.types import Type


class Interval(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @staticmethod
    @cache
    def of_type(dtype: Type) -> Interval:
        """Every value of an integer type. Other types get that of 64 signed bits, which no rule reads."""
        if dtype.is_int_unsigned():
            return Interval(0, (1 << dtype.bits) - 1)
        half = 1 << (dtype.bits if dtype.is_int() else 64) - 1
        return Interval(-half, half - 1)

    @staticmethod
    def around(*numbers: int) -> Interval:
        return Interval(min(numbers), max(numbers))

    def contains(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def union(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def within(self, low: int, high: int) -> Interval:
        """Narrowed by a promise. One that contradicts the interval is about code that never runs, and is ignored."""
        low, high = max(self.low, low), min(self.high, high)
        return Interval(low, high) if low <= high else self

    def multiples_of(self, divisor: int) -> Interval:
        return self.within(-(-self.low // divisor) * divisor, self.high // divisor * divisor)

    def wrapped_to(self, dtype: Type) -> Interval:
        everything = Interval.of_type(dtype)
        return self if everything.contains(self) else everything

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def minus(self, other: Interval) -> Interval:
        return Interval(self.low - other.high, self.high - other.low)

    def times(self, other: Interval) -> Interval:
        return Interval.around(*(left * right for left in self for right in other))


FALSE, TRUE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)
_UNKNOWN = Interval(-(1 << 64), 1 << 64)  # wider than any type


def _quotient(x: Interval, y: Interval) -> Interval:
    """The extremes are at the ends of each side of zero. Dividing by zero is bounded as dividing by 1 is."""
    divisors = [end or 1 for end in y] + [one for one in (-1, 1) if y.low <= one <= y.high]
    return Interval.around(*(abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) for a in x for b in divisors))


def _remainder(x: Interval, y: Interval) -> Interval:
    largest = max(abs(y.low), abs(y.high), 1) - 1
    return Interval(max(min(x.low, 0), -largest), min(max(x.high, 0), largest))


def _shifted_left(x: Interval, amount: Interval) -> Interval:
    if amount.low < 0 or amount.high >= 64:
        return _UNKNOWN
    return x.times(Interval(1 << amount.low, 1 << amount.high))


def _shifted_right(x: Interval, amount: Interval) -> Interval:
    amounts = (min(amount.low, 64), min(amount.high, 64)) if amount.low >= 0 else (0, 64)
    return Interval.around(*(end >> shift for end in x for shift in amounts))


def _and(x: Interval, y: Interval) -> Interval:
    if x == y == TRUE:
        return TRUE
    limits = [side.high for side in (x, y) if side.low >= 0]
    return Interval(0, min(limits)) if limits else _UNKNOWN


def _same_bits(x: Interval, y: Interval) -> Interval:
    return Interval(0, (1 << max(x.high, y.high).bit_length()) - 1) if min(x.low, y.low) >= 0 else _UNKNOWN


def _select(condition: Interval, chosen: Interval, other: Interval) -> Interval:
    return chosen if condition == TRUE else other if condition == FALSE else chosen.union(other)


def _equal(x: Interval, y: Interval) -> Interval:
    return FALSE if x.high < y.low or y.high < x.low else EITHER


_RULES: dict[str, Callable[..., Interval]] = {
    "add": Interval.plus,
    "sub": Interval.minus,
    "mul": Interval.times,
    "quot": _quotient,
    "rem": _remainder,
    "shl": _shifted_left,
    "shr": _shifted_right,
    "and": _and,
    "or": _same_bits,
    "xor": _same_bits,
    "min": lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high)),
    "max": lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high)),
    "select": _select,
    "cast": lambda x: x,
    "bitcast": lambda x: x,
    "clz": lambda x: Interval(0, 64),
    "popcount": lambda x: Interval(0, 64),
    "bounded": lambda x, low, high: x.within(low.low, high.high),
    "lt": lambda x, y: TRUE if x.high < y.low else FALSE if y.high <= x.low else EITHER,
    "le": lambda x, y: TRUE if x.high <= y.low else FALSE if y.high < x.low else EITHER,
    "eq": _equal,
    "ne": lambda x, y: TRUE if _equal(x, y) == FALSE else EITHER,
}


def interval_of(op: Op, operands: list[Interval]) -> Interval:
    """That of an elementwise operation's result."""
    rule = _RULES.get(op.name) if op.operands[-1].dtype.is_int() and op.result.dtype.is_int() else None
    return (rule(*operands) if rule else _UNKNOWN).wrapped_to(op.result.dtype)
