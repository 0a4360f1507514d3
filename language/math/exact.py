"""Functions whose results are exact: rounding to whole numbers, remainders, and questions about a float's fields."""

from __future__ import annotations

import math
from typing import Any

from ...compiler.ir import types as t
from ..operators import maximum, minimum, primitive, where
from ..semantics.promotion import broadcast_together, cast, to_tensor
from ..semantics.values import method, tensor
from . import floats as f
from .floats import apply, divided, fused, magnitude, on_floats


@method
def abs(x: Any) -> tensor:
    """The magnitude of each element."""
    x = to_tensor(x)
    if x.dtype.is_fp8() and x.dtype.specials != "fnuz":  # arithmetic would saturate an infinity
        return cast(f.bits_of(x) & 0x7F, x.dtype, bitcast=True)
    if x.dtype.is_ptr():
        raise TypeError(f"abs needs numbers, not {x.dtype}")
    return magnitude(x) if x.dtype.is_floating() else primitive("max", x, -x) if x.dtype.is_int_signed() else x


def fma(x: Any, y: Any, z: Any) -> tensor:
    """x * y + z, rounded once."""
    return primitive("fma", *f.float_operands("fma", x, y, z))


@method
@on_floats
def floor(x: tensor) -> tensor:
    """The greatest whole number that is not above x."""
    return primitive("floor", x)


@method
@on_floats
def ceil(x: tensor) -> tensor:
    """The least whole number that is not below x."""
    return primitive("ceil", x)


@on_floats
def trunc(x: tensor) -> tensor:
    """x without its fraction, so rounded toward zero."""
    return primitive("trunc", x)


@on_floats
def rint(x: tensor) -> tensor:
    """The nearest whole number; halves go to the even one."""
    return primitive("rint", x)


@on_floats
def round(x: tensor) -> tensor:
    """The nearest whole number; halves go away from zero."""
    just_under_half = 0.5 - 2.0 ** -(x.dtype.fp_mantissa_width + 2)
    return primitive("trunc", x + f.signed_as(f.constant(just_under_half, x), x))


@on_floats
def copysign(x: tensor, y: tensor) -> tensor:
    """The magnitude of x with the sign of y."""
    return f.signed_as(x, y)


@on_floats
def signbit(x: tensor) -> tensor:
    """1 where the sign bit is set, as it is in -0.0, and otherwise 0."""
    return cast(f.bits_of(x) < 0, t.int32)


@on_floats
def isnan(x: tensor) -> tensor:
    """Whether x is NaN."""
    return x != x


@on_floats
def isinf(x: tensor) -> tensor:
    """Whether x is infinite, with either sign."""
    return magnitude(x) == math.inf


@on_floats
def isfinite(x: tensor) -> tensor:
    """Whether x is neither infinite nor NaN."""
    return magnitude(x) < math.inf


@on_floats
def saturatef(x: tensor) -> tensor:
    """x limited to [0, 1]. NaN gives 0."""
    return where(x > 0, apply("min", x, 1), 0)


@on_floats
def fdim(x: tensor, y: tensor) -> tensor:
    """x - y where that is positive, and otherwise 0."""
    return where(x <= y, 0, x - y)


def stepped(x: tensor, up: tensor) -> tensor:
    """The float next above x, or next below it."""
    bits = where(x == 0, f.bits_of(where(up, f.constant(0.0, x), f.constant(-0.0, x))), f.bits_of(x))
    return cast(where(up == (bits < 0), bits - 1, bits + 1), x.dtype, bitcast=True)


def nextafter(x: Any, y: Any) -> tensor:
    """The float next to x in the direction of y."""
    x, y = f.float_operands("nextafter", x, y)
    return where((x < y) | (x > y), stepped(x, x < y), where(x == x, y, x))


def ldexp(x: Any, n: Any) -> tensor:
    """x * 2**n, for an integer n."""
    (x,), n = f.float_operands("ldexp", x), to_tensor(n)
    if not n.dtype.is_int():
        raise TypeError(f"ldexp's exponent must be an integer, not {n.dtype}")
    n = minimum(maximum(n, -4096) if n.dtype.is_int_signed() else n, 4096)
    return cast(f.times_power_of_two(*broadcast_together(f.widened(x), n)), x.dtype)


@on_floats
def ilogb(x: tensor) -> tensor:
    """The binary exponent of x, as an int32."""
    special = where(magnitude(x) == math.inf, t.int32.get_int_max_value(), t.int32.get_int_min_value())
    return where(f.is_regular(magnitude(x)), cast(f.decomposed(x)[1], t.int32), special)


@on_floats
def logb(x: tensor) -> tensor:
    """The binary exponent of x, as a float."""
    a = magnitude(x)
    return where(f.is_regular(a), cast(ilogb(x), x.dtype), where(a == 0, -math.inf, a))


def _distant_remainder(a: tensor, b: tensor) -> list[tensor]:
    """a modulo b, give or take b, for a far above b: (A * 2**d) mod B on whole mantissas, by repeated squaring."""
    width, squarings = a.dtype.fp_mantissa_width, 4 if a.dtype.bits == 32 else 6
    (dividend, high), (modulus, low) = f.decomposed(a), f.decomposed(b)
    dividend, modulus, distance = dividend * 2.0**width, modulus * 2.0**width, high - low

    def centred(x: tensor) -> tensor:
        return fused(primitive("rint", divided(x, modulus)), f.negated(modulus), x)

    def times(x: tensor, y: tensor) -> tensor:
        product, error = f.two_product(x, y)
        return centred(product) + error

    power = f.power_of_two(distance >> squarings, a)
    for bit in reversed(range(squarings)):
        power = times(power, power)
        power = centred(where(distance >> bit & 1, power * 2, power))
    return [f.times_power_of_two(times(power, centred(dividend)), low - width)]


@on_floats
def fmod(x: tensor, y: tensor) -> tensor:
    """What is left of x after a whole number of y, with the sign of x."""
    a, b = magnitude(x), magnitude(y)
    quotient = primitive("trunc", divided(a, b))
    distant = (quotient >= 2.0**x.dtype.fp_mantissa_width) & (a < math.inf) & (b > 0)
    near = where(quotient < math.inf, fused(f.negated(quotient), b, a), math.nan)
    (left,) = f.rarely(distant, lambda: _distant_remainder(a, b), [near])
    return where(a < b, x, f.signed_as(where(left < 0, left + b, left), x))


@on_floats
def remainder(x: tensor, y: tensor) -> tensor:
    """x less the nearest multiple of y; ties go to the even multiple."""
    b = magnitude(y)
    left = fmod(magnitude(x), b * 2)
    once = left - b
    left = where(left * 2 > b, where(once * 2 >= b, once - b, once), left)
    return f.from_bits(f.bits_of(left) ^ f.sign_of(x))
