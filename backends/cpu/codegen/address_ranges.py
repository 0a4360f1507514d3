"""Bounds the addresses in a tile of pointers, for telling at run time whether two accesses may overlap.

It follows index arithmetic, which takes the same few instructions for a tile of any size. Whatever it cannot follow,
such as rows that were read from memory, it measures. Masks are ignored.

It assumes nothing of the numbers. Sums and products are followed modulo the size of their type, and a tile that may
wrap where the numbers themselves matter is taken to hold any number.

The index analysis cannot serve here. Its intervals hold for all launches at once, and so tell no two pointers apart.
Its affine forms fail for gathered rows and for `i // N` and `i % N`, and know nothing of a merged row's length.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from ....compiler.analysis.index.affine import is_index_type
from ....compiler.analysis.index.views import is_view
from ....compiler.analysis.sources import is_uniform
from ....compiler.ir import Op, Value
from ....compiler.ir.types import DType, int64
from ....compiler.llvm.writer import Typed, mangled, vector_of
from ..analysis.indexing import At
from .elements import Elements
from .sweep import Sweep
from .writer import TRUE, ZERO, VectorWriter, i32, i64

_ALL = (1 << 64) - 1


class Interval(NamedTuple):
    low: Typed
    high: Typed  # which it includes

    def is_apart_from(self, w: VectorWriter, other: Interval) -> Typed:
        return w.binary("or", w.test("slt", self.high, other.low), w.test("slt", other.high, self.low))


class _Arc(NamedTuple):
    """The numbers from `start` to `start + span`, modulo the size of a type. The span is unsigned, and saturates."""

    start: Typed
    span: Typed
    holds: Typed = TRUE  # otherwise it stands for all numbers


def _literal(number: Typed) -> int | None:
    return int(number.name) if number.name.isdigit() else None


def hull(w: VectorWriter, *numbers: Typed) -> Interval:
    numbers = tuple(dict.fromkeys(numbers))
    return Interval(*(reduce(lambda x, y: w.intrinsic(name, x, y), numbers) for name in ("smin", "smax")))


def address_range(elements: Elements, pointer: Value) -> Interval:
    """In bytes."""
    bounds = _Bounds(elements)
    return bounds.unrolled(bounds.bytes_of(pointer), int64)


def are_apart(elements: Elements, pointer: Value, other: Value) -> Typed:
    w, (one, two) = elements.w, map(_Bounds(elements).bytes_of, (pointer, other))
    clear = [w.test("ugt", w.binary("sub", y.start, x.start), x.span) for x, y in ((one, two), (two, one))]
    return w.all_of([one.holds, two.holds, *clear])


class _Bounds:
    def __init__(self, elements: Elements) -> None:
        self.elements, self.w = elements, elements.w

    def arc(self, value: Value) -> _Arc:
        known, keys = self.w.known, [(value, field) for field in _Arc._fields]
        if keys[0] not in known:
            known.update(zip(keys, self._followed(value) or self._rolled(self._measured(value))))
        return _Arc(*(known[key] for key in keys))

    def bytes_of(self, pointer: Value) -> _Arc:
        arc = self.arc(pointer)
        return arc._replace(span=self._total(arc.span, i64(pointer.dtype.element_ty.itemsize - 1)))

    def _within(self, arc: _Arc, dtype: DType) -> _Arc:
        """The same arc as numbers of a type, which holds only if they do not wrap."""
        w = self.w
        low = w.cast(w.convert("trunc", arc.start, w.type(dtype)), dtype, int64)
        fits = w.test("ule", arc.span, w.binary("sub", i64(dtype.get_int_max_value()), low))
        return _Arc(low, arc.span, w.all_of([arc.holds, TRUE if arc.span == ZERO else fits]))

    def unrolled(self, arc: _Arc, dtype: DType) -> Interval:
        """The numbers of a type that lie on an arc. Those of 64 bits are read as signed."""
        w, dtype = self.w, int64 if dtype.bits == 64 else dtype
        low, span, holds = self._within(arc, dtype)
        least, most = i64(dtype.get_int_min_value()), i64(dtype.get_int_max_value())
        return Interval(w.select(holds, low, least), w.select(holds, w.binary("add", low, span), most))

    def _total(self, span: Typed, other: Typed) -> Typed:
        x, y = _literal(span), _literal(other)
        if x is not None and y is not None:
            return i64(min(x + y, _ALL))
        return other if x == 0 else span if y == 0 else self.w.intrinsic("uadd.sat", span, other)

    def _times(self, span: Typed, factor: Typed) -> Typed:
        x, y = _literal(span), _literal(factor)
        if x is not None and y is not None:
            return i64(min(x * y, _ALL))
        return span if x == 0 else self.w.call("i64", "llvm.umul.fix.sat.i64", span, factor, i32(0), pure=True)

    def _rolled(self, interval: Interval) -> _Arc:
        low, high = interval
        return _Arc(low, ZERO if low == high else self.w.binary("sub", high, low))

    def _interval(self, value: Value) -> Interval:
        return self.unrolled(self.arc(value), value.dtype)

    def _widened(self, value: Value) -> _Arc:
        return self.arc(value) if value.dtype.bits == 64 else self._within(self.arc(value), value.dtype)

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
        return Interval(w.get(low), w.get(high))

    def _followed(self, value: Value) -> _Arc | None:
        w, op, indices = self.w, value.op, self.elements.plan.steps.indices
        if not value.shape or value.constant is not None:
            return _Arc(self._wide(value, At((ZERO,) * len(value.shape))), ZERO)
        if op is None or value not in indices:
            return None
        if is_view(op) or op.name == "bitcast" and value.dtype.is_ptr() and op.operands[0].dtype.is_ptr():
            return self.arc(op.operands[0])
        if op.name == "arange":
            length = self.elements.length(value.shape[0])
            return _Arc(ZERO, i64(length - 1) if isinstance(length, int) else w.add(length, -1))
        if op.name == "offset":
            base, count = self.arc(op.operands[0]), self._widened(op.operands[1])
            itemsize = i64(value.dtype.element_ty.itemsize)
            start = w.binary("add", base.start, w.binary("mul", count.start, itemsize))
            span = self._total(base.span, self._times(count.span, itemsize))
            return _Arc(start, span, w.all_of([base.holds, count.holds]))
        if op.name == "select":
            return self._rolled(hull(w, *self._interval(op.operands[1]), *self._interval(op.operands[2])))
        if op.name == "cast" and value.dtype.bits == 64 and op.operands[0].dtype.is_int():
            return self._widened(op.operands[0])
        return self._arithmetic(op) if is_index_type(value.dtype) else None

    def _arithmetic(self, op: Op) -> _Arc | None:
        w, name = self.w, op.name
        if name in ("add", "sub"):
            left, right = map(self.arc, op.operands)
            start = w.binary(name, left.start, right.start)
            start = start if name == "add" else w.binary("sub", start, right.span)
            return _Arc(start, self._total(left.span, right.span), w.all_of([left.holds, right.holds]))
        if op.result not in self.elements.plan.steps.without_data:
            return None  # lanes that are masked off may hold anything
        if name == "mul":
            return self._product(*sorted(map(self.arc, op.operands), key=lambda arc: arc.span == ZERO))
        if name in ("min", "max") or name in ("quot", "rem") and is_uniform(op.operands[1]):
            return self._rolled(self._cut(op, *map(self._interval, op.operands)))
        return None

    def _product(self, arc: _Arc, factor: _Arc) -> _Arc | None:
        if factor.span != ZERO:
            return None
        w, is_negative = self.w, self.w.test("slt", factor.start, 0)
        first = w.binary("add", arc.start, w.select(is_negative, arc.span, ZERO))
        magnitude = w.select(is_negative, w.binary("sub", ZERO, factor.start), factor.start)
        span = self._times(arc.span, magnitude)
        return _Arc(w.binary("mul", first, factor.start), span, w.all_of([arc.holds, factor.holds]))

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
