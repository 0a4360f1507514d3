"""NVIDIA GPUs: mma.sync from Turing on, wgmma on Hopper, tcgen05 on sm_100, and TMA with warp specialisation."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...compiler.evaluate.evaluator import Grid
from ...compiler.ir import Function, Options, Parameter, Target
from ..c_launchers import CLauncher
from ..interface import Artifact, Backend, Launch, Simulation, Stages
from . import targets
from .targets import TARGETS

if TYPE_CHECKING:
    import torch

    from ...compiler.cost.prediction import Prediction
    from ...compiler.cost.sampling import Allocation


def _architecture(device: torch.device) -> int | None:
    import torch

    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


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

        return build(function, TARGETS[target.name], options)[1]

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
        from .chips import MEASURED, chip_of
        from .prediction import model_of, model_without_ptxas
        from .simulation.simulator import MatrixSimulator
        from .variants import build

        own = TARGETS[target.name]
        lowered, artifact = build(function, own, options)
        modeller = model_of if "n_regs" in artifact.metadata else partial(model_without_ptxas, maxnreg=options.maxnreg)
        return Stages.of_gpu(
            function,
            lowered.planned,
            lowered.code,
            simulator=MatrixSimulator,
            model=partial(modeller, lowered, chip_of(own)),
            timed_on="an H100" if own.architecture == MEASURED else None,
        )

    def predict(
        self,
        function: Function,
        target: Target,
        options: Options,
        artifact: Artifact,
        grid: Grid,
        numbers: Sequence[Any],
        allocations: Sequence[Allocation],
        figures: Mapping[str, Any],
    ) -> Prediction | None:
        from ...compiler.cost.prediction import Subject, predict
        from .chips import MEASURED, chip_of
        from .prediction import model_of
        from .variants import lower

        own, metadata = TARGETS[target.name], artifact.metadata
        if own.architecture != MEASURED or "n_regs" not in metadata:
            return None
        lowered = lower(function, own, options, metadata["resident"])
        return predict(model_of(lowered, chip_of(own), Subject(grid, numbers, allocations, metadata, figures)))

    def figures_of(self, device: torch.device) -> dict[str, Any]:
        import torch

        from .chips import figures_of

        return figures_of(torch.cuda.get_device_properties(device)) if _architecture(device) else {}

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        from .simulation.launches import simulation
        from .variants import lower

        return simulation(lower(function, TARGETS[target.name], options))


BACKEND = NvidiaBackend()
