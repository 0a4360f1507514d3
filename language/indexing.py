"""Picking and rearranging a tile's elements: gather, flip, subscripts and concatenation."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from .operators import add, mul, where
from .semantics.promotion import cast, stretch, to_tensor
from .semantics.tracing import tracer
from .semantics.values import attach, is_power_of_two, known_axis, known_int, known_shape, method, tensor, unwrap
from .tiles import join, permute, positions, reshape, split

# A slice that is one of this many equal parts is cut out by splits, which often move no data. The rest are gathers.
_MOST_PARTS_TO_SPLIT = 8


def resized(shape: t.Shape, axis: int, *sizes: int) -> t.Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@method
def gather(src: Any, index: Any, axis: int) -> tensor:
    """The elements of `src` at `index` along `axis`, as `torch.gather` picks them."""
    src, index = to_tensor(src), to_tensor(index)
    axis = known_axis(axis, len(src.shape))
    if not index.dtype.is_int():
        raise TypeError(f"gather's index must be integers, not {index.dtype}")
    if len(index.shape) != len(src.shape) or resized(index.shape, axis) != resized(src.shape, axis):
        raise ValueError(f"the shapes {list(src.shape)} and {list(index.shape)} may differ only along axis {axis}")
    return tensor(tracer().op("gather", src.handle, cast(index, t.int32).handle, axis=axis))


def take(x: tensor, axis: int, wanted: range) -> tensor:
    """The elements at `wanted` along `axis`. Positions outside the tile give some element of it."""
    shape = known_shape(resized(x.shape, axis, len(wanted)))
    return gather(x, stretch(add(mul(positions(shape, axis), wanted.step), wanted.start), shape), axis)


def butterfly(x: tensor, axis: int, mask: int) -> tensor:
    return tensor(tracer().op("butterfly", x.handle, axis=axis, mask=mask)) if mask else x


@method
def flip(x: Any, dim: int | None = None) -> tensor:
    """Reverse an axis, by default the last."""
    x = to_tensor(x)
    axis = known_axis(-1 if unwrap(dim) is None else dim, len(x.shape))
    size = x.shape[axis]
    return butterfly(x, axis, size - 1) if is_power_of_two(size) else take(x, axis, range(size)[::-1])


def _halves(x: tensor, axis: int, interleaved: bool) -> tuple[tensor, ...]:
    half, pair = x.shape[axis] // 2, axis + interleaved
    x = reshape(x, resized(x.shape, axis, *((half, 2) if interleaved else (2, half))))
    return split(permute(x, [*(other for other in range(len(x.shape)) if other != pair), pair]))


def sliced(x: tensor, axis: int, wanted: range) -> tensor:
    size, count, start = x.shape[axis], len(wanted), wanted.start
    if wanted == range(size):
        return x
    if wanted == range(size)[::-1]:
        return flip(x, axis)
    if is_power_of_two(size) and is_power_of_two(count) and size // count <= _MOST_PARTS_TO_SPLIT:
        if count == 1 or wanted.step == 1 and start % count == 0:
            side, start = divmod(start, size // 2)
            return sliced(_halves(x, axis, interleaved=False)[side], axis, range(start, start + count))
        if wanted.step == size // count:
            return sliced(_halves(x, axis, True)[start % 2], axis, range(start // 2, size // 2, wanted.step // 2))
    return take(x, axis, wanted)


def _subscript(x: tensor, index: Any) -> tensor:
    parts = list(index) if isinstance(index, tuple) else [index]
    unnamed = len(x.shape) - sum(part is not None and part is not ... for part in parts)
    # As in Triton, a spare `:` adds nothing, so that `scalar[:, None]` has one axis.
    while unnamed < 0 and (spare := [n for n, part in enumerate(parts) if isinstance(part, slice)]):
        if parts.pop(spare[-1]) != slice(None):
            break
        unnamed += 1
    if unnamed < 0 or sum(part is ... for part in parts) > 1:
        if x.type.is_ptr():
            raise TypeError("a pointer cannot be indexed: read an element with tl.load(pointer + offset)")
        raise IndexError(f"too many indices for a tile of shape {list(x.shape)}")
    axis = 0
    for part in parts:
        if part is None:
            x, axis = tensor(tracer().reshape(x.handle, (*x.shape[:axis], 1, *x.shape[axis:]))), axis + 1
        elif part is ...:
            axis += unnamed
        elif isinstance(part, slice):
            if not (wanted := range(x.shape[axis])[part]):
                raise IndexError(f"this slice of an axis of size {x.shape[axis]} is empty, and a tile cannot be")
            x, axis = sliced(x, axis, wanted), axis + 1
        else:
            if isinstance(part, tensor) and (part.shape or part.handle.constant is None):
                raise TypeError("an index into a tile must be known at compile time: use tl.gather or tl.where")
            position, size = known_int(part, "an index into a tile"), x.shape[axis]
            if not -size <= position < size:
                raise IndexError(f"index {position} is out of range for an axis of size {size}")
            x = reshape(sliced(x, axis, range(position % size, position % size + 1)), resized(x.shape, axis))
    return x


attach("__getitem__", _subscript)


def cat(input: Any, other: Any, can_reorder: bool = False, dim: int = 0) -> tensor:
    """One tile after the other along `dim`. The order is kept even if `can_reorder`."""
    a, b = to_tensor(input), to_tensor(other)
    axis, rank = known_axis(dim, len(a.shape)), len(a.shape)
    if a.dtype != b.dtype or len(b.shape) != rank or resized(a.shape, axis) != resized(b.shape, axis):
        raise TypeError(f"cannot concatenate {a.type} and {b.type} along axis {axis}")
    first, total = a.shape[axis], a.shape[axis] + b.shape[axis]
    shape = resized(a.shape, axis, total)
    if a.shape == b.shape:
        return reshape(permute(join(a, b), [*range(axis), rank, *range(axis, rank)]), shape)
    in_first = positions(shape, axis) < first
    return where(in_first, take(a, axis, range(total)), take(b, axis, range(-first, total - first)))


def interleave(a: Any, b: Any) -> tensor:
    """The elements of two tiles in turn, along the last axis."""
    pairs = join(a, b)
    return reshape(pairs, (*pairs.shape[:-2], 2 * pairs.shape[-2])) if len(pairs.shape) > 1 else pairs
