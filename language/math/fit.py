"""Derives the library's polynomials. `python -m tilewright.language.math.fit` rewrites coefficients.py."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mpmath import mp

Real = Any  # an mpmath number
_GRID_POINTS, _EXCHANGES = 400, 5


@dataclass(frozen=True)
class Fit:
    """P(t) approximates `wanted` on [low, high]; an error in P, times `weight`, is a relative error in the result."""

    wanted: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    low: float
    high: float
    tolerance: float = 0.4  # in units of rounding: 2**-24 or 2**-53


def _odd(function: Callable[[Real], Real], limit: float, tolerance: float = 0.4) -> Fit:
    """function(x) = x + x**3 * P(x**2) for |x| <= limit."""

    def ratio(s: Real) -> Real:
        return function(mp.sqrt(s)) / mp.sqrt(s)

    return Fit(lambda s: (ratio(s) - 1) / s, lambda s: s / ratio(s), 0, limit**2, tolerance)


def _relative(function: Callable[[Real], Real], low: float, high: float) -> Fit:
    return Fit(function, lambda t: 1 / function(t), low, high)


def _erfcx(q: Real) -> Real:
    a = 3 * (1 + q) / (1 - q)
    return (1 + 2 * a) * mp.erfc(a) * mp.exp(a * a)


def _erfinv(w: Real) -> Real:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def _stirling(s: Real) -> Real:
    a = 1 / mp.sqrt(s)
    return (mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2) * a


def _hankel(order: int, s: Real) -> Real:
    """P + iQ at a = s**-0.5, as bessel.py defines them."""
    a = 1 / mp.sqrt(s)
    wave = mp.mpc(mp.besselj(order, a), mp.bessely(order, a))
    return wave * mp.sqrt(mp.pi * a / 2) * mp.expj((2 * order + 1) * mp.pi / 4 - a)


def _bessel(order: int) -> dict[str, Fit]:
    def after_first_term(function: Callable[[int, Real], Real], s: Real) -> Real:
        return (function(order, mp.sqrt(s)) / mp.sqrt(s) ** order - 0.5**order) / s

    def regular_part_of_y(t: Real) -> Real:
        a = mp.sqrt(t + 8)
        return (mp.bessely(order, a) - 2 / mp.pi * (mp.log(a) * mp.besselj(order, a) - order / a)) / a**order

    def far_i(t: Real) -> Real:
        a = 1 / (t + 1 / 16)
        return mp.besseli(order, a) * mp.sqrt(a) * mp.exp(-a)

    def weight_of_i(s: Real) -> Real:
        return s * mp.sqrt(s) ** order / mp.besseli(order, mp.sqrt(s))

    return {
        f"j{order}": Fit(lambda t: after_first_term(mp.besselj, t + 8), lambda t: (t + 8) * 2**order, -8, 8),
        f"y{order}": Fit(regular_part_of_y, lambda t: 4**order, -8, 8),
        f"hankel_p{order}": Fit(lambda s: _hankel(order, s).real, lambda s: 1, 0, 1 / 16),
        f"hankel_q{order}": Fit(lambda s: _hankel(order, s).imag / mp.sqrt(s), mp.sqrt, 0, 1 / 16),
        f"i{order}": Fit(lambda s: after_first_term(mp.besseli, s), weight_of_i, 0, 64),
        f"i{order}_far": _relative(far_i, -1 / 16, 1 / 16),
    }


def fits(bits: int) -> dict[str, Fit]:
    """Every polynomial for floats of this size. The function that uses one says what its variable is."""
    single = bits == 32
    erf_end, middle, erfinv_end = (3, 3, 4.01) if single else (5, 4, 6.01)
    return {
        "exp": Fit(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -0.3467, 0.3467),
        "exp2": Fit(lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5),
        # The weight pins it at 1, so that neighbouring powers of two meet.
        "exp2_from_floor": Fit(lambda r: (2**r - 1) / r, lambda r: r / 2**r * (1 + 1e-3 / (1 - r)), 0, 1, 2),
        "sinh": _odd(mp.sinh, 1),
        "tanh": _odd(mp.tanh, 0.7, 0.8),
        "tanh_tail": Fit(lambda u: -2 / (1 + u), lambda u: u * (1 + u) / (1 - u), 0, 0.2467, 0.5),
        "log": Fit(lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f), -0.2929, 0.4143, 0.6),
        "log_extended": Fit(
            lambda s: ((mp.atanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s - mp.mpf(1) / 3) / s,
            lambda s: s * s,
            0,
            0.0295,
            2e-4,
        ),
        "sin": _odd(mp.sin, 0.83),
        "cos": Fit(lambda s: (mp.cos(mp.sqrt(s)) - 1) / s, lambda s: s / mp.cos(mp.sqrt(s)), 0, 0.83**2),
        "asin": _odd(mp.asin, 0.5),
        "atan": _odd(mp.atan, 1),
        "erf": Fit(lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1, lambda s: mp.sqrt(s) / mp.erf(mp.sqrt(s)), 0, 1, 0.6),
        "erf_tail": Fit(
            lambda t: mp.log(mp.erfc(1 + t), 2), lambda t: mp.erfc(1 + t) + 2.0 ** (-22 if single else -51), 0, erf_end
        ),
        "erfcx": _relative(_erfcx, -1, 1),
        "erfinv": _relative(lambda t: _erfinv(t + 2.5), -2.5, 2.5),
        "erfinv_tail": _relative(lambda t: _erfinv((t + middle) ** 2), 2.23 - middle, erfinv_end - middle),
        "lgamma": Fit(lambda t: mp.loggamma(2 + t) / t, lambda t: 4, -0.5, 0.5),
        "stirling": Fit(_stirling, lambda s: mp.sqrt(s) / 7, 0, 1 / 7.5**2),
        **_bessel(0),
        **_bessel(1),
    }


def _exchange(points: list[tuple[Real, Real, Real]], terms: int) -> tuple[list[Real], Real]:
    """Remez's algorithm on (t, wanted, weight) points: the best polynomial of `terms` terms, and its error."""
    chosen = [points[(2 * n + 1) * len(points) // (2 * terms + 2)] for n in range(terms + 1)]
    for _ in range(_EXCHANGES):
        rows = [[t**k for k in range(terms)] + [(-1) ** n / weight] for n, (t, _, weight) in enumerate(chosen)]
        coefficients = list(mp.lu_solve(rows, [wanted for _, wanted, _ in chosen]))[:terms]
        errors = [((mp.polyval(coefficients[::-1], point[0]) - point[1]) * point[2], point) for point in points]
        runs = itertools.groupby(errors, lambda entry: entry[0] > 0)
        peaks = [max(run, key=lambda entry: abs(entry[0])) for _, run in runs]
        while len(peaks) > terms + 1:
            peaks.pop(0 if abs(peaks[0][0]) < abs(peaks[-1][0]) else -1)
        chosen = [point for _, point in peaks]
    return coefficients, max(abs(error) for error, _ in errors)


def derive(fit: Fit, bits: int) -> list[str]:
    """The coefficients, lowest power first, of the shortest polynomial within the fit's tolerance."""
    kind = np.dtype(f"f{bits // 8}").type
    with mp.workdps(80):
        nodes = [(1 - mp.cospi(mp.mpf(2 * n + 1) / (2 * _GRID_POINTS))) / 2 for n in range(_GRID_POINTS)]
        grid = [fit.low + (fit.high - fit.low) * node for node in nodes]
        points = [(t, fit.wanted(t), abs(mp.mpf(fit.weight(t)))) for t in grid]
        for terms in itertools.count(1):
            coefficients, error = _exchange(points, terms)
            if error <= fit.tolerance * float(np.finfo(kind).epsneg):
                break
    return [str(kind(float(coefficient))) for coefficient in coefficients]


def table() -> str:
    """The text of coefficients.py."""
    lines = ['"""Polynomials by name and float size, lowest power first. fit.py writes this file."""', ""]
    lines += ["# fmt: off", "POLYNOMIALS: dict[tuple[str, int], list[float]] = {"]
    for bits in (32, 64):
        for name, fit in fits(bits).items():
            entry = f'("{name}", {bits}): [{", ".join(derive(fit, bits))}],'
            lines += textwrap.wrap(entry, 120, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    Path(__file__).with_name("coefficients.py").write_text(table())
