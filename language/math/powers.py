"""Powers and roots."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..operators import primitive, where
from ..semantics.promotion import broadcast_together, cast, is_number, to_tensor
from ..semantics.values import tensor, unwrap
from . import floats as f
from .exponentials import exp2, exponential
from .floats import apply, divided, fused, magnitude, on_floats, root
from .logarithms import extended_log, log2


@on_floats
def sqrt_rn(x: tensor) -> tensor:
    """The square root, correctly rounded."""
    return root(x)


@on_floats
def rsqrt(x: tensor) -> tensor:
    """1 / sqrt(x)."""
    return primitive("rsqrt", x) if f.is_native("rsqrt", x) and f.may_flush() else divided(1, root(x))


@on_floats
def cbrt(x: tensor) -> tensor:
    """The cube root."""
    a = magnitude(x)
    guess = exp2(log2(a) * (1 / 3))
    improved = fused(divided(a, guess * guess) - guess, 1 / 3, guess)  # one step of Newton's method
    return where(f.is_regular(a), f.signed_as(improved, x), x)


@on_floats
def hypot(x: tensor, y: tensor) -> tensor:
    """sqrt(x * x + y * y), with no overflow on the way."""
    a, b = magnitude(x), magnitude(y)
    larger, bias = apply("max", a, b), x.dtype.exponent_bias
    edge, step = 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4)
    scale = where(larger > edge, 1 / step, where(larger < 1 / edge, step, f.constant(1, x)))
    a, b = a * scale, b * scale
    return where(larger == math.inf, larger, divided(root(fused(a, a, b * b)), scale))


def _is_whole(y: tensor) -> tensor:
    return primitive("trunc", y) == y


@on_floats
def _power_of_magnitude(x: tensor, y: tensor) -> tensor:
    a = magnitude(x)
    logarithm, logarithm_low = extended_log(a)
    product, product_low = f.two_product(logarithm, y)
    tail = where(magnitude(product) < 1000, fused(logarithm_low, y, product_low), 0)
    result = where((a == 1) & (y == y) | (x == 1) | (y == 0), 1, exponential(product, tail))
    return where((x < 0) & (x > -math.inf) & ~_is_whole(y), math.nan, result)


def pow(x: Any, y: Any) -> tensor:
    """x**y, with C's special cases. The exponent may be an integer."""
    y = unwrap(y)
    base, exponent = f.float_operands("pow", x, y)
    if exponent.handle.constant in (1, 2, 3):
        factors = [f.widened(base)] * int(exponent.handle.constant)
        return cast(functools.reduce(functools.partial(primitive, "mul", exact=True), factors), base.dtype)
    if not is_number(y) and y.dtype.is_int():
        odd = broadcast_together(to_tensor(y) & 1, base)[0] != 0  # a large one loses its parity as a float
        exponent = cast(y, f.widened(base).dtype)
    else:
        odd = _is_whole(exponent) & ~_is_whole(f.widened(exponent) * 0.5)
    size = _power_of_magnitude(f.widened(base), exponent)
    return cast(where(odd, f.signed_as(size, f.widened(base)), size), base.dtype)
