"""Block sizes for the CPU, where a program is a loop nest on one thread, and its tiles should stay in the cache."""

from __future__ import annotations

from ..description import Description, Kind
from .configuration import Proposal, power_of_two_below, row_length

TILE = 4096  # elements
PROGRAMS = 16  # at least this many, where there is the work, so that threads have some to share


def proposals(description: Description) -> list[Proposal]:
    sizes = description.sizes
    if description.kind is Kind.FOREACH:
        return [{}]
    if description.kind is Kind.POINTWISE:
        return [{"XBLOCK": 1024}] if len(sizes) == 1 else [{"XBLOCK": 64, "YBLOCK": 64}]
    length, shared_out = row_length(description), power_of_two_below(sizes["x"] // PROGRAMS)
    if description.kind is Kind.PERSISTENT_REDUCTION:
        return [{"XBLOCK": min(power_of_two_below(TILE // length), shared_out)}]
    along_rows = {"XBLOCK": 1, "R0_BLOCK": 1024, "R1_BLOCK": 1024}
    across_rows = {"XBLOCK": 256, "R0_BLOCK": 8, "R1_BLOCK": 8}
    if description.is_contiguous_reduction is None:
        return [along_rows, across_rows]
    return [along_rows if description.is_contiguous_reduction else across_rows]
