"""`tl.target_info`: what a kernel is being compiled for, in Triton's words."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..compiler.ir import Target
from .semantics.tracing import ACTIVE

_BACKENDS = {"nvidia": "cuda", "amd": "hip", "intel": "xpu"}


@dataclass(frozen=True)
class GPUTarget:
    """A target as Triton describes one."""

    backend: str
    arch: int | str  # a compute capability such as 90 on "cuda", and otherwise a name
    warp_size: int

    @staticmethod
    def of(target: Target) -> GPUTarget:
        """The description of one of Tilewright's targets."""
        backend, name = _BACKENDS.get(target.vendor, "cpu"), target.name.partition(":")[0]
        return GPUTarget(backend, int(re.sub(r"\D", "", name)) if backend == "cuda" else name, target.subgroup_size)


def current_target() -> GPUTarget | None:
    """The target of the kernel that is being compiled, or None outside one."""
    active = ACTIVE.get()
    return None if active is None else GPUTarget.of(active.target)


def _has(field: str, value: str) -> bool:
    return getattr(current_target(), field, None) == value


def is_cuda() -> bool:
    """Whether the kernel is being compiled for an NVIDIA GPU."""
    return _has("backend", "cuda")


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether it is being compiled for an NVIDIA GPU of at least this compute capability."""
    target = current_target()
    return target is not None and isinstance(target.arch, int) and target.arch >= 10 * major + minor


def is_hip() -> bool:
    """Whether the kernel is being compiled for an AMD GPU."""
    return _has("backend", "hip")


def is_hip_cdna3() -> bool:
    """Whether the kernel is being compiled for gfx942."""
    return _has("arch", "gfx942")


def is_hip_cdna4() -> bool:
    """Whether the kernel is being compiled for gfx950."""
    return _has("arch", "gfx950")


def is_hip_gfx1250() -> bool:
    """Whether the kernel is being compiled for gfx1250."""
    return _has("arch", "gfx1250")
