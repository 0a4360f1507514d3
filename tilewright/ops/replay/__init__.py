"""Repeats a call's allocations and launches, without the Python that decided them.

Checking arguments and choosing tiles takes several times as long as launching. All of it follows from the tensors'
shapes, strides, dtypes, devices and alignments, and from the other arguments' values. So once calls that agree in these
have recurred, one is recorded, and later ones run a generated function that only allocates and launches.

That assumes that kernels do all of a call's work, into new tensors. A recording is refused if a kernel reads memory
that is neither an argument nor written by an earlier kernel, which is how a copy by PyTorch shows. Other work on the
host must call `refuse`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from ...runtime.hooks import HOOKS
from ...runtime.jit import JITFunction
from ...runtime.launch.arguments import PLAIN_TENSORS
from ...runtime.launch.generated import TARGET_KEY, generate
from .recording import THREAD, Recording, launch, note_node, refuse
from .writer import NotRepeatable, write_replay

__all__ = ["launch", "note_node", "refuse", "replayed"]

CALLS_BEFORE_RECORDING = 2  # a recording costs as much as three calls, so shapes that pass by get none
_MOST_KEYS = 4096  # for one function
_VALUES = frozenset({int, bool, str, type(None), torch.dtype, JITFunction})

_chosen_settings = generate("settings", [f"def $function(): return {TARGET_KEY}"], {})


def _describe(arguments: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg(), x.requires_grad
            tensors.append(x)
        elif kind in _VALUES:
            key += kind, x
        elif kind is float:
            key += kind, x or repr(x)  # -0.0 equals 0.0
        elif kind is tuple or kind is list or kind is torch.Size:
            key += kind, len(x)
            _describe(x, key, tensors)
        else:
            raise NotRepeatable


def _never(*tensors: Tensor) -> None:
    return None


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `call(args, kwargs)`. Its caller sees to it that none of PyTorch's modes or transforms is watching."""
    replays: dict[tuple[Any, ...], Callable[..., Any]] = {}
    counts: dict[tuple[Any, ...], int] = {}

    def count_or_record(key: tuple[Any, ...], tensors: list[Tensor], args: Sequence[Any], kwargs: Any) -> Any:
        if len(counts) >= _MOST_KEYS:
            counts.clear()
            replays.clear()
        counts[key] = count = counts.get(key, 0) + 1
        if count <= CALLS_BEFORE_RECORDING:
            return function(*args, **kwargs)
        THREAD.recording = recording = Recording()
        try:
            result = function(*args, **kwargs)
        finally:
            THREAD.recording = None
        try:
            replays[key] = write_replay(recording, tensors, result)
        except NotRepeatable:
            replays[key] = _never
        return result

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if HOOKS or THREAD.recording:
            return function(*args, **kwargs)
        parts: list[Any] = [_chosen_settings(), is_grad_enabled(), *kwargs]
        tensors: list[Tensor] = []
        try:
            _describe((*args, *kwargs.values()) if kwargs else args, parts, tensors)
        except (NotRepeatable, RuntimeError):  # the second from a sparse or nested tensor
            tensors.clear()
        if not tensors:
            return function(*args, **kwargs)
        if _is_any_autocast_enabled() and not tensors[0].is_meta:
            kind = tensors[0].device.type
            parts.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
        replay = replays.get(key := tuple(parts))
        if replay is None:
            return count_or_record(key, tensors, args, kwargs)
        if (result := replay(*tensors)) is not None:
            return result
        if replay is not _never:  # it has gone stale
            replays.pop(key, None)
            counts.pop(key, None)
        return function(*args, **kwargs)

    return call
