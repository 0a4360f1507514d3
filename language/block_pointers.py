"""Block pointers: a window on a strided tensor, which stands for an ordinary tile of pointers and its mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..compiler.ir import types as t
from .operators import add, logical_and, minimum, mul
from .semantics.promotion import cast, to_tensor
from .semantics.values import Composite, known_axis, known_int, known_shape, method, sequence, show, tensor
from .tiles import arange, reshape


def integer_scalars(values: Any, rank: int, what: str) -> list[tensor]:
    scalars = [to_tensor(value) for value in sequence(values)]
    if len(scalars) != rank:
        raise ValueError(f"the block has {rank} axes, but {what} has {len(scalars)} values")
    if any(scalar.numel != 1 or not scalar.dtype.is_int() for scalar in scalars):
        raise TypeError(f"{what} must be integer scalars, not {[scalar.type for scalar in scalars]}")
    return [reshape(scalar, ()) for scalar in scalars]


def offsets_of(values: Any, rank: int) -> tuple[tensor, ...]:
    return tuple(cast(offset, t.int32) for offset in integer_scalars(values, rank, "offsets"))


def _as_size(size: tensor) -> tensor:
    """Offsets are int32, so no index can tell a longer axis from one of the greatest int32."""
    if size.dtype is t.int32:
        return size
    return cast(minimum(cast(size, t.int64), t.int32.get_int_max_value()), t.int32)


def strided_tensor(base: Any, shape: Any, strides: Any, rank: int) -> tuple[tensor, Any, Any]:
    """Checked arguments in fixed types, so that two windows can be one variable."""
    if not isinstance(base, tensor) or not base.type.is_ptr():
        raise TypeError(f"the base must be one pointer, not {show(base)}")
    sizes = tuple(map(_as_size, integer_scalars(shape, rank, "shape")))
    return base, sizes, tuple(cast(stride, t.int64) for stride in integer_scalars(strides, rank, "strides"))


def window(
    base: tensor, shape: Sequence[Any], strides: Sequence[Any], indices: Sequence[tensor], checked: Sequence[int]
) -> tuple[tensor, tensor | None]:
    """The pointers at `indices` (a vector for each axis), and whether they are inside `shape` on the checked axes."""
    pointers, bounds = base, []
    for axis, (vector, size, stride) in enumerate(zip(indices, shape, strides)):
        index = reshape(vector, [vector.numel if other == axis else 1 for other in range(len(indices))])
        pointers = add(pointers, mul(cast(index, t.int64), stride))
        if axis in checked:
            bounds += [index >= 0, index < size]
    return pointers, functools.reduce(logical_and, bounds) if bounds else None


def block_indices(offsets: Sequence[tensor], block_shape: t.Shape) -> list[tensor]:
    return [add(offset, arange(0, size)) for offset, size in zip(offsets, block_shape)]


@dataclass(frozen=True, eq=False, repr=False)
class block_pointer(Composite):
    base: tensor
    shape: tuple[tensor, ...]
    strides: tuple[tensor, ...]
    offsets: tuple[tensor, ...]
    block_shape: t.Shape

    @property
    def dtype(self) -> t.PointerType:
        return t.PointerType(self.base.dtype.element_ty.with_shape(self.block_shape), const=self.base.dtype.is_const())

    type = dtype

    def expand(self, boundary_check: Any) -> tuple[tensor, tensor | None]:
        checked = [known_axis(axis, len(self.block_shape)) for axis in sequence(boundary_check)]
        return window(self.base, self.shape, self.strides, block_indices(self.offsets, self.block_shape), checked)

    def advance(self, offsets: Any) -> block_pointer:
        return replace(self, offsets=tuple(map(add, self.offsets, offsets_of(offsets, len(self.block_shape)))))

    def __repr__(self) -> str:
        return f"<block pointer to {self.dtype.element_ty}>"


def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> block_pointer:
    """A window of `block_shape` at `offsets`. `order` is only checked: the strides say which axis is fastest."""
    block = known_shape(block_shape)
    axes = [known_int(axis, "order") for axis in sequence(order)]
    if not block or sorted(axes) != list(range(len(block))):
        raise ValueError(f"order must name each of the block's {len(block)} axes once, but it is {axes}")
    return block_pointer(*strided_tensor(base, shape, strides, len(block)), offsets_of(offsets, len(block)), block)


@method
def advance(base: Any, offsets: Any) -> block_pointer:
    """A new block pointer, moved by `offsets`."""
    if not isinstance(base, block_pointer):
        raise TypeError(f"advance takes a block pointer, not {show(base)}")
    return base.advance(offsets)
