"""The Bessel functions against mpmath, within the bound in docs/maths.md."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from mpmath import mp

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

BOUND_IN_ULPS = 8
inf, nan = math.inf, math.nan
SPECIAL = [0.0, -0.0, inf, -inf, nan]
# name: (the function, its order, its values at SPECIAL)
REFERENCES = {
    "j0": (mp.besselj, 0, [1, 1, 0, 0, nan]),
    "j1": (mp.besselj, 1, [0, 0, 0, 0, nan]),
    "y0": (mp.bessely, 0, [-inf, -inf, 0, nan, nan]),
    "y1": (mp.bessely, 1, [-inf, -inf, 0, nan, nan]),
    "cyl_bessel_i0": (mp.besseli, 0, [1, 1, inf, inf, nan]),
    "cyl_bessel_i1": (mp.besseli, 1, [0, 0, inf, -inf, nan]),
}


@tw.jit
def apply_each(x, out, FUNCTIONS: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    for n in tl.static_range(len(FUNCTIONS)):
        tl.store(out + n * 64 * tl.num_programs(0) + at, FUNCTIONS[n](tl.load(x + at)))


@cache
def case(dtype, count):
    random = np.random.default_rng(0)
    edges = [1e-30, -0.3, 3.9999998, 4, 7.9999995, 8, -9, 91.5, 713, 1e30]
    spread = [random.uniform(0, 10, count), 10 ** random.uniform(-3, 2, count), 10 ** random.uniform(2, 12, count)]
    x = np.r_[SPECIAL, edges, np.stack(spread, 1).ravel()][:count].astype(dtype)
    with mp.workprec(90):
        exact = [
            special + [nan if name[0] == "y" and v < 0 else float(f(order, float(v))) for v in x[len(SPECIAL) :]]
            for name, (f, order, special) in REFERENCES.items()
        ]
    return x, np.array(exact)


@pytest.mark.parametrize(
    ("dtype", "count"), [("f4", 64), *(pytest.param(dtype, 512, marks=pytest.mark.slow) for dtype in ("f4", "f8"))]
)
def test_error_bound(tw_target, dtype, count):
    (x, exact), functions = case(dtype, count), tuple(getattr(libdevice, name) for name in REFERENCES)
    arguments = torch.from_numpy(x).to(tw_target.device)
    apply_each[(count // 64,)](arguments, out := arguments.new_empty(len(functions), count), functions)
    for name, got, wanted in zip(REFERENCES, out.cpu().numpy(), exact):
        with np.errstate(all="ignore"):
            wave = np.where(np.abs(x) > 0.5, np.abs(x) ** -0.5, 0) * (len(name) == 2)
            rounded = wanted.astype(dtype)
            ulps = np.abs(got - wanted) / np.spacing(np.maximum(np.abs(rounded), wave).astype(dtype))
        np.testing.assert_array_equal(got[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)], name)
        print(name, ulps[np.isfinite(rounded)].max())
        assert ulps[np.isfinite(rounded)].max() <= BOUND_IN_ULPS, name


@tw.jit
def store_each(n, x, out):
    at = tl.arange(0, 128)
    tl.store(out + at, libdevice.jn(tl.load(n + at), tl.load(x + at)))
    tl.store(out + 128 + at, libdevice.yn(tl.load(n + at), tl.load(x + at)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_order(tw_target, dtype):
    random = np.random.default_rng(0)
    n = np.r_[-1, 0, 3, 3, 3, 3, random.integers(0, 40, 122)]
    x = np.r_[1, 0, 0, inf, nan, -2.5, (n[6:] + 1) * 2 ** random.uniform(-2, 2, 122)].astype(dtype)
    orders, arguments = (torch.from_numpy(array).to(tw_target.device) for array in (n, x))
    store_each[(1,)](orders, arguments, out := arguments.new_empty(2, 128))
    np.testing.assert_array_equal(out.cpu()[:, :5], [[nan, 1, 0, 0, nan], [nan, -inf, -inf, 0, nan]])
    for function, got, first in zip((mp.besselj, mp.bessely), out.cpu().numpy(), (5, 6)):
        order, at = n[first:], x[first:]
        wanted = np.array([float(function(int(k), float(v))) for k, v in zip(order, at)])
        size = np.maximum(np.abs(wanted), (np.abs(at) > order) * np.abs(at) ** -0.5).astype(dtype)
        assert np.all(np.abs(got[first:] - wanted) / np.spacing(size) <= BOUND_IN_ULPS + 4 * order)
