"""NVIDIA GPUs: mma.sync from Turing on, wgmma on Hopper, tcgen05 on sm_100, and TMA with warp specialisation."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir import Function, Options, Parameter, Target
from ..c_launchers import CLauncher
from ..interface import Artifact, Backend, Launch, Simulation, Stages
from . import targets
from .targets import TARGETS, NvidiaTarget

if TYPE_CHECKING:
    import torch

    from .pipeline import Lowered


def _architecture(device: torch.device) -> int | None:
    import torch

    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _stages(source: Function, lowered: Lowered, target: NvidiaTarget, options: Options) -> Stages:
    from .chips import MEASURED, chip_of
    from .prediction import model_of
    from .simulation.simulator import MatrixSimulator

    model = partial(model_of, lowered, chip_of(target), options.maxnreg)
    timed_on = "an H100" if target.architecture == MEASURED else None
    return Stages.of_gpu(
        source, lowered.planned, lowered.code, simulator=MatrixSimulator, model=model, timed_on=timed_on
    )


class NvidiaBackend(Backend):
    """Its methods import what they need, so that a launch from a warm cache does not load the compiler."""

    target_names = tuple(TARGETS)

    def target(self, name: str) -> Target | None:
        return TARGETS.get("sm_90a" if name == "sm_90" else name)

    def device_target(self, device: torch.device) -> Target | None:
        architecture = _architecture(device)
        return None if architecture is None else targets.for_architecture(architecture)

    def runs_on(self, target: Target, device: torch.device) -> bool:
        architecture = _architecture(device)
        return architecture is not None and targets.runs_on(TARGETS[target.name], architecture)

    def grid_limits(self, target: Target) -> Grid:
        return 2**31 - 1, 65535, 65535

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        from .variants import build

        return build(function, TARGETS[target.name], options)

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        from .driver import load

        return load(artifact, device, native=_architecture(device) == TARGETS[target.name].architecture)

    def c_launcher(
        self, artifact: Artifact, parameters: Sequence[Parameter], options: Options, requirements: Sequence[str]
    ) -> CLauncher:
        from .c_launcher import c_launcher

        return c_launcher(artifact)

    def warm_up(self) -> None:
        from .driver import _launch_kernel

        # This opens the driver's library without initialising it. If there is none, a launch will say so.
        with contextlib.suppress(RuntimeError):
            _launch_kernel()

    def stages(self, function: Function, target: Target, options: Options) -> Stages:
        from .variants import lower

        own = TARGETS[target.name]
        return _stages(function, lower(function, own, options), own, options)

    def stages_behind(self, artifact: Artifact, function: Function, target: Target, options: Options) -> Stages:
        from .variants import lower_again

        own = TARGETS[target.name]
        return _stages(function, lower_again(function, own, options, artifact.metadata), own, options)

    def figures_of(self, device: torch.device) -> dict[str, Any]:
        import torch

        from .chips import figures_of

        return figures_of(torch.cuda.get_device_properties(device)) if _architecture(device) else {}

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        from .simulation.launches import simulation
        from .variants import lower

        return simulation(lower(function, TARGETS[target.name], options))


BACKEND = NvidiaBackend()
