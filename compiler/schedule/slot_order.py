"""Keeps the use of rings valid where peeling and simplifying have merged blocks.

A slot is given back after the readers that it had when it was scheduled. A `where` or a back edge that stood between it
and a dot may later fold away. And blocks that follow each other share a ring, which goes wrong if they become one.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ..ir import Block, Function, Op, Value, compiler_pass
from ..ir.planned import PRODUCERS
from .stretches import is_boundary, rings_of


def takes_a_ring_twice(function: Function) -> bool:
    """In one straight stretch. Rotation would swap the two slots, and dots that run on would hold more of them than
    the producer can spare."""
    for block in function.body.blocks():
        for _, stretch in itertools.groupby(block.ops, is_boundary):
            rings = rings_of(stretch, "ring.wait")
            fetched = [ring for ring in rings if ring.between_partitions and ring.filled_by == PRODUCERS]
            if len(set(fetched)) < len(fetched):
                return True
    return False


def _once_given_back(take: Op, block: Block) -> set[Op]:
    """The operations from there on. Within one partition, each wait gives back the slot before."""
    ring, later = take.attrs["ring"], (op for top in block.ops[block.ops.index(take) + 1 :] for op in top.walk())
    ending = "ring.release" if ring.between_partitions else "ring.wait"
    return set(itertools.dropwhile(lambda op: op.name != ending or op.attrs["ring"] is not ring, later))


def _in_place_readers(tile: Value, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """A transposition is one: what is read through such a view is taken out only where the view is made."""
    readers = [op for op in users[tile] if op.name in ("dot", "gather", "permute")]
    return readers + [op for view in readers if view.name == "permute" for op in _in_place_readers(view.result, users)]


def _take_out(tile: Value, take: Op, block: Block, users: Mapping[Value, Sequence[Op]]) -> None:
    copy = Op("bitcast", [tile], {"to": tile.dtype}, location=take.location)  # any arithmetic reads into registers
    block.ops.insert(block.ops.index(take) + 1, copy)
    for op in (inner for user in users[tile] for inner in user.walk()):
        for values in (op.operands, *(region.yields for region in op.regions)):
            values[:] = [copy.result if value is tile and op is not copy else value for value in values]


@compiler_pass
def take_out_late_operands(function: Function) -> None:
    """In place, after the last simplification. A dot, a gather or a view takes a slot where it lies, so one that comes
    too late for that gets a copy in registers. Every other reader gets one anyway, with its layout.

        %b = ring.wait                   %b = ring.wait
        ring.release              →      %copy = bitcast %b
        dot %a, %b                       ring.release
                                         dot %a, %copy
    """
    takes = [
        (op, block) for block in function.body.blocks() for op in block.ops if op.name in ("ring.wait", "ring.held")
    ]
    users = function.body.users() if takes else {}
    for take, block in takes:
        for tile in take.results:
            in_place = _in_place_readers(tile, users)
            if in_place and not _once_given_back(take, block).isdisjoint(in_place):
                _take_out(tile, take, block, users)
