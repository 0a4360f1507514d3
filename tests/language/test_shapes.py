"""Moving a tile's elements about, against PyTorch and NumPy. Sizes that are not powers of two are among the cases."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def numbered(shape, dtype=torch.int32):
    return torch.randperm(math.prod(shape)).reshape(shape).to(dtype)


@tw.jit
def rearranged(x, y):
    even, odd = tl.split(tl.join(x, y) + 1)
    moved = (x.T, tl.trans(x) + y.T, x.ravel(), x.reshape(x.shape[1], x.shape[0]), tl.flip(x), x.flip(0))
    return moved + (tl.join(x, y), even, odd, tl.interleave(x, y), tl.cat(x, y), tl.cat(x, y, dim=1))


@pytest.mark.parametrize(
    "shape, dtype, num_warps",
    [
        ((1, 1), torch.int32, 4),
        ((2, 4), torch.int64, 1),
        ((16, 32), torch.float16, 4),
        ((64, 32), torch.int8, 8),
        ((3, 5), torch.float32, 2),
        ((24, 16), torch.int16, 4),
    ],
    ids=str,
)
def test_matrices(check, shape, dtype, num_warps):
    x, y = numbered(shape, dtype), numbered(shape, dtype)
    moved = [x.T, x.T + y.T, x.ravel(), x.reshape(shape[::-1]), x.flip(1), x.flip(0)]
    pairs = torch.stack([x, y], -1)
    joined = [pairs, x + 1, y + 1, pairs.flatten(1), torch.cat([x, y]), torch.cat([x, y], 1)]
    check(rearranged, [x, y], moved + joined, num_warps=num_warps)


@tw.jit
def permuted(x):
    orders = (tl.permute(x, 2, 0, 1), x.permute((1, 2, 0)), tl.trans(x), tl.flip(x, 1), x.trans(1, 0, 2) > 9)
    spread = tl.broadcast_to(tl.expand_dims(x, 1), x.shape[0], 2, x.shape[1], x.shape[2])
    return orders + (x.view(x.shape[0] * x.shape[1], x.shape[2]), spread)


@pytest.mark.parametrize("shape", [(2, 1, 4), (4, 8, 32), (3, 6, 5)], ids=str)
def test_three_axes(check, shape):
    x = numbered(shape)
    orders = [x.permute(2, 0, 1), x.permute(1, 2, 0), x.mT, x.flip(1), x.permute(1, 0, 2) > 9]
    check(permuted, [x], [*orders, x.flatten(0, 1), x[:, None].expand(-1, 2, -1, -1)])


@tw.jit
def scalars_and_tiles(x, one, short, long):
    first, second = tl.split(tl.join(x, x + 1))
    filled = (tl.full((2, 4), x, tl.float16), tl.zeros_like(one), tl.full([], 7, tl.int8), tl.arange(-3, 5))
    return filled + (one.item() + x, x[None], x[None, None] + one, first, second, tl.cat(short, long))


def test_scalars_become_tiles_and_back(check):
    x, one, short, long = torch.tensor(5), torch.tensor([[8]]), torch.arange(2), torch.arange(16) * 3
    filled = [torch.full((2, 4), 5).half(), 0 * one, torch.tensor(7).char(), torch.arange(-3, 5).int()]
    expected = [*filled, x + 8, x[None], one + 5, x, x + 1, torch.cat([short, long])]
    check(scalars_and_tiles, [x, one, short, long], expected)


def subscripts(x):
    indices = (x[0], x[-1], x[:, 3], x[2, 5], x[..., 1], x[1, None], x[None, :, 0])
    halves = (x[:, 16:32], x[:, :8], x[2:4, 8:16], x[:, ::2], x[:, 1::4], x[::-1])
    return indices + halves + (x[1:4], x[:, 3:22], x[:, 20:2:-3], x[-2:, -5:], x[:, :999])


@pytest.mark.parametrize("shape", [(8, 32), (6, 40)], ids=str)
def test_constant_indices_and_slices(check, shape):
    x = numbered(shape).numpy()
    check(tw.jit(subscripts), [x], [np.array(part) for part in subscripts(x)])


@tw.jit
def gathered(source, rows, columns):
    return tl.gather(source, rows, 0), source.gather(columns, axis=-1), tl.gather(source[0], columns[0], 0)


@pytest.mark.parametrize(
    "shape, count, dtype, num_warps",
    [
        ((1, 2), 1, torch.float32, 4),
        ((4, 16), 64, torch.float64, 1),
        ((32, 64), 8, torch.bfloat16, 4),
        ((8, 8), 8, torch.bool, 2),
        ((5, 12), 7, torch.int8, 4),
    ],
    ids=str,
)
def test_gather(check, shape, count, dtype, num_warps):
    source = (numbered(shape) % (2 if dtype is torch.bool else 127)).to(dtype)
    rows, columns = torch.randint(shape[0], (count, shape[1])), torch.randint(shape[1], (shape[0], count))
    expected = [source.gather(0, rows), source.gather(1, columns), source[0][columns[0]]]
    check(gathered, [source, rows, columns.short()], expected, num_warps=num_warps)


@tw.jit
def swizzled():
    return tl.swizzle2d(tl.arange(0, 5)[:, None], tl.arange(0, 4)[None, :], 5, 4, 2)


def test_swizzle2d_walks_bands_of_rows_column_by_column(check):
    order = [(i, j) for band in (0, 2, 4) for j in range(4) for i in range(band, min(band + 2, 5))]
    check(swizzled, [], torch.tensor(order, dtype=torch.int32).T.reshape(2, 5, 4))
