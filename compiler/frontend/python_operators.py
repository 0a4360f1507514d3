"""Python's operators as a kernel sees them. On constants they are Python's own, but refuse to grow without bound."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from ...language import operators
from ...language.semantics.aggregates import Aggregate
from ...language.semantics.promotion import is_number
from ...language.semantics.values import tensor
from .python_builtins import unrolled
from .wording import bad_operands

_LONGEST_CONSTANT_BITS = 4096
_LONGEST_SEQUENCE = 1 << 16


def _not(value: Any) -> Any:
    return ~operators.truth(value) if isinstance(value, tensor) else not value


def _is_in(item: Any, items: Any) -> Any:
    if isinstance(item, tensor):
        return functools.reduce(operator.or_, (item == other for other in unrolled(items)), False)
    return item in items


def _is_not_in(item: Any, items: Any) -> Any:
    return _not(_is_in(item, items))


def _negate(value: Any) -> Any:
    """As in Triton, it subtracts from zero, so that `-0.0` is +0."""
    return 0 - value if is_number(value) else -value


def _multiply(left: Any, right: Any) -> Any:
    for items, count in ((left, right), (right, left)):
        if isinstance(items, tuple | str | bytes) and isinstance(count, int) and len(items) * count > _LONGEST_SEQUENCE:
            raise OverflowError
    return left * right


def _growing(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator whose result on two integers may be too long to compute."""

    def guarded(left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and right > _LONGEST_CONSTANT_BITS:
            raise OverflowError
        return apply(left, right)

    return guarded


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.MatMult: operator.matmul,
    ast.Pow: _growing(operator.pow),
    ast.LShift: _growing(operator.lshift),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _is_in,
    ast.NotIn: _is_not_in,
    ast.USub: _negate,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: _not,
}


# A tensor's operators raise where they should defer, so Python itself would never ask an aggregate on the right.
_REFLECTED: dict[type, str] = {
    **{ast.Add: "__radd__", ast.Sub: "__rsub__", ast.Mult: "__rmul__", ast.Div: "__rtruediv__", ast.Mod: "__rmod__"},
    **{ast.FloorDiv: "__rfloordiv__", ast.MatMult: "__rmatmul__", ast.Pow: "__rpow__"},
    **{ast.LShift: "__rlshift__", ast.RShift: "__rrshift__"},
    **{ast.BitAnd: "__rand__", ast.BitOr: "__ror__", ast.BitXor: "__rxor__"},
    **{ast.Lt: "__gt__", ast.LtE: "__ge__", ast.Gt: "__lt__", ast.GtE: "__le__", ast.Eq: "__eq__", ast.NotEq: "__ne__"},
}


def operate(symbol: ast.AST, *operands: Any) -> Any:
    if isinstance(operands[-1], Aggregate) and isinstance(operands[0], tensor) and type(symbol) in _REFLECTED:
        if reflected := getattr(operands[-1], _REFLECTED[type(symbol)], None):
            if (result := reflected(operands[0])) is not NotImplemented:
                return result
    try:
        result = _OPERATORS[type(symbol)](*operands)
    except TypeError:
        on_numbers = all(isinstance(operand, tensor) or is_number(operand) for operand in operands)
        if on_numbers and any(isinstance(x, tensor) for x in operands) and not isinstance(symbol, ast.MatMult):
            raise  # the language has said what is wrong with the dtypes
        raise TypeError(bad_operands(symbol, operands)) from None
    if isinstance(result, int) and result.bit_length() > _LONGEST_CONSTANT_BITS:
        raise OverflowError
    if isinstance(result, tuple | str) and len(result) > _LONGEST_SEQUENCE:
        raise OverflowError
    return result
