"""`tl.math`: the fast tier of the maths library."""

from __future__ import annotations

import math
from typing import Any

from ...compiler.ir import types as t
from ..operators import primitive, where
from ..promotion import broadcast_together, cast, promote, to_tensor
from ..tracing import tracer
from ..values import method, tensor


def _unary(name: str) -> Any:
    def function(x: Any) -> tensor:
        return primitive(name, to_tensor(x))

    function.__name__ = name
    return method(function)


sqrt, sqrt_rn, floor, ceil = map(_unary, ("sqrt", "sqrt_rn", "floor", "ceil"))
_EXP2 = [
    1.0,
    0.6931471708649766,
    0.24022720418109816,
    0.05549602356402293,
    0.009652195056014735,
    0.0012692166069140853,
    0.00020817915043540742,
]
_LOG2 = [
    1.4426950399991885,
    -0.7213473544789053,
    0.4808985203240642,
    -0.3606965418075051,
    0.28855256143746744,
    -0.23960812190957284,
    0.20485764778621932,
    -0.1913883765667254,
    0.18476033365181374,
    -0.10749789418083198,
]


def _native(name: str, x: tensor) -> bool:
    return x.dtype is t.float32 and name in tracer().target.native_math


def _polynomial(x: tensor, coefficients: list[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(x, total, coefficient)
    return total


@method
def exp2(x: Any) -> tensor:
    x = cast(x, t.float32)
    if _native("exp2", x):
        return primitive("exp2", x)
    x = where(x < -127, -127, x)
    x = where(x > 128, 128, x)
    whole = floor(x)
    scale = cast(whole + (2.0**23 + 127), t.int32, bitcast=True) << 23
    return _polynomial(x - whole, _EXP2) * cast(scale, t.float32, bitcast=True)


@method
def log2(x: Any) -> tensor:
    x = cast(x, t.float32)
    if _native("log2", x):
        return primitive("log2", x)
    tiny = x < 2.0**-126
    bits = cast(where(tiny, x * 2.0**23, x), t.int32, bitcast=True)
    exponent = (bits - 0x3F3504F3) >> 23
    r = cast(bits - (exponent << 23), t.float32, bitcast=True) - 1
    result = fma(r, _polynomial(r, _LOG2), cast(exponent, t.float32) - where(tiny, 23.0, 0.0))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


@method
def rsqrt(x: Any) -> tensor:
    x = to_tensor(x)
    return primitive("rsqrt", x) if _native("rsqrt", x) else 1 / sqrt(x)


@method
def exp(x: Any) -> tensor:
    return exp2(x * math.log2(math.e))


@method
def log(x: Any) -> tensor:
    return log2(x) * math.log(2)


@method
def sigmoid(x: Any) -> tensor:
    return 1 / (1 + exp(-x))


@method
def abs(x: Any) -> tensor:
    x = to_tensor(x)
    return primitive("abs", x) if x.dtype.is_floating() else primitive("max", x, -x) if x.dtype.is_int_signed() else x


def fma(x: Any, y: Any, z: Any) -> tensor:
    x, y = promote(x, y)
    return primitive("fma", *broadcast_together(x, y, cast(z, x.dtype)))


def div_rn(x: Any, y: Any) -> tensor:
    return primitive("div_rn", *promote(cast(x, t.float32), y))


def fmod(x: tensor, y: tensor) -> tensor:
    return fma(-primitive("trunc", primitive("div_rn", x, y)), y, x)
