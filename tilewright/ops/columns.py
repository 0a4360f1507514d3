"""Sums down the columns of a matrix, for the gradients of biases and of norms' weights."""

from __future__ import annotations

from typing import Any, no_type_check

import torch
from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import accumulator_dtype
from .configurations import machine_of
from .registration import primitive
from .replay import launch
from .tiles import load_tile, rows_of, strided, widened

_ROWS, _COLUMNS = 64, 64


@jit
@no_type_check
def column_sums(x, out, height, width, parts, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    part = tl.program_id(1).to(tl.int64)
    j = rows_of(tl.program_id(0), COLUMNS)
    total = widened(tl.zeros((ROWS, COLUMNS), x[0].dtype.element_ty))
    for start in range(part * ROWS, height, parts * ROWS):
        total += widened(load_tile(x, start + tl.arange(0, ROWS), j, height, width))
    tl.store(out + part * width + j, tl.sum(total, 0), mask=j < width)


def sum_columns_into(out: Tensor, x: Tensor) -> None:
    """A tall matrix takes two passes, to use every processor without atomics, whose order would vary."""
    height, width = x.shape
    strips = cdiv(width, _COLUMNS)
    parts = min(height // (16 * _ROWS), 8 * machine_of(x).processors // max(strips, 1))
    if parts > 1:
        partial = x.new_empty(parts, width, dtype=accumulator_dtype(x.dtype))
        launch(column_sums, (strips, parts), strided(x), partial, height, width, parts, _ROWS, _COLUMNS)
        x, height = partial, parts
    launch(column_sums, (strips,), strided(x), out, height, width, 1, _ROWS, _COLUMNS)


def _allocate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[1], dtype=dtype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
    return upstream.expand(ctx.shape), None


@primitive("_sum_columns(Tensor x, ScalarType dtype) -> Tensor", _allocate, _save, _backward)
def sum_columns(out: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    sum_columns_into(out, x)
