"""Divides a vector by one number with a multiplication and two fused multiply-adds, and rounds just as a division does.

With `r` the rounded reciprocal of `d` and `q = x * r`, the sum `q + (x - q * d) * r` is the correctly rounded quotient,
provided that nothing overflows or underflows on the way. Vectors in which something might are really divided.
"""

from __future__ import annotations

from ....compiler.ir.types import float32, int32
from ....compiler.llvm.writer import Typed
from .writer import VectorWriter, width_of

_DIVIDEND_RANGE, _DIVISOR_RANGE = 80, 40  # exponents, either side of 0


def _is_moderate(w: VectorWriter, value: Typed, exponent: int, width: int | None) -> Typed:
    """Whether 2^-exponent <= |value| < 2^exponent. Doubling the bits drops the sign."""
    bits, field = w.convert("bitcast", value, w.type(int32, width)), float32.fp_mantissa_width + 1
    lowest, span = (w.constant(n << field, int32, width) for n in (float32.exponent_bias - exponent, 2 * exponent))
    return w.compare("icmp ult", w.binary("sub", w.binary("add", bits, bits), lowest), span, width=width)


def divide_by_scalar(w: VectorWriter, dividends: Typed, divisor: Typed) -> Typed:
    """For fp32."""
    width = width_of(dividends)
    divisors = w.splat(divisor, width)
    reciprocals = w.splat(w.binary("fdiv", w.constant(1.0, float32), divisor), width)

    def multiplied() -> Typed:
        guess = w.binary("fmul", dividends, reciprocals)
        excess = w.intrinsic("fma", w.pure(guess.type, f"fneg {guess}"), divisors, dividends)
        return w.intrinsic("fma", excess, reciprocals, guess)

    def divided() -> Typed:
        w.keep_branch()
        return w.binary("fdiv", dividends, divisors)

    all_moderate = w.across_lanes("and", _is_moderate(w, dividends, _DIVIDEND_RANGE, width))
    is_safe = w.all_of([_is_moderate(w, divisor, _DIVISOR_RANGE, None), all_moderate])
    return w.choose(is_safe, dividends.type, multiplied, divided)
