"""The functions without rounding error, against NumPy, Python's integers and fractions; and how all are called."""

import importlib
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

COUNT = 512
MODES = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


@tw.jit
def call_each(inputs, outputs, FUNCTIONS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for n in tl.static_range(len(FUNCTIONS)):
        result = FUNCTIONS[n](*[tl.load(pointer + at) for pointer in inputs[n]])
        tl.static_assert(result.dtype == outputs[n].dtype.element_ty)
        tl.store(outputs[n] + at, result)


def check(cases, device):
    """`cases` maps a function, or its name in libdevice, to (*operands, expected). Types and signs of zero count."""
    functions = tuple(getattr(libdevice, key) if isinstance(key, str) else key for key in cases)
    inputs = tuple(tuple(torch.from_numpy(x).to(device) for x in case[:-1]) for case in cases.values())
    outputs = tuple(torch.from_numpy(np.zeros_like(case[-1])).to(device) for case in cases.values())
    call_each[(COUNT // 128,)](inputs, outputs, functions, 128)
    for (name, (*operands, expected)), output in zip(cases.items(), outputs):
        got = output.cpu().numpy()
        right = (got == expected) & (np.signbit(got) == np.signbit(expected)) | (got != got) & (expected != expected)
        n = right.argmin()
        assert right.all(), f"{name}{[x[n] for x in operands]} = {got[n]}, not {expected[n]}"


def any_bits(dtype, random):
    return random.integers(0, 256, COUNT * np.dtype(dtype).itemsize, "u1").view(dtype)


def floats(dtype):
    """Two arrays with every pair of special values, halves and their neighbours, and numbers of every size."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    special = np.array([0, np.inf, np.nan, 1, info.smallest_subnormal, info.max], dtype)
    special = np.concatenate([special, -special])

    def mixed():
        halves = (random.integers(-9, 9, COUNT) / 2).astype(dtype)
        kinds = [any_bits(dtype, random), halves, np.nextafter(halves, halves[::-1])]
        kinds += [
            random.normal(size=COUNT) * scale for scale in (3, float(info.tiny), 2.0**info.nmant, 2.0**31, 2.0**63)
        ]
        return np.choose(random.integers(0, len(kinds), COUNT), kinds).astype(dtype)

    x, y = mixed(), mixed()
    x[: special.size**2], y[: special.size**2] = np.repeat(special, special.size), np.tile(special, special.size)
    return x, y


def integers(dtype, seed=0):
    info, random = np.iinfo(dtype), np.random.default_rng(seed)
    x = any_bits(dtype, random) >> random.integers(0, info.bits, COUNT).astype(dtype)
    x[:5] = info.min, info.max, info.max - 1, 0, 1
    return x


def each(function, dtype, *arrays):
    return np.array([function(*values) for values in zip(*(x.tolist() for x in arrays))], dtype)


def wrapped(function, dtype, *arrays):
    return each(lambda *values: function(*values) % 2**64, "u8", *arrays).astype(dtype)


def to_integer(x, rounding, dtype):
    info = np.iinfo(dtype)
    return 0 if x != x else max(info.min, min(info.max, x if math.isinf(x) else rounding(x)))


def to_float(exact, mode, dtype):
    """A non-zero fraction, rounded."""
    info = np.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent - (abs(exact) < Fraction(2) ** exponent), info.minexp) - info.nmant)
    size, sign = abs(MODES[mode](exact / unit) * unit), 1 if exact > 0 else -1
    if size > Fraction(float(info.max)):
        return sign * (math.inf if mode in ("rn", "ru" if exact > 0 else "rd") else float(info.max))
    return sign * float(size)


def converted(values, mode, dtype):
    return each(lambda v: to_float(Fraction(v), mode, dtype) if v and math.isfinite(v) else v, dtype, values)


def away_from_zero(x):
    return math.floor(abs(Fraction(x)) + Fraction(1, 2)) * (1 if x > 0 else -1)


def ieee_remainder(x, y):
    return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@tw.jit
def percent(x, y):
    return x % y


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_exact_functions(tw_target, dtype):
    x, y = floats(dtype)
    numbers, exponent = np.where(np.isnan(y), 1, y), np.frexp(x)[1] - 1
    n = integers("i4") % 4400 - 2200 >> (3 if dtype == "f4" else 0)
    n[:2] = -(2**31), 2**31 - 1
    regular, rounded = np.isfinite(x) & (x != 0), each(lambda v: away_from_zero(v) if abs(v) < 1e17 else v, dtype, x)
    same_name = "abs floor ceil trunc rint isnan isinf isfinite".split()
    cases = {
        **{name: (x, getattr(np, name)(x)) for name in same_name},
        "round": (x, np.copysign(rounded, x)),
        "llrint": (x, each(lambda v: to_integer(v, round, "i8"), "i8", x)),
        "llround": (x, each(lambda v: to_integer(v, away_from_zero, "i8"), "i8", x)),
        "fmod": (x, y, np.fmod(x, y)),
        percent: (y, x, np.fmod(y, x)),
        "remainder": (x, y, each(ieee_remainder, dtype, x, y)),
        "copysign": (x, numbers, np.copysign(x, numbers)),
        "signbit": (numbers, np.signbit(numbers).astype("i4")),
        "nextafter": (x, y, each(lambda a, b: b if a == b else np.nextafter(*np.array([a, b], dtype)), dtype, x, y)),
        "ldexp": (x, n, np.ldexp(x, n)),
        "ilogb": (x, np.where(regular, exponent, np.where(np.isinf(x), 2**31 - 1, -(2**31))).astype("i4")),
        "logb": (x, np.where(regular, exponent, np.log2(np.abs(x))).astype(dtype)),
        "fdim": (x, y, np.where(x <= y, 0, x - y)),
        "saturatef": (x, each(lambda v: min(v, 1) if v > 0 else 0, dtype, x)),
    }
    check(cases, tw_target.device)


def modes_for(target):
    """The directed modes are made of the same instructions, so one of them will do for a slow GPU simulator."""
    return {mode: MODES[mode] for mode in ("rn", "rz")} if target.simulated and target.subgroup_size > 1 else MODES


def square_root(x):
    """Close enough to round like the true root."""
    scaled = x * 4**1200
    whole = math.isqrt(int(scaled))
    return (whole + Fraction(whole * whole != scaled, 2)) / 2**1200


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_arithmetic_in_every_rounding_mode(tw_target, dtype):
    (x, y), cases = floats(dtype), {}
    operations = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
    for name, operate in {**operations, "rcp": lambda v: 1 / v, "sqrt": np.sqrt}.items():
        operands = (x, y) if name in operations else (y,)
        nearest = operate(*operands)
        regular = np.all([np.isfinite(v) & (v != 0) for v in operands], axis=0) & ~np.isnan(nearest)
        for mode in modes_for(tw_target):
            expected = -operate(*(-v for v in operands)) if mode == "rd" and name in ("add", "sub") else nearest.copy()
            for n in np.flatnonzero(regular):
                if exact := (square_root if name == "sqrt" else operate)(*(Fraction(float(v[n])) for v in operands)):
                    expected[n] = to_float(exact, mode, dtype)
            cases[f"{name}_{mode}"] = (*operands, expected)
    a, b, c = np.random.default_rng(0).normal(size=(3, COUNT)).astype(dtype)
    c[::2] = -(a * b)[::2]

    def fused(*values):
        a, b, c = map(Fraction, values)
        return to_float(a * b + c, "rn", dtype)

    check({**cases, "fma": (a, b, c, each(fused, dtype, a, b, c))}, tw_target.device)


@pytest.mark.parametrize("name, dtype", [("float", "f4"), ("double", "f8")])
def test_conversions_in_every_rounding_mode(tw_target, name, dtype):
    x, cases = floats(dtype)[0], {}
    for mode, rounding in modes_for(tw_target).items():
        for other, kind in {"int": "i4", "uint": "u4", "ll": "i8", "ull": "u8"}.items():
            whole = np.array([to_integer(v, rounding, kind) for v in x.tolist()], kind)
            cases[f"{name}2{other}_{mode}"] = (x, whole.view(f"i{kind[1]}"))
            cases[f"{other}2{name}_{mode}"] = (integers(kind), converted(integers(kind), mode, dtype))
        if name == "double":
            cases[f"double2float_{mode}"] = (x, converted(x, mode, "f4"))
    check(cases, tw_target.device)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integer_functions(tw_target, dtype):
    (x, y), size = (integers(dtype, seed) for seed in range(2)), np.iinfo(dtype).bits
    bits = x.view(f"u{size // 8}")
    cases = {
        "clz": (x, each(lambda v: size - v.bit_length(), "i4", bits)),
        "popc": (x, each(int.bit_count, "i4", bits)),
        "ffs": (x, each(lambda v: f"{v:b}"[::-1].find("1") + 1, "i4", bits)),
        "brev": (x, wrapped(lambda v: int(f"{v:0{size}b}"[::-1], 2), dtype, bits)),
        "abs": (x, np.abs(x)),
        "mulhi": (x, y, wrapped(lambda a, b: a * b >> size, dtype, x, y)),
        tl.umulhi: (x, y, wrapped(lambda a, b: a * b >> size, dtype, bits, y.view(bits.dtype))),
        "hadd": (x, y, wrapped(lambda a, b: a + b >> 1, dtype, x, y)),
        "rhadd": (x, y, wrapped(lambda a, b: a + b + 1 >> 1, dtype, x, y)),
        "sad": (x, y, y, wrapped(lambda a, b: abs(a - b) + b, dtype, x, y)),
    }
    if dtype == "i4":
        selector, real, doubles = integers(dtype, 2), np.nan_to_num(x.view("f4")), np.nan_to_num(floats("f8")[0])
        pool, (low, high) = np.stack([x, y], 1).view("u1"), doubles.view("i4").reshape(-1, 2).T.copy()
        picked = np.take_along_axis(pool, selector[:, None] >> np.arange(0, 16, 4) & 7, 1)
        cases |= {
            "mul24": (
                x,
                y,
                wrapped(lambda a, b: a * b, dtype, (x + 2**23) % 2**24 - 2**23, (y + 2**23) % 2**24 - 2**23),
            ),
            "byte_perm": (x, y, selector, picked.view("i4").ravel()),
            **{"int_as_float": (real.view("i4"), real), "float_as_int": (real, real.view("i4"))},
            **{"longlong_as_double": (doubles.view("i8"), doubles), "hiloint2double": (high, low, doubles)},
            **{"double2loint": (doubles, low), "double2hiint": (doubles, high)},
        }
    check(cases, tw_target.device)


@tw.jit
def product_less(x, y, z):
    return libdevice.add_rn(libdevice.mul_rn(x, y), z)


@tw.jit
def accurate_quotient(x, y):
    return tl.fdiv(x, y, ieee_rounding=True)


def test_rn_forms_are_never_contracted_or_approximated(tw_target):
    x, y = np.random.default_rng(0).normal(size=(2, COUNT)).astype("f4")
    cases = {product_less: (x, y, -(x * y), np.zeros_like(x)), tl.sqrt_rn: (x, np.sqrt(x))}
    check({**cases, tl.div_rn: (x, y, x / y), accurate_quotient: (x, y, x / y)}, tw_target.device)


@tw.jit
def in_many_ways(x_ptr, n_ptr, out, half_out):
    i = tl.arange(0, 32)
    x, n = tl.load(x_ptr + i), tl.load(n_ptr + i)
    results = (
        x.exp() + x.exp2() + x.sin() + x.cos() + x.erf() + x.sigmoid() + x.floor() + x.ceil(),
        x.abs().log() + x.abs().log2() + x.abs().sqrt() + x.abs().sqrt_rn() + x.abs().rsqrt(),
        libdevice.pow(x, n),
        libdevice.pow(2, x) + libdevice.pow(x, 3.0) + libdevice.pow(x, 2) + libdevice.pow(x, -3),
        tl.fma(x, 2, 0.5) + tl.exp(x=1) + tl.math.log(2.0) + tl.sin(tl.load(x_ptr) * 1e30),
        tl.sum(libdevice.atan2(x[:, None], x[None, :]) + tl.cos(x[:, None] * n[None, :]), 1),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + row * 32 + i, results[row])
    narrow = tl.extra.cuda.libdevice.tanh(x.to(tl.float16))
    tl.static_assert(narrow.dtype == tl.float16)
    tl.store(half_out + i, narrow)


def test_methods_numbers_broadcasting_and_narrow_floats(tw_target):
    x, n = torch.linspace(-3, 3, 32), torch.arange(-16, 16, dtype=torch.int32)
    out, half_out = torch.empty(6, 32, device=tw_target.device), torch.empty(32, device=tw_target.device).half()
    in_many_ways[(1,)](x.to(tw_target.device), n.to(tw_target.device), out, half_out)
    a = x.abs()
    expected = [
        x.exp() + x.exp2() + x.sin() + x.cos() + x.erf() + x.sigmoid() + x.floor() + x.ceil(),
        a.log() + a.log2() + 2 * a.sqrt() + a.rsqrt(),
        x**n,
        2**x + x**3 + x**2 + x**-3,
        x * 2 + 0.5 + math.e + math.log(2) + (x[0] * 1e30).sin(),
        (torch.atan2(x[:, None], x) + torch.cos(x[:, None] * n)).sum(1),
    ]
    torch.testing.assert_close(out.cpu(), torch.stack(expected), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(half_out.cpu(), x.half().tanh())


@tw.jit
def log_add_exp(a, b):
    return tl.maximum(a, b) + libdevice.log1p(tl.exp(-tl.abs(a - b)))


@tw.jit
def add_angles(a, b):
    return libdevice.atan2(tl.sin(a % 1e30 + b), tl.cos(a + b))


@tw.jit
def combine(x_ptr, out):
    i = tl.arange(0, 32)
    x = tl.load(x_ptr + i)
    tl.store(out + i, tl.associative_scan(x, 0, log_add_exp))
    tl.store(out + 32, tl.reduce(x, 0, add_angles))


def test_functions_work_in_combiners(tw_target):
    x, out = torch.linspace(-2, 3, 32), torch.empty(33, device=tw_target.device)
    combine[(1,)](x.to(tw_target.device), out)
    torch.testing.assert_close(out[:32].cpu(), x.logcumsumexp(0))
    assert out[32].item() == pytest.approx(math.remainder(x.sum(), math.tau), abs=1e-4)


@pytest.mark.parametrize("vendor", ["cuda", "hip", "intel", "xpu"])
def test_every_import_path_gives_the_one_libdevice(vendor):
    assert importlib.import_module(f"tilewright.language.extra.{vendor}.libdevice") is libdevice
    assert getattr(tl.extra, vendor).libdevice is libdevice


@tw.jit
def describe_launch(out):
    tl.extra.cuda.gdc_wait()
    tl.store(out, tl.extra.cuda.num_warps())
    tl.store(out + 1, tl.sum(tl.full([tl.extra.cuda.num_threads()], 1, tl.int32)))
    tl.extra.cuda.gdc_launch_dependents()


def test_launch_facts(tw_target):
    out = torch.zeros(2, dtype=torch.int32, device=tw_target.device)
    describe_launch[(1,)](out, num_warps=2)
    assert out.tolist() == [2, 2 * (tw_target.subgroup_size if tw_target.subgroup_size > 1 else 32)]


@tw.jit
def read_registers(out):
    tl.store(out + 2 * tl.program_id(0), tl.extra.cuda.smid())
    tl.store(out + 2 * tl.program_id(0) + 1, tl.extra.cuda.globaltimer())


@pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_smid_and_globaltimer():
    first, second = torch.zeros(2, 4096, 2, dtype=torch.int64, device="cuda")
    for out in (first, second):
        read_registers[(4096,)](out)
        torch.cuda.synchronize()
    assert 1 < first[:, 0].unique().numel() <= torch.cuda.get_device_properties(0).multi_processor_count
    assert 0 < first[:, 1].max() <= second[:, 1].min()


@tw.jit
def misuse(out, FUNCTION: tl.constexpr):
    FUNCTION(tl.load(out))


@pytest.mark.parametrize(
    "function, dtype, message",
    [
        (tl.exp, torch.int32, "exp needs floats, not int32"),
        (libdevice.clz, torch.float32, "clz needs 32-bit or 64-bit integers, not fp32"),
        (libdevice.atan2, torch.float32, "missing a required argument: 'x'"),
        (libdevice.int2float_rn, torch.float32, "takes int32, not fp32"),
    ],
)
def test_misuse_is_explained(function, dtype, message):
    with tw.target("interpreter"), pytest.raises(tw.CompilationError, match=message):
        misuse[(1,)](torch.zeros(1, dtype=dtype), function)


def test_a_target_without_a_clock_says_so():
    with tw.target("interpreter"), pytest.raises(tw.CompilationError, match="interpreter does not have"):
        read_registers[(1,)](torch.zeros(2, dtype=torch.int64))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fma_rounds_once_at_every_size(tw_target, dtype):
    (a, b), info = floats(dtype), np.finfo(dtype)
    c, above_one = np.roll(a, 7), 1 + info.eps
    with np.errstate(all="ignore"):
        c[200::3] = -(a * b)[200::3]
    a[-1], b[-1], c[-1] = info.max, 2, -info.max  # only the product overflows
    a[-2], b[-2], c[-2] = info.max, 2, -np.inf
    a[-3], b[-3], c[-3] = info.smallest_subnormal, 0.5, info.smallest_subnormal  # only the product underflows
    a[-4], b[-4], c[-4] = above_one, (1 - info.eps) * info.eps / 2, above_one  # a hair below a tie

    def fused(a, b, c):
        if not (math.isfinite(a) and math.isfinite(b) and a and b):
            return a * b + c
        exact = Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(c) else None
        return c if exact is None else exact and to_float(exact, "rn", dtype)

    check({"fma": (a, b, c, each(fused, dtype, a, b, c))}, tw_target.device)
