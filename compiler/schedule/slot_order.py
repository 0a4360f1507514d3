"""Keeps a slot from being read once it has been given back.

A slot is given back after the readers that it had when it was scheduled. A `where` or a back edge that stood between it
and a dot may later fold away.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ..ir import Block, Function, Op, Value, compiler_pass


def _once_given_back(take: Op, block: Block) -> set[Op]:
    """The operations from there on. Within one partition, each wait gives back the slot before, and the drain the
    last."""
    ring, later = take.attrs["ring"], (op for top in block.ops[block.ops.index(take) + 1 :] for op in top.walk())
    endings = ("ring.release",) if ring.between_partitions else ("ring.wait", "ring.drain")
    return set(itertools.dropwhile(lambda op: op.name not in endings or op.attrs["ring"] is not ring, later))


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
