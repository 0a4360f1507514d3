"""Bounds the addresses in a tile of pointers, for telling at run time whether two accesses may overlap.

It follows index arithmetic with intervals, which takes the same few instructions for a tile of any size. Whatever it
cannot follow, such as rows that were read from memory, it measures. Masks are ignored.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from ...compiler.analysis.sources import is_uniform
from ...compiler.ir import Op, Value
from ...compiler.ir.types import int64
from ...compiler.llvm.writer import Typed, mangled, vector_of
from .elements import Elements
from .indexing import At, is_view
from .steps import is_plain_signed
from .sweep import Sweep
from .writer import TRUE, ZERO, VectorWriter, i64

_FAR = 1 << 52  # beyond any address, yet sums of such numbers do not overflow


class Interval(NamedTuple):
    low: Typed
    high: Typed  # which it includes

    def is_apart_from(self, w: VectorWriter, other: Interval) -> Typed:
        return w.binary("or", w.test("slt", self.high, other.low), w.test("slt", other.high, self.low))


def hull(w: VectorWriter, *numbers: Typed) -> Interval:
    numbers = tuple(dict.fromkeys(numbers))
    return Interval(*(reduce(lambda x, y: w.intrinsic(name, x, y), numbers) for name in ("smin", "smax")))


def footprint(elements: Elements, pointer: Value) -> Interval:
    """In bytes."""
    low, high = _Bounds(elements).of(pointer)
    return Interval(low, elements.w.binary("add", high, pointer.dtype.element_ty.itemsize - 1))


class _Bounds:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.w = elements, elements.w

    def of(self, value: Value) -> Interval:
        known = self.w.known
        if (value, "low") not in known:
            known[value, "low"], known[value, "high"] = self._followed(value) or self._measured(value)
        return Interval(known[value, "low"], known[value, "high"])

    def _wide(self, value: Value, at: At) -> Typed:
        w, own = self.w, self.elements.of(value, at)
        if value.dtype.is_ptr():
            return w.convert("ptrtoint", own, vector_of("i64", at.width))
        return w.cast(own, value.dtype, int64, at.width)

    def _measured(self, value: Value) -> Interval:
        w = self.w
        low, high = w.variable(i64((1 << 63) - 1)), w.variable(i64(-(1 << 63)))

        def include(at: At) -> None:
            lanes = self._wide(value, at)
            for name, extreme in (("smin", low), ("smax", high)):
                own = w.call("i64", f"llvm.vector.reduce.{name}.{mangled(lanes.type)}", lanes, pure=True)
                w.set(extreme, w.intrinsic(name, w.get(extreme), own))

        Sweep(self.elements, value.shape, [value], unroll=False).everywhere(include)
        return Interval(*(w.intrinsic("smax", w.least(w.get(end), i64(_FAR)), i64(-_FAR)) for end in (low, high)))

    def _followed(self, value: Value) -> Interval | None:
        op, indices = value.op, self.elements.plan.steps.indices
        if not value.shape or value.constant is not None:
            only = self._wide(value, At((ZERO,) * len(value.shape)))
            return Interval(only, only)
        if op is None or value not in indices:
            return None
        if is_view(op):
            return self.of(op.operands[0])
        if op.name == "arange":
            return Interval(ZERO, self.w.add(i64(self.elements.length(value.shape[0])), -1))
        if op.name == "offset":
            return self._offset(op)
        if op.name == "select":
            return hull(self.w, *self.of(op.operands[1]), *self.of(op.operands[2]))
        if op.name == "cast" and (value.dtype is int64 or value.dtype.is_ptr()) and op.operands[0].dtype.is_int():
            return self.of(op.operands[0])
        if op.name == "bitcast" and value.dtype.is_ptr() and op.operands[0].dtype.is_ptr():
            return self.of(op.operands[0])
        return self._arithmetic(op) if is_plain_signed(value) else None

    def _offset(self, op: Op) -> Interval:
        w, itemsize = self.w, op.result.dtype.element_ty.itemsize
        ends = zip(*map(self.of, op.operands))
        return Interval(*(w.binary("add", base, w.binary("mul", count, itemsize)) for base, count in ends))

    def _arithmetic(self, op: Op) -> Interval | None:
        w, name = self.w, op.name
        if name in ("add", "sub"):
            left, right = map(self.of, op.operands)
            return Interval(*(w.binary(name, *ends) for ends in zip(left, right if name == "add" else right[::-1])))
        if op.result not in self.elements.plan.steps.without_data:
            return None  # lanes that are masked off may hold anything
        if name == "mul":
            left, right = map(self.of, op.operands)
            return hull(w, *(w.binary("mul", x, y) for x in left for y in right))
        if name in ("min", "max") or name in ("quot", "rem") and is_uniform(op.operands[1]):
            return self._cut(op, *map(self.of, op.operands))
        return None

    def _cut(self, op: Op, left: Interval, right: Interval) -> Interval:
        """These make a small number of a large one, such as a hash, which may have overflowed on purpose."""
        w, dtype = self.w, op.result.dtype
        ends = w.variable(ZERO), w.variable(ZERO)

        def usual() -> Iterable[Typed]:
            if op.name == "rem":
                return ZERO, w.add(right.high, -1)
            if op.name != "quot":
                return (w.intrinsic(f"s{op.name}", *pair) for pair in zip(left, right))
            *dividends, divisor = (w.convert("trunc", number, w.type(dtype)) for number in (*left, right.low))
            return (w.convert("zext", w.binary("udiv", end, divisor), "i64") for end in dividends)

        fits = [w.test("ule", end, dtype.get_int_max_value()) for end in (*left, *right)]
        w.branch(
            w.all_of([*fits, w.test("ne", right.low, 0) if op.name in ("quot", "rem") else TRUE]),
            lambda: list(map(w.set, ends, usual())),
            lambda: list(map(w.set, ends, self._measured(op.result))),
        )
        return Interval(*map(w.get, ends))
