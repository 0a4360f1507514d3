"""Python's operators and built-in functions as a kernel sees them. On constants they are Python's own."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ...language import debugging, loops, math, operators
from ...language.promotion import cast, is_number
from ...language.values import Composite, constexpr, sequence, show, tensor
from ..ir import types as t
from .wording import bad_operands

_LONGEST_CONSTANT_BITS = 4096
_LONGEST_SEQUENCE = 1 << 16


def unrolled(iterable: Any) -> tuple[Any, ...]:
    if isinstance(iterable, loops.range):
        iterable = iterable.unrolled()
    if not isinstance(iterable, Iterable):
        raise TypeError(f"{show(iterable)} cannot be iterated over or unpacked")
    found = tuple(item for _, item in zip(range(loops.MAX_UNROLLED_TRIPS + 1), iterable))
    loops.check_unrolling(len(found))
    return found


def _not(value: Any) -> Any:
    return ~operators.truth(value) if isinstance(value, tensor) else not value


def _is_in(item: Any, items: Any) -> Any:
    if isinstance(item, tensor):
        return functools.reduce(operator.or_, (item == other for other in unrolled(items)), False)
    return item in items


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
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: _multiply, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.MatMult: operator.matmul},
    **{ast.Pow: _growing(operator.pow), ast.LShift: _growing(operator.lshift), ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.In: _is_in, ast.NotIn: lambda item, items: _not(_is_in(item, items))},
}
# As in Triton, negation subtracts from zero, so that `-0.0` is +0.
_OPERATORS[ast.USub] = lambda x: 0 - x if is_number(x) else -x
_OPERATORS |= {ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: _not}


def operate(symbol: ast.AST, *operands: Any) -> Any:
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


def _extreme(python: Callable[..., Any], elementwise: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], tensor):
            raise TypeError(f"Python's {python.__name__} compares its arguments; tl.{python.__name__} reduces a tile")
        items = unrolled(args[0]) if len(args) == 1 else args
        if not all(map(is_number, items)):
            return functools.reduce(functools.partial(elementwise, **kwargs), items)
        return python(items, **kwargs)

    return extreme


def _abs(x: Any) -> Any:
    return abs(x) if is_number(x) else math.abs(x)


def _len(items: Any) -> int:
    if not hasattr(items, "__len__"):
        raise TypeError(f"{show(items)} has no length; a tile's sizes are in its .shape")
    return len(items)


def _isinstance(value: Any, kinds: Any) -> bool:
    if constexpr in sequence(kinds) and not isinstance(value, tensor | Composite):
        return True
    return isinstance(value, tuple(tuple if kind is list else kind for kind in sequence(kinds)))


BUILTINS: dict[str, Any] = {
    **{name: getattr(builtins, name) for name in "list tuple int float bool str getattr hasattr slice".split()},
    **{name: getattr(builtins, name) for name in "zip enumerate reversed sorted sum all any round divmod".split()},
    **{name: getattr(builtins, name) for name in "ValueError TypeError RuntimeError NotImplementedError".split()},
    **{"isinstance": _isinstance, "len": _len, "abs": _abs, "range": loops.range, "print": debugging.device_print},
    **{"min": _extreme(min, operators.minimum), "max": _extreme(max, operators.maximum)},
}
_CONVERSIONS = {int: t.int32, float: t.float32, bool: t.int1}


def construct(kind: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a class. Python's sequences and iterators all come out as tuples."""
    if kind in (list, tuple, zip, enumerate, reversed):
        sequences = len(args) if kind is zip else 1
        return unrolled(kind(*map(unrolled, args[:sequences]), *args[sequences:], **kwargs))
    if kind in _CONVERSIONS and len(args) == 1 and isinstance(value := args[0], tensor):
        wide_enough = value.dtype.bits >= 32 and (value.dtype.is_int() if kind is int else value.dtype.is_floating())
        return value if wide_enough and kind is not bool else cast(value, _CONVERSIONS[kind])
    return kind(*args, **kwargs)
