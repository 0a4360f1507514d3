"""Runs along each axis of a tile: contiguity, divisibility and constancy, and how each operation changes them.

All are powers of two, so they survive wrapping, with one exception: a run that counts up from an unaligned start may
wrap part of the way along. Whatever must be exact therefore uses a run only as far as its start is aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import Op, Value
from .intervals import Interval
from .views import is_view

ANY = 1 << 30  # the divisor of zero


class Axis(NamedTuple):
    """Powers of two that hold along one axis. Runs start at indices that are multiples of their length."""

    contiguity: int = 1  # runs of this length count up by one
    divisor: int = 1  # divides the first element of each such run; in bytes, for a pointer
    constancy: int = 1  # runs of this length are equal


class Facts(NamedTuple):
    axes: tuple[Axis, ...]  # a scalar has one
    interval: Interval  # of every element
    # Only an overflow could make it negative. This is a guess at which way a test will go, and never a proof.
    likely_non_negative: bool = False
    unit: int = 1  # what "one" is in `divisor`'s terms

    @property
    def non_negative(self) -> bool:
        return self.interval.low >= 0

    def divisor(self, axis: int, run: int = 1) -> int:
        """What divides the first element of every run of this length."""
        known = self.axes[axis]
        own = known.divisor if run >= known.contiguity else min(known.divisor, run * self.unit)
        return max(own, *(other.divisor for other in self.axes if other.contiguity == 1), 1)

    @property
    def common_divisor(self) -> int:
        return self.divisor(0)

    def meet(self, other: Facts) -> Facts:
        """What holds of a value that is one or the other."""

        def axis(n: int, a: Axis, b: Axis) -> Axis:
            run = min(a.contiguity, b.contiguity)
            return Axis(run, min(self.divisor(n, run), other.divisor(n, run)), min(a.constancy, b.constancy))

        axes = tuple(axis(n, *pair) for n, pair in enumerate(zip(self.axes, other.axes)))
        likely = self.likely_non_negative and other.likely_non_negative
        return Facts(axes, self.interval.union(other.interval), likely, self.unit)


def lowest_bit(number: int) -> int:
    return min(number & -number, ANY) if number else ANY


def run_limits(value: Value) -> list[int]:
    """For each axis, the longest runs that cover it."""
    return [lowest_bit(size) for size in value.shape or (1,)]


def moved_axes(op: Op, source: Facts) -> Sequence[Axis]:
    old, new, common = op.operands[0].shape, op.result.shape, source.common_divisor
    if op.name == "permute":
        return [source.axes[axis] for axis in op.attrs["order"]]
    if op.name == "hint":
        field = {"divisibility": "divisor"}.get(op.attrs["fact"], op.attrs["fact"])
        limits = [ANY if field == "divisor" else size for size in run_limits(op.result)]
        promised = [min(lowest_bit(value), limit) for value, limit in zip(op.attrs["values"], limits)]
        return [axis._replace(**{field: max(getattr(axis, field), p)}) for axis, p in zip(source.axes, promised)]
    if op.name == "broadcast":
        kept = [old and old[n] == size for n, size in enumerate(new)]
        return [source.axes[n] if kept[n] else Axis(1, common, size) for n, size in enumerate(run_limits(op.result))]
    long_axes = [axis for axis, size in zip(source.axes, old) if size > 1]
    if is_view(op):
        remaining = iter(long_axes)
        return [next(remaining) if size > 1 else Axis(divisor=common) for size in new or (1,)]
    size, last = run_limits(op.result)[-1], source.axes[-1]
    run = min(last.contiguity, size)
    return [*[Axis(divisor=common)] * (len(new) - 1), Axis(run, source.divisor(-1, run), min(last.constancy, size))]


def _sum(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    run = min(a.axes[n].contiguity, b.axes[n].constancy)
    if op.name != "sub":
        run = max(run, min(a.axes[n].constancy, b.axes[n].contiguity))
    return Axis(run, min(a.divisor(n, run), b.divisor(n, run) * a.unit))


def _aligned_run(n: int, counter: Facts, bound: Facts) -> int:
    """The length of the runs of `counter` that no multiple of `bound` falls inside of."""
    return min(counter.axes[n].contiguity, counter.axes[n].divisor, bound.axes[n].constancy, bound.common_divisor)


def _remainder(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    run = _aligned_run(n, a, b) if a.non_negative else 1
    return Axis(run, min(a.divisor(n, run), b.common_divisor))


def _quotient(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    by = op.operands[1].constant
    exact = by is not None and by > 0 and by == lowest_bit(by)
    return Axis(1, max(1, a.common_divisor // by) if exact else 1, _aligned_run(n, a, b) if a.non_negative else 1)


def _shift(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    amount = op.operands[1].constant
    if amount is None or not 0 <= amount < 31:
        return Axis()
    if op.name == "shl":
        return Axis(divisor=a.common_divisor << amount)
    return Axis(1, max(1, a.common_divisor >> amount), min(a.axes[n].contiguity, a.axes[n].divisor, 1 << amount))


def _and(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    mask = op.operands[1].constant
    if mask is not None and mask & 1:
        run = min(a.axes[n].contiguity, a.axes[n].divisor, lowest_bit(mask + 1))
        return Axis(run, a.divisor(n, run))
    return Axis(1, max(a.common_divisor, b.common_divisor), _aligned_run(n, a, b))


def _either(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    return Axis(divisor=min(a.common_divisor, b.common_divisor))


def _select(op: Op, n: int, condition: Facts, a: Facts, b: Facts) -> Axis:
    run = min(condition.axes[n].constancy, a.axes[n].contiguity, b.axes[n].contiguity)
    return Axis(run, min(a.divisor(n, run), b.divisor(n, run)))


def _cast(op: Op, n: int, a: Facts) -> Axis:
    source, to = op.operands[0].dtype, op.result.dtype
    same_step = a.unit == (to.element_ty.itemsize if to.is_ptr() else 1)
    return a.axes[n] if same_step and source.bits > 1 else Axis(divisor=a.common_divisor)


RULES: dict[str, Callable[..., Axis]] = {
    "add": _sum,
    "sub": _sum,
    "offset": _sum,
    "or": _either,
    "xor": _either,
    "min": _either,
    "max": _either,
    "rem": _remainder,
    "quot": _quotient,
    "shl": _shift,
    "shr": _shift,
    "and": _and,
    "select": _select,
    "bounded": lambda op, n, a, low, high: a.axes[n],
    "cast": _cast,
    "bitcast": _cast,
    "mul": lambda op, n, a, b: Axis(divisor=a.common_divisor * b.common_divisor),
    "lt": lambda op, n, a, b: Axis(constancy=_aligned_run(n, a, b)),
    "le": lambda op, n, a, b: Axis(constancy=_aligned_run(n, b, a)),
}
