"""Where stored tiles lie: buffers in the scratch memory that each thread owns.

A buffer starts with whatever was there before, and is freed after the last reader that plan.py found. No access goes
beyond its tile, since loops take only vectors that end within a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....compiler.ir.types import Shape, Type, int1
from ....compiler.llvm.writer import Typed, vector_of
from ..analysis.indexing import At
from ..host import CACHE_LINE
from .writer import ZERO, VectorWriter, i64, width_of

SCRATCH = Typed("ptr", "%scratch")
# Rows whose pitch is a multiple of this share few sets of the first-level cache, so walking a column evicts them.
_CONFLICTING_PITCH = 256


def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Buffer:
    start: int  # in bytes
    dtype: Type
    shape: Shape
    strides: tuple[int | Typed, ...]  # in elements
    base: Typed = SCRATCH  # otherwise a slot in an operand cache, or a window onto memory, whose stride is not an int
    strip: int | None = None  # if given, the rows are cut to this length, and each cut is stored whole after the last

    @property
    def size(self) -> int:
        """In bytes, if it has no gaps."""
        return -(-math.prod(self.shape) * self.dtype.itemsize // CACHE_LINE) * CACHE_LINE

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    def reshaped(self, shape: Shape) -> Buffer:
        assert self.is_dense
        return replace(self, shape=shape, strides=dense_strides(shape))

    def permuted(self, order: Sequence[int]) -> Buffer:
        return replace(self, shape=tuple(self.shape[n] for n in order), strides=tuple(self.strides[n] for n in order))

    def half(self, which: int) -> Buffer:
        """The elements whose last index is `which`."""
        assert self.strides[-1] == 1
        return Buffer(self.start + which * self.dtype.itemsize, self.dtype, self.shape[:-1], self.strides[:-1])

    def _held_as(self, w: VectorWriter) -> str:
        return "i8" if self.dtype is int1 else w.type(self.dtype)

    def address(self, w: VectorWriter, index: Sequence[Typed]) -> Typed:
        offset = ZERO
        if self.strip:
            within = w.binary("and", index[-1], self.strip - 1)
            offset = w.mul(w.binary("sub nsw", index[-1], within), math.prod(self.shape[:-1]))
            index = (*index[:-1], within)
        for coordinate, stride in zip(index, self.strides):
            offset = w.add(offset, w.mul(coordinate, stride))
        return w.advance(w.advance(self.base, "i8", self.start), self._held_as(w), offset)

    def _offsets(self, w: VectorWriter, positions: Typed, axis: int) -> Typed:
        width = width_of(positions) if positions.type[0] == "<" else None
        return w.binary("mul", positions, w.splat(i64(self.strides[axis]), width))

    def _addresses(self, w: VectorWriter, at: At) -> Typed:
        first = self.address(w, at.index)
        if at.axis is None or not at.width or at.width == 1 or self.strides[at.axis] == 1:
            return first
        return w.advance(first, self._held_as(w), self._offsets(w, w.series("i64", at.width), at.axis))

    def read(self, w: VectorWriter, at: At, addresses: Typed | None = None) -> Typed:
        type = vector_of(self._held_as(w), at.width)
        if addresses is None and at.axis is not None and at.width and self.strides[at.axis] == 2:
            # Every other element, as after a split: one wide load beats a gather.
            both = w.load(vector_of(self._held_as(w), 2 * at.width - 1), self.address(w, at.index))
            held = w.shuffle(both, both, range(0, 2 * at.width, 2))
        else:
            held = w.load(type, addresses or self._addresses(w, at))
        return w.convert("trunc", held, w.type(self.dtype, at.width))

    def read_along(self, w: VectorWriter, at: At, axis: int, positions: Typed) -> Typed:
        """As `read`, but each lane's index along `axis` is given."""
        first = self.address(w, at.moved(axis, ZERO).index)
        offsets = self._offsets(w, positions, axis)
        if at.axis is not None and at.axis != axis and at.width:
            offsets = w.binary("add", offsets, self._offsets(w, w.series("i64", at.width), at.axis))
        return self.read(w, at, w.advance(first, self._held_as(w), offsets))

    def write(self, w: VectorWriter, at: At, value: Typed) -> None:
        if self.strip and at.axis is not None and (at.width or 1) > self.strip:
            for start in range(0, width_of(value), self.strip):
                place = At(at.index, at.axis, self.strip).moved(at.axis, w.add(at.index[at.axis], start))
                self.write(w, place, w.shuffle(value, value, range(start, start + self.strip)))
            return
        w.store(w.convert("zext", value, vector_of(self._held_as(w), at.width)), self._addresses(w, at))


class Scratch:
    """Hands out buffers, reusing freed space so that a program's working set stays in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: dict[int, int] = {}  # start -> end

    def take(self, type: Type, dense: bool = False) -> Buffer:
        shape, itemsize = type.shape, type.scalar.itemsize
        padded = shape
        if not dense and math.prod(shape[:-1]) > 1 and shape[-1] * itemsize % _CONFLICTING_PITCH == 0:
            padded = (*shape[:-1], shape[-1] + CACHE_LINE // itemsize)
        size, start = -(-math.prod(padded) * itemsize // CACHE_LINE) * CACHE_LINE, 0
        for taken, end in sorted(self._taken.items()):
            if taken - start >= size:
                break
            start = end
        self._taken[start] = start + size
        self.size = max(self.size, start + size)
        return Buffer(start, type.scalar, shape, dense_strides(padded))

    def free(self, buffer: Buffer) -> None:
        del self._taken[buffer.start]
