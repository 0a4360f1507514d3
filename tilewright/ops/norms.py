"""`layer_norm`, and `rms_norm`, which is the same without centring or a bias: shapes, launches and gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import cdiv
from .arguments import (
    FLOATS,
    FLOATS_TO_32_BITS,
    accumulator_dtype,
    check_dtypes,
    check_numbers,
    check_tensors,
    result_dtype,
)
from .columns import sum_columns_into
from .configurations import for_rows, machine_of
from .norm_kernels import norm_backward, norm_forward, norm_row_sums
from .registration import primitive, public, save_with_statistics
from .replay import launch
from .tiles import as_rows, dense


def _allocate_gradients(upstream: Tensor, x: Tensor, weight: Any, bias: Any, *_: Any) -> tuple[Tensor, ...]:
    return tuple([x.new_empty(0) if like is None else like.new_empty(like.shape) for like in (x, weight, bias)])


@primitive(
    "_norm_backward(Tensor upstream, Tensor x, Tensor? weight, Tensor? bias, Tensor statistics, SymInt n, bool centre)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
def _gradients(
    outputs: Any, upstream: Tensor, x: Tensor, weight: Any, bias: Any, statistics: Tensor, n: int, centre: bool
) -> None:
    machine, height, sums = machine_of(x), statistics.shape[1], None
    tiling = for_rows(machine, n, 2)
    tiles, strips = cdiv(height, tiling.rows), cdiv(n, tiling.columns)
    given = (as_rows(upstream, n), as_rows(x, n), dense(weight), statistics)
    constants = (centre, tiling.rows, tiling.columns)
    if strips > 1:
        sums = statistics.new_empty(2, height)
        launch(norm_row_sums, (tiles,), *given, sums, height, n, *constants, num_warps=tiling.warps)
    parts = min(tiles, cdiv(6 * machine.processors, max(strips, 1)))
    shares = [None if parameter is None else statistics.new_empty(parts, n) for parameter in (weight, bias)]
    launch(
        norm_backward,
        (parts * strips,),
        *given,
        sums,
        (outputs[0], n, 1),
        *shares,
        height,
        n,
        parts,
        *constants,
        num_warps=tiling.warps,
    )
    for out, share in zip(outputs[1:], shares):
        if share is not None:
            sum_columns_into(out, share)


def _allocate(x: Tensor, weight: Any, bias: Any, axes: int, eps: float, centre: bool, dtype: torch.dtype) -> Any:
    statistics = x.new_empty(2 if centre else 1, math.prod(x.shape[:-axes]), dtype=accumulator_dtype(x.dtype))
    return x.new_empty(x.shape, dtype=dtype), statistics


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, bias, ctx.axes, _, ctx.centre, _ = inputs
    save_with_statistics(ctx, output[1], x, weight, bias)


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if upstream is None:
        return (None,) * 7
    statistics, x, weight, bias = ctx.saved_tensors
    gradients = _gradients(upstream, x, weight, bias, statistics, math.prod(x.shape[-ctx.axes :]), ctx.centre)
    wanted = [found if is_needed else None for found, is_needed in zip(gradients, ctx.needs_input_grad)]
    return *wanted, None, None, None, None


@primitive(
    "_norm(Tensor x, Tensor? weight, Tensor? bias, int axes, float eps, bool centre, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    _allocate,
    _save,
    _backward,
)
def _norm(outputs: Any, x: Tensor, weight: Any, bias: Any, axes: int, eps: float, centre: bool, _: Any) -> None:
    (out, statistics), n = outputs, math.prod(x.shape[-axes:])
    tiling, height = for_rows(machine_of(x), n), statistics.shape[1]
    launch(
        norm_forward, (cdiv(height, tiling.rows),),
        as_rows(x, n), dense(weight), dense(bias), (out, n, 1), statistics, height, n, eps, CENTRE=centre,
        WHOLE=n <= tiling.columns, ROWS=tiling.rows, BN=tiling.columns, num_warps=tiling.warps,
    )  # fmt: skip


def _normalise(operator: str, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float | None) -> Tensor:
    check_tensors(operator, input=input, weight=weight, bias=bias, optional=("weight", "bias"))
    check_numbers(operator, eps=eps)
    check_dtypes(operator, FLOATS, input=input)
    allowed = (torch.float64,) if input.dtype == torch.float64 else FLOATS_TO_32_BITS
    check_dtypes(operator, allowed, weight=weight, bias=bias)
    if isinstance(shape, Tensor) and (shape.numel() != 1 or shape.is_floating_point()):
        raise TypeError(f"{operator}: normalized_shape must be sizes, not a tensor; the weight comes after it")
    shape = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ValueError(f"{operator}: normalized_shape {shape} is not the end of input's shape {tuple(input.shape)}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and tuple(parameter.shape) != shape:
            raise ValueError(f"{operator}: {name} has shape {tuple(parameter.shape)}, not normalized_shape {shape}")
    eps = torch.finfo(accumulator_dtype(input.dtype)).eps if eps is None else eps
    return _norm(input, weight, bias, len(shape), eps, operator == "layer_norm", result_dtype(operator, input))[0]


@public(
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-5)"
    " -> Tensor"
)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    return _normalise("layer_norm", input, normalized_shape, weight, bias, eps)


@public("rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    return _normalise("rms_norm", input, normalized_shape, weight, None, eps)
