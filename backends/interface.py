"""What the runtime asks of a back end."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..compiler.evaluate.evaluator import Grid
from ..compiler.evaluate.memory import Memory
from ..compiler.ir import Function, Options, Parameter, Remark, Target

if TYPE_CHECKING:
    import torch

    from ..compiler.cost.prediction import Model, Subject
    from ..compiler.evaluate.simulator import Simulator
    from ..compiler.lane_program import LaneProgram
    from .c_launchers import CLauncher

# launch(x, y, z, *arguments): the grid, which is never empty, then a Python number for each of the function's
# parameters (an address for a pointer). It runs on PyTorch's current stream, and may be called from any thread.
# It may have `prepare(grid, numbers)`, where None stands for some pointers, none of which a pitch follows from. That
# gives a quicker function for this one launch, which takes just those addresses.
Launch = Callable[..., None]
# simulate(grid, arguments, memory), on host memory.
Simulation = Callable[[Grid, Sequence[Any], Memory], None]


class MissingDriver(RuntimeError):
    """A device is present, but the package or library that launches on it is not. The message says what to install."""


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel: all that is needed to launch it, and all that the cache keeps."""

    binary: bytes
    asm: dict[str, str]  # text by stage, in the order of the stages
    # What `load` needs, and figures for people, such as "shared" (bytes) and "num_warps". It must survive JSON.
    metadata: dict[str, Any] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)


@dataclass(frozen=True)
class Stages:
    """A compilation's IR as objects, for `explain`."""

    functions: dict[str, Function]  # under their names in `Artifact.asm`
    code: LaneProgram | None = None
    simulator: type[Simulator] | None = None  # that knows the target's instructions, and its banks of shared memory
    model: Callable[[Subject], Model] | None = None  # of a launch, for the cost model; without it there are no findings
    timed_on: str | None = None  # the card whose rates that has; with none it only ranks findings, and gives no times

    @staticmethod
    def of_gpu(source: Function, planned: Function, code: LaneProgram, **rest: Any) -> Stages:
        return Stages({"block": source, "layouts": planned, "lanes": code.function}, code, **rest)

    def simulation(self) -> Simulation:
        """What `Backend.simulator` returns for a GPU whose launch is nothing but its grid and its arguments."""
        from ..compiler.evaluate.simulator import Machine, Simulator

        code, simulator = self.code, self.simulator or Simulator
        assert code
        return lambda grid, arguments, memory: Machine(code, grid, arguments, memory).run(simulator)


class Backend(abc.ABC):
    """A back end is a folder here, or an entry point in the group `tilewright.backends`, that exports `BACKEND`."""

    target_names: tuple[str, ...]
    # Whether its code takes pointer arguments to be apart, so that a launch must find those that overlap.
    needs_alias_groups = True

    @abc.abstractmethod
    def target(self, name: str) -> Target | None:
        """The target of that name, or None if it is not one of this back end's."""

    @abc.abstractmethod
    def device_target(self, device: torch.device) -> Target | None:
        """The target that suits a device, or None if this back end does not drive it."""

    @abc.abstractmethod
    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        """From the front end's block IR, which it leaves unchanged. It needs no device."""

    @abc.abstractmethod
    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        """Make an artifact ready to launch on a device that this back end drives."""

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation | None:
        """How to run this target's code on host memory, or None if `load` runs it there natively."""
        return None

    def stages(self, function: Function, target: Target, options: Options) -> Stages:
        """What `compile` goes through. Override it to have `explain` draw layouts and count bank conflicts."""
        return Stages({"block": function})

    def listings(self, artifact: Artifact, target: Target) -> dict[str, str]:
        """The artifact's `asm`, with any stage that is too dear to write at every compilation."""
        return artifact.asm

    def stages_behind(self, artifact: Artifact, function: Function, target: Target, options: Options) -> Stages:
        """Those of an artifact that `compile` gave. Override it if `compile` may give up its first way for another."""
        return self.stages(function, target, options)

    def figures_of(self, device: torch.device) -> dict[str, Any]:
        """The fields of a `Chip` that a device reports of itself."""
        return {}

    def runs_on(self, target: Target, device: torch.device) -> bool:
        """Whether a device can run this target's code. Override it where a device also runs older targets' code."""
        return self.device_target(device) == target

    def grid_limits(self, target: Target) -> Grid:
        """The most programs that a launch may have along each axis."""
        return 2**31 - 1, 2**31 - 1, 2**31 - 1

    def toolchain(self, target: Target) -> str:
        """Whatever besides Tilewright's own code and llvmlite shapes the binary; it is part of the cache's key."""
        return ""

    def requirements(self, target: Target) -> Sequence[str]:
        """What a binary that is compiled now needs besides a device of its target, such as a processor's features.
        A bundle keeps these words beside the binary."""
        return ()

    def unmet(self, requirements: Sequence[str]) -> list[str]:
        """Those that this machine does not meet, or that this release does not know."""
        return list(requirements)

    def warm_up(self) -> None:  # noqa: B027
        """Import what `load` needs, so that a first launch does not wait for it. It must touch no device."""

    def c_launcher(
        self, artifact: Artifact, parameters: Sequence[Parameter], options: Options, requirements: Sequence[str]
    ) -> CLauncher | None:
        """This back end's part of `compiled.export_c`, or None if it has none."""
        return None
