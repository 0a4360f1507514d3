"""Arithmetic on sizes that works on the host, on the symbolic sizes of a traced graph, and inside kernels."""

from __future__ import annotations

from typing import Any

from torch import SymInt
from torch.compiler import is_dynamo_compiling


def cdiv(x: Any, y: Any) -> Any:
    """`x / y`, rounded up."""
    return (x + (y - 1)) // y


def next_power_of_2(n: Any) -> int:
    """The least power of two that is at least `n`, or 0 for 0."""
    if is_dynamo_compiling() or isinstance(n, SymInt):
        # Comparisons tie the graph to a range of sizes, where `bit_length` would tie it to one.
        power = 1 if n > 0 else 0
        while 0 < power < n:
            power *= 2
        return power
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0
