"""`tl.math`: the fast tier of the maths library."""

from __future__ import annotations

import math
from typing import Any

from ...compiler.ir import types as t
from ..operators import primitive
from ..promotion import broadcast_together, cast, promote, to_tensor
from ..values import method, tensor


def _unary(name: str) -> Any:
    def function(x: Any) -> tensor:
        return primitive(name, to_tensor(x))

    function.__name__ = name
    return method(function)


exp2, log2, sqrt, sqrt_rn, rsqrt, floor, ceil = map(
    _unary, ("exp2", "log2", "sqrt", "sqrt_rn", "rsqrt", "floor", "ceil")
)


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
