"""Circular functions, accurate for every argument, and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from ...compiler.ir import types as t
from ..operators import primitive, where
from ..semantics.promotion import cast
from ..semantics.values import tensor
from . import floats as f
from .floats import PI, apply, divided, fused, magnitude, on_floats, polynomial, root


def _turns_per_unit(exponent: tensor, largest: int) -> list[tensor]:
    """The first three words of the fraction of 2**exponent / (2 pi), for exponents from minus a word's bits up."""
    size = exponent.dtype.bits
    count = largest // size + 5
    digits = int((1 << size * (count - 1)) / (2 * PI))
    table = [digits >> size * (count - 1 - n) & (1 << size) - 1 for n in range(count)]
    position = cast(exponent + size, t.integer(size, signed=False))
    index, shift = position >> size.bit_length() - 1, position & size - 1
    words = [f.constant(word, position) for word in table[:4]]
    for n in range(1, count - 3):
        here = index == n
        words = [where(here, word, earlier) for word, earlier in zip(table[n:], words)]
    return [word << shift | following >> size - shift for word, following in zip(words, words[1:])]


def _reduced_exactly(a: tensor) -> list[tensor]:
    """Payne and Hanek's reduction: multiply the mantissa by just the bits of 1 / (2 pi) that matter."""
    size, width, bias = a.dtype.bits, a.dtype.fp_mantissa_width, a.dtype.exponent_bias
    mantissa = f.bits_of(a, signed=False) & (1 << width) - 1 | 1 << width
    first, second, third = _turns_per_unit((f.bits_of(a) >> width) - (bias + width), bias - width)
    partial = mantissa * second
    low = partial + primitive("mulhi", mantissa, third)
    high = mantissa * first + primitive("mulhi", mantissa, second) + cast(low < partial, low.dtype)
    # Both words are read as signed, so that an angle just short of a quarter turn cancels in integers.
    high, low = (cast(word, t.integer(size)) for word in (high + (low >> size - 1), low))
    quadrant = high + (1 << size - 3) >> size - 2
    high -= quadrant << size - 2
    leading = cast(high, a.dtype)
    rest = fused(cast(low, a.dtype), 2.0**-size, cast(high - cast(leading, high.dtype), a.dtype))
    unit, unit_low = f.pieces(2 * PI / 2**size, a)
    return [fused(leading, unit, fused(leading, unit_low, rest * unit)), quadrant]


def _reduced(x: tensor) -> list[tensor]:
    """(r, n) with |x| = r + n * pi/2 and r within about pi/4 of zero. Only the two low bits of n count."""
    a, rounder = magnitude(x), 1.5 * 2.0**x.dtype.fp_mantissa_width
    rounded = fused(a, 2 / PI, rounder)
    n, r = rounded - rounder, a
    for piece in f.pieces(-PI / 2, x, 3):
        r = fused(n, piece, r)
    huge = (a > (2.0**20 if x.dtype.bits == 32 else 2.0**40)) & (a < math.inf)
    return f.rarely(huge, lambda: _reduced_exactly(a), [r, f.bits_of(rounded)], is_straight=True)


def _sine_and_cosine(r: tensor) -> tuple[tensor, tensor]:
    square = r * r
    return f.odd_series("sin", r, square), fused(polynomial("cos", square), square, 1)


def _sine(r: tensor, quadrant: tensor) -> tensor:
    sine, cosine = _sine_and_cosine(r)
    return f.from_bits(f.bits_of(where(quadrant & 1, cosine, sine)) ^ (quadrant & 2) << r.dtype.bits - 2)


def _odd(result: tensor, x: tensor) -> tensor:
    """An odd function's value at x, from its value at |x|."""
    return f.from_bits(f.bits_of(result) ^ f.sign_of(x))


@on_floats
def sin(x: tensor) -> tensor:
    """The sine of x radians."""
    return _odd(_sine(*_reduced(x)), x)


@on_floats
def cos(x: tensor) -> tensor:
    """The cosine of x radians."""
    r, quadrant = _reduced(x)
    return _sine(r, quadrant + 1)


@on_floats
def tan(x: tensor) -> tensor:
    """The tangent of x radians."""
    r, quadrant = _reduced(x)
    (sine, cosine), swapped = _sine_and_cosine(r), quadrant & 1
    return _odd(divided(where(swapped, f.negated(cosine), sine), where(swapped, sine, cosine)), x)


def _reduced_half_turns(x: tensor) -> tuple[tensor, tensor]:
    a = magnitude(x)
    a = fused(primitive("floor", a * 0.5), -2, a)
    rounder = 1.5 * 2.0**x.dtype.fp_mantissa_width
    rounded = fused(a, 2, rounder)
    r, (pi, pi_low) = fused(rounded - rounder, -0.5, a), f.pieces(PI, x)
    return fused(r, pi, r * pi_low), f.bits_of(rounded)


@on_floats
def sinpi(x: tensor) -> tensor:
    """sin(pi * x), with no rounding of the product."""
    return _odd(_sine(*_reduced_half_turns(x)) + 0.0, x)  # adding zero turns -0 into +0


@on_floats
def cospi(x: tensor) -> tensor:
    """cos(pi * x), with no rounding of the product."""
    r, quadrant = _reduced_half_turns(x)
    return _sine(r, quadrant + 1) + 0.0


def _taken_from(angle: Fraction, x: tensor) -> tensor:
    high, low = f.pieces(angle, x)
    return high - (x - low)


def _small_arcsine(x: tensor) -> tuple[tensor, tensor]:
    """Whether |x| > 1/2; and acos(|x|) / 2 if so, else asin(|x|)."""
    a = magnitude(x)
    far = a > 0.5
    square = where(far, fused(a, -0.5, 0.5), a * a)
    return far, f.odd_series("asin", where(far, root(square), a), square)


@on_floats
def asin(x: tensor) -> tensor:
    """The inverse sine, in [-pi/2, pi/2]."""
    far, angle = _small_arcsine(x)
    return f.signed_as(where(far, _taken_from(PI / 2, angle * 2), angle), x)


@on_floats
def acos(x: tensor) -> tensor:
    """The inverse cosine, in [0, pi]."""
    far, angle = _small_arcsine(x)
    near_an_end = where(x < 0, _taken_from(PI, angle * 2), angle * 2)
    return where(far, near_an_end, _taken_from(PI / 2, f.signed_as(angle, x)))


def _arctangent(ratio: tensor, steep: tensor) -> tensor:
    angle = f.odd_series("atan", ratio, ratio * ratio)
    return where(steep, _taken_from(PI / 2, angle), angle)


@on_floats
def atan(x: tensor) -> tensor:
    """The inverse tangent, in [-pi/2, pi/2]."""
    a = magnitude(x)
    return f.signed_as(_arctangent(where(a > 1, divided(1, a), a), a > 1), x)


@on_floats
def atan2(y: tensor, x: tensor) -> tensor:
    """The angle of the point (x, y), in [-pi, pi]."""
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    ratio = divided(where(steep, run, rise), where(steep, rise, run))
    angle = _arctangent(where(rise == run, apply("min", apply("ceil", run), 1), ratio), steep)  # 0/0 is 0; inf/inf, 1
    return f.signed_as(where(f.bits_of(x) < 0, _taken_from(PI, angle), angle), y)
