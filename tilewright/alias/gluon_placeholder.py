"""Gluon, where no real Triton is installed. Files that define Gluon kernels import, and a launch says what is missing.

Such files often hold plain kernels too, and build layouts as they load, so every name in these modules exists.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from .. import language
from ..compiler.ir import CompilationError, Location
from ..compiler.ir.types import Type
from ..language.semantics.aggregates import aggregate
from ..runtime.jit import JITFunction

_SHARED = "constexpr constexpr_function tensor dtype pointer_type cdiv must_use_result tuple".split()


class GluonFunction(JITFunction):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CompilationError(
            f"{self.__name__} is written in Gluon, which Tilewright does not compile: install Triton, to which such "
            "kernels are then handed, or choose the library's plain Triton kernel",
            Location(self.file, self.first_line, function=self.__name__),
        )

    __call__ = _first_launch = _prepare = _refuse  # type: ignore[assignment]

    def is_gluon(self) -> bool:
        return True


def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    return partial(GluonFunction, **settings) if fn is None else GluonFunction(fn, **settings)


class Placeholder:
    """Any other name of Gluon's. Whatever is done with it gives a placeholder again."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Placeholder:
        return look_up(self._name, name)

    def _itself(self, *args: Any, **kwargs: Any) -> Placeholder:
        return self

    __call__ = __getitem__ = __or__ = __ror__ = _itself
    __iter__ = None

    def __repr__(self) -> str:
        return f"<{self._name}, which needs the real Triton>"


def look_up(path: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"{path} has no attribute {name!r}")
    if name in _SHARED or isinstance(getattr(language, name, None), Type):
        return getattr(language, name)
    return {"jit": jit, "aggregate": aggregate, "_aggregate": aggregate}.get(name) or Placeholder(f"{path}.{name}")
