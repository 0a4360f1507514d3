"""Gives a producer's auxiliary copies, such as those of a dot's scales, to warps of their own.

    producer                          producer                  auxiliary warps
    for ...:                          for ...:                  for ...:
        slot = ring.acquire               slot = ring.acquire       slot = ring.acquire
        nv.tma_load a, b         →        nv.tma_load a, b          ring.async_copy scales
        ring.async_copy scales            ring.commit               ring.commit
        ring.commit

A lone warp gets through an instruction in about five cycles, so with both jobs it takes longer over a slot than the
tensor cores do. Its warpgroup has three more warps, whose registers are set aside anyway.

A slot is full once both have committed it, so neither can get a lap ahead of the other. Each meets its rings in the
order in which the producer did, so the split adds no wait.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.ir import Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.planned import has_room
from ....compiler.layout.accesses import describe_access
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.passes.dead_code import remove_dead_code
from ....compiler.schedule.operands import place_in_ring
from ..targets import PRODUCERS, WARP, WARPGROUP
from .walks import find_walks, is_auxiliary_copy

_FOR_TWO_WARPS = 4 * WARP  # elements of a tile; one warp would hold too many addresses
_MOST_FOR_TWO_WARPS = 24 << 10  # bytes of a slot that they copy; their registers hold no more addresses


class _Share(Rewriter):
    """Copies a partition with only some of its work, and the rings that this fills."""

    def __init__(self, function: Function, work: set[Op], own: set[Op]) -> None:
        super().__init__(function)
        self.others, places = work - own, (place_in_ring(tile) for op in own for tile in op.operands)
        self.rings = {place[0] for place in places if place}

    def visit(self, op: Op) -> Sequence[Value]:
        is_left_out = op in self.others or "ring" in op.attrs and op.attrs["ring"] not in self.rings
        return op.results if is_left_out else self.copy(op)  # nothing that stays uses such results


def _need_only_two_warps(function: Function, copies: Sequence[Op]) -> bool:
    """Whether half of a warpgroup has the registers for these copies of operands, all in whole vectors."""
    facts = IndexAnalysis(function)
    accesses = [describe_access(copy, facts) for copy in copies]
    are_wide = all(access.widest * access.itemsize == WIDEST_ACCESS for access in accesses)
    size = sum(math.prod(access.shape) * access.itemsize for access in accesses)
    return are_wide and size <= _MOST_FOR_TWO_WARPS and not any(map(has_room, copies))


@compiler_pass
def add_auxiliary_warps(function: Function, resident: int) -> None:
    """In place, in a specialised kernel with no MMA warp, of which `resident` programs share a multiprocessor. Several
    hide each other's producers, so they gain only by gathers. Those make their warps wait, and so get their own."""
    partitions = function.body.ops[-1]
    producer, subgroups = partitions.regions[PRODUCERS], list(partitions.attrs["subgroups"])
    copies = set(filter(is_auxiliary_copy, producer.walk()))
    if not copies or partitions.attrs["cluster"] > 1 or not function.allows("auxiliary-warps"):
        return
    gathers = set(find_walks(function, producer))
    if not gathers and (resident > 1 or subgroups[PRODUCERS] > 1):
        return
    work = {op for op in producer.walk() if op.effect is Effect.WRITE and not op.regions and "ring" not in op.attrs}
    work = {op for op in work if op.name != "rendezvous"}  # to which every partition goes
    if subgroups[PRODUCERS] > 1:  # its threads copy operands too, as with the gathered rows of a mixture of experts
        operands = [op for op in work - copies if op.name == "ring.async_copy" and not op.attrs.get("rare")]
        is_small = all(copy.pointer.type.numel <= _FOR_TWO_WARPS for copy in copies)
        if not (is_small and _need_only_two_warps(function, operands)):
            return
        subgroups[PRODUCERS] = 2
    shares = [work - copies, *filter(None, (copies - gathers, gathers))]
    producers = [_Share(function, work, own).copy_region(producer) for own in shares]
    partitions.regions = (*partitions.regions[:PRODUCERS], *producers)
    subgroups += [1] * (len(shares) - 1)
    if sum(subgroups[PRODUCERS:]) < WARPGROUP and any(op.pointer.type.numel >= _FOR_TWO_WARPS for op in shares[-1]):
        subgroups[-1] = 2
    partitions.attrs["subgroups"] = tuple(subgroups)
    remove_dead_code(function)
