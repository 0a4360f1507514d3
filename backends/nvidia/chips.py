"""NVIDIA's chips, for the cost model."""

from __future__ import annotations

from functools import cache

from ...compiler.cost.chip import Chip
from .targets import AMPERE, NvidiaTarget

# The most threads and blocks on a multiprocessor, from the CUDA C++ Programming Guide, "Technical Specifications per
# Compute Capability".
_RESIDENT = {75: (1024, 16), 86: (1536, 16), 89: (1536, 24), 120: (1536, 24)}
_RESIDENT_ELSEWHERE = 2048, 32
_RESERVED_SHARED = 1024  # for each block, from Ampere on


@cache
def chip_of(target: NvidiaTarget) -> Chip:
    threads, blocks = _RESIDENT.get(target.architecture, _RESIDENT_ELSEWHERE)
    reserved = _RESERVED_SHARED if target.architecture >= AMPERE else 0
    return Chip(
        shared_bytes=target.shared_memory_limit + reserved,
        reserved_shared=reserved,
        most_threads=threads,
        most_programs=blocks,
        has_dear_shuffles=True,
    )
