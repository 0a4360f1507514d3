"""Reads a mask as a count of live elements along each axis, and an access as a rectangle with bounds."""

from __future__ import annotations

from typing import NamedTuple

from ...ir import Builder, Op, Value
from ...ir.types import int1, int32, integer
from ..sources import SHAPE_CHANGES, sources
from .affine import Affine, FormReader, moved_per_axis, still_open
from .facts import IndexAnalysis
from .intervals import TRUE


class Box(NamedTuple):
    """If its conditions hold, the mask is true just where `alive` is and each index is below its axis's count."""

    counts: tuple[Value, ...]  # int32, from 0 to the axis's size
    alive: Value
    conditions: tuple[Value, ...] = ()


def _smaller(b: Builder, first: Value, second: Value, size: int) -> Value:
    return second if first.constant == size else first if second.constant == size else b.min(first, second)


def _slope(low: Value, high: Value) -> int | None:
    """By how much one side of a comparison gains on the other at each step, if that is a constant."""
    return None if low.constant is None or high.constant is None else low.constant - high.constant


class AffineReader(FormReader):
    """Reads masks as well as forms: each can be made of the other, as in `where(i < n, i, 0)`."""

    def __init__(self, builder: Builder, facts: IndexAnalysis) -> None:
        super().__init__(builder, facts)
        self._boxes: dict[Value, Box | None] = {}

    def box(self, mask: Value) -> Box | None:
        def is_unread_part(op: Op) -> bool:
            return op.name in ("and", *SHAPE_CHANGES) and bool(op.result.shape) and op.result not in self._boxes

        if mask not in self._boxes:
            for part in dict.fromkeys([*(op.result for op in sources([mask], is_unread_part)), mask]):
                self._boxes[part] = self._read_box(part)
        return self._boxes[mask]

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
            return self.why_no_form(pointer)
        if (box := self.box(mask)) is None:
            return "its mask is not a bound on each axis"
        axis = next((axis for axis in (1, 0) if form.strides[axis].constant == 1), None)
        return "neither axis has a stride of 1" if axis is None else (form, box, axis)

    def _read_box(self, mask: Value) -> Box | None:
        b, op = self.b, mask.op
        sizes = tuple(b.constant(size) for size in mask.shape)
        if not mask.shape:
            return Box((), mask)
        if op is None or op.name == "constant":
            return Box(sizes, b.constant(mask.constant, int1)) if op else None
        if self.facts[mask].interval == TRUE:
            return Box(sizes, b.constant(True, int1))
        if op.name in SHAPE_CHANGES:
            inner = self.box(op.operands[0])
            if inner is None or (counts := moved_per_axis(op, inner.counts, b.constant(0))) is None:
                return None
            # An axis of size 1 never has a count of its own, so every new or stretched axis is whole.
            counts = tuple(size if count.constant == 0 else count for count, size in zip(counts, sizes))
            return Box(counts, inner.alive, inner.conditions)
        if op.name == "and":
            left, right = map(self.box, op.operands)
            if left is None or right is None:
                return None
            counts = tuple(_smaller(b, *axis) for axis in zip(left.counts, right.counts, mask.shape))
            return Box(counts, b.and_(left.alive, right.alive), still_open(left.conditions, right.conditions))
        if op.name in ("lt", "le") and op.operands[0].dtype.is_int_signed():
            low, high = map(self.exact, op.operands)
            return self._below(op, low, high, sizes) if low and high else None
        form = self.form(mask)
        return Box(sizes, form.origin, form.conditions) if form and form.is_uniform else None

    def _below(self, op: Op, low: Affine, high: Affine, sizes: tuple[Value, ...]) -> Box:
        b, shape, conditions = self.b, op.result.shape, still_open(low.conditions, high.conditions)
        slopes = [_slope(*pair) for pair in zip(low.strides, high.strides)]
        moving = [axis for axis, slope in enumerate(slopes) if slope != 0]
        first = b.op(op.name, low.origin, high.origin)
        if not moving:
            return Box(sizes, first, conditions)
        if len(moving) == 1 and slopes[moving[0]] == 1:
            axis, inclusive = moving[0], int(op.name == "le")
            gap = b.cast(b.sub(high.origin, low.origin), integer(low.origin.dtype.bits, signed=False))
            count = b.add(b.cast(b.min(gap, shape[axis] - inclusive), int32), inclusive)
            if first.constant is not None and not first.constant:
                return Box(sizes, first, conditions)
            counts = (*sizes[:axis], b.select(first, count, 0), *sizes[axis + 1 :])
            return Box(counts, b.constant(True, int1), conditions)
        is_sign_test = op.name == "le" and self.facts[op.operands[0]].interval.high <= 0
        likely = is_sign_test and self.facts[op.operands[1]].likely_non_negative
        whole = self.test(op.name, self.extreme(low, shape, "max"), self.extreme(high, shape, "min"), likely)
        return Box(sizes, b.constant(True, int1), still_open(conditions, [whole]))
