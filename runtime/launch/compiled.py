"""A kernel specialised for one kind of launch: what `compile`, `warmup` and a launch return."""

from __future__ import annotations

import dataclasses
import gc
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...backends.interface import Launch, Simulation
from ...compiler.evaluate.evaluator import Grid
from ...compiler.evaluate.memory import Buffer, Memory
from ...compiler.evaluate.views import View
from ...compiler.frontend import Dependency
from ...compiler.ir import Function, Remark, Target
from .. import driver, targets
from ..build import COMPILING, Build
from ..checking import refuse_unchecked_launch
from . import listeners
from .arguments import PLAIN_TENSORS, Kind
from .options import OPTION_NAMES
from .overlap import AliasGroups
from .signatures import ASTSource, source_of

if TYPE_CHECKING:
    from ..jit import JITFunction


class Metadata(types.SimpleNamespace):
    """The launch options, and the figures that the back end reports."""

    def _asdict(self) -> dict[str, Any]:
        return dict(vars(self))


class _Listings(dict[str, str]):
    def __missing__(self, stage: str) -> str:
        raise KeyError(f"this target has no stage {stage!r}; it has {', '.join(self)}")


def _buffer(name: str, tensor: torch.Tensor) -> Buffer:
    storage = tensor.untyped_storage()
    view = View(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.element_size())
    return Buffer(name, storage.data_ptr(), storage.nbytes(), view)


def _live_buffers() -> Iterator[Buffer]:
    for found in gc.get_objects():
        if type(found) in PLAIN_TENSORS and found.is_cpu:
            try:
                yield _buffer("a tensor that is not an argument", found)
            except RuntimeError:  # sparse and batched tensors have no storage
                continue


class CompiledKernel:
    """A kernel's code for one target, one set of options and one kind of arguments."""

    def __init__(
        self,
        kernel: JITFunction,
        build: Build,
        dependencies: list[Dependency],
        constants: Mapping[str, Any],
        kinds: Sequence[Kind] = (),
    ) -> None:
        self.kernel, self.build, self.dependencies, self.constants = kernel, build, dependencies, constants
        self._kinds, self._is_complete = kinds, False
        self.name: str = kernel.__name__
        self.target: Target = build.target
        self._launches: dict[torch.device, Launch] = {}
        self._simulation: Simulation | None = None
        self._aliased: dict[AliasGroups, CompiledKernel] = {}
        self._split: CompiledKernel | None = None
        self._plain = self  # what the arguments' kinds and the options give, before a launch picks a variant

    def _with_aliases(self, groups: AliasGroups) -> CompiledKernel:
        """The variant for launches in which these parameters overlap."""
        if groups and groups not in self._aliased:
            self._aliased[groups] = self._variant(self.build.with_aliases(groups))
        return self._aliased[groups] if groups else self

    def _with_split_sums(self) -> CompiledKernel:
        with COMPILING:
            if self._split is None:
                self._split = self._variant(self.build.with_split_sums())
            return self._split

    def _variant(self, build: Build) -> CompiledKernel:
        variant = CompiledKernel(self.kernel, build, self.dependencies, self.constants, self._kinds)
        variant._plain = self._plain
        return variant

    def _forget_unbuilt(self) -> None:
        self._aliased = {groups: each for groups, each in self._aliased.items() if each.build.is_in_memory}
        for each in self, *self._aliased.values():
            if each._split and not each._split.build.is_in_memory:
                each._split = None

    def complete(self, is_warmup: bool = False) -> None:
        """Make sure of the binary. The first time, the hooks in `knobs` hear of it."""
        if not self._is_complete:
            with listeners.compiling(self, is_warmup):
                self.build.complete()
                self._is_complete = True

    @property
    def src(self) -> ASTSource:
        return source_of(self.kernel, self._kinds, self.constants)

    @property
    def function(self) -> Function:
        """The front end's block IR."""
        return self.build.function

    @property
    def asm(self) -> dict[str, str]:
        """The text of each stage of the compilation, by its name."""
        return _Listings(self.build.listings)

    @property
    def binary(self) -> bytes:
        """The bytes that are loaded onto the device."""
        return self.build.artifact.binary

    @property
    def remarks(self) -> list[Remark]:
        """The compiler's decisions, each with its line of the source."""
        return self.build.artifact.remarks

    @property
    def hash(self) -> str:
        """The binary's key in the cache."""
        return self.build.key

    @property
    def metadata(self) -> Metadata:
        """The launch options, and the back end's figures, such as `shared`."""
        given = {"name": self.name, "target": self.target, "shared": 0, **dataclasses.asdict(self.build.options)}
        reported = {name: tuple(v) if isinstance(v, list) else v for name, v in self.build.artifact.metadata.items()}
        return Metadata(**(given | reported))

    @property
    def n_regs(self) -> int:
        """Registers for each lane. It is 1 where nothing reports it, since occupancy formulas divide by it."""
        return self._figure("n_regs", 1)

    @property
    def n_spills(self) -> int:
        """Registers for each lane that were spilled to memory; 0 where nothing reports it."""
        return self._figure("n_spills", 0)

    def _figure(self, name: str, unknown: int) -> int:
        if name in self.build.artifact.metadata:
            return self.build.artifact.metadata[name]
        self._init_handles()
        return next((getattr(launch, name) for launch in self._launches.values() if hasattr(launch, name)), unknown)

    def export_c(self, folder: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Write `name.h` and `name.c`, which launch this binary with no Python, and return their paths. `name` is the
        kernel's unless it is given, and starts each function's name."""
        from ..c_export.files import export

        return export(self.build, Path(folder), name)

    def _init_handles(self) -> None:
        """Load the binary, if the current GPU is one that it was compiled for."""
        device = targets.default_device()
        if device != targets.HOST and self.build.backend.runs_on(self.target, device):
            self._load(device)

    def loaded_on(self, device: torch.device) -> Launch:
        """The back end's launch function. The binary is loaded onto the device the first time."""
        refuse_unchecked_launch(self.name, device)
        return self._load(device)

    def _load(self, device: torch.device) -> Launch:
        with COMPILING:
            if device not in self._launches:
                with listeners.loading(self):
                    self._launches[device] = self.build.backend.load(self.build.artifact, self.target, device)
            return self._launches[device]

    def is_simulated_on(self, device: torch.device) -> bool:
        """Whether a launch on this device's tensors runs in the simulator."""
        return targets.is_simulated(self.build.backend, self.target, device)

    def simulate(self, grid: Grid, numbers: Sequence[Any], tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Run in the simulator, on the numbers that the kernel receives and the tensors that they point into."""
        with COMPILING:
            if self._simulation is None:
                self._simulation = self.build.backend.simulator(self.function, self.target, self.build.options)
        if self._simulation is None:
            raise ValueError(
                f"the target {self.target.name} has no simulator: launch on tensors that are on its device"
            )
        memory = Memory([_buffer(name, tensor) for name, tensor in tensors], _live_buffers)
        if self.target.name != "interpreter":  # which checks as it runs
            from ...compiler.evaluate.checker import dry_run

            dry_run(self.function, grid, numbers, memory)
        self._simulation(grid, numbers, memory)

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        """Launch with the same target and options. Constexprs may be left out. Arguments of another kind than it was
        compiled for get their own specialisation, never this one's assumptions."""
        names = self.kernel.arg_names
        at_run_time = [name for name in names if name not in self.constants]

        def launch(*args: Any, **kwargs: Any) -> CompiledKernel:
            if len(args) > len(names):
                raise TypeError(f"{self.name} takes {len(names)} arguments, but {len(args)} were given")
            given = dict(zip(at_run_time if len(args) == len(at_run_time) else names, args))
            options = {name: getattr(self._plain.build.options, name) for name in OPTION_NAMES if name not in names}
            merged = {**options, **self.constants, **given, **kwargs}
            stream = None if "stream" in names else merged.pop("stream", None)
            with targets.target(self.target.name), driver.active.on_stream(stream):
                return self.kernel[grid](**merged)

        return launch

    packed_metadata = None

    def run(self, x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        """Triton's launcher, which libraries call with `function`, `packed_metadata`, the launch's metadata and its two
        hooks in front of the arguments. Those five are not needed: the hooks in `knobs` hear of any launch."""
        with driver.active.on_stream(stream):
            self[x, y, z](*rest[5:])

    def launch_metadata(self, grid: Any, stream: int | None, *args: Any) -> listeners.LazyDict:
        describe, arguments = self.kernel.launch_metadata, dict(zip(self.kernel.arg_names, args))
        stream = driver.active.get_current_stream() if stream is None else stream
        data = {"name": self.name, "function": self.hash, "stream": stream}
        return listeners.LazyDict(data, lambda: describe(grid, self.metadata, arguments) if describe else {})

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.target.name}>"
