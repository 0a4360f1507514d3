"""Intel Xe GPUs: DPAS and 2D block copies, through SPIR-V."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ...compiler.ir import Function, Options, Target
from ..interface import Artifact, Backend, Launch, Simulation, Stages
from .targets import TARGETS, for_card

if TYPE_CHECKING:
    import torch


def _card(device: torch.device) -> Any:
    import torch

    return torch.xpu.get_device_properties(device) if device.type == "xpu" else None


class IntelBackend(Backend):
    """Its methods import what they need, so that a launch from a warm cache does not load the compiler."""

    target_names = tuple(TARGETS)

    def target(self, name: str) -> Target | None:
        return TARGETS.get(name)

    def device_target(self, device: torch.device) -> Target | None:
        if (card := _card(device)) is None:
            return None
        if target := for_card(card):
            return target
        raise ValueError(f"{card.name} has no 2D block copies or no DPAS: Tilewright needs Data Center Max, or Xe2 on")

    def runs_on(self, target: Target, device: torch.device) -> bool:
        return (card := _card(device)) is not None and for_card(card) is not None

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        from .pipeline import compile_kernel

        return compile_kernel(function, target, options)

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        from .driver import current_queue, load

        return load(artifact, lambda: current_queue(device))

    def warm_up(self) -> None:
        from . import driver  # noqa: F401

    def stages(self, function: Function, target: Target, options: Options) -> Stages:
        from ...compiler.cost.prediction import plain_model
        from .chips import CHIP
        from .pipeline import lower
        from .simulator import XeSimulator

        planned, code = lower(function, target, options)
        return Stages.of_gpu(function, planned, code, simulator=XeSimulator, model=partial(plain_model, code, CHIP))

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        return self.stages(function, target, options).simulation()


BACKEND = IntelBackend()
