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
    return quick_exp2(x)


def _exp(x: tensor, sign: int) -> tensor:
    return quick_exp2(x, float(sign / LN2)) if x.dtype.bits == 32 else exponentials.exp(x * sign)


@method
@_fast
def exp(x: tensor) -> tensor:
    return _exp(x, 1)


@method
@_fast
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + _exp(x, -1))


@method
@_fast
def sqrt(x: tensor) -> tensor:
    return primitive("sqrt", x)


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """x / y, as the operator computes it, which is within what `approx` allows; or correctly rounded."""
    if known(ieee_rounding, "ieee_rounding") and known(approx, "approx"):
        raise ValueError("give fdiv either ieee_rounding or approx, not both")
    name = "div_rn" if known(ieee_rounding, "ieee_rounding") else "div"
    return primitive(name, *map(widened, float_operands("fdiv", x, y)))


def _instruction(name: str, accurate: Callable[[tensor], tensor], factor: float = 1.0) -> Callable[..., tensor]:
    def function(x: tensor) -> tensor:
        return primitive(name, x) * factor if is_native(name, x) else accurate(x)

    function.__name__ = function.__qualname__ = f"fast_{accurate.__name__}f"
    return _fast(function)


fast_sinf = _instruction("sin", trigonometry.sin)
fast_cosf = _instruction("cos", trigonometry.cos)
fast_tanhf = _instruction("tanh", exponentials.tanh)
fast_log2f = _instruction("log2", logarithms.log2)
fast_logf = _instruction("log2", logarithms.log, float(LN2))
fast_log10f = _instruction("log2", logarithms.log10, float(LN2 / LN10))


@_fast
def fast_tanf(x: tensor) -> tensor:
    return fast_sinf(x) / fast_cosf(x)


@_fast
def fast_exp10f(x: tensor) -> tensor:
    return quick_exp2(x, float(LN10 / LN2))


@_fast
def fast_powf(x: tensor, y: tensor) -> tensor:
    return quick_exp2(y * fast_log2f(x))
