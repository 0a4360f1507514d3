"""A kernel that Inductor generated: compiled with its graph's others, tuned at its first launch, and then launched."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ..backends.interface import Backend
from ..compiler.frontend import Known
from ..compiler.ir import CompilationError, OutOfResources, Parameter, Target
from ..compiler.ir import types as t
from ..runtime import JITFunction, targets
from ..runtime.autotuning.timing import is_capturing
from ..runtime.autotuning.workers import compile_in_parallel
from ..runtime.build import Build
from ..runtime.bundles import loaded, recording
from ..runtime.caching.fingerprints import digest
from ..runtime.caching.specialisation import specialise_by_key
from ..runtime.errors import NotCompiled, warn
from ..runtime.launch.arguments import LARGEST_SMALL
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.options import parse_options
from . import helpers, tuning
from .configurations import Configuration, candidates
from .description import ALIGNMENT, Argument, Description
from .launcher import current_setting, make_launcher, on_aligned_copies

# The kernels that the present compile has loaded and not yet built. Inductor times templates one at a time.
_WAITING: ContextVar[list[GeneratedKernel] | None] = ContextVar("waiting kernels", default=None)
_HELPERS = digest(helpers.SOURCE)


class GeneratedKernelError(CompilationError, RuntimeError):
    """A kernel that Inductor wrote cannot be compiled."""


def _parameter(argument: Argument, is_aliased: bool) -> Parameter | Known:
    divisor = ALIGNMENT if argument.is_aligned else 1
    if argument.is_pointer:
        divisor, group = max(divisor, argument.dtype.itemsize), 0 if is_aliased else None
        return Parameter(argument.name, t.PointerType(argument.dtype), divisor, alias_group=group)
    if argument.constant is not None:
        return Known(argument.constant, argument.dtype)
    if argument.dtype.is_int() and argument.dtype.primitive_bitwidth >= 32:
        return Parameter(argument.name, argument.dtype, divisor, non_negative=True, largest=LARGEST_SMALL)
    return Parameter(argument.name, argument.dtype)


class GeneratedKernel:
    """Inductor's code launches it with `kernel.run(*arguments, stream=stream)`."""

    def __init__(self, function: JITFunction, description: Description) -> None:
        self.function, self.description = function, description
        self.name: str = function.__name__
        self.source = Path(function.file).read_text()
        self.run: Callable[..., None] = self.dispatch
        self.chosen: Configuration | None = None  # at the latest first launch on a target
        self._variants: dict[tuple[Configuration, Any], CompiledKernel] = {}
        self._launchers: dict[Any, Callable[..., None]] = {}
        self._lock = threading.RLock()
        # The general path would otherwise type an integer by its value, and 64-bit index arithmetic would overflow.
        scalars = {a.name: a.dtype for a in description.arguments if not a.is_pointer}
        function._params = [dataclasses.replace(p, annotation_type=scalars.get(p.name)) for p in function.params]
        self._target_at_load, self._waiting = targets.chosen_target(), _WAITING.get()
        if self._waiting is not None:
            self._waiting.append(self)

    def _place(self) -> tuple[Backend, Target]:
        return targets.target_for(self.description.device)

    @property
    def target(self) -> Target:
        return self._place()[1]

    def _options(self, configuration: Configuration) -> dict[str, Any]:
        return {**self.description.options, **configuration.options}

    def variant(self, configuration: Configuration) -> CompiledKernel:
        """Specialised on what Inductor promises, not on a launch, so that it can be built before any has been made."""
        key = configuration, current_setting()
        if key not in self._variants:
            backend, target = self._place()
            options = parse_options(self.name, self._options(configuration), ())
            aliases = self.description.aliases
            given = {a.name: _parameter(a, a.name in aliases) for a in self.description.arguments}
            described = {name: (given | configuration.blocks)[name] for name in self.function.arg_names}
            text = digest(_HELPERS, self.source, configuration)
            build = specialise_by_key(self.function, described, backend, target, options, text)
            self._variants[key] = CompiledKernel(self.function, build, [], configuration.blocks)
        return self._variants[key]

    def _record_key(self) -> str:
        first = candidates(self.description, self.target)[0]
        return tuning.record_key(self.variant(first).hash, self.description.device)

    def _is_timed(self) -> bool:
        """A simulator's time says nothing about a GPU's."""
        return self.description.may_be_tuned and not targets.is_simulated(*self._place(), self.description.device)

    def configurations(self) -> list[Configuration]:
        """Those that the first launch will choose among."""
        found = candidates(self.description, self.target)
        if loaded.BUNDLES and (bundled := [each for each in found if self.variant(each).build.is_bundled]):
            return bundled[:1]  # a bundle has only the one that was chosen
        if not self._is_timed():
            return found[:1]
        remembered = tuning.remembered(self._record_key())
        return [remembered] if remembered else found

    def _fitting(self, configurations: Iterable[Configuration]) -> tuple[list[Configuration], OutOfResources | None]:
        fitting, excess = [], None
        for configuration in configurations:
            try:
                self.variant(configuration).build.complete()
                fitting.append(configuration)
            except OutOfResources as error:
                excess = error
            except NotCompiled:
                raise
            except Exception as error:
                raise self._failure(error) from error
        return fitting, excess

    def _failure(self, error: Exception) -> GeneratedKernelError:
        return GeneratedKernelError(
            f"Tilewright cannot compile {self.name}, a kernel that Inductor generated, for {self.target.name}: "
            f"{error}\n\nIts source, from {self.function.file}:\n\n{self.source}"
        )

    def usable_variants(self) -> list[Configuration]:
        fitting, excess = self._fitting(self.configurations())
        if excess and not fitting:
            raise self._failure(excess) from excess
        return fitting

    def launcher(self, configuration: Configuration) -> Callable[..., None]:
        compiled, device = self.variant(configuration), self.description.device
        build, keywords = compiled.build, configuration.blocks | self._options(configuration)
        x, y, z = (min(limit, build.most_programs) for limit in build.backend.grid_limits(build.target))

        def simulate(x: int, y: int, z: int, *numbers: Any, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
            compiled.simulate((x, y, z), numbers, tensors)

        def general(grid: tuple[int, int, int], *arguments: Any) -> None:
            names = (argument.name for argument in self.description.arguments)
            self.function[grid](**dict(zip(names, arguments)), **keywords)

        is_simulated = compiled.is_simulated_on(device)
        launch = simulate if is_simulated else compiled.loaded_on(device)
        made = make_launcher(
            self.name, self.description, configuration.blocks, (x, y, z), launch, is_simulated, general
        )
        return types.MethodType(on_aligned_copies(made, self.description) if is_simulated else made, self)

    def dispatch(self, *arguments: Any, stream: Any = None, benchmark_run: bool = False) -> None:
        """The first launch, or the first since the target changed."""
        setting = current_setting()
        with self._lock:
            launcher = self._launchers.get(setting)
            if launcher is None:
                self._compile_waiting()
                self.chosen, is_final = self._choose(arguments)
                recording.note(self.variant(self.chosen).build)
                launcher = self.launcher(self.chosen)
                if is_final:
                    self._launchers[setting] = launcher
            self.run = self._launchers.get(setting, self.dispatch)
        launcher(*arguments)

    def _choose(self, arguments: Sequence[Any]) -> tuple[Configuration, bool]:
        """The configuration, and whether that is final. It is not while a CUDA graph is being captured."""
        compile_together([self])
        fitting = self.usable_variants()
        if len(fitting) == 1 and (self.variant(fitting[0]).build.is_bundled or not self.description.searches_widely):
            return fitting[0], True
        if not self._is_timed() or tuning.remembered(self._record_key()):
            return fitting[0], True
        if is_capturing(self.description.device):
            return fitting[0], False
        best = tuning.search(self.description, self.target, fitting, self.launchers_for, arguments)
        tuning.remember(self._record_key(), best)
        return best, True

    def launchers_for(self, configurations: Sequence[Configuration]) -> dict[Configuration, Callable[..., None]]:
        _build_all([self.variant(configuration).build for configuration in configurations])
        return {configuration: self.launcher(configuration) for configuration in self._fitting(configurations)[0]}

    def _compile_waiting(self) -> None:
        if self._waiting:
            compile_together(self._waiting)
            self._waiting.clear()

    # What follows is for Inductor, which times templates and fusions by itself under `max-autotune`.

    def precompile(self) -> None:
        """Inductor calls this from threads of its own, and passes over a template for which it raises."""
        with targets.target(self._target_at_load) if self._target_at_load else contextlib.nullcontext():
            with _PRECOMPILING:
                self._compile_waiting()
            try:
                fitting, excess = self._fitting(self.configurations())
            except GeneratedKernelError as error:
                warn(f"max-autotune passes over a candidate. {error}")
                raise
            if not fitting:
                raise RuntimeError(f"out of resource: {excess}")
            self.chosen = self.chosen or fitting[0]
            self._precompiled = self.variant(self.chosen)

    @property
    def launchers(self) -> list[CompiledKernel]:
        """Inductor reads `n_regs` and `n_spills` of the only one."""
        self.precompile()
        return [self._precompiled]

    @property
    def mutated_arg_names(self) -> list[str]:
        return self.description.updated

    def clone_args(self, *arguments: Any) -> tuple[list[Any], dict[str, Any]]:
        return tuning.with_scratch_copies(self.description, arguments), {}


_PRECOMPILING = threading.Lock()


def _build_all(builds: Sequence[Build]) -> None:
    compile_in_parallel(builds, lambda done, total: None)


def compile_together(kernels: Iterable[GeneratedKernel]) -> None:
    """In several processes. The longest go first, and the workers take turns, so that each gets a like share."""
    by_length = sorted(kernels, key=lambda kernel: len(kernel.source), reverse=True)
    _build_all([kernel.variant(found).build for kernel in by_length for found in kernel.configurations()])


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """When one of the kernels that are loaded inside needs its binary, all of them are compiled."""
    waiting: list[GeneratedKernel] = []
    token = _WAITING.set(waiting)
    try:
        yield
    finally:
        _WAITING.reset(token)
        waiting.clear()
