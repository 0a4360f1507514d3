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
    """`apply(*arguments, compute)` gave `outputs`, which are `compute(*arguments)` with a place in autograd's graph."""

    apply: Callable[..., Any]
    arguments: Sequence[Any]
    outputs: Any


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    is_refused: bool = False


class _Thread(threading.local):
    recording: Recording | None = None


THREAD = _Thread()


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, as the operators must spell it."""
    compiled = kernel[grid](*args, **kwargs)
    if THREAD.recording:
        THREAD.recording.launches.append(Launch(compiled, grid, args, kwargs))


def note_node(apply: Callable[..., Any], arguments: Sequence[Any], outputs: Any) -> None:
    if THREAD.recording:
        THREAD.recording.nodes.append(Node(apply, arguments, outputs))


def refuse() -> None:
    """The call that is running does work that a replay would leave out."""
    if THREAD.recording:
        THREAD.recording.is_refused = True
