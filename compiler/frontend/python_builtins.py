"""Python's built-in functions as a kernel sees them. On constants they are Python's own."""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ...language import loops, math, operators
from ...language.semantics.promotion import cast, is_number
from ...language.semantics.values import Composite, constexpr, like, sequence, show, tensor, unwrap
from ..ir import types as t
from .callbacks import kernel_print


def unrolled(iterable: Any) -> tuple[Any, ...]:
    if isinstance(iterable, loops.range):
        iterable = iterable.unrolled()
    if not isinstance(iterable, Iterable):
        raise TypeError(f"{show(iterable)} cannot be iterated over or unpacked")
    found = tuple(item for _, item in zip(range(loops.MAX_UNROLLED_ITERATIONS + 1), iterable))
    loops.check_unrolling(len(found))
    return found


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


_UNCHANGED = (
    "list tuple int float bool str getattr hasattr slice zip enumerate reversed sorted sum all any round divmod "
    "ValueError TypeError RuntimeError NotImplementedError"
)
BUILTINS: dict[str, Any] = {name: getattr(builtins, name) for name in _UNCHANGED.split()} | {
    "isinstance": _isinstance,
    "len": _len,
    "abs": _abs,
    "range": loops.range,
    "print": kernel_print,
    "breakpoint": builtins.breakpoint,  # a call of it needs the variables, so expressions.py takes it
    "min": _extreme(min, operators.minimum),
    "max": _extreme(max, operators.maximum),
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


def call_marked_builtin(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function that has the attribute `__triton_builtin__`, as Triton does: with constants as `constexpr`.

    Triton also hands it its compiler, as `_semantic`. The language needs none here, so that parameter gets None.
    """

    def wrapped(value: Any) -> Any:
        if isinstance(value, tuple):
            return like(value, [wrapped(item) for item in value])
        return value if isinstance(value, tensor | Composite | t.Type) or callable(value) else constexpr(value)

    parameters = inspect.signature(function, follow_wrapped=False).parameters
    compiler = dict.fromkeys(parameters.keys() & {"_semantic", "_generator"})
    return unwrap(function(*map(wrapped, args), **compiler, **{name: wrapped(v) for name, v in kwargs.items()}))
