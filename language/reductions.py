"""Reductions and scans."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ..compiler.ir import Block
from ..compiler.ir import types as t
from . import math
from .indexing import sliced, take
from .operators import add, maximum, minimum, mul, primitive, where
from .per_element import spread
from .semantics.combiners import can_straighten, straighten
from .semantics.promotion import broadcast_together, cast, promote, stretch, to_tensor, widened, without_bf16
from .semantics.scalar_code import trace_on_scalars
from .semantics.tracing import tracer
from .semantics.values import known, known_axis, known_int, known_shape, method, sequence, tensor, unwrap
from .tiles import arange, expand_dims, positions, reshape, squeeze


def _combiner(combine: Callable[..., Any], inputs: list[tensor]) -> Block:
    dtypes = [value.dtype for value in inputs]
    region, _ = trace_on_scalars(combine, dtypes * 2, "the combining function")
    if (returned := [value.type for value in region.yields]) != dtypes:
        raise TypeError(f"the combining function must return {dtypes}, not {returned}")
    return region


def _combined_where(active: tensor, combiner: Block, earlier: list[tensor], later: list[tensor]) -> list[tensor]:
    return spread(combiner, [*earlier, *later], stretch(active, earlier[0].shape))


def _reduce_in_steps(tiles: list[tensor], axis: int, combiner: Block) -> list[tensor]:
    """For a combiner that `reduce` cannot hold: each step combines one half of the tile with the other."""
    while (size := tiles[0].shape[axis]) > 1:
        half = (size + 1) // 2
        first = [sliced(x, axis, range(half)) for x in tiles]
        second = [sliced(x, axis, range(half, 2 * half)) for x in tiles]
        paired = positions(first[0].shape, axis) < size - half if size % 2 else to_tensor(True)
        tiles = [where(paired, *pair) for pair in zip(_combined_where(paired, combiner, first, second), first)]
    return [squeeze(x, axis) for x in tiles]


def _scan_in_steps(tiles: list[tensor], axis: int, combiner: Block, reverse: bool) -> list[tensor]:
    """For a combiner that `scan` cannot hold: Hillis and Steele's scan, whose reach doubles at each step."""
    size, place = tiles[0].shape[axis], positions(tiles[0].shape, axis)
    for distance in (1 << step for step in range((size - 1).bit_length())):
        start, paired = (distance, place < size - distance) if reverse else (-distance, place >= distance)
        earlier = [take(x, axis, range(start, start + size)) for x in tiles]
        tiles = [where(paired, *pair) for pair in zip(_combined_where(paired, combiner, earlier, tiles), tiles)]
    return tiles


def _inputs(input: Any) -> list[tensor]:
    if not sequence(input):
        raise ValueError("there is no tile to combine in an empty tuple")
    return broadcast_together(*map(to_tensor, sequence(input)))


@method
def reduce(input: Any, axis: int | None, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    """Combine a tile, or a tuple of tiles, along `axis` (all axes if None) in any order."""
    inputs = _inputs(input)
    shape = inputs[0].shape
    if unwrap(axis) is None:
        inputs, along, kept = [reshape(value, value.numel) for value in inputs], 0, (1,) * len(shape)
    else:
        along = known_axis(axis, len(shape))
        kept = (*shape[:along], 1, *shape[along + 1 :])
    if can_straighten(combiner := _combiner(combine_fn, inputs)):
        op = tracer().emit("reduce", *(value.handle for value in inputs), regions=[straighten(combiner)], axis=along)
        results = [tensor(result) for result in op.results]
    else:
        results = _reduce_in_steps(inputs, along, combiner)
    results = [reshape(result, kept) if known(keep_dims, "keep_dims") else result for result in results]
    return tuple(results) if isinstance(input, tuple | list) else results[0]


@method
def associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    """The running combination of a tile, or a tuple of tiles, along `axis`."""
    inputs = _inputs(input)
    axis, reverse = known_axis(axis, len(inputs[0].shape)), bool(known(reverse, "reverse"))
    if can_straighten(combiner := _combiner(combine_fn, inputs)):
        handles = [value.handle for value in inputs]
        op = tracer().emit("scan", *handles, regions=[straighten(combiner)], axis=axis, reverse=reverse)
        results = tuple(map(tensor, op.results))
    else:
        results = tuple(_scan_in_steps(inputs, axis, combiner, reverse))
    return results if isinstance(input, tuple | list) else results[0]


def _summed(combine: Callable[[tensor], tensor], input: Any, dtype: Any) -> tensor:
    """Triton's result type for a sum. Narrow floats are added in fp32, so that they are rounded only once."""
    input = to_tensor(input)
    if unwrap(dtype) is None and input.dtype.is_int() and input.dtype.bits < 32:
        dtype = t.integer(32, input.dtype.is_int_signed())
    input = input if unwrap(dtype) is None else cast(input, dtype)
    return cast(combine(widened(input) if input.dtype.is_floating() else input), input.dtype)


@method
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> tensor:
    """The sum along `axis`, or of all elements. Integers narrower than 32 bits are widened, unless `dtype` is given."""
    return _summed(lambda terms: reduce(terms, axis, add, keep_dims), input, dtype)


@method
def cumsum(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    """The running sum along `axis`, each element included in its own."""
    return _summed(lambda terms: associative_scan(terms, axis, add, reverse), without_bf16(input), dtype)


@method
def cumprod(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    """The running product along `axis`, each element included in its own."""
    return associative_scan(without_bf16(input) if unwrap(dtype) is None else cast(input, dtype), axis, mul, reverse)


@method
def xor_sum(input: Any, axis: int | None = None, keep_dims: bool = False) -> tensor:
    """The bitwise exclusive or along `axis`, or of all elements."""
    return reduce(to_tensor(input), axis, operator.xor, keep_dims)


@method
def reduce_or(input: Any, axis: int | None, keep_dims: bool = False) -> tensor:
    """The bitwise or along `axis`, or of all elements if that is None."""
    return reduce(to_tensor(input), axis, operator.or_, keep_dims)


def _extreme(choose: Callable[..., tensor], input: Any, axis: Any, with_index: Any, keep_dims: Any) -> Any:
    values = widened(input)
    best = reduce(values, axis, choose, keep_dims)
    if not known(with_index, "return_indices"):
        return best
    # A second plain reduction is less work for each element than one over pairs, and has one answer in any order.
    if unwrap(axis) is None:
        index, target = reshape(arange(0, values.numel), values.shape), best
    else:
        along = known_axis(axis, len(values.shape))
        index = positions(values.shape, along)
        target = best if keep_dims or not best.shape else expand_dims(best, along)
    found = (values == target) | (target != target) if values.dtype.is_floating() else values == target
    first = reduce(where(found, index, t.int32.get_int_max_value()), axis, minimum, keep_dims)
    return cast(best, without_bf16(input).dtype), first


@method
def max(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The greatest element along `axis` that is not NaN, and with `return_indices` the first place that holds it."""
    return _extreme(maximum, input, axis, return_indices, keep_dims)


@method
def min(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The least element along `axis` that is not NaN, and with `return_indices` the first place that holds it."""
    return _extreme(minimum, input, axis, return_indices, keep_dims)


@method
def argmax(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    """The first index along `axis` that holds the greatest element."""
    return _extreme(maximum, input, axis, True, keep_dims)[1]


@method
def argmin(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    """The first index along `axis` that holds the least element."""
    return _extreme(minimum, input, axis, True, keep_dims)[1]


@method
def softmax(x: Any, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """Softmax along `dim`, by default axis 0. The result has the shape of `x` whatever `keep_dims` says."""
    x, axis = widened(x), 0 if unwrap(dim) is None else dim
    weights = math.exp(x - max(x, axis, keep_dims=True))
    total = sum(weights, axis, keep_dims=True)
    return primitive("div_rn" if known(ieee_rounding, "ieee_rounding") else "div", *promote(weights, total))


@method
def histogram(input: Any, num_bins: int, mask: Any = None) -> tensor:
    """How many elements equal each of 0 ... num_bins - 1. Other values, and masked ones, are not counted."""
    input, (bins,) = to_tensor(input), known_shape(known_int(num_bins, "num_bins"))
    if not input.dtype.is_int():
        raise TypeError(f"histogram counts integers, not {input.dtype}")
    values = cast(input, t.int32)
    if input.dtype.bits > 32:
        values = where(cast(input, t.uint64) < bins, values, -1)
    if unwrap(mask) is not None:
        values = where(stretch(to_tensor(mask), values.shape), values, -1)
    return tensor(tracer().op("histogram", reshape(values, values.numel).handle, bins=bins))
