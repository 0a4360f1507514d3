"""Bessel functions: J and Y, which oscillate, and the modified function I, which grows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...compiler.ir import types as t
from ..operators import where
from ..per_element import map_elementwise
from ..semantics.promotion import cast, to_tensor, widened
from ..semantics.source import jit
from ..semantics.values import tensor
from . import floats as f
from .exponentials import exp
from .floats import apply, divided, fused, magnitude, on_floats, polynomial, root
from .logarithms import log
from .trigonometry import cos, sin

_FAR = 4  # from here on, J and Y are computed as waves; below it, from polynomials in a * a - 8
_FAR_MODIFIED = 8  # from here on, I is computed from e**a


def _near_j(order: int, a: tensor) -> tensor:
    series = fused(polynomial(f"j{order}", fused(a, a, -8)), a * a, 0.5**order)
    return series * a if order else series


def _near_y(order: int, a: tensor) -> tensor:
    regular, logarithm = polynomial(f"y{order}", fused(a, a, -8)), log(a) * (2 / math.pi)
    if order:
        regular = fused(regular, a, divided(-2 / math.pi, a))
    return where(a == 0, -math.inf, fused(logarithm, _near_j(order, a), regular))


def _far(order: int, a: tensor) -> tuple[tensor, tensor]:
    """J and Y in Hankel's form: J + iY = (P + iQ) * e**(i * phase) * sqrt(2 / (pi * a)), where the phase is
    a - pi/4 - order * pi/2. The subtraction would lose the phase of a large `a`, so the angles' sum is expanded."""
    inverse = divided(1, a)
    p = polynomial(f"hankel_p{order}", inverse * inverse)
    q = polynomial(f"hankel_q{order}", inverse * inverse) * inverse
    sine, cosine = sin(a), cos(a)
    real, imaginary = (sine - cosine, f.negated(sine + cosine)) if order else (sine + cosine, sine - cosine)
    amplitude = divided(1 / math.sqrt(math.pi), root(a))
    j, y = fused(p, real, f.negated(q * imaginary)), fused(p, imaginary, q * real)
    return where(a == math.inf, 0, j * amplitude), where(a == math.inf, 0, y * amplitude)


def _odd(value: tensor, x: tensor) -> tensor:
    """An odd function of x, from its value at abs(x)."""
    return f.from_bits(f.bits_of(value) ^ f.sign_of(x))


def _first_kind(order: int, x: tensor) -> tensor:
    a = magnitude(x)
    return where(a < _FAR, _near_j(order, a), _far(order, a)[0])


def _second_kind(order: int, x: tensor) -> tensor:
    return where(x < _FAR, _near_y(order, x), _far(order, x)[1])


def _modified(order: int, x: tensor) -> tensor:
    a = f.limited(magnitude(x), 0, 1024)
    near = fused(polynomial(f"i{order}", a * a), a * a, 0.5**order)
    half = exp(a * 0.5)  # e**a overflows before the result does
    far = divided(polynomial(f"i{order}_far", divided(1, a) - 0.5 / _FAR_MODIFIED), root(a)) * half * half
    return where(a < _FAR_MODIFIED, near * a if order else near, far)


@on_floats
def j0(x: tensor) -> tensor:
    """The Bessel function of the first kind, of order 0."""
    return _first_kind(0, x)


@on_floats
def j1(x: tensor) -> tensor:
    """The Bessel function of the first kind, of order 1."""
    return _odd(_first_kind(1, x), x)


@on_floats
def y0(x: tensor) -> tensor:
    """The Bessel function of the second kind, of order 0."""
    return _second_kind(0, x)


@on_floats
def y1(x: tensor) -> tensor:
    """The Bessel function of the second kind, of order 1."""
    return _second_kind(1, x)


@jit
def _upwards(n: Any, x: Any, value: Any, following: Any) -> Any:
    """Order n of J or Y, from orders 0 and 1. For J this recurrence is stable only while the order is below x."""
    for k in range(1, n + 1):
        # Once Y has overflowed it must stay infinite, and not become NaN.
        after = where(magnitude(following) == math.inf, following, divided(2 * cast(k, x.dtype), x) * following - value)
        value, following = following, after
    return value


@jit
def _j_of_order(n: Any, a: Any, order_0: Any, order_1: Any) -> Any:
    """Past the order a, the ratios J[k] / J[k - 1] are stable downwards, and soon forget their start (Miller)."""
    stable = apply("min", n.to(a.dtype), a).to(t.int32)
    value, ratio = _upwards(stable, a, order_0, order_1), f.constant(0, a)
    start = where(n > stable, n + 20 + root(64 * n.to(a.dtype)).to(t.int32), stable)
    for k in range(start, stable, -1):
        ratio = divided(a, 2 * cast(k, a.dtype) - a * ratio)
        value = where(k <= n, value * ratio, value)
    return value


def _of_any_order(name: str, n: Any, x: Any, compute: Callable[[tensor, tensor], tensor]) -> tensor:
    n, (x,) = to_tensor(n), f.float_operands(name, x)
    if not n.dtype.is_int():
        raise TypeError(f"the order of {name} must be an integer, not {n.dtype}")
    return cast(where(n < 0, math.nan, compute(cast(n, t.int32), widened(x))), x.dtype)


def jn(n: Any, x: Any) -> tensor:
    """The Bessel function of the first kind, of integer order `n`."""

    def compute(n: tensor, x: tensor) -> tensor:
        a = magnitude(x)
        value = map_elementwise(_j_of_order, n, a, j0(a), j1(a))
        return where(n & 1 == 1, _odd(value, x), value)

    return _of_any_order("jn", n, x, compute)


def yn(n: Any, x: Any) -> tensor:
    """The Bessel function of the second kind, of integer order `n`."""
    return _of_any_order("yn", n, x, lambda n, x: map_elementwise(_upwards, n, x, y0(x), y1(x)))


@on_floats
def cyl_bessel_i0(x: tensor) -> tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return _modified(0, x)


@on_floats
def cyl_bessel_i1(x: tensor) -> tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return _odd(_modified(1, x), x)
