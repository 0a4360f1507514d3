"""The target `cpu`: native vector code, on PyTorch's threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...compiler.ir import Function, Options, Parameter, Target
from ..c_launchers import CLauncher
from ..interface import Artifact, Backend, Launch
from .host import this_processor
from .portability import chosen_processor, needs

if TYPE_CHECKING:
    import torch

_TARGET = Target("cpu", "cpu")


class CpuBackend(Backend):
    target_names = ("cpu",)
    needs_alias_groups = False  # its code compares addresses as it runs: see codegen/address_ranges.py

    def target(self, name: str) -> Target | None:
        return _TARGET if name == _TARGET.name else None

    def device_target(self, device: torch.device) -> Target | None:
        return _TARGET if device.type == "cpu" else None

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        from .pipeline import compile_kernel

        return compile_kernel(function, options, chosen_processor(this_processor()))

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        from .runtime.loader import load

        if device.type != "cpu":
            raise ValueError(f"the target cpu runs on CPU tensors, not on {device}")
        return load(artifact)

    def toolchain(self, target: Target) -> str:
        return repr(chosen_processor(this_processor()))

    def requirements(self, target: Target) -> Sequence[str]:
        return sorted(needs(chosen_processor(this_processor())))

    def unmet(self, requirements: Sequence[str]) -> list[str]:
        return sorted(set(requirements) - needs(this_processor()))

    def c_launcher(
        self, artifact: Artifact, parameters: Sequence[Parameter], options: Options, requirements: Sequence[str]
    ) -> CLauncher:
        from .c_launcher import c_launcher

        return c_launcher(artifact, [parameter.type.name for parameter in parameters], requirements)

    def warm_up(self) -> None:
        from .runtime.loader import _linker

        _linker()
        needs(this_processor())


BACKEND = CpuBackend()
