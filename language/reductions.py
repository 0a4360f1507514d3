"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..compiler.ir import Block, Value
from ..compiler.ir import types as t
from ..compiler.ir.combiners import straighten
from .operators import add, maximum, minimum
from .promotion import broadcast_together, cast, to_tensor
from .tiles import reshape
from .tracing import tracer
from .values import known, known_axis, method, tensor, unwrap


def _combiner(combine: Callable[..., Any], inputs: list[tensor]) -> Block:
    dtypes = [value.dtype for value in inputs]

    def build(*args: Value) -> list[Value]:
        returned = combine(*map(tensor, args))
        results = [to_tensor(value) for value in (returned if isinstance(returned, tuple | list) else [returned])]
        if [result.type for result in results] != dtypes:
            raise TypeError(f"the combining function must return {dtypes}, not {[result.type for result in results]}")
        return [result.handle for result in results]

    return straighten(tracer().region(dtypes * 2, build))


def _inputs(input: Any) -> list[tensor]:
    return broadcast_together(*map(to_tensor, input if isinstance(input, tuple | list) else [input]))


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
    handles = [value.handle for value in inputs]
    op = tracer().emit("reduce", *handles, regions=[_combiner(combine_fn, inputs)], axis=along)
    results = [reshape(tensor(r), kept) if known(keep_dims, "keep_dims") else tensor(r) for r in op.results]
    return tuple(results) if isinstance(input, tuple | list) else results[0]


@method
def associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    """The running combination of a tile, or a tuple of tiles, along `axis`."""
    inputs = _inputs(input)
    attrs = {"axis": known_axis(axis, len(inputs[0].shape)), "reverse": bool(known(reverse, "reverse"))}
    op = tracer().emit("scan", *(value.handle for value in inputs), regions=[_combiner(combine_fn, inputs)], **attrs)
    results = tuple(map(tensor, op.results))
    return results if isinstance(input, tuple | list) else results[0]


def _summand(input: Any, dtype: Any) -> tensor:
    input = to_tensor(input)
    if unwrap(dtype) is None and input.dtype.is_int() and input.dtype.bits < 32:
        dtype = t.integer(32, input.dtype.is_int_signed())
    return input if unwrap(dtype) is None else cast(input, dtype)


@method
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> tensor:
    return reduce(_summand(input, dtype), axis, add, keep_dims)


@method
def cumsum(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    input = to_tensor(input)
    return associative_scan(
        _summand(cast(input, t.float32) if input.dtype.is_bf16() else input, dtype), axis, add, reverse
    )


def _widened(input: Any) -> tensor:
    input = to_tensor(input)
    return input if input.dtype.bits >= 32 else cast(input, t.float32 if input.dtype.is_floating() else t.int32)


@method
def max(input: Any, axis: int | None = None, *, keep_dims: bool = False) -> tensor:
    return reduce(_widened(input), axis, maximum, keep_dims)


@method
def min(input: Any, axis: int | None = None, *, keep_dims: bool = False) -> tensor:
    return reduce(_widened(input), axis, minimum, keep_dims)
