"""Finds the back end for a target's name or for a device."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..compiler.ir import Target
from .interface import Backend

if TYPE_CHECKING:
    import torch


def backends() -> Iterator[Backend]:
    """Imported one by one, so that a search stops paying when it finds its own."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.ispkg:
            yield importlib.import_module(f".{module.name}", __package__).BACKEND
    from importlib.metadata import entry_points

    for entry in entry_points(group="tilewright.backends"):
        yield entry.load()


def target_names() -> list[str]:
    return [name for backend in backends() for name in backend.target_names]


@cache
def by_name(name: str) -> tuple[Backend, Target]:
    for backend in backends():
        if target := backend.target(name):
            return backend, target
    # A card's name is no misspelt target: `h100` looks like `sm_100`, which is another chip.
    close = difflib.get_close_matches(name, [each for each in target_names() if each[0] == name[:1].lower()], n=1)
    advice = f"did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"unknown target {name!r}; {advice}the targets are {', '.join(target_names())}")


@cache
def by_device(device: torch.device) -> tuple[Backend, Target]:
    for backend in backends():
        if target := backend.device_target(device):
            return backend, target
    raise ValueError(f"no back end runs on {device}: move the tensors to the CPU or to a supported GPU")
