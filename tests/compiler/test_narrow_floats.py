"""fp16, bf16 and fp8: every code and every rounding boundary, in NumPy (ir/numbers.py), as integer arithmetic
(passes/narrow_floats.py) and on each target."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.ir import Builder, Value, numbers
from tilewright.compiler.passes import narrow_floats

# name: (exponent bits, mantissa bits, bias, PyTorch's type)
FORMATS = {
    "fp16": (5, 10, 15, torch.float16),
    "bf16": (8, 7, 127, torch.bfloat16),
    "fp8e4nv": (4, 3, 7, torch.float8_e4m3fn),
    "fp8e4b8": (4, 3, 8, torch.float8_e4m3fnuz),
    "fp8e4b15": (4, 3, 15, None),
    "fp8e5": (5, 2, 15, torch.float8_e5m2),
    "fp8e5b16": (5, 2, 16, torch.float8_e5m2fnuz),
}
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def all_codes(name):
    bits = tl.dtype(name).bits
    return np.arange(1 << bits).astype(f"i{bits // 8}")


@cache
def values(name):
    """What each code stands for: by PyTorch, or for the type that it lacks, by the definition of a float."""
    _, mantissa, bias, known_as = FORMATS[name]
    if known_as is not None:
        return torch.from_numpy(all_codes(name)).view(known_as).float().numpy()
    fields = [divmod(code, 1 << mantissa) for code in range(128)]
    sizes = [math.ldexp(m / 2**mantissa + (e > 0), max(e, 1) - bias) for e, m in fields]
    return np.array(sizes + [-size for size in sizes], "f4")


@cache
def boundaries(name):
    """Every value, every midpoint and the fp32 numbers on each side of them; and what lies past the largest."""
    grid = np.unique(np.abs(values(name)[np.isfinite(values(name))])).astype("f8")
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [1e-45, 1e-38, 1e10, 3.4e38, np.inf]]).astype("f4")
    nans = np.array([0x7F800001, 0x7FC00000, 0x7FFFFFFF], "u4").view("f4")
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf), nans])
    return np.resize(np.concatenate([points, -points]), -(-2 * points.size // 1024) * 1024)


def rounded(x, name, toward_zero):
    """By scaling each number so that the format's spacing there is 1."""
    _, mantissa, bias, _ = FORMATS[name]
    x, largest = x.astype("f8"), float(values(name)[np.isfinite(values(name))].max())
    spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, 1 - bias) - mantissa)
    result = (np.trunc if toward_zero else np.rint)(x / spacing) * spacing
    overflow = largest if "fp8" in name else np.where(np.isinf(x) | (not toward_zero), np.inf, largest)
    result = np.where(np.abs(result) > largest, np.copysign(overflow, x), result)
    if name == "fp8e4b15":
        return np.where(np.isnan(x), largest, result)
    return result + 0.0 if name in ("fp8e4b8", "fp8e5b16") else result  # these have no negative zero


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got)[got == got], np.signbit(expected)[got == got])


def decoded(codes, name):
    return values(name)[codes.view(f"u{codes.itemsize}")]


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name][3]])
def test_the_reference_rounds_as_pytorch_does(name):
    x = boundaries(name)
    if "fp8" in name:  # PyTorch does not saturate
        x = x[np.abs(x) <= values(name)[np.isfinite(values(name))].max()]
    assert_same(rounded(x, name, False), torch.from_numpy(x).to(FORMATS[name][3]).float().numpy())


@each_format
def test_numpy_codec(name):
    dtype, x = tl.dtype(name), boundaries(name)
    assert_same(numbers.decode(all_codes(name).view(numbers.storage(dtype)), dtype), values(name))
    for toward_zero in (False, True):
        assert_same(decoded(numbers.encode(x, dtype, toward_zero), name), rounded(x, name, toward_zero))


@each_format
def test_a_python_number_is_rounded_once(name):
    dtype = tl.dtype(name)
    step = 2.0 ** -FORMATS[name][1]
    assert numbers.to_python(numbers.from_python(1 + step / 2 + 2.0**-40, dtype), dtype) == 1 + step
    assert values(name)[numbers.bits_of(-1.5, dtype)] == -1.5


def evaluated(build, array, dtype):
    """Run the elementwise operations that `build` emits."""
    builder, argument = Builder(), Value(dtype.with_shape(array.shape))
    result, arrays = build(builder, argument), {argument: array.view(numbers.storage(dtype))}
    for op in builder.block.ops:
        assert op.name == "bitcast" or not any(narrow_floats.is_narrow(v.dtype) for v in (*op.operands, op.result))
        arrays[op.result] = op.definition.evaluate(op, *(arrays[value] for value in op.operands))
    return arrays[result]


@each_format
def test_integer_arithmetic(name):
    dtype, x = tl.dtype(name), boundaries(name)
    assert_same(evaluated(narrow_floats.widen, all_codes(name), dtype), values(name))
    for mode in (False, True):
        codes = evaluated(lambda b, value, mode=mode: narrow_floats.narrow(b, value, dtype, mode), x, tl.float32)
        assert_same(decoded(codes, name), rounded(x, name, mode))


@tw.jit
def convert(codes, x_ptr, wide, nearest, truncated, DTYPE: tl.constexpr):
    i, bits = tl.program_id(0) * 1024 + tl.arange(0, 1024), codes.dtype.element_ty
    x = tl.load(x_ptr + i)
    tl.store(wide + i, tl.load(codes + i).to(DTYPE, bitcast=True).to(tl.float32))
    tl.store(nearest + i, x.to(DTYPE).to(bits, bitcast=True))
    tl.store(truncated + i, x.to(DTYPE, fp_downcast_rounding="rtz").to(bits, bitcast=True))


@each_format
def test_casts(tw_target, name):
    x = boundaries(name)
    codes = np.resize(all_codes(name), x.size)
    if tw_target.simulated and x.size > 1 << 14:  # the simulators are slow; a stride of 23 still meets every kind
        x, codes = (np.resize(np.concatenate([v[::23], v[-1100:]]), 18 * 1024) for v in (x, codes))
    tensors = [torch.from_numpy(v.copy()).to(tw_target.device) for v in (codes, x, x * 0, codes * 0, codes * 0)]
    convert[(x.size // 1024,)](*tensors, tl.dtype(name))
    wide, nearest, truncated = (tensor.cpu().numpy() for tensor in tensors[2:])
    assert_same(wide, decoded(codes, name))
    assert_same(decoded(nearest, name), rounded(x, name, False))
    assert_same(decoded(truncated, name), rounded(x, name, True))


@tw.jit
def compute(x_ptr, y_ptr, doubles, out, singles):
    i = tl.arange(0, 1024)
    x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)
    results = (x + y, x - y, x * y, tl.abs(x), tl.where(x < y, x, y), (i - 512).to(x.dtype))
    for row in tl.static_range(len(results)):
        tl.store(out + row * 1024 + i, results[row])
    tl.store(singles + i, tl.load(doubles + i).to(tl.float32, fp_downcast_rounding="rtz"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_arithmetic_rounds_to_the_narrow_type(tw_target, dtype):
    random = np.random.default_rng(0)
    x, y = torch.from_numpy(random.integers(-(2**15), 2**15, (2, 1024), "i2")).view(dtype)
    y[::2] = x[::2] * torch.from_numpy(random.normal(size=512))
    doubles = np.ldexp(random.normal(size=1024), random.integers(-160, 140, 1024))
    out, singles = (
        torch.empty(6, 1024, dtype=dtype, device=tw_target.device),
        torch.empty(1024, device=tw_target.device),
    )
    compute[(1,)](*(v.to(tw_target.device) for v in (x, y, torch.from_numpy(doubles))), out, singles)
    expected = [x + y, x - y, x * y, x.abs(), torch.where(x < y, x, y), torch.arange(-512, 512).to(dtype)]
    assert_same(out.cpu().float().numpy(), torch.stack(expected).float().numpy())
    spacing, largest = np.ldexp(1.0, np.maximum(np.frexp(doubles)[1] - 24, -149)), float(np.finfo("f4").max)
    assert_same(singles.cpu().numpy(), np.clip(np.trunc(doubles / spacing) * spacing, -largest, largest))
