"""The batched matrix product behind `matmul` and `linear`, with its bias and epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, no_type_check

from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .configurations import dot_precision, for_product, machine_of
from .tiles import NARROW_LIMIT, dense, index, load_tile, store_tile, strided

_BAND = 8  # programs walk down this many tile rows before they move right, and so share operands in the cache


@jit
def _matrix(batch, z):
    return batch[0] + z * batch[1], batch[2], batch[3]


@jit
def _for_arithmetic(x):
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype != tl.float64 else x


@jit
@no_type_check
def product(
    a, b, out, bias, extras, M, N, K, EPILOGUE: tl.constexpr, PICK: tl.constexpr, PRECISION: tl.constexpr,
    WIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    tile_rows, tile_columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    z = (tl.program_id(0) // (tile_rows * tile_columns)).to(tl.int64)
    tile = tl.program_id(0) % (tile_rows * tile_columns)
    top, in_band = tile // (_BAND * tile_columns) * _BAND, tile % (_BAND * tile_columns)
    height = tl.minimum(tile_rows - top, _BAND)
    m = index(top + in_band % height, WIDE) * BM + tl.arange(0, BM)
    n = index(in_band // height, WIDE) * BN + tl.arange(0, BN)

    operand: tl.constexpr = a[0].dtype.element_ty
    acc = tl.zeros((BM, BN), tl.int32 if operand == tl.int8 else tl.float64 if operand == tl.float64 else tl.float32)
    left, right = _matrix(a, z), _matrix(b, z)
    for start in range(0, index(K, WIDE), BK):
        k = start + tl.arange(0, BK)
        # Not as the dot's own accumulator, which for fp8 has only 14 bits on some GPUs.
        acc += tl.dot(load_tile(left, m, k, M, K), load_tile(right, k, n, K, N), None, PRECISION, out_dtype=acc.dtype)

    if bias is not None:
        acc += tl.load(bias + n, mask=n < N, other=0).to(acc.dtype)[None, :]
    if EPILOGUE is not None:
        tiles = [_for_arithmetic(load_tile(_matrix(x, z), m, n, M, N)) if isinstance(x, tuple) else x for x in extras]
        acc = EPILOGUE(acc, *tiles) if PICK is None else EPILOGUE(tiles[0], acc, *tiles[1:])[PICK]
    store_tile(_matrix(out, z), acc, m, n, M, N)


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
    product[(batch * cdiv(m, tiling.rows) * cdiv(n, tiling.columns),)](
        left, right, result, dense(bias), extras, m, n, k, EPILOGUE=epilogue, PICK=pick,
        PRECISION=dot_precision(a.dtype), WIDE=reach > NARROW_LIMIT, BM=tiling.rows, BN=tiling.columns, BK=tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
