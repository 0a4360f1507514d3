"""Descriptors of a tensor that is a run of slices of different lengths, with each access kept inside one slice.

As in Triton, such a descriptor has two more axes in front, which `to_ragged_indices` uses to move the end of the ragged
axis to the end of the slice. The other functions here need no such trick: they make a descriptor of the slice itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..compiler.ir import types as t
from ..language.descriptors import MAX_DESCRIPTOR_RANK, tensor_descriptor
from ..language.semantics.promotion import cast
from ..language.semantics.values import known_axis, show
from ..runtime.wrappers import TensorDescriptor

__all__ = ["atomic_add_ragged", "create_ragged_descriptor", "load_ragged", "store_ragged", "to_ragged_indices"]

_MOST_ROWS = 2**30


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    plain = TensorDescriptor.from_tensor(T, block_shape)
    shape, axis = list(plain.shape), known_axis(ragged_dim, len(plain.shape))
    if len(shape) + 2 > MAX_DESCRIPTOR_RANK or shape[axis] > _MOST_ROWS:
        raise ValueError(f"a ragged tensor has at most 3 axes and {_MOST_ROWS} rows, but its shape is {shape}")
    shape[axis], stride = _MOST_ROWS, plain.strides[axis]
    return TensorDescriptor(
        T, [2, _MOST_ROWS + 1, *shape], [-_MOST_ROWS * stride, stride, *plain.strides], [1, 1, *block_shape]
    )


def to_ragged_indices(slice_off: Any, slice_size: Any, row: Any) -> tuple[Any, Any, Any]:
    """The two leading offsets, and the offset along the ragged axis, of a slice's row."""
    return 1, slice_off + slice_size, _MOST_ROWS - slice_size + row


def _slice(ragged: Any, start: Any, size: Any, coords: Sequence[Any], ragged_dim: int) -> tensor_descriptor:
    if not isinstance(ragged, tensor_descriptor) or len(ragged.shape) != len(coords) + 2:
        raise TypeError(
            f"expected a descriptor from create_ragged_descriptor with {len(coords)} axes, not {show(ragged)}"
        )
    shape, strides, axis = list(ragged.shape[2:]), ragged.strides[2:], known_axis(ragged_dim, len(coords))
    shape[axis] = cast(size, t.int32)
    base = ragged.base + cast(start, t.int64) * strides[axis]
    return tensor_descriptor(base, tuple(shape), strides, ragged.block_shape[2:], ragged.padding)


def load_ragged(TMA: Any, slice_off: Any, slice_size: Any, coords: Any, ragged_dim: int = 0) -> Any:
    """The block at `coords` of the slice that starts at `slice_off`. What lies outside the slice reads as 0."""
    return _slice(TMA, slice_off, slice_size, coords, ragged_dim).load(coords)


def store_ragged(TMA: Any, slice_off: Any, slice_size: Any, coords: Any, data: Any, ragged_dim: int = 0) -> None:
    _slice(TMA, slice_off, slice_size, coords, ragged_dim).store(coords, data)


def atomic_add_ragged(TMA: Any, slice_off: Any, slice_size: Any, coords: Any, data: Any, ragged_dim: int = 0) -> None:
    _slice(TMA, slice_off, slice_size, coords, ragged_dim).atomic_add(coords, data)
