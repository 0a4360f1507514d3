"""Reductions, scans, histograms and sorting, against PyTorch. Small integers keep sums exact in any order."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

INF, NAN = float("inf"), float("nan")
CASES = [
    ((1,), torch.float32, 4),
    ((8,), torch.int64, 1),
    ((2048,), torch.float32, 8),
    ((4, 64), torch.float64, 2),
    ((64, 32), torch.int32, 4),
    ((2, 8, 16), torch.float32, 4),
    ((96,), torch.float32, 4),
    ((5, 24), torch.int32, 2),
]


@tw.jit
def reduced(x):
    results = (tl.sum(x), tl.max(x), tl.argmin(x, None))
    for axis in tl.static_range(len(x.shape)):
        results += (tl.sum(x, axis), x - tl.min(x, axis, keep_dims=True), *tl.max(x, axis, return_indices=True))
    return results


@pytest.mark.parametrize("shape, dtype, num_warps", CASES, ids=str)
def test_reductions_along_every_axis(check, shape, dtype, num_warps):
    x = torch.randint(-50, -1, shape).to(dtype)
    expected = [x.sum(dtype=dtype), x.max(), x.argmin().int()]
    for axis in range(x.dim()):
        expected += [x.sum(axis, dtype=dtype), x - x.amin(axis, True), x.amax(axis), x.argmax(axis).int()]
    check(reduced, [x], expected, num_warps=num_warps)


@tw.jit
def scanned(x):
    return [tl.cumsum(x, axis, reverse) for axis in range(len(x.shape)) for reverse in (False, True)]


@pytest.mark.parametrize("shape, dtype, num_warps", CASES, ids=str)
def test_scans_along_every_axis(check, shape, dtype, num_warps):
    x, expected = torch.randint(-50, 50, shape).to(dtype), []
    for axis in range(x.dim()):
        expected += [x.cumsum(axis, dtype=dtype), x.flip(axis).cumsum(axis, dtype=dtype).flip(axis)]
    check(scanned, [x], expected, num_warps=num_warps)


@tw.jit
def narrow_types(flags, byte, half, brain):
    sums = (tl.sum(flags, 0), tl.sum(byte, 1), tl.sum(half, 1), tl.sum(brain, 0), byte.sum(dtype=tl.int8))
    extremes = (tl.max(flags, 1), tl.min(byte), tl.max(half, 0), tl.min(half, 1, True)[0], tl.max(brain, 1, True)[0])
    scans = (tl.cumsum(byte, 1), tl.cumsum(half), tl.cumsum(brain), tl.cumprod(half, 0))
    return sums + extremes + scans + (tl.xor_sum(byte, 0), tl.reduce_or(byte & 9, 0), tl.reduce_or(flags, 0))


def test_narrow_types_widen_as_in_triton(check):
    flags, byte = torch.rand(4, 32) < 0.2, torch.randint(-128, 128, (4, 32), dtype=torch.int8)
    half, brain = torch.randint(-3, 4, (4, 32)).half(), torch.randint(-3, 4, (4, 32)).bfloat16()
    sums = [flags.sum(0).to(torch.uint32), byte.sum(1).int(), half.sum(1), brain.sum(0), byte.sum().char()]
    extremes = [flags.any(1).int(), byte.min().int(), half.amax(0).float(), half.amin(1), brain.amax(1).float()]
    scans = [byte.cumsum(1).int(), half.cumsum(0), brain.float().cumsum(0), half.cumprod(0)]
    bits = [byte[0] ^ byte[1] ^ byte[2] ^ byte[3], (byte[0] | byte[1] | byte[2] | byte[3]) & 9, flags.any(0)]
    check(narrow_types, [flags, byte, half, brain], sums + extremes + scans + bits)


@tw.jit
def long_sums(half, brain):
    return tl.sum(half), tl.sum(brain), tl.cumsum(half)[-1]


def test_sums_of_narrow_floats_are_rounded_once(check):
    x = torch.full((4096,), 3.0)
    check(long_sums, [x.half(), x.bfloat16()], [x.sum().half(), x.sum().bfloat16(), x.sum().half()])


@tw.jit
def merge_ranges(low, high, count, other_low, other_high, other_count):
    if other_low < low:
        low = other_low
    return low, tl.maximum(high, other_high), count + other_count


@tw.jit
def sum_and_one(a, b):
    return a + b + 1


@tw.jit
def user_reductions(x, y):
    ones = tl.full(x.shape, 1, tl.int16)
    return *tl.reduce((x, y, ones), 1, merge_ranges), x.reduce(0, sum_and_one, keep_dims=True)


@pytest.mark.parametrize("shape", [(2, 2), (16, 128), (3, 80)], ids=str)
def test_user_combiners_over_tuples(check, shape):
    x, y = torch.randint(1, 999, shape), -torch.rand(shape)
    counts = torch.full(shape[:1], shape[1], dtype=torch.int16)
    check(user_reductions, [x, y], [x.amin(1), y.amax(1), counts, x.sum(0, True) + shape[0] - 1])


@tw.jit
def softmaxes(x):
    return tl.softmax(x), x.softmax(1), tl.softmax(x, dim=-1, keep_dims=True, ieee_rounding=True)


@pytest.mark.parametrize("shape", [(16, 16), (3, 80)], ids=str)
def test_softmax(check, shape):
    x = torch.randn(shape) * 3 - 200
    check(softmaxes, [x], [x.softmax(0), x.softmax(1), x.softmax(1)], rtol=1e-5)


@tw.jit
def histograms(x, wide, bins: tl.constexpr):
    return tl.histogram(x, bins), x.histogram(bins, mask=x % 3 != 0), tl.histogram(wide, bins)


@pytest.mark.parametrize("size, bins, num_warps", [(2, 1, 4), (16, 256, 2), (1024, 8, 4), (100, 10, 1)])
def test_histogram_drops_masked_and_stray_values(check, size, bins, num_warps):
    x = torch.randint(-2, bins + 3, (size,), dtype=torch.int32)
    wide = x + (torch.arange(size) % 2 << 32)
    counts = [(values[:, None] == torch.arange(bins)).sum(0).int() for values in (x, x[x % 3 != 0], wide)]
    check(histograms, [x, wide], counts, bins, num_warps=num_warps)


@tw.jit
def sorted_rows(x, k: tl.constexpr):
    return tl.sort(x), tl.topk(x, k).to(x.dtype)


@pytest.mark.parametrize(
    "shape, k, dtype, num_warps",
    [
        ((1,), 1, torch.int32, 4),
        ((256,), 8, torch.float32, 4),
        ((8, 16), 1, torch.bfloat16, 2),
        ((2, 8), 8, torch.int64, 1),
        ((3, 20), 5, torch.float64, 4),
    ],
    ids=str,
)
def test_sort_and_topk(check, shape, k, dtype, num_warps):
    x = (torch.randn(shape) * 40).to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[:6] = torch.tensor([NAN, INF, -INF, -NAN, 0.0, -0.0])
    check(sorted_rows, [x], [x.sort().values, x.topk(k).values], k, num_warps=num_warps)


@tw.jit
def other_orders(x, hill):
    return x.sort(0, descending=True), tl.bitonic_merge(hill), tl.bitonic_merge(hill, descending=True)


def test_sorting_columns_and_merging(check):
    x = torch.randint(256, (8, 4), dtype=torch.uint8)
    hill = torch.cat([torch.randn(2, 10).sort().values, torch.randn(2, 6).sort(descending=True).values], 1)
    expected = [x.sort(0, descending=True).values, hill.sort().values, hill.sort(descending=True).values]
    check(other_orders, [x, hill], expected)


@tw.jit
def holds_floats(value):
    return (value + tl.zeros((1,), tl.int1)).dtype.is_floating()


@tw.jit
def larger_or_nan(a, b):
    if holds_floats(a):
        return tl.where((a > b) | (a != a), a, b)
    return tl.maximum(a, b)


@tw.jit
def with_nan_kept(x):
    first = tl.broadcast_to(x[0], x.shape)
    scanned, mapped = tl.associative_scan(x, 1, larger_or_nan), tl.map_elementwise(larger_or_nan, x, first)
    return tl.reduce(x, 1, larger_or_nan), scanned, mapped


def test_a_function_of_scalars_may_make_a_tile_to_ask_for_its_type(check):
    """Every maximum and minimum that TorchInductor generates does."""
    x = torch.randn(2, 8)
    x[1, 3] = NAN
    check(with_nan_kept, [x], [x.amax(1), x.cummax(1).values, torch.maximum(x, x[0])])
