"""One candidate of an autotuner."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from .errors import advice
from .launch.arguments import constant_key


def refuse_keywords(function: Callable[..., Any], unknown: Iterable[str]) -> None:
    for name in unknown:
        known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        raise TypeError(f"{function.__name__} has no keyword `{name}`; {advice(name, known)}")


class Config:
    """Values for a kernel's parameters (`kwargs`) with launch options. `pre_hook(arguments)` precedes each launch."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int | None = 4,
        num_stages: int | None = 3,
        num_ctas: int | None = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], Any] | None = None,
        ir_override: str | None = None,
        **unknown: Any,
    ) -> None:
        refuse_keywords(Config, unknown)
        self.kwargs, self.num_warps, self.num_stages, self.num_ctas = kwargs, num_warps, num_stages, num_ctas
        self.maxnreg, self.pre_hook, self.ir_override = maxnreg, pre_hook, ir_override

    def _launch_kwargs(self) -> dict[str, Any]:
        kwargs = {**self.kwargs}
        if self.num_warps is not None:
            kwargs["num_warps"] = self.num_warps
        if self.num_stages is not None:
            kwargs["num_stages"] = self.num_stages
        if self.maxnreg is not None:
            kwargs["maxnreg"] = self.maxnreg
        if self.ir_override is not None:
            kwargs["ir_override"] = self.ir_override
        return kwargs

    def all_kwargs(self) -> dict[str, Any]:
        """The arguments and the launch options that this configuration sets."""
        return self._launch_kwargs() | ({} if self.num_ctas is None else {"num_ctas": self.num_ctas})

    def _identity(self) -> tuple[Any, ...]:
        return constant_key(self.all_kwargs()), self.pre_hook

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        options = {name: getattr(self, name) for name in ("num_warps", "num_ctas", "num_stages", "maxnreg")}
        return ", ".join(f"{name}: {value}" for name, value in (self.kwargs | options).items())

    def __repr__(self) -> str:
        return f"Config({self})"
