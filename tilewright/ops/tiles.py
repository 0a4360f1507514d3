"""How the operators' kernels find, load and store tiles.

A strided tensor goes to a kernel as one tuple: its pointer, then its strides. Offsets within a matrix have 32 bits
unless the kernel's `WIDE` is set; offsets to a matrix or to a row always have 64.
"""

from __future__ import annotations

from typing import Any, no_type_check

from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit

NARROW_LIMIT = 2**31 - 2**20  # with room for the part of a tile that overhangs


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """A stride that is never taken becomes 0, so that it does not spoil the alignment or make another variant."""
    shape = tensor.shape
    if 1 not in shape:
        return tensor, *tensor.stride()
    *outer, last = tensor.stride()
    return tensor, *[0 if size == 1 else stride for size, stride in zip(shape, outer)], last


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def is_wide(*matrices: Tensor) -> bool:
    """Whether an index or an offset in the last two axes can pass 32 bits."""
    for matrix in matrices:
        shape, strides = matrix.shape, matrix.stride()
        if shape[-2] * (strides[-2] or 1) + shape[-1] * (strides[-1] or 1) > NARROW_LIMIT:
            return True
    return False


def as_rows(tensor: Tensor, length: int) -> tuple[Any, ...]:
    """A strided matrix whose rows are dense, by a copy only if no view is one."""
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, length)
        if tensor.stride(1) == 1:
            return strided(tensor)
    return tensor.contiguous(), length, 1


@jit
def index(value, WIDE: tl.constexpr):
    return value.to(tl.int64) if WIDE else value


@jit
def widened(x):
    """In the precision that the operators compute in."""
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@jit
def load_tile(matrix, i, j, height, width, other=0):
    pointer, down, across = matrix
    inside = (i[:, None] < height) & (j[None, :] < width)
    return tl.load(pointer + i[:, None] * down + j[None, :] * across, mask=inside, other=other)


@jit
def store_tile(matrix, tile, i, j, height, width):
    pointer, down, across = matrix
    inside = (i[:, None] < height) & (j[None, :] < width)
    tl.store(pointer + i[:, None] * down + j[None, :] * across, tile.to(pointer.dtype.element_ty), mask=inside)


@jit
@no_type_check
def rows_of(program, ROWS: tl.constexpr):
    return program.to(tl.int64) * ROWS + tl.arange(0, ROWS)


@jit
def load_vector(pointer, i, size):
    return widened(tl.load(pointer + i, mask=i < size, other=0))
