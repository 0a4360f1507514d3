"""Chooses where a launch runs, from its tensors' devices and the target that the user has asked for, if any."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from ..backends import registry
from ..backends.interface import Backend
from ..compiler.ir import Target
from .bundles.recording import RECORDINGS
from .errors import warn

VARIABLE = "TILEWRIGHT_TARGET"
MULTIPROCESSORS = "TILEWRIGHT_MULTIPROCESSORS"
CHOSEN: ContextVar[str | None] = ContextVar("target", default=None)
HOST = torch.device("cpu")


@contextmanager
def target(name: str) -> Iterator[None]:
    """Inside, launches run this target's code: on CPU tensors in the simulator, and on a GPU of its kind for real."""
    registry.by_name(name)
    token = CHOSEN.set(name)
    try:
        yield
    finally:
        CHOSEN.reset(token)


def chosen_target() -> str | None:
    return CHOSEN.get() or os.environ.get(VARIABLE) or None


def default_device() -> torch.device:
    """The current GPU, unless there is none, it is unsupported, or it cannot run the chosen target; then the CPU."""
    if not torch.accelerator.is_available() or (kind := torch.accelerator.current_accelerator()) is None:
        return HOST
    device, name = torch.device(kind.type, torch.accelerator.current_device_index()), chosen_target()
    return device if _can_run(device, name) else HOST


@cache
def _can_run(device: torch.device, name: str | None) -> bool:
    if name is None:
        try:
            return any(backend.device_target(device) for backend in registry.backends())
        except ValueError:  # why a card is unsupported matters only to a launch on its tensors
            return False
    backend, chosen = registry.by_name(name)
    return backend.runs_on(chosen, device)


def multiprocessor_count(card: Any) -> int:
    """From PyTorch's properties of a GPU. Intel's counterpart is the Xe-core, which SYCL calls a subslice."""
    return getattr(card, "multi_processor_count", None) or card.gpu_subslice_count


def simulated_multiprocessors(default: int) -> int:
    """What a card that is not there is said to have. Tile sizes follow it, and so do a bundle's binaries."""
    if text := os.environ.get(MULTIPROCESSORS):
        if not text.isdecimal() or not int(text):
            raise ValueError(f"{MULTIPROCESSORS} must be a positive whole number, not {text!r}")
        return int(text)
    if RECORDINGS:
        warn(
            f"this code asks for the card's number of multiprocessors, and with no card gets {default}, so the card "
            f"may need other binaries: set {MULTIPROCESSORS} to its number, such as 132 for an H200"
        )
    return default


def is_simulated(backend: Backend, target: Target, device: torch.device) -> bool:
    return device == HOST and not backend.runs_on(target, device)


def common_device(tensors: Sequence[tuple[str, torch.Tensor]]) -> torch.device:
    if not tensors:
        return default_device()
    elsewhere = [(name, tensor.device) for name, tensor in tensors if not tensor.is_cpu]
    if not elsewhere:
        return HOST
    first, device = elsewhere[0]
    for name, tensor in tensors:
        # A GPU can reach pinned host memory, and an empty tensor has none to reach.
        if tensor.device != device and not (tensor.is_cpu and (not tensor.numel() or tensor.is_pinned())):
            raise ValueError(
                f"the tensors of a launch must be on one device, but `{first}` is on {device} and `{name}` is on "
                f"{tensor.device}: move one with `.to(device)`"
            )
    return device


def target_for(device: torch.device) -> tuple[Backend, Target]:
    name = chosen_target()
    if name is None:
        return registry.by_device(device)
    backend, chosen = registry.by_name(name)
    if device != HOST and not backend.runs_on(chosen, device):
        raise ValueError(
            f"the target {name} cannot run on {device}, which is {registry.by_device(device)[1].name}: "
            f"move the tensors to the CPU to run it there, or leave the target unset (tw.target, {VARIABLE})"
        )
    return backend, chosen
