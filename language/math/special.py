"""The error function, its relatives, and the logarithm of the gamma function."""

from __future__ import annotations

import math

from ..operators import primitive, where
from ..semantics.values import tensor
from . import floats as f
from .exponentials import exponential, quick_exp2
from .floats import apply, divided, fused, magnitude, on_floats, polynomial, root
from .logarithms import log
from .trigonometry import sinpi


@on_floats
def erf(x: tensor) -> tensor:
    """The error function."""
    a = magnitude(x)
    # The polynomial is log2(erfc(1 + t)), up to where erf rounds to 1.
    tail = 1 - quick_exp2(polynomial("erf_tail", apply("min", a - 1, 3 if x.dtype.bits == 32 else 5)))
    return f.signed_as(where(a >= 1, tail, fused(polynomial("erf", a * a), a, a)), x)


def _scaled_erfc(a: tensor) -> tensor:
    """erfc(a) * e**(a * a) for a >= 0, from a polynomial in (a - 3) / (a + 3) that is (1 + 2a) times it."""
    finite = f.limited(a, 0, 2.0**60)
    return divided(polynomial("erfcx", divided(finite - 3, finite + 3)) * 0.5, a + 0.5)


def _gaussian(a: tensor, factor: float) -> tensor:
    """e**(factor * a * a), for a factor that is a power of two."""
    a = f.limited(a, 0, 64)
    return exponential(*f.two_product(a * factor, a))


@on_floats
def erfc(x: tensor) -> tensor:
    """1 - erf(x), accurate for large x too."""
    a = magnitude(x)
    tail = _scaled_erfc(a) * _gaussian(a, -1)
    return where(x < 0, 2 - tail, tail)


@on_floats
def erfcx(x: tensor) -> tensor:
    """exp(x * x) * erfc(x), which does not underflow for large x."""
    a = magnitude(x)
    scaled = _scaled_erfc(a)
    return where(x < 0, fused(_gaussian(a, 1), 2, f.negated(scaled)), scaled)


@on_floats
def normcdf(x: tensor) -> tensor:
    """The probability that a standard normal variable is at most x."""
    a = magnitude(x)
    tail = _scaled_erfc(a * math.sqrt(0.5)) * 0.5 * _gaussian(a, -0.5)
    return where(x > 0, 1 - tail, tail)


@on_floats
def erfinv(x: tensor) -> tensor:
    """The inverse of the error function, for x in [-1, 1]."""
    # erfinv(x) / x is smooth in w = -log(1 - x * x), and nearly linear in its root once w is large (Giles, 2012).
    w = f.negated(log(fused(f.negated(x), x, 1)))
    tail = polynomial("erfinv_tail", root(w) - (3 if x.dtype.bits == 32 else 4))
    ratio = where(w < 5, polynomial("erfinv", w - 2.5), tail)
    return where(w == math.inf, w, ratio) * x


def _positive_lgamma(a: tensor) -> tensor:
    # Below 7.5, the recurrence gamma(a + 1) = a * gamma(a) leads to within a half of 2.
    n = primitive("rint", a)
    t = a - n
    product = where(n == 0, fused(a, a, a), where(n == 1, a, 1))
    for k in range(2, 7):
        product = where(n > k, product * (t + k), product)
    logarithm = log(where(a < 7.5, product, a))
    near = fused(polynomial("lgamma", t), t, where(n < 2, f.negated(logarithm), logarithm))
    inverse = divided(1, a)
    correction = fused(polynomial("stirling", inverse * inverse), inverse, (math.log(2 * math.pi) - 1) / 2)
    return where(a < 7.5, near, fused(a - 0.5, logarithm - 1, correction))


@on_floats
def lgamma(x: tensor) -> tensor:
    """The natural logarithm of the magnitude of the gamma function."""
    a = magnitude(x)
    positive = _positive_lgamma(a)
    reflected = f.negated(log(magnitude(sinpi(a)) * (a * (1 / math.pi)))) - positive
    pole = (x < 0) & (primitive("trunc", x) == x)
    return where(pole, math.inf, where(x < -(2.0**-60), reflected, positive))
