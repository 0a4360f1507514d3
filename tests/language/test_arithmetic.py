"""Operators and casts on every dtype, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl

INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
FLOATS = "float16 bfloat16 float32 float64".split()
INF, NAN = float("inf"), float("nan")


def integers(name, count, seed):
    info, random = np.iinfo(name), np.random.default_rng(seed)
    values = random.integers(info.min, info.max, count, dtype=name, endpoint=True)
    values[::2] >>= random.integers(0, info.bits, count // 2).astype(name)
    values[seed : seed + 4] = [info.min, info.max, 0, 1]
    return values


@tw.jit
def integer_operators(x, y, divisor, shift):
    arithmetic = (x + y, x - y, x * y, -x, x // divisor, x % divisor, x // 7, x % 8, tl.minimum(x, y), tl.maximum(x, y))
    bits = (x & y, x | y, x ^ y, ~x, x << shift, x >> shift, tl.where(x < y, x, 3))
    return arithmetic + bits + (x < y, x <= y, x > y, x >= y, x == y, x != y)


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_operators(check, name):
    x, y = integers(name, 128, 0), integers(name, 128, 1)
    y[-8:] = x[-8:]
    divisor, shift = np.where((y == 0) | (y == -1), 3, y), (np.arange(128) % np.iinfo(name).bits).astype(name)
    quotients = [(x - np.fmod(x, divisor)) // divisor, np.fmod(x, divisor), (x - np.fmod(x, 7)) // 7, np.fmod(x, 8)]
    arithmetic = [x + y, x - y, x * y, -x, *quotients, np.minimum(x, y), np.maximum(x, y)]
    bits = [x & y, x | y, x ^ y, ~x, x << shift, x >> shift, np.where(x < y, x, 3)]
    check(integer_operators, [x, y, divisor, shift], [*arithmetic, *bits, x < y, x <= y, x > y, x >= y, x == y, x != y])


@tw.jit
def undefined_results(x, y, wide, real):
    results = (x // y, x % y, wide // y, wide % y, x << (y + 99), x >> (y + 99), real.to(tl.int32))
    return [tl.where(y == 1, result, 0).to(tl.int32) for result in results]


def test_division_by_zero_and_overflow_never_trap(check):
    x, y = torch.tensor([-(2**31), 5, 0, 0], dtype=torch.int32), torch.tensor([-1, 0, 0, -1], dtype=torch.int32)
    inputs = [x, y, x.long() << 32, torch.tensor([INF, NAN, 1e30, -1e30])]
    check(undefined_results, inputs, [torch.zeros(4, dtype=torch.int32)] * 7)


@tw.jit
def boolean_operators(p, q):
    return p & q, p | q, p ^ q, ~p, not p, p and q, p or q, p == q, p < q, p + q, p * q, p + 1, tl.where(p, q, True)


def test_bools_are_one_bit_unsigned_integers(check):
    p, q = torch.tensor([0, 0, 1, 1]).bool(), torch.tensor([0, 1, 0, 1]).bool()
    expected = [p & q, p | q, p ^ q, ~p, ~p, p & q, p | q, p == q, p < q, p ^ q, p & q, p.int() + 1, q | ~p]
    check(boolean_operators, [p, q], expected)


@tw.jit
def float_operators(x, y):
    extremes = (tl.minimum(x, y), tl.maximum(x, y), tl.maximum(x, y, tl.PropagateNan.ALL))
    extremes += (tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL), tl.clamp(x, -1.0, 2.0))
    others = (x + y, x - y, x * y, -x, tl.abs(x), x * 0.5, tl.where(x < y, y, 0))
    return [value.to(x.dtype) for value in extremes] + others + (x < y, x <= y, x > y, x >= y, x == y, x != y)


@pytest.mark.parametrize("name", FLOATS)
def test_float_operators(check, name):
    special = torch.tensor([0.0, -0.0, 1.0, -2.5, INF, -INF, NAN, 6e-8])
    x = torch.cat([special.repeat(8), torch.randn(192) * 30]).to(getattr(torch, name))
    y = torch.cat([special.repeat_interleave(8), torch.randn(192)]).to(x.dtype)
    clamped = x.fmax(x.new_tensor(-1)).fmin(x.new_tensor(2))
    extremes = [x.fmin(y), x.fmax(y), x.maximum(y), x.minimum(y), clamped]
    others = [x + y, x - y, x * y, -x, x.abs(), x * 0.5, torch.where(x < y, y, 0)]
    check(float_operators, [x, y], [*extremes, *others, x < y, x <= y, x > y, x >= y, x == y, x != y])


@tw.jit
def divisions(half, single, double, whole):
    return half / 3, single / half, double / single, whole / 7, single % 0.75, double % -2.0, half % 2


def test_division_and_remainder_of_floats(check):
    half, single, double = ((torch.randn(64) * 9).to(dtype) for dtype in (torch.half, torch.float, torch.double))
    whole = torch.arange(-32, 32)
    quotients = [half.float() / 3, single / half, double / single, whole / 7]
    remainders = [single.fmod(0.75), double.fmod(-2), half.float().fmod(2)]
    check(divisions, [half, single, double, whole], quotients + remainders, rtol=5e-7)


@tw.jit
def cast_each_to_each(*tiles):
    return [source.to(destination.dtype) for source in tiles for destination in tiles]


@pytest.mark.parametrize(
    "names",
    [["bool", "int8", "uint32", "int64", *FLOATS], pytest.param(["bool", *INTEGERS, *FLOATS], marks=pytest.mark.slow)],
    ids=len,
)
def test_every_cast_between_the_ordinary_types(check, names):
    values = torch.tensor([0.0, 1.0, 2.5, 3.5, 0.4, 99.9, 127.0, 64.75])
    tiles = [values.to(getattr(torch, name)) for name in names]
    check(cast_each_to_each, tiles, [source.to(other.dtype) for source in tiles for other in tiles], num_warps=1)


@tw.jit
def cast_to(x, dtypes: tl.constexpr):
    return [x.to(dtype) for dtype in dtypes]


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_casts_wrap_extend_and_round(check, name):
    x, names = integers(name, 64, 0), ["int8", "uint16", "int32", "int64", "uint64", "float32", "float64"]
    check(cast_to, [x], [x != 0, *map(x.astype, names)], (tl.int1, *(getattr(tl, other) for other in names)))


@tw.jit
def narrowing(x, wide, whole):
    toward_zero = [x.to(dtype, fp_downcast_rounding="rtz") for dtype in (tl.float16, tl.bfloat16)]
    nearest = (x.to(tl.float16), x.to(tl.bfloat16), wide.to(tl.float32), x.to(tl.int1), x.to(tl.int32, bitcast=True))
    return nearest + toward_zero + (wide.to(tl.float32, "rtz"), whole.to(tl.int32), whole.to(tl.int64))


def rounded_toward_zero(x, dtype):
    nearest = x.to(dtype)
    return torch.where(nearest.abs() > x.abs(), nearest.nextafter(torch.zeros_like(nearest)), nearest)


def test_float_casts_round_to_nearest_even_or_toward_zero(check):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519.0, 65520.0, 2**-25, 3 * 2**-25, 3.4e38]
    x = torch.cat([torch.tensor([*ties, 0.0, -0.0, INF, -INF, NAN, -1e5, 1e-30]), torch.randn(112) * 100])
    wide, whole = torch.randn(128, dtype=torch.float64), torch.randn(128) * 1e6
    nearest = [x.half(), x.bfloat16(), wide.float(), x != 0, x.view(torch.int32)]
    toward_zero = map(rounded_toward_zero, (x, x, wide), (torch.float16, torch.bfloat16, torch.float32))
    check(narrowing, [x, wide, whole], [*nearest, *toward_zero, whole.int(), whole.long()])


@tw.jit
def through_fp8(codes, x):
    narrow = (x.to(codes.dtype), x.to(tl.float16).to(codes.dtype), x.to(codes.dtype, fp_downcast_rounding="rtz"))
    return narrow + (codes.to(tl.float32), codes.to(tl.float16), codes.to(tl.bfloat16))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_fp8_decodes_every_code_and_encodes_with_saturation(check, name):
    dtype = getattr(torch, name)
    codes, top = torch.arange(256, dtype=torch.uint8).view(dtype), torch.finfo(dtype).max
    grid = codes.float()[codes.float().isfinite()].unique()
    ties = (grid[1:] + grid[:-1]) / 2
    x = torch.cat([torch.tensor([NAN, INF, -INF, 1e6, -1e6]), ties, grid, ties * 1.001, ties * 0.999])
    x = torch.cat([x, torch.zeros(1024 - len(x))])
    sizes = grid[grid >= 0]
    truncated = torch.where(x.isnan(), x, sizes[torch.bucketize(x.abs(), sizes, right=True) - 1].copysign(x))
    narrow = [value.clamp(-top, top).to(dtype) for value in (x, x.half().float(), truncated)]
    check(through_fp8, [codes, x], [*narrow, codes.float(), codes.half(), codes.bfloat16()])


@tw.jit
def through_e4b15(codes):
    value = codes.to(tl.float8e4b15, bitcast=True).to(tl.float16)
    return value, value.to(tl.float8e4b15).to(tl.uint8, bitcast=True)


def test_fp8_with_a_bias_of_15_is_the_low_end_of_fp16(check):
    codes = np.arange(256, dtype="u2")
    check(
        through_e4b15, [codes.astype("u1")], [((codes & 127) << 7 | (codes & 128) << 8).view("f2"), codes.astype("u1")]
    )


@tw.jit
def broadcasting(cube, row, column, scalar):
    return cube + row, row * column, cube - column * scalar, tl.where(column > 0, row, scalar), scalar + scalar


@pytest.mark.parametrize(
    "shape, num_warps", [((1, 1, 1), 4), ((2, 4, 8), 1), ((4, 32, 64), 8), ((3, 5, 7), 2)], ids=str
)
def test_broadcasting(check, shape, num_warps):
    cube, row, column, scalar = (torch.randint(-9, 9, s) for s in (shape, shape[2:], (shape[1], 1), ()))
    expected = [cube + row, row * column, cube - column * scalar, torch.where(column > 0, row, scalar), 2 * scalar]
    check(broadcasting, [cube, row, column, scalar], expected, num_warps=num_warps)
