"""Block sizes and warps for a GPU. These kernels are bound by memory, so each thread should move whole vectors, and
there should be programs enough to fill every multiprocessor several times."""

from __future__ import annotations

import math

from ...compiler.ir import Target
from ..description import Description, Kind
from .configuration import Proposal, across_rows, power_of_two_below, row_length

VECTOR_BYTES = 16
# A kernel with fewer elements than this takes about as long as its launch, whatever its blocks are.
WORTH_TUNING = 1 << 19
MANY_LOADS = 6  # with fewer, a thread has the registers for a whole vector of each


class _Planner:
    def __init__(self, description: Description, target: Target) -> None:
        self.description, self.sizes, self.lanes = description, description.sizes, target.subgroup_size
        self.elements = math.prod(self.sizes.values())
        widths = [pointer.dtype.itemsize for pointer in description.pointers]
        self.vector = VECTOR_BYTES // max(2, min(widths, default=4))

    def warps(self, elements: int, per_thread: int, most: int = 16) -> int:
        return min(power_of_two_below(elements // (per_thread * self.lanes)), most)

    def shared_out(self, block: int, size: int, smallest: int = 1) -> int:
        """`block`, or less if that would leave multiprocessors without a program."""
        return max(smallest, min(block, power_of_two_below(size // self.description.multiprocessors)))

    def pointwise(self) -> list[Proposal]:
        block = self.shared_out(128 * self.vector, self.elements, smallest=128)
        warps = 128 // self.lanes
        found: list[Proposal] = [{"XBLOCK": size, "num_warps": warps} for size in (block, block // 2)]
        return found if self.description.facts.get("num_load", 0) >= MANY_LOADS else found[:1]

    def tiled(self) -> list[Proposal]:
        if "z" in self.sizes:
            return [{"XBLOCK": 16, "YBLOCK": 16, "ZBLOCK": 8, "num_warps": 8}]
        found: list[Proposal] = []
        for elements, width in (4096, 64), (1024, 32), (2048, 256), (1024, 4):
            y = min(self.sizes["y"], elements // min(width, self.sizes["x"]))
            x = min(self.sizes["x"], elements // y)
            found.append({"XBLOCK": x, "YBLOCK": y, "num_warps": self.warps(x * y, 8, most=8)})
        return found if self.elements >= WORTH_TUNING else found[1:]

    def rows(self, rows: int, columns: int, per_thread: int) -> Proposal:
        inner = min(columns, self.sizes.get("r1_", 1))
        blocks = across_rows(self.description, rows) | {"R0_BLOCK": columns // inner, "R1_BLOCK": inner}
        return blocks | {"num_warps": self.warps(rows * columns, per_thread)}

    def persistent(self) -> list[Proposal]:
        length = row_length(self.description)
        count = self.elements // length
        if "RSPLIT_SIZE" in self.description.block_names:
            rows = power_of_two_below(2048 // length)
            return [self.rows(rows, length, 8), self.rows(2 * rows, length, 16)]
        found = [self.rows(self.shared_out(max(1, 1024 // length), count), length, 8)]
        if self.description.is_contiguous_reduction:
            return found
        return [self.rows(self.shared_out(32, count, min(count, 4)), length, 8), *found]

    def looped(self) -> list[Proposal]:
        length = row_length(self.description)
        count = self.elements // length
        columns = min(length, 2048)
        along = [
            self.rows(self.shared_out(max(1, 1024 // columns), count), columns, 8),
            self.rows(self.shared_out(max(1, 1024 // columns), count), min(length, 8192), 16),
            self.rows(self.shared_out(max(1, 1024 // columns), count), min(length, 1024), 8),
        ]
        if self.description.kind is Kind.SPLIT_SCAN:
            return [{"R0_BLOCK": 2048, "num_warps": 8}]
        wide, narrow = self.shared_out(64, count, min(count, 8)), self.shared_out(16, count, min(count, 4))
        across = [self.rows(wide, min(length, 2048 // wide), 8), self.rows(narrow, min(length, 512 // narrow), 4)]
        if self.description.is_contiguous_reduction is None:
            return [*along, *across, self.rows(64, min(length, 4), 1)]
        return along if self.description.is_contiguous_reduction else across


def proposals(description: Description, target: Target) -> list[Proposal]:
    planner = _Planner(description, target)
    if description.kind is Kind.FOREACH:
        return [{"num_warps": 256 // target.subgroup_size}]
    if description.kind is Kind.POINTWISE:
        found = planner.pointwise() if len(description.sizes) == 1 else planner.tiled()
    elif description.kind is Kind.PERSISTENT_REDUCTION or description.facts.get("persistent_reduction"):
        found = planner.persistent()
    else:
        found = planner.looped()
    return found if planner.elements >= WORTH_TUNING or description.searches_widely else found[:1]
