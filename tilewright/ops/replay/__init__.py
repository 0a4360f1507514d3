"""Repeats a call's allocations and launches, without the Python that decided them.

Checking arguments and choosing tiles takes several times as long as launching. All of it follows from the tensors'
shapes, strides, dtypes, devices and alignments, and from the other arguments' values. So once calls that agree in these
have recurred, one is recorded, and later ones run a generated function that only allocates and launches.

That assumes that kernels do all of a call's work, into new tensors. A recording is refused if a kernel reads memory
that is neither an argument nor written by an earlier kernel, which is how a copy by PyTorch shows. Other work on the
host must go through `check_on_host`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import _is_any_autocast_enabled

from ...runtime.hooks import HOOKS
from ...runtime.jit import JITFunction
from ...runtime.launch.arguments import PLAIN_TENSORS
from .recording import THREAD, Recording, check_on_host, launch, note_node
from .shortcuts import Shortcut, autocast_dtype, chosen_settings, write_shortcut
from .writer import NotRepeatable, write_replay

__all__ = ["Replays", "check_on_host", "launch", "note_node"]

CALLS_BEFORE_RECORDING = 2  # a recording costs as much as three calls, so shapes that pass by get none
_MOST_KEYS = 4096  # for one function
_MOST_SHORTCUTS = 8  # for one shape of the first argument; trying them all costs as much as building a key
_VALUES = frozenset({int, bool, str, type(None), torch.dtype, JITFunction})


def _describe(arguments: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            key += kind, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg(), x.requires_grad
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


def _key(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """None if the call is never replayed. Its tensors are added to `tensors`."""
    parts: list[Any] = [chosen_settings(), is_grad_enabled(), is_inference_mode_enabled(), *kwargs]
    try:
        _describe((*args, *kwargs.values()) if kwargs else args, parts, tensors)
    except (NotRepeatable, RuntimeError):  # the second from a sparse or nested tensor
        return None
    if not tensors or tensors[0].is_meta:
        return None
    if _is_any_autocast_enabled():
        parts.append(autocast_dtype(tensors[0].device.type))
    return tuple(parts)


def _no_shortcut(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    return None


class Replays:
    """One function's. Whoever calls sees to it that none of PyTorch's modes or transforms is watching."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._counts: dict[tuple[Any, ...], int] = {}
        self._recorded: dict[tuple[Any, ...], tuple[Callable[..., Any] | None, Shortcut | None]] = {}
        self._shortcuts: dict[torch.Size, tuple[Shortcut, ...]] = {}  # by the first argument's shape, the latest first
        self.latest: Shortcut = _no_shortcut  # worth a try before `call`, as most calls are like the one before

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if HOOKS or THREAD.recording:
            return self._function(*args, **kwargs)
        try:
            shortcuts = self._shortcuts[args[0].shape]
        except (LookupError, AttributeError, TypeError, RuntimeError):  # the first argument may be anything
            shortcuts = ()
        for shortcut in shortcuts:
            if (result := shortcut(args, kwargs)) is not None:
                self.latest = shortcut
                return result
        return self._call_by_key(args, kwargs)

    def _call_by_key(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        if (key := _key(args, kwargs, tensors)) is None:
            return self._function(*args, **kwargs)
        if (recorded := self._recorded.get(key)) is None:
            return self._count_or_record(key, tensors, args, kwargs)
        replay, shortcut = recorded
        if replay and (result := replay(*tensors)) is not None:
            self._put_first(shortcut, args)
            return result
        if replay:  # it has gone stale
            self._recorded.pop(key, None)
            self._counts.pop(key, None)
            self._forget_shortcuts()
        return self._function(*args, **kwargs)

    def _forget_shortcuts(self) -> None:
        self._shortcuts.clear()
        self.latest = _no_shortcut

    def _put_first(self, shortcut: Shortcut | None, args: Sequence[Any]) -> None:
        if shortcut and args and type(args[0]) in PLAIN_TENSORS:
            others = self._shortcuts.get(args[0].shape, ())
            if shortcut not in others:
                self._shortcuts[args[0].shape] = shortcut, *others[: _MOST_SHORTCUTS - 1]

    def _count_or_record(self, key: tuple[Any, ...], tensors: list[Tensor], args: Sequence[Any], kwargs: Any) -> Any:
        if len(self._counts) >= _MOST_KEYS:
            self._counts.clear()
            self._recorded.clear()
            self._forget_shortcuts()
        self._counts[key] = count = self._counts.get(key, 0) + 1
        if count <= CALLS_BEFORE_RECORDING:
            return self._function(*args, **kwargs)
        THREAD.recording = recording = Recording()
        try:
            result = self._function(*args, **kwargs)
        finally:
            THREAD.recording = None
        try:
            replay = write_replay(recording, tensors, result)
            self._recorded[key] = replay.function(), write_shortcut(args, kwargs, replay)
        except NotRepeatable:
            self._recorded[key] = None, None
        return result
