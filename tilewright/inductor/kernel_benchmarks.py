"""Inductor's option `benchmark_kernel`, which makes a script of each generated module that times its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

from ..runtime.pytorch import internals
from . import tuning
from .configurations import Configuration, candidates
from .kernel import GeneratedKernel


@dataclass(frozen=True)
class _Launcher:
    """What Inductor prints of a configuration. It leaves out the numbers if one is None."""

    config: Configuration
    n_regs: int | None
    n_spills: int | None
    shared: int | None


class _AsInductorsKernel:
    """What Inductor's script reads of a kernel."""

    def __init__(self, kernel: GeneratedKernel) -> None:
        self.kernel, self.fn, self.inductor_meta = kernel, kernel.function, kernel.description.facts
        self.device_props = SimpleNamespace(type=kernel.description.device.type)

    def _launcher(self, configuration: Configuration) -> _Launcher:
        if self.device_props.type == "cpu":
            return _Launcher(configuration, None, None, None)
        compiled = self.kernel.variant(configuration)
        return _Launcher(configuration, compiled.n_regs, compiled.n_spills, compiled.metadata.shared)

    @property
    def launchers(self) -> list[_Launcher]:
        return [self._launcher(self.kernel.chosen)] if self.kernel.chosen else []

    def time_configurations(self, arguments: Any) -> dict[_Launcher, float]:
        description = self.kernel.description
        launchers = self.kernel.launchers_for(candidates(description, self.kernel.target))
        return {self._launcher(each): ms for each, ms in tuning.time_each(description, launchers, arguments).items()}


@functools.cache
def _teach_inductor() -> None:
    def make(to_inductor: Callable[[ModuleType], Any]) -> Callable[[ModuleType], Any]:
        return lambda module: vars(module).get("_as_inductors_kernel") or to_inductor(module)

    internals.replace("find_benchmarked_kernel", make)


def prepare(module: ModuleType, kernel: Any) -> None:
    """The script runs in a process of its own, where no compile of ours has put anything in place."""
    if hasattr(module, "get_args") and isinstance(kernel, GeneratedKernel):
        _teach_inductor()
        adapted = _AsInductorsKernel(kernel)
        vars(module).update(_as_inductors_kernel=adapted, benchmark_all_configs=adapted.time_configurations)
