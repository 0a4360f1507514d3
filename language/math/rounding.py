"""Arithmetic and conversions in a chosen rounding mode: rn (nearest), rz (toward zero), rd (down) or ru (up).

A directed result is the nearest one, moved a step if its error has the wrong sign.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...compiler.ir import types as t
from ...compiler.ir.types import DType
from ..operators import primitive, where
from ..semantics.promotion import cast, convert, to_tensor
from ..semantics.values import tensor
from . import floats as f
from .exact import stepped
from .floats import divided, fused, magnitude

MODES = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_DIRECTIONS = {"rn": "to nearest", "rz": "toward zero", "rd": "down", "ru": "up"}

# An operation gives its nearest result, and a way to compute something with the sign of (exact - nearest).
Rounded = tuple[tensor, Callable[[], tensor]]


def _add(x: tensor, y: tensor) -> Rounded:
    total = x + y

    def error() -> tensor:
        ordered = magnitude(x) >= magnitude(y)
        return where(ordered, y, x) - (total - where(ordered, x, y))

    return total, error


def _multiply(x: tensor, y: tensor) -> Rounded:
    product = x * y

    def error() -> tensor:  # on the mantissas, where it cannot underflow
        (left, m), (right, n) = f.decomposed(x), f.decomposed(y)
        return fused(left, right, f.negated(f.times_power_of_two(product, -(m + n))))

    return product, error


def _divide(x: tensor, y: tensor) -> Rounded:
    quotient = divided(x, y)

    def error() -> tensor:
        (dividend, m), (divisor, n) = f.decomposed(x), f.decomposed(y)
        return fused(f.negated(f.times_power_of_two(quotient, n - m)), divisor, dividend) * divisor

    return quotient, error


def _root(x: tensor) -> Rounded:
    root = f.root(x)

    def error() -> tensor:
        mantissa, n = f.decomposed(root)
        return fused(f.negated(mantissa), mantissa, f.times_power_of_two(x, n * -2))

    return root, error


OPERATIONS: dict[str, Callable[..., Rounded]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, f.negated(y)),
    "mul": _multiply,
    "div": _divide,
    "rcp": lambda x: _divide(f.constant(1, x), x),
    "sqrt": _root,
}


def _directed(nearest: tensor, too_low: tensor, too_high: tensor, mode: str) -> tensor:
    wrong = {"ru": too_low, "rd": too_high, "rz": too_low & (nearest < 0) | too_high & (nearest > 0)}[mode]
    return where(wrong, stepped(nearest, too_low), nearest)


def arithmetic(name: str, mode: str) -> Callable[..., tensor]:
    """An operation such as mul_rz. Not even the `rn` ones are contracted to FMA."""

    def operate(*operands: tensor) -> tensor:
        nearest, find_error = OPERATIONS[name](*operands)
        if mode == "rn":
            return nearest
        if mode == "rd" and name in ("add", "sub"):  # x - x is -0 in this mode alone
            nearest = f.negated(OPERATIONS[name](*map(f.negated, operands))[0])
        error = find_error()
        return _directed(nearest, error > 0, error < 0, mode)

    function: Any = (lambda x: operate(x)) if name in ("rcp", "sqrt") else (lambda x, y: operate(x, y))
    function.__name__ = function.__qualname__ = f"{name}_{mode}"
    function.__doc__ = f"The operation `{name}`, rounded {_DIRECTIONS[mode]} and never fused with another."
    return f.on_floats(function)


def saturated(whole: tensor, to: DType) -> tensor:
    """A whole float as an integer: the nearest one that `to` holds, and 0 for NaN."""
    low, high = to.get_int_min_value(), to.get_int_max_value()
    inside = where(whole >= float(high + 1), high, where(whole <= float(low), low, cast(whole, to)))
    return where(whole == whole, inside, 0)


def conversion(source: DType, to: DType, mode: str) -> Callable[[Any], tensor]:
    """A function such as float2int_rd. As in Triton, an unsigned result comes back in the signed type."""

    def function(x: Any) -> tensor:
        if source.is_int() and not to_tensor(x).dtype.is_int():
            raise TypeError(f"this conversion takes {source}, not {to_tensor(x).dtype}")
        x = convert(x, source)
        if to.is_int():
            return cast(saturated(primitive(MODES[mode], x), to), t.integer(to.bits))
        nearest = cast(x, to)
        if mode == "rn":
            return nearest
        back = saturated(nearest, source) if source.is_int() else cast(nearest, source)
        beyond = nearest >= (float(source.get_int_max_value() + 1) if source.is_int() else math.nan)
        return _directed(nearest, back < x, (back > x) | beyond, mode)

    function.__doc__ = f"Convert {source} to {to}, rounding {_DIRECTIONS[mode]}."
    return function
