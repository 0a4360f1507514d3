"""What a traced kernel took from outside its arguments, and whether that has changed since."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from ..compiler.frontend import Dependency
from ..language.source import SourceFunction
from ..language.values import constexpr
from .fingerprints import PACKAGE, captured_by, user_function


def _is_own(namespace: Any) -> bool:
    return isinstance(namespace, dict) and f"{namespace.get('__name__')}.".startswith(f"{PACKAGE}.")


def worth_watching(traced: Iterable[Dependency], constants: Iterable[Any]) -> list[Dependency]:
    """Every launch checks these, so Tilewright's own names are left out. The front end cannot see what plain Python
    functions read, nor an assignment to a constexpr's `.value`, so those are added."""
    waiting = [*traced]
    waiting += [found for value in constants for found in _behind(value)]
    watched: dict[tuple[int, str], Dependency] = {}
    while waiting:
        dependency = waiting.pop()
        key = id(dependency.namespace), dependency.name
        if key not in watched and not _is_own(dependency.namespace):
            watched[key] = dependency
            waiting += _behind(dependency.value)
    return list(watched.values())


def _behind(value: Any) -> list[Dependency]:
    if isinstance(value, constexpr):
        return [Dependency(vars(value), "value", value.value)]
    fn = None if isinstance(value, SourceFunction) else user_function(value)
    return list(captured_by(fn)) if fn else []


def is_current(dependency: Dependency) -> bool:
    namespace = dependency.namespace
    try:
        now = namespace.cell_contents if isinstance(namespace, types.CellType) else namespace[dependency.name]
    except (KeyError, ValueError):
        return False
    return now is dependency.value
