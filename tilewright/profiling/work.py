"""Runs a counting kernel on the device of the launch that it counts, and reads off the bytes and the FLOPs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import to_text
from ..runtime.autotuning.scratch_copies import free_host_bytes
from ..runtime.build import Build
from ..runtime.caching.fingerprints import digest
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.overlap import Extent, overlap
from ..runtime.sizes import cdiv
from .counting_kernel import Traffic, counting_kernel

MOST_MARKS = 1 << 30  # a byte each; past this, one stands for several elements
_ROW = 1024  # marks; as 128 words, they can be summed without a carry from one byte into the next

# Why a figure is an estimate.
STEERS_ITSELF = "its addresses, masks or loops depend on atomics or on its own writes, and such a loop counts once"
UNKNOWN_POINTERS = "some pointers lie in no one argument, so their repeated accesses count again"
COARSE_MARKS = "its tensors are too large to follow each element"


@dataclass(frozen=True)
class Work:
    bytes: float = 0  # each element once if it is read, and once if it is written
    requested: float = 0  # bytes, with every repetition
    flops: Mapping[str, float] = field(default_factory=dict)  # by kind
    doubts: frozenset[str] = frozenset()

    def __add__(self, other: Work) -> Work:
        flops = {kind: self.flops.get(kind, 0) + other.flops.get(kind, 0) for kind in {**self.flops, **other.flops}}
        return Work(self.bytes + other.bytes, self.requested + other.requested, flops, self.doubts | other.doubts)

    def __mul__(self, factor: float) -> Work:
        flops = {kind: count * factor for kind, count in self.flops.items()}
        return Work(self.bytes * factor, self.requested * factor, flops, self.doubts)

    def doubted(self, reason: str) -> Work:
        return replace(self, doubts=self.doubts | {reason})


@dataclass
class _Region:
    """Memory that has one array of marks. Arguments that overlap share it."""

    extent: Extent
    members: list[Traffic]
    coarseness: int = 0  # log2 of the elements that a mark stands for

    @property
    def shift(self) -> int:
        return self.members[0].itemsize.bit_length() - 1 + self.coarseness

    @property
    def size(self) -> int:
        return cdiv(self.extent[1] - self.extent[0], 1 << self.shift)


def _regions(marked: Sequence[Traffic], extents: Mapping[Any, Extent], most_marks: float) -> list[_Region]:
    regions: list[_Region] = []
    for traffic in sorted(marked, key=lambda each: (each[1:], extents[each.parameter])):
        extent, last = extents[traffic.parameter], regions[-1] if regions else None
        if last and last.members[0][1:] == traffic[1:] and overlap(last.extent, extent):
            last.extent = last.extent[0], max(last.extent[1], extent[1])
            last.members.append(traffic)
        else:
            regions.append(_Region(extent, [traffic]))
    while sum(region.size for region in regions) > max(most_marks, len(regions)):
        max(regions, key=lambda region: region.size).coarseness += 1
    return regions


def _count_of(marks: torch.Tensor) -> int:
    """A plain sum would first widen every byte to eight."""
    return int(marks.view(torch.int64).view(-1, _ROW // 8).sum(1).view(torch.uint8).sum())


def free_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return free_host_bytes()
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


class WorkCounter:
    """For one binary. It compiles its counting kernel when that is first wanted, through the same cache."""

    def __init__(self, compiled: CompiledKernel) -> None:
        own, self.kernel = compiled.build, counting_kernel(compiled.function)
        function = self.kernel.function
        plain = {"split_sums": False, "launch_cooperative_grid": False, "launch_pdl": False}
        options = replace(own.options, large_grid=True, maxnreg=None, **plain)  # type: ignore[arg-type]
        key = digest(own.key, to_text(function))
        build = Build(key, lambda: function, own.backend, own.target, options, (), own.identify, own.described)
        self._compiled = CompiledKernel(compiled.kernel, build, [], {})

    def prepare(self, device: torch.device) -> None:
        if not self._compiled.is_simulated_on(device):
            self._compiled.loaded_on(device)

    def count(self, device: torch.device, grid: Grid, numbers: Sequence[Any], extents: Mapping[int, Extent]) -> Work:
        """`extents` are those of the launch's tensors, which must still exist only if the kernel `reads_tensors`."""
        regions = _regions(self.kernel.marked, extents, min(MOST_MARKS, free_bytes(device) / 4))
        marks = [torch.zeros(cdiv(each.size + 1, _ROW) * _ROW, dtype=torch.uint8, device=device) for each in regions]
        totals = torch.zeros(len(self.kernel.quantities) + 1, dtype=torch.int64, device=device)
        settings = {
            traffic: (own.data_ptr(), region.extent[0], region.shift, region.size)
            for region, own in zip(regions, marks)
            for traffic in region.members
        }
        arguments = [*numbers, totals.data_ptr(), *(n for traffic in self.kernel.marked for n in settings[traffic])]
        if self._compiled.is_simulated_on(device):
            self._compiled.simulate(grid, arguments, [("counts", tensor) for tensor in (totals, *marks)])
        else:
            self._compiled.loaded_on(device)(*grid, *arguments)
        counts = dict(zip(self.kernel.quantities, totals.tolist()))
        requested = {each: count * each.itemsize for each, count in counts.items() if isinstance(each, Traffic)}
        work = Work(flops={kind: count for kind, count in counts.items() if isinstance(kind, str) and count})
        for region, own in zip(regions, marks):
            work += _bytes_in(region, own, sum(requested.get(traffic, 0) for traffic in region.members))
        if elsewhere := sum(size for traffic, size in requested.items() if traffic.parameter is None):
            work += Work(elsewhere, elsewhere).doubted(UNKNOWN_POINTERS)
        return work if self.kernel.is_exact else work.doubted(STEERS_ITSELF)


def _bytes_in(region: _Region, marks: torch.Tensor, requested: int) -> Work:
    if marks[region.size]:
        return Work(requested, requested).doubted(UNKNOWN_POINTERS)
    work = Work(min(_count_of(marks) << region.shift, requested), requested)
    return work.doubted(COARSE_MARKS) if region.coarseness else work
