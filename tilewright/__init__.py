"""Tilewright: a block-program compiler for Triton-style kernels."""

from .compiler.ir import CompilationError, OutOfResources
from .language import cdiv
from .runtime.jit import JITFunction, jit
from .runtime.targets import target

__version__ = "0.1.0"


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 0


__all__ = ["CompilationError", "JITFunction", "OutOfResources", "cdiv", "jit", "next_power_of_2", "target"]
