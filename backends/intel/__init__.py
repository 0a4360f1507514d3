"""Intel Xe GPUs: DPAS and 2D block copies, through SPIR-V."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...compiler.ir import Function, Options, Target
from ..interface import Artifact, Backend, Launch, Simulation, Stages
from .targets import SUBGROUP, TARGETS

if TYPE_CHECKING:
    import torch


class IntelBackend(Backend):
    """Its methods import what they need, so that a launch from a warm cache does not load the compiler."""

    target_names = tuple(TARGETS)

    def target(self, name: str) -> Target | None:
        return TARGETS.get(name)

    def device_target(self, device: torch.device) -> Target | None:
        import torch

        if device.type != "xpu":
            return None
        properties = torch.xpu.get_device_properties(device)
        if not properties.has_subgroup_2d_block_io or min(properties.sub_group_sizes) != SUBGROUP:
            raise ValueError(f"{properties.name} has no 2D block copies: Tilewright needs Data Center Max, or Xe2 on")
        return TARGETS["pvc" if "Max" in properties.name else "bmg"]

    def runs_on(self, target: Target, device: torch.device) -> bool:
        return self.device_target(device) is not None

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        from .pipeline import compile_kernel

        return compile_kernel(function, target, options)

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        from .driver import current_queue, load

        return load(artifact, lambda: current_queue(device))

    def stages(self, function: Function, target: Target, options: Options) -> Stages:
        from .pipeline import lower
        from .simulator import XeSimulator

        return Stages.of_gpu(function, *lower(function, target, options), simulator=XeSimulator)

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        return self.stages(function, target, options).simulation()


BACKEND = IntelBackend()
