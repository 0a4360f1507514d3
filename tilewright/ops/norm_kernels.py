"""Layer norm and RMS norm, forward and backward. Without CENTRE a row keeps its mean, which is RMS norm.

`statistics` holds each row's scale and then, with CENTRE, each row's mean.
"""

from __future__ import annotations

from typing import no_type_check

from .. import language as tl
from ..runtime.jit import jit
from .tiles import load_tile, load_vector, rows_of, store_tile, widened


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
