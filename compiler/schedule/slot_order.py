"""Whether a function still uses its rings as the schedules assume, after a rewrite that merges blocks.

Blocks that follow each other share a ring, and a slot is given back after the readers that it had at the time. Peeling
can then put two such blocks into one, or fold away the `where` or the back edge that stood between a slot and a dot.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ..ir import Block, Function, Op, Value
from ..ir.planned import PRODUCERS
from .operands import readers_of
from .overlap import is_boundary


def _takes_a_ring_twice(block: Block) -> bool:
    """Rotation would swap the two slots, and dots that run on would hold more of them than the producer can spare."""
    for _, stretch in itertools.groupby(block.ops, is_boundary):
        rings = [op.attrs["ring"] for op in stretch if op.name == "ring.wait"]
        fetched = [ring for ring in rings if ring.between_partitions and ring.filled_by == PRODUCERS]
        if len(set(fetched)) < len(fetched):
            return True
    return False


def _is_read_too_late(wait: Op, block: Block, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Only a dot reads a slot in place. Any other reader's tile is taken out right after the wait."""
    ring, later = wait.attrs["ring"], (op for top in block.ops[block.ops.index(wait) + 1 :] for op in top.walk())
    ending = "ring.release" if ring.between_partitions else "ring.wait"
    too_late = set(itertools.dropwhile(lambda op: op.name != ending or op.attrs["ring"] is not ring, later))
    return any(op.name == "dot" and op in too_late for tile in wait.results for op in readers_of(tile, users))


def keeps_slots_in_order(function: Function) -> bool:
    blocks = [function.body, *(region for op in function.body.walk() for region in op.regions)]
    waits = [(op, block) for block in blocks for op in block.ops if op.name == "ring.wait"]
    users = function.body.users() if waits else {}
    return not any(_takes_a_ring_twice(block) or _is_read_too_late(wait, block, users) for wait, block in waits)
