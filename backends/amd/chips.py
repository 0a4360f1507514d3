"""AMD's chips, for the cost model: their capacities. No rate has been measured on one, so those are the defaults."""

from __future__ import annotations

from functools import cache

from ...compiler.cost.chip import Chip
from .targets import AmdTarget


@cache
def chip_of(target: AmdTarget) -> Chip:
    """A multiprocessor is four SIMDs: a compute unit of CDNA, or a workgroup processor of RDNA, which has twice the LDS
    that a workgroup may take. A SIMD has 128 KiB of vector registers, and more on the largest RDNA chips."""
    return Chip(register_file=1 << 17, shared_bytes=target.shared_memory_limit * (2 if target.is_rdna else 1))
