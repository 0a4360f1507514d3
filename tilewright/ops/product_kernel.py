"""The batched matrix product behind `matmul` and `linear`, with its bias and epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, no_type_check

from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import accumulator_dtype
from .configurations import dot_precision, for_product, machine_of
from .replay import launch
from .tiles import NARROW_LIMIT, dense, index, load_tile, store_tile, strided

_BAND = 8  # programs walk down this many tile rows before they move right, and so share operands in the cache
_ADDED_TILE = 4, 128  # small, so that a result with few tiles still has a program for each processor


@jit
def _matrix(batch, z):
    return batch[0] + z * batch[1], batch[2], batch[3]


@jit
def _for_arithmetic(x):
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype != tl.float64 else x


@jit
def _transposed(matrix):
    return matrix[0], matrix[2], matrix[1]


@jit
@no_type_check
def _place(M, N, WIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """This program's matrix in the batch, and its rows and columns there."""
    tile_rows, tile_columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    z = (tl.program_id(0) // (tile_rows * tile_columns)).to(tl.int64)
    tile = tl.program_id(0) % (tile_rows * tile_columns)
    top, in_band = tile // (_BAND * tile_columns) * _BAND, tile % (_BAND * tile_columns)
    height = tl.minimum(tile_rows - top, _BAND)
    m = index(top + in_band % height, WIDE) * BM + tl.arange(0, BM)
    return z, m, index(in_band // height, WIDE) * BN + tl.arange(0, BN)


@jit
@no_type_check
def _finish(acc, out, bias, extras, z, m, n, M, N, EPILOGUE: tl.constexpr, PICK: tl.constexpr):
    if bias is not None:
        acc += tl.load(bias + n, mask=n < N, other=0).to(acc.dtype)[None, :]
    if EPILOGUE is not None:
        tiles = [_for_arithmetic(load_tile(_matrix(x, z), m, n, M, N)) if isinstance(x, tuple) else x for x in extras]
        acc = EPILOGUE(acc, *tiles) if PICK is None else EPILOGUE(tiles[0], acc, *tiles[1:])[PICK]
    store_tile(_matrix(out, z), acc, m, n, M, N)


@jit
@no_type_check
def product(
    a, b, out, bias, extras, M, N, K, share, EPILOGUE: tl.constexpr, PICK: tl.constexpr, PRECISION: tl.constexpr,
    WIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SWAPPED: tl.constexpr,
):  # fmt: skip
    """With a `share` of K, the grid's second axis counts the parts of K, and `out` gets a matrix for each.

    SWAPPED computes the transpose, for matrix instructions that need many rows and take few columns.
    """
    z, m, n = _place(M, N, WIDE, BM, BN)
    operand: tl.constexpr = a[0].dtype.element_ty
    wide: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float64 if operand == tl.float64 else tl.float32
    left, right, i, j, height, width = _matrix(a, z), _matrix(b, z), m, n, M, N
    if SWAPPED:
        left, right, i, j, height, width = _transposed(right), _transposed(left), n, m, N, M
    first, end = 0, index(K, WIDE)
    if share is not None:
        first = index(tl.program_id(1), WIDE) * share
        end, z = tl.minimum(first + share, end), z * tl.num_programs(1) + tl.program_id(1)
    acc = tl.zeros((i.shape[0], j.shape[0]), wide)
    for start in range(first, end, BK):
        k = start + tl.arange(0, BK)
        tiles = load_tile(left, i, k, height, K), load_tile(right, k, j, K, width)
        # Not as the dot's own accumulator, which for fp8 has only 14 bits on some GPUs.
        acc += tl.dot(*tiles, None, PRECISION, out_dtype=wide)
    _finish(tl.trans(acc) if SWAPPED else acc, out, bias, extras, z, m, n, M, N, EPILOGUE, PICK)


@jit
@no_type_check
def add_parts(
    parts, out, bias, extras, M, N, PARTS: tl.constexpr, EPILOGUE: tl.constexpr, PICK: tl.constexpr,
    WIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Finishes a product whose K was split. The order of the sum is fixed, so the result is too."""
    z, m, n = _place(M, N, WIDE, BM, BN)
    acc = load_tile(_matrix(parts, z * PARTS), m, n, M, N)
    for part in tl.static_range(1, PARTS):
        acc += load_tile(_matrix(parts, z * PARTS + part), m, n, M, N)
    _finish(acc, out, bias, extras, z, m, n, M, N, EPILOGUE, PICK)


def _as_batch(x: Tensor, height: int, width: int, batched: bool) -> tuple[Any, ...]:
    """The pointer and three strides. Unless `batched`, all axes but the last count as rows."""
    if batched:
        return strided(x)
    if x.ndim != 2:
        if x.is_contiguous():
            return x, 0, width, 1
        x = x.reshape(height, width)
    return x, 0, *x.stride()


def multiply_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    epilogue: Any = None,
    extras: Sequence[Any] = (),
    pick: int | None = None,
) -> None:
    """Either all are batches of matrices, or `b` is one matrix.

    With `pick`, the epilogue is a gradient, and that one of its results is kept.
    """
    if not (size := out.numel()):
        return
    *outer, k, n = b.shape
    batched, batch = bool(outer), outer[0] if outer else 1
    m = size // (batch * n)
    left, right = _as_batch(a, m, k, batched), _as_batch(b, k, n, batched)
    result = (out, m * n if batched else 0, n, 1)
    extras = tuple([_as_batch(x, m, n, batched) if isinstance(x, Tensor) else x for x in extras])
    reach = max(m * n, m * left[2] + k * left[3], k * right[2] + n * right[3], k)
    for x in extras:
        if type(x) is tuple:
            reach = max(reach, m * x[2] + n * x[3])
    tiling = for_product(machine_of(a), batch, m, n, k, a.element_size(), a.is_floating_point() and a.itemsize == 1)
    wide, tiles = reach > NARROW_LIMIT, batch * cdiv(m, tiling.rows) * cdiv(n, tiling.columns)
    settings = dict(PRECISION=dot_precision(a.dtype), WIDE=wide, BM=tiling.rows, BN=tiling.columns, BK=tiling.depth)
    settings.update(SWAPPED=tiling.is_swapped, num_warps=tiling.warps, num_stages=tiling.stages)
    if tiling.parts == 1:
        launch(product, (tiles,), left, right, result, dense(bias), extras, m, n, k, None, epilogue, pick, **settings)
        return
    share = tiling.depth * cdiv(k, tiling.depth * tiling.parts)
    count = cdiv(k, share)
    parts = (out.new_empty(batch * count, m, n, dtype=accumulator_dtype(a.dtype)), m * n, n, 1)
    launch(product, (tiles, count), left, right, parts, None, (), m, n, k, share, None, None, **settings)
    rows, columns = _ADDED_TILE
    grid = (batch * cdiv(m, rows) * cdiv(n, columns),)
    launch(add_parts, grid, parts, result, dense(bias), extras, m, n, count, epilogue, pick, wide, rows, columns)
