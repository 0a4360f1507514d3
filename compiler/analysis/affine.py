"""Reads a tile as `origin + Σ index × stride`, and a mask as a count of live elements along each axis.

The origin, strides and counts are scalars, which this builds on demand where its builder stands; dead-code removal
takes away those that go unused. Some readings, such as that of `rows % M`, hold only for most tiles: they come with
`conditions`, scalar bools to be tested at run time. Offsets are taken not to overflow inside a tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from ..ir import Builder, Op, Value
from ..ir.types import Shape, Type, int1, int32, int64, integer
from .sources import SHAPE_CHANGES, is_index_arithmetic, sources


@dataclass(frozen=True)
class Affine:
    origin: Value  # the element at index 0, of the tile's own dtype
    strides: tuple[Value, ...]  # for a pointer: int64, in elements
    conditions: tuple[Value, ...] = ()

    @property
    def is_uniform(self) -> bool:
        return all(stride.constant == 0 for stride in self.strides)


@dataclass(frozen=True)
class Box:
    """The mask is true exactly where `alive` is and every index is below its axis's count."""

    counts: tuple[Value, ...]  # int32, from 0 to the axis's size
    alive: Value
    conditions: tuple[Value, ...] = ()


class AffineReader:
    """Use one reader at one place in the program: what it has built is visible only from there on."""

    def __init__(self, builder: Builder, is_non_negative: Callable[[Value], bool] = lambda value: False) -> None:
        self.b, self.is_non_negative = builder, is_non_negative
        self._forms: dict[Value, Affine | None] = {}
        self._boxes: dict[Value, Box | None] = {}

    def all_of(self, conditions: Sequence[Value]) -> Value:
        return reduce(self.b.and_, conditions, self.b.constant(True, int1))

    def everywhere(self, mask: Value) -> Value | None:
        """A scalar that is true only if the whole mask is; it is so for most such tiles."""
        box = self.box(mask)
        if box is None:
            return None
        whole = [self.b.eq(count, size) for count, size in zip(box.counts, mask.shape)]
        return self.all_of([box.alive, *box.conditions, *whole])

    def matrix(self, pointer: Value, mask: Value) -> tuple[Affine, Box, int] | str:
        """An access as a rectangle with bounds, and the axis along which it is contiguous; or why it is not one."""
        if len(pointer.shape) != 2:
            return "the tile does not have two axes"
        if (form := self.form(pointer)) is None:
            return self._why_no_form(pointer)
        if (box := self.box(mask)) is None:
            return "its mask is not a bound on each axis"
        axis = next((axis for axis in (1, 0) if form.strides[axis].constant == 1), None)
        return "neither axis has a stride of 1" if axis is None else (form, box, axis)

    def form(self, value: Value) -> Affine | None:
        if not value.shape:
            return Affine(value, ())
        for op in sources([value], lambda op: is_index_arithmetic(op) and op.result not in self._forms):
            if op.result not in self._forms:  # reading a `select` reads its mask's operands
                self._forms[op.result] = self._read(op)
        return self._forms.get(value)

    def _why_no_form(self, pointer: Value) -> str:
        """Names the first step at which a tile stopped being affine."""
        value = pointer
        while (op := value.op) and is_index_arithmetic(op):
            unread = [operand for operand in op.operands[op.name == "select" :] if self.form(operand) is None]
            if not unread:
                break
            value = unread[0]
        if op is None or op.regions:
            return "its addresses come out of a loop, a branch or a reduction, and do not all move by one amount"
        if op.name in ("load", "gather"):
            return "its addresses are read from memory, as with gathered rows"
        if op.name == "bitcast" and value.dtype.is_ptr():
            return "its tile of pointers is recast, as those to bools always are; recast the base before adding indices"
        if op.definition.elementwise and not _never_wraps(value.dtype):
            return f"its indices are computed in {value.dtype}, which may wrap or round; use int32 or int64"
        return f"its addresses are not a base plus indices times strides, because of a `{op.name}`"

    def _zero(self, value: Value) -> Value:
        return self.b.constant(0, int64 if value.dtype.is_ptr() else value.dtype)

    def _read(self, op: Op) -> Affine | None:
        b, result = self.b, op.result
        if op.name == "constant":
            return Affine(b.constant(result.constant, result.dtype), (self._zero(result),) * len(result.shape))
        if op.name == "arange":
            return Affine(b.constant(0), (b.constant(int(result.shape[0] > 1)),))
        if op.name == "select" and (whole := self.everywhere(op.operands[0])) and whole.constant is None:
            if (condition := self.form(op.operands[0])) is None or not condition.is_uniform:
                chosen = self.form(op.operands[1])
                return chosen and Affine(chosen.origin, chosen.strides, (*chosen.conditions, whole))
        forms = [form for form in map(self.form, op.operands) if form]
        if len(forms) < len(op.operands):
            return None
        conditions = tuple(dict.fromkeys(condition for form in forms for condition in form.conditions))
        if op.name in SHAPE_CHANGES:
            strides = _moved(op, forms[0].strides, self._zero(result))
            return None if strides is None else Affine(forms[0].origin, strides, conditions)
        origin = b.op(op.name, *(form.origin for form in forms), **op.attrs)
        if all(form.is_uniform for form in forms):
            return Affine(origin, (self._zero(result),) * len(result.shape), conditions)
        if not _never_wraps(result.dtype):
            return None
        if op.name in ("rem", "min", "max"):
            return self._unclamped(op, origin, forms, conditions)
        steps = self._strides(op, forms)
        return None if steps is None else Affine(origin, tuple(steps), conditions)

    def _strides(self, op: Op, forms: list[Affine]) -> Sequence[Value] | None:
        b, first, last = self.b, forms[0], forms[-1]
        if op.name in ("add", "sub"):
            return [b.op(op.name, *pair) for pair in zip(first.strides, last.strides)]
        if op.name == "offset":
            return [b.add(own, b.cast(added, int64)) for own, added in zip(first.strides, last.strides)]
        if op.name == "cast":
            return [b.cast(stride, op.result.dtype) for stride in first.strides]
        if op.name == "select" and first.is_uniform:
            return [b.select(first.origin, *pair) for pair in zip(forms[1].strides, last.strides)]
        if op.name in ("mul", "shl") and last.is_uniform:
            return [s if s.constant == 0 else b.op(op.name, s, last.origin) for s in first.strides]
        if op.name == "mul" and first.is_uniform:
            return [b.mul(stride, first.origin) for stride in last.strides]
        return None

    def _extreme(self, form: Affine, shape: Shape, name: str) -> Value:
        """The "min" or "max" over a tile, in 64 bits."""
        b, total = self.b, self.b.cast(form.origin, int64)
        for stride, size in zip(form.strides, shape):
            total = b.add(total, b.apply(name, b.mul(b.cast(stride, int64), size - 1), 0))
        return total

    def _unclamped(self, op: Op, origin: Value, forms: list[Affine], conditions: tuple[Value, ...]) -> Affine | None:
        """`x % limit`, `min(x, limit)` and `max(x, limit)`, for the tiles that the limit does not cut."""
        b, shape = self.b, op.result.shape
        x, limit = forms[::-1] if op.name != "rem" and forms[0].is_uniform else forms
        if not limit.is_uniform:
            return None
        bound = b.cast(limit.origin, int64)
        if op.name == "rem":
            wrapped = Affine(origin, x.strides)
            tests = [b.le(0, self._extreme(wrapped, shape, "min")), b.lt(self._extreme(wrapped, shape, "max"), bound)]
            tests += [] if self.is_non_negative(op.operands[0]) else [b.le(0, x.origin)]
        elif op.name == "min":
            tests = [b.le(self._extreme(x, shape, "max"), bound)]
        else:
            tests = [b.le(bound, self._extreme(x, shape, "min"))]
        return Affine(origin, x.strides, (*conditions, *tests))

    def box(self, mask: Value) -> Box | None:
        def is_unread_part(op: Op) -> bool:
            return op.name in ("and", *SHAPE_CHANGES) and bool(op.result.shape) and op.result not in self._boxes

        if mask not in self._boxes:
            for part in dict.fromkeys([*(op.result for op in sources([mask], is_unread_part)), mask]):
                self._boxes[part] = self._read_box(part)
        return self._boxes[mask]

    def _read_box(self, mask: Value) -> Box | None:
        b, op = self.b, mask.op
        sizes, true = tuple(b.constant(size) for size in mask.shape), b.constant(True, int1)
        if not mask.shape:
            return Box((), mask)
        if op is None or op.name == "constant":
            return Box(sizes, b.constant(mask.constant, int1)) if op else None
        if op.name in SHAPE_CHANGES:
            inner = self.box(op.operands[0])
            if inner is None or (counts := _moved(op, inner.counts, b.constant(0))) is None:
                return None
            # An axis of size 1 never has a count of its own, so every new or stretched axis is whole.
            counts = tuple(size if count.constant == 0 else count for count, size in zip(counts, sizes))
            return Box(counts, inner.alive, inner.conditions)
        if op.name == "and":
            left, right = map(self.box, op.operands)
            if left is None or right is None:
                return None
            counts = tuple(_smaller(b, *axis) for axis in zip(left.counts, right.counts, mask.shape))
            conditions = tuple(dict.fromkeys((*left.conditions, *right.conditions)))
            return Box(counts, b.and_(left.alive, right.alive), conditions)
        if op.name in ("lt", "le") and op.operands[0].dtype.is_int_signed():
            low, high = op.operands
            if op.name == "le" and low.constant is not None and low.constant <= 0 and self.is_non_negative(high):
                return Box(sizes, true)
            left_form, right_form = self.form(low), self.form(high)
            return self._below(op, left_form, right_form, sizes) if left_form and right_form else None
        form = self.form(mask)
        return Box(sizes, form.origin, form.conditions) if form and form.is_uniform else None

    def _below(self, op: Op, low: Affine, high: Affine, sizes: tuple[Value, ...]) -> Box:
        b, shape, conditions = self.b, op.result.shape, (*low.conditions, *high.conditions)
        slopes = tuple(b.sub(*pair) for pair in zip(low.strides, high.strides))
        moving = [axis for axis, slope in enumerate(slopes) if slope.constant != 0]
        first = b.op(op.name, low.origin, high.origin)
        if not moving:
            return Box(sizes, first, conditions)
        if len(moving) == 1 and slopes[moving[0]].constant == 1:
            axis, inclusive = moving[0], int(op.name == "le")
            gap = b.cast(b.sub(high.origin, low.origin), integer(low.origin.dtype.bits, signed=False))
            count = b.add(b.cast(b.min(gap, shape[axis] - inclusive), int32), inclusive)
            if first.constant is not None and not first.constant:
                return Box(sizes, first, conditions)
            counts = (*sizes[:axis], b.select(first, count, 0), *sizes[axis + 1 :])
            return Box(counts, b.constant(True, int1), conditions)
        difference = Affine(b.sub(b.cast(low.origin, int64), b.cast(high.origin, int64)), slopes)
        whole = b.apply(op.name, self._extreme(difference, shape, "max"), 0)
        return Box(sizes, b.constant(True, int1), (*conditions, whole))


def _never_wraps(dtype: Type) -> bool:
    return dtype.is_ptr() or dtype.is_int_signed() and dtype.bits >= 32


def _smaller(b: Builder, first: Value, second: Value, size: int) -> Value:
    return second if first.constant == size else first if second.constant == size else b.min(first, second)


def _moved(op: Op, per_axis: tuple[Value, ...], new_axis: Value) -> tuple[Value, ...] | None:
    """Carry one item per axis through a change of shape, or None if it splits or merges axes."""
    old, new = op.operands[0].shape, op.result.shape
    if op.name == "permute":
        return tuple(per_axis[axis] for axis in op.attrs["order"])
    if op.name != "reshape":
        return tuple(per_axis[n] if old and old[n] == size else new_axis for n, size in enumerate(new))
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return None
    remaining = (item for item, size in zip(per_axis, old) if size > 1)
    return tuple(next(remaining) if size > 1 else new_axis for size in new)
