"""AMD GPUs: MFMA on CDNA, and WMMA on RDNA in waves of 32 or 64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir import Function, Options, Parameter, Target
from ..c_launchers import CLauncher
from ..interface import Artifact, Backend, Launch, Simulation, Stages
from .targets import FAMILIES, TARGET_NAMES, AmdTarget, by_name

if TYPE_CHECKING:
    import torch


def _chip(device: torch.device) -> str | None:
    import torch

    if device.type != "cuda" or not torch.version.hip:
        return None
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]


class AmdBackend(Backend):
    """Its methods import what they need, so that a launch from a warm cache does not load the compiler."""

    target_names = TARGET_NAMES

    def target(self, name: str) -> Target | None:
        return by_name(name)

    def device_target(self, device: torch.device) -> Target | None:
        chip = _chip(device)
        if chip is not None and chip not in FAMILIES:
            raise ValueError(f"this GPU is {chip}, and the AMD GPUs that Tilewright drives are {', '.join(FAMILIES)}")
        return None if chip is None else by_name(chip)

    def runs_on(self, target: Target, device: torch.device) -> bool:
        return isinstance(target, AmdTarget) and target.chip == _chip(device)

    def grid_limits(self, target: Target) -> Grid:
        return 2**31 - 1, 65535, 65535

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        from .artifact import compile_kernel

        assert isinstance(target, AmdTarget)
        return compile_kernel(function, target, options)

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        from .driver import load

        return load(artifact, device)

    def c_launcher(
        self, artifact: Artifact, parameters: Sequence[Parameter], options: Options, requirements: Sequence[str]
    ) -> CLauncher:
        from .c_launcher import c_launcher

        pointers = (each.name.partition(".")[0] for each in parameters if each.type.name.startswith("pointer"))
        return c_launcher(artifact, options, list(dict.fromkeys(pointers)))

    def warm_up(self) -> None:
        from . import driver  # noqa: F401

    def listings(self, artifact: Artifact, target: Target) -> dict[str, str]:
        from .artifact import assembly_of

        assert isinstance(target, AmdTarget)
        asm = artifact.asm  # an older bundle has the assembly alone
        return asm if "amdgcn" in asm else asm | {"amdgcn": assembly_of(asm["llir"], target)}

    def stages(self, function: Function, target: Target, options: Options) -> Stages:
        from .prediction import model_of
        from .simulator import SIMULATORS
        from .variants import lower

        assert isinstance(target, AmdTarget)
        planned, code = lower(function, target, options)
        simulator, model = SIMULATORS[target.family.name], partial(model_of, code, target)
        return Stages.of_gpu(function, planned, code, simulator=simulator, model=model)

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        return self.stages(function, target, options).simulation()


BACKEND = AmdBackend()
