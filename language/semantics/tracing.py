"""The builder that the language's functions emit into while a kernel is being compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...compiler.ir import Builder, Options, Target

if TYPE_CHECKING:
    from .source import SourceFunction


class Tracer(Builder):
    """What the language knows of the front end, which subclasses it."""

    def __init__(self, target: Target, options: Options) -> None:
        super().__init__()
        self.target, self.options = target, options

    def call(self, function: SourceFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Inline a `@jit` function."""
        raise NotImplementedError


ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def tracer() -> Tracer:
    active = ACTIVE.get()
    if active is None:
        raise RuntimeError("this works only inside a @tw.jit function; launch a kernel with kernel[grid](...)")
    return active
