"""Accurate exponentials, and the hyperbolic functions made of them."""

from __future__ import annotations

import math
from fractions import Fraction

from ..operators import primitive, where
from ..semantics.values import tensor
from . import floats as f
from .floats import LN2, LN10, apply, divided, fused, magnitude, on_floats, polynomial


def _whole_part(rounded: tensor) -> tensor:
    return f.bits_of(rounded) - f.bits_of(f.constant(f.rounder(rounded), rounded))


def _within_range(x: tensor, log_base: Fraction) -> tensor:
    """x, clamped to just past where base**x overflows and underflows."""
    bias, doubling = x.dtype.exponent_bias, float(LN2 / log_base)
    return f.limited(x, -(bias + x.dtype.fp_mantissa_width + 2) * doubling, (bias + 3) * doubling)


def _reduced(x: tensor, log_base: Fraction) -> tuple[tensor, tensor]:
    """(n + rounder, r) such that base**x = 2**n * e**r."""
    rounded = fused(x, log_base / LN2, f.rounder(x))
    n = rounded - f.rounder(x)
    high, low = f.pieces(-LN2 / log_base, x)
    return rounded, fused(n, low, fused(n, high, x)) * float(log_base)


def _small_expm1(r: tensor) -> tensor:
    return fused(r * r, polynomial("exp", r), r)


def exponential(x: tensor, tail: tensor | None = None, log_base: Fraction = Fraction(1), halve: bool = False) -> tensor:
    """base**x * e**tail, for a tiny `tail`; or half of it, for x >= 0, without overflowing on the way."""
    if not f.is_native("exp2", x):
        rounded, r = _reduced(_within_range(x, log_base), log_base)
        return f.scaled(_small_expm1(r if tail is None else r + tail) + 1, _whole_part(rounded) - int(halve))
    # Only n is clamped: r then carries overflow, underflow and NaN into the instruction. Both pieces are positive,
    # so that an infinite x stays infinite.
    high, low = f.pieces(log_base / LN2, x, rounding=math.floor)
    rounder, bias = f.rounder(x) - halve, x.dtype.exponent_bias
    # It is clamped as a share of its range, since a GPU limits an FMA's result to [0, 1] for nothing.
    lowest, span = 1 - bias, 2 * bias - 1
    share = apply("min", apply("max", fused(x, high / span, -lowest / span), 0), 1)
    rounded = fused(share, span, rounder + lowest)
    r = fused(x, low, fused(x, high, rounder - rounded))
    return primitive("exp2", r if tail is None else fused(tail, 1 / LN2, r)) * f.power_from_rounded(rounded)


@on_floats
def exp(x: tensor) -> tensor:
    """e**x."""
    return exponential(x)


@on_floats
def exp10(x: tensor) -> tensor:
    """10**x."""
    return exponential(x, log_base=LN10)


@on_floats
def exp2(x: tensor) -> tensor:
    """2**x."""
    if f.is_native("exp2", x) and f.may_flush():
        return primitive("exp2", x)
    x = _within_range(x, LN2)
    rounded = x + f.rounder(x)
    r = x - (rounded - f.rounder(x))
    return f.scaled(fused(polynomial("exp2", r), r, 1), _whole_part(rounded))


def quick_exp2(x: tensor, factor: float = 1.0) -> tensor:
    """2**(x * factor) in the fewest instructions. In fp32, subnormal results may be flushed to zero."""
    if x.dtype.bits == 64:
        return exp2(x * factor)
    if f.is_native("exp2", x):
        return primitive("exp2", x * factor)
    # Rounding down gives the scale an exponent field of 0 below the normal range, and of infinity just above it.
    x = f.limited(x, *sorted((-126.5 / factor, 128.5 / factor)))
    n = primitive("floor", x * factor)
    r = x - n if factor == 1 else fused(x, factor, f.negated(n))
    return fused(polynomial("exp2_from_floor", r), r, 1) * f.power_from_rounded(n + f.rounder(x))


@on_floats
def expm1(x: tensor) -> tensor:
    """e**x - 1, accurate for small x too."""
    rounded, r = _reduced(f.limited(x, -40, (x.dtype.exponent_bias + 1.25) * float(LN2)), Fraction(1))
    small, half_scale = _small_expm1(r), f.power_from_rounded(rounded - 1)
    return where(magnitude(x) < 2.0**-60, x, fused(small, half_scale, half_scale - 0.5) * 2)


@on_floats
def cosh(x: tensor) -> tensor:
    """The hyperbolic cosine."""
    half = exponential(magnitude(x), halve=True)
    return half + divided(0.25, half)


@on_floats
def sinh(x: tensor) -> tensor:
    """The hyperbolic sine."""
    a = magnitude(x)
    half = exponential(a, halve=True)
    return f.signed_as(where(a < 1, f.odd_series("sinh", a, a * a), half - divided(0.25, half)), x)


@on_floats
def tanh(x: tensor) -> tensor:
    """The hyperbolic tangent."""
    # Away from zero, tanh = 1 - 2u / (1 + u) with u = e**-2a small enough for a polynomial to beat a division.
    a = magnitude(x)
    u = quick_exp2(a, float(-2 / LN2))
    return f.signed_as(where(a < 0.7, f.odd_series("tanh", a, a * a), fused(polynomial("tanh_tail", u), u, 1)), x)
