"""What libraries ask of `triton.backends` and of Triton's native module."""

from __future__ import annotations

import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..backends import registry
from ..runtime import driver

# The CUDA release that brought each version of PTX that a target is written in: PTX ISA, "Release Notes".
_CUDA_RELEASES = {80: "12.0", 84: "12.4", 86: "12.7", 87: "12.8", 88: "12.9"}
_VARIABLES = ("TILEWRIGHT_DEBUG", "TILEWRIGHT_DISABLE", "TRITON_DEBUG", "TRITON_F32_DEFAULT")
_FUSION_VARIABLES = ("TRITON_DEFAULT_FP_FUSION", "TRITON_FORCE_DISABLE_FP_FUSION")


@dataclass(frozen=True)
class _Driver:
    backend: str  # as `GPUTarget` names it

    def is_active(self) -> bool:
        return driver.active.get_current_target().backend == self.backend

    def __call__(self) -> driver.Driver:
        return driver.active


@dataclass(frozen=True)
class Backend:
    driver: _Driver
    compiler: None = None


# Libraries want exactly one to be active besides "cpu". With no GPU that is "host": launches do run there.
backends = {
    name: Backend(_Driver(backend))
    for name, backend in {"nvidia": "cuda", "amd": "hip", "intel": "xpu", "host": "cpu", "cpu": "cpu"}.items()
}


def get_ptxas(arch: int = 90) -> SimpleNamespace:
    """Libraries read its `version` to learn which PTX their inline assembly may use, so it is the one that we write."""
    targets: list[Any] = [registry.by_name(name)[1] for name in registry.target_names()]
    written = [target.ptx_version for target in targets if target.vendor == "nvidia" and target.architecture <= arch]
    return SimpleNamespace(path=None, version=_CUDA_RELEASES[max(written, default=80)])


def ptx_get_version(cuda_version: str) -> int:
    major, minor = map(int, cuda_version.split(".")[:2])
    if major == 12:  # CUDA 12.6 brought no new version
        return 80 + minor - (minor >= 6)
    return {10: 63, 11: 70}.get(major, 90 + 10 * (major - 13)) + minor


def get_cache_invalidating_env_vars() -> dict[str, str]:
    """The environment variables that are set and that change what a kernel compiles to."""
    return {name: os.environ[name] for name in (*_VARIABLES, *_FUSION_VARIABLES) if name in os.environ}
