"""What the library's functions are built from: operands, constants, polynomials, and the fields of a float."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from ...compiler.ir import types as t
from ..operators import anywhere, primitive, where
from ..semantics.promotion import broadcast_together, cast, common_dtype, convert, is_number, to_tensor, widened
from ..semantics.tracing import tracer
from ..semantics.values import tensor, unwrap
from .coefficients import POLYNOMIALS

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")


def _pi(bits: int) -> Fraction:
    """By Machin's formula."""
    scale = 1 << bits + 16
    fifth, small = (
        sum((-1) ** k * (scale // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits // step + 2))
        for n, step in ((5, 4), (239, 15))
    )
    return Fraction(16 * fifth - 4 * small, scale)


PI = _pi(1300)  # long enough to reduce the largest fp64 angle


def float_operands(name: str, *values: Any) -> list[tensor]:
    """The arguments of a function in one float type and one shape. Python numbers follow the tensors."""
    values = unwrap(values)
    typed = [to_tensor(value).dtype for value in values if not is_number(value)]
    if typed and not any(dtype.is_floating() for dtype in typed):
        raise TypeError(f"{name} needs floats, not {typed[0]}: cast with .to(tl.float32)")
    dtype = functools.reduce(common_dtype, typed or [t.float32, *(to_tensor(value).dtype for value in values)])
    return broadcast_together(*(convert(value, dtype) for value in values))


def on_floats(function: Callable[..., tensor], contract: bool = False) -> Callable[..., tensor]:
    """Give `function` operands of one shape, all fp32 or all fp64; narrower floats are computed in fp32.

    Unless it may `contract`, its arithmetic is rounded just as written, which its error analysis relies on.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> tensor:
        operands = float_operands(function.__name__, *signature.bind(*args, **kwargs).args)
        ops = tracer().block.ops
        first = len(ops)
        result = function(*map(widened, operands))
        for op in () if contract else (inner for outer in ops[first:] for inner in outer.walk()):
            if op.name in ("add", "sub", "mul") and op.result.dtype.is_floating():
                op.attrs["exact"] = True
        return cast(result, operands[0].dtype) if result.dtype.is_floating() else result

    return call


def is_native(name: str, x: tensor) -> bool:
    return x.dtype is t.float32 and name in tracer().target.native_math


def may_flush() -> bool:
    """Whether an accurate function may be just the target's instruction, which flushes subnormals to zero."""
    return tracer().options.enable_reflect_ftz


def constant(value: Any, like: tensor) -> tensor:
    return tensor(tracer().constant(value, like.type))


def apply(name: str, *operands: Any) -> tensor:
    """A primitive on tensors of one type and on numbers."""
    like = next(operand for operand in operands if isinstance(operand, tensor))
    return primitive(name, *(x if isinstance(x, tensor) else constant(float(x), like) for x in operands))


fused, divided, magnitude, root = (functools.partial(apply, name) for name in ("fma", "div_rn", "abs", "sqrt_rn"))


def negated(x: tensor) -> tensor:
    """Unlike `-x`, which is `0 - x`, this flips the sign of zero too, and so costs no instruction on a GPU."""
    return x * -1.0


def polynomial(name: str, x: tensor) -> tensor:
    *rest, leading = POLYNOMIALS[name, x.dtype.bits]
    return functools.reduce(lambda total, coefficient: fused(total, x, coefficient), rest[::-1], constant(leading, x))


def odd_series(name: str, x: tensor, square: tensor) -> tensor:
    return fused(polynomial(name, square) * square, x, x)


def pieces(value: Fraction, like: tensor, count: int = 2, rounding: Callable[[Fraction], int] = round) -> list[float]:
    """Floats of `like`'s type, each the rounding of what the earlier ones leave of `value`."""
    found = []
    for _ in range(count):
        unit = Fraction(2) ** (math.frexp(value)[1] - 1 - like.dtype.fp_mantissa_width)
        found.append(float(rounding(value / unit) * unit))
        value -= Fraction(found[-1])
    return found


def two_sum(larger: tensor, smaller: tensor) -> tuple[tensor, tensor]:
    """A sum and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_product(x: tensor, y: Any) -> tuple[tensor, tensor]:
    """A product and its rounding error."""
    product = x * y
    return product, fused(x, y, negated(product))


def limited(x: tensor, low: float, high: float) -> tensor:
    """Clamp, and keep NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def bits_of(x: tensor, signed: bool = True) -> tensor:
    return cast(x, t.integer(x.dtype.bits, signed), bitcast=True)


def from_bits(bits: tensor) -> tensor:
    return cast(bits, t.DType(f"fp{bits.dtype.bits}"), bitcast=True)


def sign_of(x: tensor) -> tensor:
    """The sign bit, in its place."""
    return bits_of(x) & -(1 << x.dtype.bits - 1)


def signed_as(size: tensor, x: tensor) -> tensor:
    return from_bits(bits_of(size) & (1 << x.dtype.bits - 1) - 1 | sign_of(x))


def is_regular(x: tensor) -> tensor:
    """Whether x is above zero and finite."""
    infinity = 2 * x.dtype.exponent_bias + 1 << x.dtype.fp_mantissa_width
    return bits_of(x, signed=False) - 1 < constant(infinity - 1, bits_of(x, signed=False))


def rounder(like: tensor) -> float:
    """Adding this rounds a float to a whole number n, and leaves n + the exponent's bias in the low bits."""
    return 1.5 * 2.0**like.dtype.fp_mantissa_width + like.dtype.exponent_bias


def power_from_rounded(rounded: tensor) -> tensor:
    """2**n from n + rounder()."""
    return from_bits(bits_of(rounded) << rounded.dtype.fp_mantissa_width)


def power_of_two(n: tensor, like: tensor) -> tensor:
    return from_bits(n + like.dtype.exponent_bias << like.dtype.fp_mantissa_width)


def scaled(x: tensor, n: tensor) -> tensor:
    """x * 2**n, rounded once, for x near 1 and n within twice the range of exponents."""
    half = n >> 1
    return x * power_of_two(half, x) * power_of_two(n - half, x)


def normalised(x: tensor) -> tuple[tensor, tensor]:
    """x with subnormals scaled up by 2**(mantissa bits), and whether it was one."""
    subnormal = magnitude(x) < 2.0 ** (1 - x.dtype.exponent_bias)
    return where(subnormal, x * 2.0**x.dtype.fp_mantissa_width, x), subnormal


def decomposed(x: tensor) -> tuple[tensor, tensor]:
    """(m, e) with x = m * 2**e and 1 <= |m| < 2. Zero, infinity and NaN are their own m."""
    width, bias = x.dtype.fp_mantissa_width, x.dtype.exponent_bias
    normal, subnormal = normalised(x)
    exponent = (bits_of(magnitude(normal)) >> width) - bias
    mantissa = where(is_regular(magnitude(x)), from_bits(bits_of(normal) - (exponent << width)), x)
    return mantissa, where(subnormal, exponent - width, exponent)


def times_power_of_two(x: tensor, n: tensor) -> tensor:
    """x * 2**n, rounded once, for any x and any n far from overflowing its own type."""
    mantissa, exponent = decomposed(x)
    reach, total = 2 * x.dtype.exponent_bias - 4, exponent + cast(n, exponent.dtype)
    return scaled(mantissa, primitive("min", primitive("max", total, constant(-reach, total)), constant(reach, total)))


def rarely(
    needed: tensor, slow: Callable[[], Sequence[tensor]], usual: Sequence[tensor], is_straight: bool = False
) -> list[tensor]:
    """`slow()` where it is `needed`, else `usual`. A program in which no element needs it does not compute it. On a GPU
    each subgroup decides for itself, with no barrier, if `slow` is straight-line code."""
    by_subgroup = is_straight and needed.shape and tracer().target.subgroup_size > 1
    results = tracer().branch(
        tracer().op("anywhere", needed.handle) if by_subgroup else anywhere(needed.handle),
        lambda: [where(needed, *pair).handle for pair in zip(slow(), usual)],
        lambda: [value.handle for value in usual],
    )
    return list(map(tensor, results))
