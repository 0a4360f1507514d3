"""The few functions that Triton offers under a vendor's name, besides libdevice."""

from __future__ import annotations

import sys
from types import ModuleType

from ...compiler.ir import types as t
from ..per_element import inline_asm_elementwise
from ..semantics.promotion import to_tensor
from ..semantics.tracing import tracer
from ..semantics.values import tensor
from . import libdevice


def libdevice_under(package: str) -> ModuleType:
    """Make `import <package>.libdevice` give the one libdevice."""
    sys.modules[f"{package}.libdevice"] = libdevice
    return libdevice


def num_warps() -> int:
    """The launch's `num_warps`, as a constant."""
    return tracer().options.num_warps


def num_threads() -> int:
    """The lanes of a program. A target without subgroups answers as NVIDIA does, as kernels size tiles by this."""
    size = tracer().target.subgroup_size
    return num_warps() * (size if size > 1 else 32)


def gdc_wait() -> None:
    """Does nothing: every kernel has already waited for the one before it, ahead of its first access to memory."""


def gdc_launch_dependents() -> None:
    """Does nothing: the compiler chooses where the next launch may start, which is after the last loop."""


def smid() -> tensor:
    """The multiprocessor that runs this program; 0 on targets other than NVIDIA's."""
    if tracer().target.vendor != "nvidia":
        return to_tensor(0)
    return inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], t.int32, is_pure=False, pack=1)


def globaltimer() -> tensor:
    """The device's clock, in nanoseconds."""
    target = tracer().target
    if target.vendor != "nvidia":  # a clock that stood still would hang a kernel that waits on it
        raise ValueError(f"globaltimer reads a register of NVIDIA's GPUs, which the target {target.name} does not have")
    return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], t.int64, is_pure=False, pack=1)
