"""The target `interpreter`: runs the front end's block IR as it is, on NumPy."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ...compiler.ir import Function, Options, Target, to_text, verify_structure
from ..interface import Artifact, Backend, Launch, Simulation

if TYPE_CHECKING:
    import torch

_TARGET = Target("interpreter", "none", native_math=frozenset({"exp2", "log2", "rsqrt", "sin", "cos", "tanh"}))


class InterpreterBackend(Backend):
    target_names = ("interpreter",)

    def target(self, name: str) -> Target | None:
        return _TARGET if name == _TARGET.name else None

    def device_target(self, device: torch.device) -> Target | None:
        return None

    def compile(self, function: Function, target: Target, options: Options) -> Artifact:
        verify_structure(function)
        return Artifact(b"", {"block": to_text(function)})

    def load(self, artifact: Artifact, target: Target, device: torch.device) -> Launch:
        raise ValueError(f"the interpreter runs on CPU tensors, not on {device}")

    def simulator(self, function: Function, target: Target, options: Options) -> Simulation:
        from ...compiler.evaluate.checker import check

        return partial(check, function)


BACKEND = InterpreterBackend()
