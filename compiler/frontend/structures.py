"""Variables hold tensors inside tuples, lists and composites; control flow carries only the tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ...language.semantics.promotion import is_number, to_tensor
from ...language.semantics.values import Composite, like, show, tensor
from ..ir import Value


@dataclasses.dataclass(frozen=True)
class Undefined:
    """Stands for a name that may not be used, and says why."""

    reason: str


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, tuple | list):
        return list(value)
    return value.__parts__() if isinstance(value, Composite) else None


def _assemble(model: Any, parts: list[Any]) -> Any:
    return model.__with_parts__(parts) if isinstance(model, Composite) else like(model, parts)


def map_tensors(function: Callable[[tensor], Any], value: Any) -> Any:
    if isinstance(value, tensor):
        return function(value)
    parts = _parts(value)
    return value if parts is None else _assemble(value, [map_tensors(function, part) for part in parts])


def handles(value: Any) -> list[Value]:
    if isinstance(value, tensor):
        return [value.handle]
    return [handle for part in _parts(value) or () for handle in handles(part)]


def with_handles(value: Any, supply: Iterator[Value]) -> Any:
    return map_tensors(lambda _: tensor(next(supply)), value)


def at_run_time(value: Any) -> Any:
    """What plain assignment makes of a value: numbers become tensors, also inside tuples."""
    if is_number(value):
        return to_tensor(value)
    return like(value, [at_run_time(item) for item in value]) if isinstance(value, tuple | list) else value


def mismatch(first: Any, second: Any) -> tuple[Any, Any] | None:
    """The first two parts that keep the values from being one variable, or None if nothing does."""
    if first is second:
        return None
    if isinstance(first, tensor) or isinstance(second, tensor):
        alike = isinstance(first, tensor) and isinstance(second, tensor) and first.type == second.type
        return None if alike else (first, second)
    left, right = _parts(first), _parts(second)
    if left is None or right is None:
        return None if first == second else (first, second)
    if len(left) != len(right) or isinstance(first, Composite) and type(first) is not type(second):
        return first, second
    return next(filter(None, map(mismatch, left, right)), None)


def describe(value: Any) -> str:
    return str(value.type) if isinstance(value, tensor) else show(value)
