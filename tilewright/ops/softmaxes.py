"""`softmax` along any axis."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any, no_type_check

import torch
from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import FLOATS, FLOATS_TO_32_BITS, check_dtypes, check_tensors, result_dtype
from .configurations import for_rows, machine_of
from .registration import primitive, public
from .replay import launch
from .tiles import index, is_wide, load_tile, rows_of, store_tile, strided, widened


@jit
def load_logits(matrix, i, j, height, width):
    return widened(load_tile(matrix, i, j, height, width, other=-float("inf")))


@jit
def finite_or_zero(peak):
    """What to subtract from logits. While all are -inf, subtracting their maximum would give NaN."""
    return tl.where(peak == -float("inf"), 0, peak)


@jit
def absorb(peak, total, logits):
    """Adds a chunk to each row's running maximum, and to its sum of exp(logit - maximum)."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    shift = finite_or_zero(higher)
    return higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)


@jit
def _place(tensors, height, ROWS: tl.constexpr):
    """This program's matrix in each batch, and its rows there."""
    tiles = tl.cdiv(height, ROWS)
    z = (tl.program_id(0) // tiles).to(tl.int64)
    return [(x[0] + z * x[1], x[2], x[3]) for x in tensors], rows_of(tl.program_id(0) % tiles, ROWS)


@jit
@no_type_check
def softmax_forward(tensors, height, n, WIDE: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr):
    (x, out), i = _place(tensors, height, ROWS)
    j = index(tl.arange(0, BN), WIDE)
    if WHOLE:
        logits = load_logits(x, i, j, height, n)
        weights = tl.exp(logits - tl.max(logits, 1)[:, None])
        store_tile(out, weights * (1 / tl.sum(weights, 1))[:, None], i, j, height, n)
    else:
        total = widened(tl.zeros((ROWS,), x[0].dtype.element_ty))
        peak = total - float("inf")
        for start in range(0, n, BN):
            peak, total = absorb(peak, total, load_logits(x, i, start + j, height, n))
        for start in range(0, n, BN):
            weights = tl.exp(load_logits(x, i, start + j, height, n) - peak[:, None])
            store_tile(out, weights * (1 / total)[:, None], i, start + j, height, n)


@jit
@no_type_check
def softmax_backward(tensors, height, n, WIDE: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr):
    (upstream, result, out), i = _place(tensors, height, ROWS)
    j = index(tl.arange(0, BN), WIDE)
    if WHOLE:
        dy, y = widened(load_tile(upstream, i, j, height, n)), widened(load_tile(result, i, j, height, n))
        store_tile(out, y * (dy - tl.sum(y * dy, 1)[:, None]), i, j, height, n)
    else:
        terms = widened(tl.zeros((ROWS, BN), result[0].dtype.element_ty))
        for start in range(0, n, BN):
            dy = widened(load_tile(upstream, i, start + j, height, n))
            terms += dy * widened(load_tile(result, i, start + j, height, n))
        mean = tl.sum(terms, 1)[:, None]
        for start in range(0, n, BN):
            dy = widened(load_tile(upstream, i, start + j, height, n))
            store_tile(out, widened(load_tile(result, i, start + j, height, n)) * (dy - mean), i, start + j, height, n)


def _launch(kernel: Any, dim: int, *tensors: Tensor) -> None:
    """Sees each tensor as a batch of matrices whose rows lie along `dim`."""
    shape = tensors[0].shape or (1,)
    outer, n, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    if not outer * n * inner:
        return
    views = [x.reshape(1, outer, n) if inner == 1 else x.reshape(outer, n, inner).mT for x in tensors]
    batch, height, _ = views[0].shape
    tiling = for_rows(machine_of(tensors[0]), n, len(tensors) - 1)
    rows, columns = tiling.rows, tiling.columns
    if inner >= 16 > rows:  # memory runs across the rows, so a program needs several
        rows, columns = 16, min(columns, 256)
    launch(
        kernel,
        (batch * cdiv(height, rows),),
        tuple(map(strided, views)),
        height,
        n,
        is_wide(*views),
        n <= columns,
        rows,
        columns,
        num_warps=tiling.warps,
    )


def _allocate(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=rest[-1])


@primitive("_softmax_backward(Tensor upstream, Tensor result, int dim, ScalarType dtype) -> Tensor", _allocate)
def _gradient(out: Tensor, upstream: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> None:
    _launch(softmax_backward, dim, upstream, result, out)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dim, ctx.dtype = inputs[1], inputs[0].dtype


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    return _gradient(upstream, *ctx.saved_tensors, ctx.dim, ctx.dtype), None, None


@primitive("_softmax(Tensor x, int dim, ScalarType dtype) -> Tensor", _allocate, _save, _backward)
def _softmax(out: Tensor, x: Tensor, dim: int, dtype: torch.dtype) -> None:
    _launch(softmax_forward, dim, x, out)


@public("softmax(Tensor input, int? dim=None, int _stacklevel=3, ScalarType? dtype=None) -> Tensor")
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    check_tensors("softmax", input=input)
    kernel_widens = dtype == torch.float32 and input.dtype in FLOATS_TO_32_BITS
    if dtype is not None and not kernel_widens:
        input = input.to(dtype)
    check_dtypes("softmax", FLOATS, input=input)
    rank = max(input.ndim, 1)
    if dim is None:
        dim = torch.nn.functional._get_softmax_dim("softmax", input.ndim, _stacklevel)  # type: ignore[attr-defined]
    if not isinstance(dim, (int, Integral)):
        raise TypeError(f"softmax: dim must be an int, not {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise IndexError(f"softmax: dim {dim} is out of range for input of shape {tuple(input.shape)}")
    return _softmax(input, int(dim) % rank, dtype or result_dtype("softmax.int", input))
