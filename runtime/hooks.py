"""Lets a tool watch or take over every launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..compiler.evaluate.evaluator import Grid

if TYPE_CHECKING:
    from .jit import JITFunction
    from .launch.compiled import CompiledKernel


@dataclass(frozen=True)
class PendingLaunch:
    """`kernel[grid](**arguments, **options)` would repeat it."""

    kernel: JITFunction
    grid: Grid
    arguments: dict[str, Any]  # by name, with what autotuning and heuristics chose
    options: dict[str, Any]
    device: torch.device
    compiled: CompiledKernel  # traced, but compiled only once its binary is asked for


Hook = Callable[[PendingLaunch, Callable[[], None]], None]

HOOKS: list[Hook] = []
_HIDDEN: ContextVar[bool] = ContextVar("hidden", default=False)


@contextmanager
def intercept(hook: Hook) -> Iterator[None]:
    """Inside, every launch in the process becomes `hook(launch, proceed)`, and runs only if that calls `proceed()`.
    Hooks see neither the launches that they make themselves nor an autotuner's trials."""
    HOOKS.append(hook)
    try:
        yield
    finally:
        HOOKS.remove(hook)


@contextmanager
def hidden() -> Iterator[None]:
    """Inside, this thread's launches pass through no hook."""
    token = _HIDDEN.set(True)
    try:
        yield
    finally:
        _HIDDEN.reset(token)


def run_through_hooks(launch: PendingLaunch, proceed: Callable[[], None]) -> None:
    """Offer a launch to each hook in turn. `proceed` runs it."""
    for hook in () if _HIDDEN.get() else HOOKS[::-1]:
        proceed = partial(hook, launch, proceed)
    with hidden():
        proceed()
