"""`print` and `breakpoint` in the interpreter, where a kernel can call back into Python with its tiles as arrays."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...language import debugging
from ...language.semantics.aggregates import Aggregate
from ...language.semantics.source import SourceFunction
from ...language.semantics.tracing import tracer
from ...language.semantics.values import Composite, like, tensor
from ..ir.numbers import Array, decode
from .structures import Undefined, handles

Program = tuple[int, int, int]


def is_interpreted() -> bool:
    return tracer().target.name == "interpreter"


def _with_arrays(value: Any, arrays: Iterator[Array]) -> Any:
    """In the order of `handles`. Narrow floats that NumPy lacks become fp32, and pointers stay addresses."""
    if isinstance(value, tensor):
        array = next(arrays)
        return np.array(array if value.dtype.is_ptr() else decode(array, value.dtype))[()]  # a copy, free to change
    if isinstance(value, Composite):
        parts = [_with_arrays(part, arrays) for part in value.__parts__()]
        names = value._annotations if isinstance(value, Aggregate) else vars(value)
        return types.SimpleNamespace(**dict(zip(names, parts)))
    return like(value, [_with_arrays(item, arrays) for item in value]) if isinstance(value, tuple | list) else value


@dataclass(frozen=True, eq=False, repr=False)
class Callback:
    """What the operation `callback` calls, with the program and its operands."""

    function: Callable[[Program, Any], None]
    values: Any

    def __call__(self, program: Program, arrays: Sequence[Array]) -> None:
        self.function(program, _with_arrays(self.values, iter(arrays)))

    def __repr__(self) -> str:
        return "Callback()"  # it is part of a key in the cache, where the interpreter keeps only the IR's text


def _call_back(function: Callable[[Program, Any], None], values: tuple[Any, ...]) -> None:
    tracer().emit("callback", *handles(values), call=Callback(function, values))


@dataclass(frozen=True)
class Field(Composite):
    """A value between the braces of an f-string."""

    value: Any
    conversion: int
    specification: str


@dataclass(frozen=True)
class FormattedText(Composite):
    """An f-string that is given to `print`, whose text is known only at run time."""

    parts: tuple[str | Field, ...]


def _formatted(field: Any) -> str:
    if field.conversion >= 0:
        return format({"r": repr, "s": str, "a": ascii}[chr(field.conversion)](field.value), field.specification)
    if field.specification and isinstance(field.value, np.ndarray):
        return np.array2string(field.value, formatter={"all": lambda element: format(element, field.specification)})
    return format(field.value, field.specification)


def kernel_print(*values: Any, **settings: Any) -> None:
    """Python's own in the interpreter, after the program's number. Elsewhere, and with `hex`, it is `device_print`."""
    if "hex" in settings or not is_interpreted():
        has_more_text = any(isinstance(value, str | tuple) for value in values[1:])
        if not values or has_more_text or settings.keys() - {"hex"}:
            raise TypeError(
                "`print` takes a prefix and then tiles or numbers, as tl.device_print does. It is Python's own only "
                'under tw.target("interpreter"), and without `hex`'
            )
        return debugging.device_print(*values, **settings)
    if unknown := sorted(settings.keys() - {"sep", "end", "flush"}):
        raise TypeError(f"`print` in a kernel takes sep, end, flush or hex, not `{unknown[0]}`")

    def show(program: Program, given: Sequence[Any]) -> None:
        shown = [
            "".join(part if isinstance(part, str) else _formatted(part) for part in item.parts)
            if isinstance(original, FormattedText)
            else item
            for original, item in zip(values, given)
        ]
        texts = [str(item) for item in shown]
        # A tile of several rows starts on a line of its own, so that they line up.
        lines = [f"\n{text}" if isinstance(x, np.ndarray) and "\n" in text else text for x, text in zip(shown, texts)]
        print(f"pid {program}", end=" ")
        print(*lines, **settings)

    _call_back(show, values)


def kernel_breakpoint(function: SourceFunction, scope: Mapping[str, Any]) -> None:
    """`scope` has the variables of `function` at the call."""
    if not is_interpreted():
        raise RuntimeError(
            f"breakpoint() stops only in the interpreter, and this launch is for {tracer().target.name}: launch on CPU "
            'tensors under tw.target("interpreter"), or with TILEWRIGHT_TARGET=interpreter'
        )
    visible = {name: x for name, x in scope.items() if name.isidentifier() and not isinstance(x, Undefined)}
    location = tracer().location

    def pause(program: Program, values: Sequence[Any]) -> None:
        from ..evaluate.debugger import stop

        assert location
        variables = {"program_id": program, **dict(zip(visible, values))}
        stop(location, function.tree.lineno, variables, function.fn.__globals__)

    _call_back(pause, tuple(visible.values()))
