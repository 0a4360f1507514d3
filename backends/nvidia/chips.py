"""NVIDIA's chips, for the cost model."""

from __future__ import annotations

from functools import cache
from typing import Any

from ...compiler.cost.chip import Chip
from .targets import AMPERE, NvidiaTarget

# The most threads and blocks on a multiprocessor, from the CUDA C++ Programming Guide, "Technical Specifications per
# Compute Capability".
_RESIDENT = {75: (1024, 16), 86: (1536, 16), 89: (1536, 24), 120: (1536, 24)}
_RESIDENT_ELSEWHERE = 2048, 32
_RESERVED_SHARED = 1024  # for each block, from Ampere on
MEASURED = 90  # the architecture on which the default rates and latencies of a `Chip` were calibrated
_SUSTAINED = 0.91  # of the rate of the memory's pins


@cache
def chip_of(target: NvidiaTarget) -> Chip:
    threads, blocks = _RESIDENT.get(target.architecture, _RESIDENT_ELSEWHERE)
    reserved = _RESERVED_SHARED if target.architecture >= AMPERE else 0
    return Chip(
        shared_bytes=target.shared_memory_limit + reserved,
        reserved_shared=reserved,
        most_threads=threads,
        most_programs=blocks,
        exchange_cycles=3,
        has_dear_shuffles=True,
    )


def figures_of(card: Any) -> dict[str, Any]:
    """From PyTorch's properties of a device. Older releases do not report the memory's clock, which is in kHz."""
    pins = 2 * getattr(card, "memory_clock_rate", 0) / 1000 * getattr(card, "memory_bus_width", 0) / 8
    return {"multiprocessors": card.multi_processor_count, **({"memory_rate": _SUSTAINED * pins} if pins else {})}
