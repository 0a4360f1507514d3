"""Block sizes for the CPU, where a program is a loop nest on one thread."""

from __future__ import annotations

import math

from ..description import Description, Kind
from .configuration import Proposal, across_rows, power_of_two_below, row_length

BLOCK = 1024  # elements, of a kernel that streams through memory
IN_REGISTERS = 32  # this many running sums need not go to memory between iterations
SHORTEST_WORTH_A_PROGRAM = 16
WORTH_TUNING = 1 << 16  # elements


def _within_period(description: Description, block: int) -> int:
    """A block that lies inside one run of the innermost dimension has simple indices: `x // period` is one number."""
    period = description.period or block
    divisor = period & -period
    return min(block, divisor) if divisor >= SHORTEST_WORTH_A_PROGRAM else block


def _pointwise(description: Description) -> list[Proposal]:
    if len(description.sizes) > 1:
        return [{"XBLOCK": 32, "YBLOCK": 32}, {"XBLOCK": 256, "YBLOCK": 1}]
    return [{"XBLOCK": _within_period(description, BLOCK)}, {"XBLOCK": BLOCK}]


def _reduction(description: Description) -> list[Proposal]:
    length, is_contiguous = row_length(description), description.is_contiguous_reduction
    if description.kind is Kind.PERSISTENT_REDUCTION:
        along = across_rows(description, power_of_two_below(BLOCK // length))
        across = across_rows(description, _within_period(description, 2 * IN_REGISTERS))
        return [along] if is_contiguous else [across, along]
    along = {"R0_BLOCK": BLOCK, "R1_BLOCK": BLOCK}
    if is_contiguous or description.kind is Kind.SPLIT_SCAN:
        return [along]
    narrow, wide = (across_rows(description, _within_period(description, rows)) for rows in (IN_REGISTERS, 256))
    if is_contiguous is None:
        return [along, narrow | {"R0_BLOCK": IN_REGISTERS}]
    return [narrow, wide]


def proposals(description: Description) -> list[Proposal]:
    if description.kind is Kind.FOREACH:
        return [{}]
    found = _pointwise(description) if description.kind is Kind.POINTWISE else _reduction(description)
    return found if math.prod(description.sizes.values()) >= WORTH_TUNING or description.searches_widely else found[:1]
