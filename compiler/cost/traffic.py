"""Which level of memory serves a launch's accesses. The cache starts full of what an earlier kernel wrote elsewhere.

What programs share comes from memory once, since the programs that share it mostly run together. What one program reads
twice is found in the cache again if all that the resident programs touch fits there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import Op
from ..ir.numbers import Array
from .chip import Chip
from .sampling import SAMPLES, Allocation, Profile


@dataclass(frozen=True)
class Traffic:
    memory_bytes: float  # of the whole launch
    cache_bytes: Array  # between the shared cache and each sample's program
    copied_bytes: float  # the part of those, in an average program, that goes straight to shared memory
    latencies: Mapping[Op, float]  # in cycles, of the operations that read
    durations: Mapping[Op, float]  # the cycles that all of a program's subgroups need the port for, each time


def traffic(profiles: Sequence[Profile], programs: int, at_once: int, spilled: int, chip: Chip) -> Traffic:
    """`at_once` of the `programs` are resident. Each writes `spilled` bytes of registers out, and reads them back."""
    groups = defaultdict[tuple[Allocation | None, bool], dict[Op, float]](dict)
    cache_bytes, copied, prefetched = np.full(SAMPLES, 2.0 * spilled), 0.0, set[Allocation | None]()
    durations, latencies = dict[Op, float](), dict[Op, float]()
    for subgroups, op, transfer in ((each.subgroups, *item) for each in profiles for item in each.transfers.items()):
        size, allocation = transfer.size * subgroups, transfer.allocation
        if transfer.kind == "prefetch":
            prefetched.update([allocation] if size.any() else ())
            continue
        for writes in {"store": [True], "atomic": [False, True]}.get(transfer.kind, [False]):
            groups[allocation, writes][op] = groups[allocation, writes].get(op, 0) + size.mean() * programs
        stays_near = transfer.kind == "load" and allocation and allocation.size <= chip.near_cache_bytes
        size = size * (0 if stays_near else chip.atomic_weight if transfer.kind == "atomic" else 1)
        cache_bytes += size
        durations[op] = float(size.sum() / transfer.runs.sum()) / chip.port_width
        copied += size.mean() * (transfer.kind == "copy")

    def within(allocation: Allocation | None, size: float) -> float:
        return min(size, allocation.size) if allocation else size

    once = {key: within(key[0], sum(sizes.values())) for key, sizes in groups.items()}
    working_set = (sum(once.values()) / programs + spilled) * at_once
    evicted = max(0, 1 - chip.cache_bytes / max(working_set, 1))
    moved = dict.fromkeys((False, True), evicted * spilled * programs)  # by whether they are written
    for (allocation, writes), sizes in groups.items():
        again = sum(within(allocation, size) for size in sizes.values()) - once[allocation, writes]
        missed = once[allocation, writes] + evicted * again
        moved[writes] += missed
        share = 0 if allocation in prefetched else missed / max(sum(sizes.values()), 1)
        latency = (chip.cache_latency + share * (chip.memory_latency - chip.cache_latency)) * chip.clock
        latencies |= {} if writes else dict.fromkeys(sizes, latency)
    # A write leaves the cache as full of unwritten lines as it was. A read must first make room.
    total = sum(moved.values())
    written_back = min(total, chip.cache_bytes) * moved[False] / max(total, 1)
    return Traffic(total + written_back, cache_bytes, copied, latencies, durations)
