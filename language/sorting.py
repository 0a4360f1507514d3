"""Bitonic sorting networks. They run on integer keys, so NaN has a place (last) and no element is ever lost."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from . import reductions
from .indexing import butterfly, resized, sliced, take
from .operators import maximum, minimum, where
from .semantics.promotion import cast, to_tensor, widened
from .semantics.values import is_power_of_two, known, known_axis, known_int, method, next_power_of_2, tensor, unwrap
from .tiles import full, positions, reshape


def _reverse_negatives(bits: Any) -> Any:
    """Between a float's bits and an integer that orders as it does. It is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.get_int_max_value())


def _keys(x: tensor) -> tensor:
    if x.dtype.is_ptr():
        raise TypeError("pointers cannot be sorted: cast them to tl.int64")
    x = widened(x)
    if x.dtype.is_int():
        return x
    bits = t.integer(x.dtype.bits)
    return where(x != x, bits.get_int_max_value(), _reverse_negatives(cast(x, bits, bitcast=True)))


def _values(keys: tensor, dtype: Any) -> tensor:
    if dtype.is_floating():
        keys = cast(_reverse_negatives(keys), t.float64 if dtype is t.float64 else t.float32, bitcast=True)
    return cast(keys, dtype)


def _merge(keys: tensor, axis: int, run: int, descending: bool) -> tensor:
    """Sort each bitonic stretch of `run` elements. Neighbours go opposite ways, so that each pair is bitonic."""
    index, distance = positions(keys.shape, axis), run // 2
    reversed_run = (index & run) != 0 if run < keys.shape[axis] else False
    while distance:
        partner = butterfly(keys, axis, distance)
        keeps_larger = ((index & distance) != 0) ^ reversed_run ^ descending
        keys, distance = where(keeps_larger, maximum(keys, partner), minimum(keys, partner)), distance // 2
    return keys


def _first(x: tensor, axis: int, count: int, descending: bool) -> tensor:
    """The first `count` elements in sorted order."""
    keys, size, run = _keys(x), x.shape[axis], next_power_of_2(count)
    if not is_power_of_two(size):
        last = keys.dtype.get_int_min_value() if descending else keys.dtype.get_int_max_value()
        keys = take(keys, axis, range(next_power_of_2(size)))
        keys = where(positions(keys.shape, axis) < size, keys, full((), last, keys.dtype))
    for stage in range(1, run.bit_length()):
        keys = _merge(keys, axis, 1 << stage, descending)
    # The elementwise better of two runs that go opposite ways is the better half of both, and is bitonic.
    while (shape := keys.shape)[axis] > run:
        pairs = reshape(keys, resized(shape, axis, shape[axis] // (2 * run), 2, run))
        better = reductions.reduce(pairs, axis + 1, maximum if descending else minimum)
        keys = _merge(reshape(better, resized(shape, axis, shape[axis] // 2)), axis, run, descending)
    return _values(sliced(keys, axis, range(count)), x.dtype)


def _along(x: Any, dim: Any) -> tuple[tensor, int]:
    x = to_tensor(x)
    return x, known_axis(-1 if unwrap(dim) is None else dim, len(x.shape))


@method
def sort(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort along `dim`, by default the last axis."""
    x, axis = _along(x, dim)
    return _first(x, axis, x.shape[axis], bool(known(descending, "descending")))


def topk(x: Any, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """The first `k` of a sort along `dim`. Like `max`, it widens narrow types if it drops anything."""
    (x, axis), k = _along(x, dim), known_int(k, "k")
    if not 1 <= k <= x.shape[axis]:
        raise ValueError(f"cannot take the top {k} of {x.shape[axis]} elements")
    return _first(widened(x) if k < x.shape[axis] else x, axis, k, bool(known(descending, "descending")))


def bitonic_merge(x: Any, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort elements that rise and then fall along `dim`."""
    x, axis = _along(x, dim)
    if not is_power_of_two(x.shape[axis]):
        return sort(x, axis, descending)
    return _values(_merge(_keys(x), axis, x.shape[axis], bool(known(descending, "descending"))), x.dtype)
