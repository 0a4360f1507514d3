"""Accurate logarithms, and the inverse hyperbolic functions made of them."""

from __future__ import annotations

import math
from fractions import Fraction

from ...compiler.ir.types import int32
from ..operators import primitive, where
from ..semantics.promotion import cast
from ..semantics.values import tensor
from . import floats as f
from .floats import LN2, LN10, divided, fused, magnitude, on_floats, polynomial, root


def _around_one(x: tensor) -> tuple[tensor, tensor]:
    """(m, e) with x = m * 2**e and m within a factor of sqrt(2) of 1, for a positive normal x."""
    bits, width = f.bits_of(x), x.dtype.fp_mantissa_width
    exponent = bits - f.bits_of(f.constant(math.sqrt(0.5), x)) >> width
    return f.from_bits(bits - (exponent << width)), exponent


def _as_float(exponent: tensor, like: tensor) -> tensor:
    return cast(cast(exponent, int32), like.dtype)


def _reduced(x: tensor) -> tuple[tensor, tensor, tensor]:
    """As `_around_one`, with subnormals too and e a float; and a normal number of x's kind, for `_finished`."""
    subnormal, width = x < 2.0 ** (1 - x.dtype.exponent_bias), x.dtype.fp_mantissa_width
    normal = where(subnormal, x * 2.0**width, x)
    mantissa, exponent = _around_one(normal)
    return mantissa, _as_float(where(subnormal, exponent - width, exponent), x), normal


def _finished(result: tensor, x: tensor) -> tensor:
    """Supply the logarithms of zero, negative numbers, infinity and NaN."""
    if f.is_native("log2", x):
        return where(f.is_regular(x), result, primitive("log2", x))
    return where(f.is_regular(x), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def _natural(r: tensor, exponent: tensor) -> tensor:
    """log((1 + r) * 2**exponent)."""
    return fused(exponent, LN2, fused(polynomial("log", r) * r, r, r))


@on_floats
def log(x: tensor) -> tensor:
    """The natural logarithm."""
    mantissa, exponent, normal = _reduced(x)
    return _finished(_natural(mantissa - 1, exponent), normal)


@on_floats
def log2(x: tensor) -> tensor:
    """The logarithm to base 2."""
    mantissa, exponent, normal = _reduced(x)
    r = mantissa - 1
    return _finished(fused(fused(polynomial("log", r) * r, r, r), 1 / LN2, exponent), normal)


@on_floats
def log10(x: tensor) -> tensor:
    """The logarithm to base 10."""
    mantissa, exponent, normal = _reduced(x)
    r = mantissa - 1
    (high, low), (doubling_high, doubling_low) = f.pieces(1 / LN10, x), f.pieces(LN2 / LN10, x)
    small = fused(polynomial("log", r) * r * r, high, fused(r, low, exponent * doubling_low))
    return _finished(fused(exponent, doubling_high, fused(r, high, small)), normal)


@on_floats
def log1p(x: tensor) -> tensor:
    """log(1 + x), accurate for small x too."""
    total = x + 1
    mantissa, exponent = _around_one(total)
    # Scaling x itself keeps the bits that the sum lost.
    scale = f.power_of_two(-exponent, x)
    r = where(x < 2.0**60, fused(x, scale, scale - 1), mantissa - 1)
    return where(x == 0, x, _finished(_natural(r, _as_float(exponent, x)), total))


def extended_log(x: tensor) -> tuple[tensor, tensor]:
    """log(x) as a sum of two floats, good to a dozen bits more than one float holds."""
    mantissa, exponent, normal = _reduced(x)
    # log(m) = 2 * (s + s**3 * (1/3 + s**2 * P(s**2))) for s = (m - 1) / (m + 1).
    r, inverse = mantissa - 1, 1 / (mantissa + 1)
    s = r * inverse
    s_low = fused(f.negated(s), r, fused(s, -2, r)) * inverse
    square, square_low = f.two_product(s, s)
    cube, cube_low = f.two_product(square, s)
    cube_low = fused(square * 3, s_low, fused(square_low, s, cube_low))
    third, third_low = f.pieces(Fraction(1, 3), x)
    series, series_low = f.two_sum(f.constant(third, x), fused(polynomial("log_extended", square), square, third_low))
    term, term_low = f.two_product(cube, series)
    half, half_low = f.two_sum(s, term)
    half_low += s_low + fused(cube, series_low, fused(cube_low, series, term_low))
    ln2, ln2_low = f.pieces(LN2, x)
    whole, whole_low = f.two_product(exponent, ln2)
    total, total_low = f.two_sum(whole, half * 2)
    return _finished(total, normal), total_low + fused(half_low, 2, fused(exponent, ln2_low, whole_low))


_HUGE = 2.0**60  # from here on, 1 is lost beside x, and x * x is soon to overflow


def _log1p_or_log_of_twice(usual: tensor, x: tensor) -> tensor:
    huge = x > _HUGE
    result = log1p(where(huge, x, usual))
    return where(huge, result + float(LN2), result)


@on_floats
def asinh(x: tensor) -> tensor:
    """The inverse hyperbolic sine."""
    a = magnitude(x)
    return f.signed_as(_log1p_or_log_of_twice(fused(a, divided(a, 1 + root(fused(a, a, 1))), a), a), x)


@on_floats
def acosh(x: tensor) -> tensor:
    """The inverse hyperbolic cosine."""
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_log_of_twice(excess + root(fused(excess, excess, excess * 2)), x))


@on_floats
def atanh(x: tensor) -> tensor:
    """The inverse hyperbolic tangent."""
    a = magnitude(x)
    return f.signed_as(log1p(divided(a * 2, 1 - a)) * 0.5, x)
