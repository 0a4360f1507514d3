"""The names that Inductor's generated code imports, in place of Triton's and of its own runtime's."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from .. import language as tl
from ..alias.modules import resolve
from ..language import math as tl_math
from ..language.extra import libdevice
from ..runtime import JITFunction
from ..runtime.pytorch import internals
from . import kernel_benchmarks
from .description import AttrsDescriptor, Kind, describe
from .helpers import triton_helpers
from .kernel import GeneratedKernel, compile_together
from .user_kernel import UserKernel

__all__ = [
    "triton",
    "tl",
    "tl_math",
    "libdevice",
    "triton_helpers",
    "triton_heuristics",
    "AttrsDescriptor",
    "AutotuneHint",
    "DeviceProperties",
    "ReductionHint",
    "TileHint",
]

triton = resolve("triton")
AutotuneHint, DeviceProperties = internals.AutotuneHint, internals.DeviceProperties
ReductionHint, TileHint = internals.ReductionHint, internals.TileHint


def _decorator(kind: Kind) -> Callable[..., Callable[[JITFunction], GeneratedKernel]]:
    return lambda **given: lambda function: GeneratedKernel(function, describe(kind, function, given))


triton_heuristics = types.SimpleNamespace(
    **{kind.value: _decorator(kind) for kind in Kind},
    user_autotune=lambda **given: lambda function: UserKernel(function, given),
)


class AsyncCompile(internals.AsyncCompile):  # type: ignore[name-defined]
    """A graph's code calls `triton` for each of its kernels, and then `wait`."""

    def triton(self, kernel_name: str, source_code: str, device_str: str = "") -> Any:
        module = internals.PyCodeCache.load(source_code)
        kernel = getattr(module, kernel_name)
        kernel_benchmarks.prepare(module, kernel)
        return kernel

    def wait(self, scope: dict[str, Any]) -> None:
        super().wait(scope)
        kernels = [value for value in scope.values() if isinstance(value, GeneratedKernel)]
        compile_together(kernels)
        for kernel in kernels:
            kernel.usable_variants()  # an error belongs to the compile, not to the first run
