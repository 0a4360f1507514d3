"""`layer_norm`, and `rms_norm`, which is the same without centring or a bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, no_type_check

import torch
from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import FLOATS, accumulator_dtype, check_dtypes, check_tensors, result_dtype
from .columns import sum_columns_into
from .configurations import for_rows, machine_of
from .registration import primitive, public
from .tiles import as_rows, load_tile, load_vector, rows_of, store_tile, widened


@jit
def _centred(x, mean, i, j, height, n):
    tile = widened(load_tile(x, i, j, height, n))
    return tile if mean is None else tl.where(j[None, :] < n, tile - mean[:, None], 0)


@jit
def _scaled(tile, weight, j, n):
    return tile if weight is None else tile * load_vector(weight, j, n).to(tile.dtype)[None, :]


@jit
def _finish(out, normalised, weight, bias, i, j, height, n):
    result = _scaled(normalised, weight, j, n)
    store_tile(out, result if bias is None else result + load_vector(bias, j, n)[None, :], i, j, height, n)


@jit
@no_type_check
def norm_forward(
    x, weight, bias, out, statistics, height, n, eps: tl.float64, CENTRE: tl.constexpr, WHOLE: tl.constexpr,
    ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    i, j = rows_of(tl.program_id(0), ROWS), tl.arange(0, BN)
    dtype: tl.constexpr = statistics.dtype.element_ty
    mean = None
    if WHOLE:
        tile = widened(load_tile(x, i, j, height, n))
        if CENTRE:
            mean = tl.sum(tile, 1) / n
            tile = tl.where(j[None, :] < n, tile - mean[:, None], 0)
        scale = tl.rsqrt(tl.sum(tile * tile, 1) / n + eps.to(dtype))
        _finish(out, tile * scale[:, None], weight, bias, i, j, height, n)
    else:
        if CENTRE:
            sums = tl.zeros((ROWS, BN), dtype)
            for start in range(0, n, BN):
                sums += widened(load_tile(x, i, start + j, height, n))
            mean = tl.sum(sums, 1) / n
        squares = tl.zeros((ROWS, BN), dtype)
        for start in range(0, n, BN):
            tile = _centred(x, mean, i, start + j, height, n)
            squares += tile * tile
        scale = tl.rsqrt(tl.sum(squares, 1) / n + eps.to(dtype))
        for start in range(0, n, BN):
            tile = _centred(x, mean, i, start + j, height, n)
            _finish(out, tile * scale[:, None], weight, bias, i, start + j, height, n)
    tl.store(statistics + i, scale, mask=i < height)
    if CENTRE:
        tl.store(statistics + height + i, mean, mask=i < height)


@jit
def _normalised(x, statistics, i, j, height, n, CENTRE: tl.constexpr):
    scale = load_vector(statistics, i, height)[:, None]
    mean = load_vector(statistics + height, i, height) if CENTRE else None
    return _centred(x, mean, i, j, height, n) * scale, scale


@jit
@no_type_check
def norm_row_sums(
    upstream, x, weight, statistics, sums, height, n, CENTRE: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr
):
    """What `norm_backward` must know of a row that it does not hold whole."""
    i = rows_of(tl.program_id(0), ROWS)
    along = plain = tl.zeros((ROWS, BN), sums.dtype.element_ty)
    for start in range(0, n, BN):
        j = start + tl.arange(0, BN)
        weighted = _scaled(widened(load_tile(upstream, i, j, height, n)), weight, j, n)
        along += weighted * _normalised(x, statistics, i, j, height, n, CENTRE)[0]
        plain += weighted
    tl.store(sums + i, tl.sum(along, 1), mask=i < height)
    tl.store(sums + height + i, tl.sum(plain, 1), mask=i < height)


@jit
@no_type_check
def norm_backward(
    upstream, x, weight, statistics, sums, out, d_weight, d_bias, height, n, parts, CENTRE: tl.constexpr,
    ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """A program takes every `parts`-th tile of a strip, and keeps its share of the parameters' gradients at hand."""
    part = (tl.program_id(0) % parts).to(tl.int64)
    j = (0 if sums is None else rows_of(tl.program_id(0) // parts, 1) * BN) + tl.arange(0, BN)
    for_weight = for_bias = tl.zeros((ROWS, BN), statistics.dtype.element_ty)
    for start in range(part * ROWS, height, parts * ROWS):
        i = start + tl.arange(0, ROWS)
        dy = widened(load_tile(upstream, i, j, height, n))
        normalised, scale = _normalised(x, statistics, i, j, height, n, CENTRE)
        weighted = _scaled(dy, weight, j, n)
        along = tl.sum(weighted * normalised, 1) if sums is None else load_vector(sums, i, height)
        dx = weighted - normalised * (along / n)[:, None]
        if CENTRE:
            dx -= ((tl.sum(weighted, 1) if sums is None else load_vector(sums + height, i, height)) / n)[:, None]
        store_tile(out, dx * scale, i, j, height, n)
        if d_weight is not None:
            for_weight += dy * normalised
        if d_bias is not None:
            for_bias += dy
    if d_weight is not None:
        tl.store(d_weight + part * n + j, tl.sum(for_weight, 0), mask=j < n)
    if d_bias is not None:
        tl.store(d_bias + part * n + j, tl.sum(for_bias, 0), mask=j < n)


def _dense(vector: Tensor | None) -> Tensor | None:
    return vector if vector is None else vector.contiguous()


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
    given = (as_rows(upstream, n), as_rows(x, n), _dense(weight), statistics)
    constants = (centre, tiling.rows, tiling.columns)
    if strips > 1:
        sums = statistics.new_empty(2, height)
        norm_row_sums[(tiles,)](*given, sums, height, n, *constants, num_warps=tiling.warps)
    parts = min(tiles, cdiv(6 * machine.processors, max(strips, 1)))
    shares = [None if parameter is None else statistics.new_empty(parts, n) for parameter in (weight, bias)]
    norm_backward[(parts * strips,)](
        *given, sums, (outputs[0], n, 1), *shares, height, n, parts, *constants, num_warps=tiling.warps
    )
    for out, share in zip(outputs[1:], shares):
        if share is not None:
            sum_columns_into(out, share)


def _allocate(x: Tensor, weight: Any, bias: Any, axes: int, eps: float, centre: bool, dtype: torch.dtype) -> Any:
    statistics = x.new_empty(1 + centre, math.prod(x.shape[:-axes]), dtype=accumulator_dtype(x.dtype))
    return x.new_empty(x.shape, dtype=dtype), statistics


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, bias, ctx.axes, _, ctx.centre, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, bias, output[1])


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if upstream is None:
        return (None,) * 7
    saved = ctx.saved_tensors
    gradients = _gradients(upstream, *saved, math.prod(saved[0].shape[-ctx.axes :]), ctx.centre)
    return *[found if wanted else None for found, wanted in zip(gradients, ctx.needs_input_grad)], *[None] * 4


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
    norm_forward[(cdiv(height, tiling.rows),)](
        *(as_rows(x, n), _dense(weight), _dense(bias), (out, n, 1), statistics, height, n, eps),
        *(centre, n <= tiling.columns, tiling.rows, tiling.columns),
        num_warps=tiling.warps,
    )


def _normalise(operator: str, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float | None) -> Tensor:
    check_tensors(operator, input=input, weight=weight, bias=bias)
    check_dtypes(operator, FLOATS, input=input)
    allowed = FLOATS[3:] if input.dtype == torch.float64 else FLOATS[:3]
    check_dtypes(operator, allowed, weight=weight, bias=bias)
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
