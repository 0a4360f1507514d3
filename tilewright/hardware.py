"""The devices in this machine, and where each target's code runs on it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import torch

from .backends import registry


@dataclass(frozen=True)
class Placement:
    """A target, and where its code runs. The fixture `tw_target` is one of these."""

    name: str
    vendor: str
    device: torch.device  # where a launch's tensors belong: the CPU, if the target is simulated
    subgroup_size: int
    capabilities: frozenset[str]
    simulated: bool

    @property
    def wave_size(self) -> int:
        """The lanes in a warp, wave or sub-group. It says nothing of the vendor or the capabilities."""
        return self.subgroup_size


def devices() -> list[torch.device]:
    """Every device that PyTorch sees, the CPU last. ROCm's cards are `cuda` devices too."""
    found = [torch.device(kind, i) for kind in ("cuda", "xpu") for i in range(getattr(torch, kind).device_count())]
    return [*found, torch.device("cpu")]


def native_targets() -> dict[torch.device, str]:
    """The target of each device that a back end drives."""
    names = {}
    for device in devices():
        with suppress(ValueError):
            names[device] = registry.by_device(device)[1].name
    return names


def place(name: str) -> Placement:
    """On the first device that runs the target's code, and failing that in the simulator."""
    backend, target = registry.by_name(name)
    device = next((device for device in native_targets() if backend.runs_on(target, device)), None)
    return Placement(
        name, target.vendor, device or torch.device("cpu"), target.subgroup_size, target.capabilities, device is None
    )
