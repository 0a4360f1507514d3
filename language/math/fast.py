"""The fast tier: in fp32, a target's own approximate instruction and little else. fp64 is always accurate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..operators import primitive
from ..semantics.values import known, method, tensor
from . import exponentials, logarithms, trigonometry
from .exponentials import quick_exp2
from .floats import LN2, LN10, float_operands, is_native, on_floats, widened

_fast = partial(on_floats, contract=True)


@method
@_fast
def exp2(x: tensor) -> tensor:
    """2**x. In fp32 it is approximate, and may flush subnormal results to zero."""
    return quick_exp2(x)


def _exp(x: tensor, sign: int) -> tensor:
    return quick_exp2(x, float(sign / LN2)) if x.dtype.bits == 32 else exponentials.exp(x * sign)


@method
@_fast
def exp(x: tensor) -> tensor:
    """e**x. In fp32 it is approximate; libdevice has the accurate one."""
    return _exp(x, 1)


@method
@_fast
def sigmoid(x: tensor) -> tensor:
    """1 / (1 + exp(-x))."""
    return 1 / (1 + _exp(x, -1))


@method
@_fast
def sqrt(x: tensor) -> tensor:
    """The square root. In fp32 it is approximate; `sqrt_rn` is correctly rounded."""
    return primitive("sqrt", x)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """x / y, as the operator computes it, which is within what `approx` allows; or correctly rounded."""
    if known(ieee_rounding, "ieee_rounding") and known(approx, "approx"):
        raise ValueError("give fdiv either ieee_rounding or approx, not both")
    name = "div_rn" if known(ieee_rounding, "ieee_rounding") else "div"
    return primitive(name, *map(widened, float_operands("fdiv", x, y)))


def _instruction(name: str, x: tensor, accurate: Callable[[tensor], tensor], factor: float = 1.0) -> tensor:
    return primitive(name, x) * factor if is_native(name, x) else accurate(x)


@_fast
def fast_sinf(x: tensor) -> tensor:
    """The sine, by the target's approximate instruction if it has one."""
    return _instruction("sin", x, trigonometry.sin)


@_fast
def fast_cosf(x: tensor) -> tensor:
    """The cosine, by the target's approximate instruction if it has one."""
    return _instruction("cos", x, trigonometry.cos)


@_fast
def fast_tanhf(x: tensor) -> tensor:
    """The hyperbolic tangent, by the target's approximate instruction if it has one."""
    return _instruction("tanh", x, exponentials.tanh)


@_fast
def fast_log2f(x: tensor) -> tensor:
    """The logarithm to base 2, by the target's approximate instruction if it has one."""
    return _instruction("log2", x, logarithms.log2)


@_fast
def fast_logf(x: tensor) -> tensor:
    """The natural logarithm, by the target's approximate instruction if it has one."""
    return _instruction("log2", x, logarithms.log, float(LN2))


@_fast
def fast_log10f(x: tensor) -> tensor:
    """The logarithm to base 10, by the target's approximate instruction if it has one."""
    return _instruction("log2", x, logarithms.log10, float(LN2 / LN10))


@_fast
def fast_tanf(x: tensor) -> tensor:
    """The tangent, as `fast_sinf(x) / fast_cosf(x)`."""
    return fast_sinf(x) / fast_cosf(x)


@_fast
def fast_exp10f(x: tensor) -> tensor:
    """10**x, approximately."""
    return quick_exp2(x, float(LN10 / LN2))


@_fast
def fast_powf(x: tensor, y: tensor) -> tensor:
    """x**y for positive x, approximately."""
    return quick_exp2(y * fast_log2f(x))
