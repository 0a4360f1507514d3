"""What the operators report of a call while it is being recorded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...runtime.launch.compiled import CompiledKernel


@dataclass(frozen=True)
class Launch:
    compiled: CompiledKernel
    grid: tuple[int, ...]
    args: Sequence[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Node:
    """A primitive's call that took a place in autograd's graph."""

    name: str
    save: Callable[..., None] | None
    backward: Callable[..., Any]
    arguments: Sequence[Any]
    outputs: Any


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    checks: list[tuple[Callable[..., None], Sequence[Any]]] = field(default_factory=list)


class _Thread(threading.local):
    recording: Recording | None = None


THREAD = _Thread()


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, as the operators must spell it."""
    compiled = kernel[grid](*args, **kwargs)
    if THREAD.recording:
        THREAD.recording.launches.append(Launch(compiled, grid, args, kwargs))


def note_node(name: str, save: Any, backward: Any, arguments: Sequence[Any], outputs: Any) -> None:
    if THREAD.recording:
        THREAD.recording.nodes.append(Node(name, save, backward, arguments, outputs))


def check_on_host(check: Callable[..., None], *arguments: Any) -> None:
    """`check(*arguments)`, which reads an argument's values and may raise. A replay calls it before it launches."""
    check(*arguments)
    if THREAD.recording:
        THREAD.recording.checks.append((check, arguments))
