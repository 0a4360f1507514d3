"""Measures every error bound in docs/maths.md, against mpmath (fp64) and PyTorch's and NumPy's fp64 (fp32)."""

import dataclasses
import math
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from mpmath import mp

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.ir.core import DEFINITIONS
from tilewright.language.extra import libdevice

DOCS = (Path(__file__).parents[2] / "docs" / "maths.md").read_text()
BLOCK = 128


def _table(pattern):
    return {name: rest for name, *rest in re.findall(rf"^\| `([\w.]+)`\*? \| {pattern}", DOCS, re.MULTILINE)}


BOUNDS = _table(r"([\d.]+)(?: \+ ([\d.]+) abs\(x\))? \| ([\d.]+) \|(.*)\|")
ABSOLUTE_BOUNDS = _table(r"(\de-\d) \| (\S+) \| (\S+) \|")


def _torch(function):
    return lambda *arrays: function(*map(torch.from_numpy, arrays)).numpy()


def _sinpi(x):
    nearest = np.rint(x)
    return np.where(x == nearest, 0 * x, np.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2)))


def _erfcx(x):
    return mp.erfc(x) * mp.exp(x * x) if x < 1e10 else 1 / (x * mp.sqrt(mp.pi))


def _erfc(x):
    return mp.erfc(min(max(x, -100), 100))


# name: (in fp64 with C's special values, in mpmath, a range that deserves more samples)
REFERENCES = {
    "exp": (np.exp, mp.exp, 750),
    "exp2": (np.exp2, lambda x: 2**x, 1080),
    "exp10": (lambda x: 10.0**x, lambda x: 10**x, 330),
    "expm1": (np.expm1, mp.expm1, 750),
    "log": (np.log, mp.log, 8),
    "log2": (np.log2, lambda x: mp.log(x, 2), 8),
    "log10": (np.log10, mp.log10, 16),
    "log1p": (np.log1p, mp.log1p, 8),
    "pow": (np.power, mp.power, 128),
    "sqrt": (np.sqrt, mp.sqrt, 8),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x), 8),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), 8),
    "hypot": (np.hypot, mp.hypot, 8),
    "sin": (np.sin, mp.sin, 2**21),
    "cos": (np.cos, mp.cos, 2**21),
    "tan": (np.tan, mp.tan, 2**21),
    "sinpi": (_sinpi, mp.sinpi, 100),
    "cospi": (lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))) + 0.0, mp.cospi, 100),
    "asin": (np.arcsin, mp.asin, 1),
    "acos": (np.arccos, mp.acos, 1),
    "atan": (np.arctan, mp.atan, 8),
    "atan2": (np.arctan2, mp.atan2, 8),
    "sinh": (np.sinh, mp.sinh, 720),
    "cosh": (np.cosh, mp.cosh, 720),
    "tanh": (np.tanh, mp.tanh, 20),
    "asinh": (np.arcsinh, mp.asinh, 8),
    "acosh": (np.arccosh, mp.acosh, 8),
    "atanh": (np.arctanh, mp.atanh, 1),
    "erf": (_torch(torch.erf), mp.erf, 7),
    "erfc": (_torch(torch.erfc), _erfc, 28),
    "erfcx": (_torch(torch.special.erfcx), _erfcx, 28),
    "normcdf": (_torch(lambda x: torch.erfc(-x / math.sqrt(2)) / 2), lambda x: _erfc(-x / mp.sqrt(2)) / 2, 40),
    "erfinv": (_torch(torch.erfinv), mp.erfinv, 1),
    "lgamma": (_torch(torch.lgamma), lambda x: mp.loggamma(x).real, 12),
    "sigmoid": (_torch(torch.sigmoid), mp.sigmoid, 750),
    "fdiv": (np.divide, lambda x, y: x / y, 8),
}
BINARY = ("pow", "hypot", "atan2", "fdiv", "fast_powf")


@tw.jit
def apply_each(xs, ys, out, FUNCTIONS: tl.constexpr, ARITIES: tl.constexpr, BLOCK: tl.constexpr):
    for n in tl.static_range(len(FUNCTIONS)):
        at = (n * tl.num_programs(0) + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
        operands = (tl.load(xs + at), tl.load(ys + at))
        tl.store(out + at, FUNCTIONS[n](*operands[: ARITIES[n]]))


def run(names, inputs, device, block=BLOCK):
    functions = tuple(getattr(tl, name[3:]) if name.startswith("tl.") else getattr(libdevice, name) for name in names)
    arities = tuple(1 + (name.removeprefix("tl.") in BINARY) for name in names)
    xs, ys = (torch.from_numpy(np.stack([operands[n] for operands in inputs])).to(device) for n in (0, -1))
    out = torch.empty_like(xs)
    apply_each[(xs.shape[1] // block,)](xs, ys, out, functions, arities, block)
    return out.cpu().numpy()


def arguments(name, dtype, count):
    """Special values, hard cases, and samples at every scale."""
    info, random = np.finfo(dtype), np.random.default_rng(list(name.encode()))
    special = np.array([0, np.inf, np.nan, 1, 0.5, 2, 3, info.smallest_subnormal, info.max], dtype)
    special = np.concatenate([special, -special])

    def samples():
        powers = np.ldexp(1.0, np.r_[-8:8, random.integers(info.minexp - info.nmant, info.maxexp, count)])
        wide, near_one = REFERENCES[name][2], random.uniform(-1, 1, count) * 2 ** random.uniform(-info.nmant, 0, count)
        kinds = [
            random.integers(0, 256, count * info.bits // 8, "u1").view(dtype),
            powers[:count] * (1 + random.integers(-2, 3, count) * float(info.eps) / 2),
            (1 + near_one) * random.choice([-1, 1], count),
            near_one,
            *(random.uniform(-limit, limit, count) for limit in (1, 2.5, wide / 7, wide)),
        ]
        return np.stack(kinds, 1).ravel()[:count].astype(dtype)

    x = samples()
    if name in BINARY:
        y = random.permutation(samples())
        if name == "pow":  # results near the ends of the range magnify an error in the logarithm the most
            y[::2] = random.uniform(info.minexp - 20, info.maxexp, count // 2) / np.log2(np.abs(x[::2]))
            y[::4] = np.rint(y[::4])
        x[: special.size**2], y[: special.size**2] = np.repeat(special, special.size), np.tile(special, special.size)
        return x, y
    if name in ("sin", "cos", "tan"):  # the floats closest to a multiple of pi/2 are among these
        x[::16] = np.rint(2 ** random.uniform(0, 42, count // 16)) * (math.pi / 2)
        x[-1] = math.ldexp(16367173, 72) if dtype == "f4" else math.ldexp(6381956970095103, 797)
    x[: special.size] = special
    return (x,)


@cache
def case(name, dtype, count):
    """Arguments, and each exact result as a sum of two fp64 numbers."""
    with np.errstate(all="ignore"), mp.workprec(160):
        operands, (rough, precise, _) = arguments(name, dtype, count), REFERENCES[name]
        high = rough(*(x.astype("f8") for x in operands))
        low = np.zeros_like(high)
        if dtype == "f8":
            regular = np.isfinite(high) & (high != 0) & np.all([np.isfinite(x) & (x != 0) for x in operands], axis=0)
            for n in np.flatnonzero(regular):
                exact = precise(*(mp.mpf(float(x[n])) for x in operands))
                high[n] = float(exact)
                low[n] = float(exact - high[n])
    return operands, high, low


def errors_in_ulps(name, operands, got, high, low):
    """Infinite where a special value, or the sign of a zero, is wrong."""
    info = np.finfo(got.dtype)
    size = np.maximum(np.abs(high), np.where((name == "lgamma") & (operands[0] < 0), 8, float(info.tiny)))
    ulp = np.ldexp(1.0, np.frexp(np.minimum(size, float(info.max)))[1] - 1 - info.nmant)
    # Infinity counts as the float after the largest, unless an argument is special and so demands it.
    beyond = float(info.max) + float(info.max - np.nextafter(info.max, got.dtype.type(0)))
    errors = np.abs(np.clip(got.astype("f8"), -beyond, beyond) - np.clip(high, -beyond, beyond) - low) / ulp
    same = (got == high) & (np.signbit(got) == np.signbit(high)) | np.isnan(got) & np.isnan(high)
    demanded = ~np.isfinite(high) | (high == 0) & np.any([(x == 0) | np.isinf(x) for x in operands], axis=0)
    return np.where(demanded, np.where(same, 0, np.inf), np.where(np.isnan(errors), np.inf, errors))


def violations(names, dtype, count, device, block=BLOCK):
    cases = [case(name.removeprefix("tl."), dtype, count) for name in names]
    results, found = run(names, [operands for operands, *_ in cases], device, block), []
    for name, got, (operands, high, low) in zip(names, results, cases):
        single, slope, double, notes = BOUNDS[name]
        with np.errstate(all="ignore"):
            errors, tiny = errors_in_ulps(name, operands, got, high, low), np.finfo(dtype).tiny
            if "fp64 results" in notes or dtype == "f4" and ("flush" in notes or name.startswith("tl.")):
                errors[(got == 0) & (np.abs(high) < tiny * 1.0001)] = 0
                errors[np.any([(x != 0) & (np.abs(x) < tiny) for x in operands], axis=0)] = 0
            if dtype == "f4" and slope:
                errors -= float(slope) * np.nan_to_num(np.abs(operands[0]), posinf=0)
        worst = errors.argmax()
        print(f"{name} {dtype}: {errors[worst]:.2f} ulp")
        if errors[worst] > float(single if dtype == "f4" else double) + 1e-6:
            found.append(f"{name}{[x[worst] for x in operands]} = {got[worst]}, not {high[worst]}: {errors[worst]} ulp")
    return found


GROUPS = [list(BOUNDS)[start : start + 13] for start in range(0, len(BOUNDS), 13)]
each_group = pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}-{names[-1]}")
SAMPLES = {"f4": 2048, "f8": 768}


def test_the_docs_bound_every_function_that_has_a_reference():
    assert {name.removeprefix("tl.") for name in BOUNDS} == set(REFERENCES)


def test_the_docs_name_every_function_of_libdevice():
    family = r"((add|sub|mul|div|rcp|sqrt)|\w+2\w+)_r[nzdu]"
    names = [name for name in vars(libdevice) if name[0].isalpha() and not re.fullmatch(family, name)]
    assert [name for name in names if f"`{name}`" not in DOCS] == []


@each_group
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_error_bounds(tw_target, names, dtype):
    count = 1 << 20 if tw_target.device.type == "cuda" and dtype == "f4" else SAMPLES[dtype]
    assert violations(names, dtype, count, tw_target.device) == []


@pytest.mark.slow
@each_group
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_error_bounds_on_many_samples(tw_target, names, dtype):
    assert violations(names, dtype, 1 << 20 if dtype == "f4" else 1 << 14, tw_target.device, block=4096) == []


@pytest.fixture
def sloppy_instructions(monkeypatch):
    """The interpreter with the worst GPU that the docs allow for: 2 ulp off, and flushing subnormals."""
    random = np.random.default_rng(0)

    def spoil(name, flush):
        definition = DEFINITIONS[name]

        def flushed(x):
            return np.where(flush & (np.abs(x) < np.finfo("f4").tiny), x * 0, x)

        def evaluate(op, *arrays):
            exact = definition.evaluate(op, *(flushed(x).astype("f8") for x in arrays))
            nearest = exact.astype("f4")
            ulp = np.spacing(np.abs(nearest)) * np.where(np.abs(exact) < np.abs(nearest), 0.5, 1)
            noise = np.where((nearest != exact) & np.isfinite(ulp), random.uniform(-1.5, 1.5, exact.shape) * ulp, 0)
            return flushed(np.where(noise == 0, exact, exact + noise).astype("f4"))

        monkeypatch.setitem(DEFINITIONS, name, dataclasses.replace(definition, evaluate=evaluate))

    for name in ("exp2", "log2", "rsqrt", "sqrt", "div"):
        spoil(name, flush=name != "div")


@each_group
def test_error_bounds_hold_with_approximate_instructions(sloppy_instructions, names):
    with tw.target("interpreter"):  # a block size of its own, so that the kernel is traced afresh
        assert violations(names, "f4", 1 << 16, "cpu", block=1 << 15) == []


def test_fast_functions(tw_target):
    random, inputs = np.random.default_rng(0), []
    for _, low, high in ABSOLUTE_BOUNDS.values():
        low, high = float(low), float(high)
        spread = np.geomspace(low, high, 512) if low > 0 else np.linspace(low, high, 512)
        x = np.concatenate([spread, random.uniform(max(low, -3), min(high, 3), 512)]).astype("f4")
        inputs.append((x, random.permutation(x)))
    for (name, (bound, *_)), (x, y), got in zip(
        ABSOLUTE_BOUNDS.items(), inputs, run(list(ABSOLUTE_BOUNDS), inputs, tw_target.device)
    ):
        exact = REFERENCES[name[5:-1]][0](*(v.astype("f8") for v in (x, y)[: 1 + (name in BINARY)]))
        assert np.max(np.abs(got - exact) / np.maximum(1, np.abs(exact))) <= float(bound), name


def test_whole_powers_and_logarithms_are_exact(tw_target):
    n = np.resize(np.arange(-126, 128, dtype="f4"), 256)
    tens = np.resize(np.arange(11, dtype="f4"), 256)
    got = run(["tl.exp2", "exp2", "log2", "log10"], [(n,), (n,), (2**n,), (10**tens,)], tw_target.device)
    np.testing.assert_array_equal(got, [2**n, 2**n, n, tens])


@pytest.mark.slow
def test_the_coefficients_are_what_the_fit_derives():
    from tilewright.language.math import coefficients, fit

    assert Path(coefficients.__file__).read_text() == fit.table()
