"""`@heuristics`: arguments that are computed from the others at each launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..launch.compiled import CompiledKernel
from ..launch.launchable import KernelInterface, KernelWrapper

Rules = Mapping[str, Callable[[dict[str, Any]], Any]]


class Heuristics(KernelWrapper):
    """What `@heuristics` makes of a kernel."""

    def __init__(self, fn: KernelInterface, arg_names: Sequence[str], values: Rules) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def _completed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        known, completed = self._named(args, kwargs), {**kwargs}
        for name, rule in self.values.items():
            known[name] = completed[name] = rule(known)
        return completed

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn[grid](*args, **self._completed(args, kwargs))

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        return self.fn.warmup(*args, grid=grid, **self._completed(args, kwargs))

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None) -> CompiledKernel:
        return self.fn._prepare(args, self._completed(args, kwargs), target)

    def _candidates(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        return self.fn._candidates(self._completed((), arguments))


def heuristics(values: Rules) -> Callable[[KernelInterface], Heuristics]:
    """Each function gets the launch's arguments by name, with what the ones before it gave, and supplies one more."""
    return lambda fn: Heuristics(fn, getattr(fn, "arg_names", ()), values)
