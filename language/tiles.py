"""Making tiles, and changing their shape."""

from __future__ import annotations

import math
from typing import Any

from ..compiler.ir import types as t
from .semantics.promotion import broadcast_together, convert, stretch, to_tensor
from .semantics.tracing import tracer
from .semantics.values import (
    attach,
    known_axis,
    known_dtype,
    known_int,
    known_shape,
    method,
    one_of,
    sequence,
    tensor,
    unwrap,
)

_GRID_AXES = {0: 0, 1: 1, 2: 2}


def program_id(axis: int) -> tensor:
    """This program's index along axis 0, 1 or 2 of the grid, as an int32."""
    return tensor(tracer().op("program_id", axis=one_of(axis, _GRID_AXES, "the axis")))


def num_programs(axis: int) -> tensor:
    """The grid's size along axis 0, 1 or 2, as an int32."""
    return tensor(tracer().op("num_programs", axis=one_of(axis, _GRID_AXES, "the axis")))


def arange(start: int, end: int) -> tensor:
    """The int32 tile start, start + 1, ... end - 1. Both bounds must be known at compile time."""
    start, end = known_int(start, "arange's start"), known_int(end, "arange's end")
    if end <= start or not t.int32.holds(start) or not t.int32.holds(end - 1):
        raise ValueError(f"arange({start}, {end}) must have at least one element, and fit in int32")
    b, (size,) = tracer(), known_shape(end - start)
    return tensor(b.add(b.op("arange", size=size), start))


def positions(shape: t.Shape, axis: int) -> tensor:
    """Each element's index along `axis`, as a tile that broadcasts to `shape`."""
    return reshape(arange(0, shape[axis]), [size if other == axis else 1 for other, size in enumerate(shape)])


def full(shape: Any, value: Any, dtype: Any) -> tensor:
    """A tile in which every element is `value`."""
    element = convert(value, known_dtype(dtype))
    if element.numel != 1:
        raise ValueError(f"full takes one value, not a tile of shape {list(element.shape)}")
    return stretch(reshape(element, ()), known_shape(shape))


def zeros(shape: Any, dtype: Any) -> tensor:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def zeros_like(input: tensor) -> tensor:
    """A tile of zeros with the shape and dtype of `input`."""
    input = to_tensor(input)
    return zeros(input.shape, input.dtype)


def broadcast(input: Any, other: Any) -> tuple[tensor, ...]:
    """Both arguments, stretched to one shape by NumPy's rules."""
    return tuple(broadcast_together(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Any, *shape: Any) -> tensor:
    """`input` repeated along its axes of size 1, and along new leading axes, to fill `shape`."""
    return stretch(to_tensor(input), known_shape(shape))


@method
def reshape(input: Any, *shape: Any, can_reorder: bool = False) -> tensor:
    """The same elements, in row-major order, in another shape."""
    input, sizes = to_tensor(input), known_shape(shape)
    if math.prod(sizes) != input.numel:
        raise ValueError(f"cannot reshape {list(input.shape)} to {list(sizes)}: the sizes differ")
    return tensor(tracer().reshape(input.handle, sizes))


@method
def view(input: Any, *shape: Any) -> tensor:
    """The same as `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: Any, can_reorder: bool = False) -> tensor:
    """The elements along one axis, in row-major order."""
    return reshape(x, to_tensor(x).numel)


@method
def item(input: Any) -> tensor:
    """The one element of a tile, as a scalar."""
    return reshape(input, ())


@method
def expand_dims(input: Any, axis: Any) -> tensor:
    """`input` with a new axis of size 1 at `axis`, or at each of several."""
    input, given = to_tensor(input), list(sequence(axis))
    rank = len(input.shape) + len(given)
    axes, old = {known_axis(axis, rank) for axis in given}, iter(input.shape)
    if len(axes) != len(given):
        raise ValueError(f"expand_dims got the same axis twice in {given}")
    return reshape(input, [1 if axis in axes else next(old) for axis in range(rank)])


@method
def unsqueeze(x: Any, dim: int) -> tensor:
    """`x` with a new axis of size 1 at `dim`."""
    return expand_dims(x, known_int(dim, "the axis"))


@method
def squeeze(x: Any, dim: int) -> tensor:
    """Remove an axis of size 1."""
    shape = to_tensor(x).shape
    axis = known_axis(dim, len(shape))
    if shape[axis] != 1:
        raise ValueError(f"squeeze removes an axis of size 1, but axis {axis} of {list(shape)} has {shape[axis]}")
    return reshape(x, shape[:axis] + shape[axis + 1 :])


@method
def permute(input: Any, *dims: Any) -> tensor:
    """`input` with its axes in the order `dims`."""
    input, dims = to_tensor(input), unwrap(dims)
    given = dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims
    order = tuple(known_axis(axis, len(input.shape)) for axis in given)
    if sorted(order) != list(range(len(input.shape))):
        raise ValueError(f"{list(order)} must name each axis of a tile of shape {list(input.shape)} once")
    return tensor(tracer().op("permute", input.handle, order=order))


@method
def trans(input: Any, *dims: Any) -> tensor:
    """Permute the axes; by default, swap the last two."""
    rank = len(to_tensor(input).shape)
    if not dims and rank < 2:
        raise ValueError(f"trans needs a tile with two axes or more, not {to_tensor(input).type}")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))


def join(a: Any, b: Any) -> tensor:
    """Stack two tiles along a new last axis."""
    a, b = broadcast(a, b)
    if a.dtype != b.dtype:
        raise TypeError(f"cannot join {a.dtype} with {b.dtype}")
    known_shape((*a.shape, 2))
    return tensor(tracer().op("join", a.handle, b.handle))


@method
def split(a: Any) -> tuple[tensor, ...]:
    """The two halves of a last axis of size 2."""
    a = to_tensor(a)
    if a.shape[-1:] != (2,):
        raise ValueError(f"split needs a last axis of size 2, but the shape is {list(a.shape)}")
    return tuple(map(tensor, tracer().emit("split", a.handle).results))


attach("T", property(trans))
