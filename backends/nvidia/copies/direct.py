"""Copies a tile straight to shared memory where it is loaded only to be put there, as a dot's operand is.

    %x = load %p                          %coming = nv.load_to_shared %p
    %s = convert %x (to shared)    →      ...
    ...                                   %s = nv.landed %coming
    dot %s                                dot %s

This is for the loads that no ring takes: those outside loops, and those of loops with one stage. They then hold no
registers, and are all under way at once. A copy has landed before anything writes what it may be reading.
"""

from __future__ import annotations

from typing import NamedTuple

from ....compiler.analysis.alias import may_alias
from ....compiler.ir import Block, Function, Op, Value, compiler_pass
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.layout.shared import SharedLayout
from ....compiler.schedule.dependences import Dependences
from ....compiler.schedule.operands import fills_with_zeros
from ..targets import NARROWEST_ASYNC_COPY


def copy_width(access: Op, layout: SharedLayout) -> int:
    """The elements of a load's vector that are neighbours in this layout too."""
    vector = axis_bits(access.pointer.shape, access.attrs["axis"])[: log2(access.attrs["width"])]
    return 1 << max(count for count in range(len(vector) + 1) if layout.adjacent()[:count] == vector[:count])


def is_asynchronous(access: Op, layout: SharedLayout) -> bool:
    """Whether cp.async can put the vectors of a load, as it is laid out, into this layout. It fills only with zeros."""
    is_wide = copy_width(access, layout) * access.other.dtype.itemsize >= NARROWEST_ASYNC_COPY
    return is_wide and fills_with_zeros(access)


class _Copy(NamedTuple):
    op: Op
    tiles: list[Value]  # what it gives once it has landed, and then the views of that


class _Copier:
    def __init__(self, function: Function) -> None:
        self.dependences = Dependences(function)
        self.users = self.dependences.users

    def _conversion_of(self, load: Op) -> Op | None:
        if load.name != "load" or not load.result.shape or load.attrs.get("volatile") or load.result.dtype.is_ptr():
            return None
        users = self.users[load.result]
        layout = users[0].result.layout if len(users) == 1 and users[0].name == "convert" else None
        return users[0] if isinstance(layout, SharedLayout) and is_asynchronous(load, layout) else None

    def _must_land_before(self, op: Op, copy: _Copy) -> bool:
        used = {value for inner in op.walk() for value in inner.operands}
        used |= {value for inner in op.walk() for region in inner.regions for value in region.yields}
        if used.intersection(copy.tiles) or any("ring" in inner.attrs for inner in op.walk()):
            return True
        overtaken = self.dependences.overtaken([op])
        is_ordered = overtaken.listens or overtaken.has_barrier or op.name.startswith("atomic")
        return is_ordered or may_alias(self.dependences.aliases[copy.op.pointer], overtaken.written)

    def rewrite(self, block: Block) -> None:
        old, block.ops = block.ops, []
        under_way: list[_Copy] = []  # oldest first
        replaced: set[Op] = set()
        later_copies: dict[Op, list[_Copy]] = {}  # those that each wait leaves under way

        def land(count: int, place: Op) -> None:
            landed, under_way[:] = under_way[:count], under_way[count:]
            landed[-1].op.attrs["ends_group"] = True
            wait = Op("nv.landed", [copy.op.result for copy in landed], {"pending": 0}, location=place.location)
            wait.results, later_copies[wait] = [copy.tiles[0] for copy in landed], list(under_way)
            for tile in wait.results:
                tile.op = wait
            block.ops += [wait, *(view.op for copy in landed for view in copy.tiles[1:] if view.op)]

        for op in (op for op in old if op not in replaced):
            if viewed := [copy for copy in under_way if op.name == "permute" and op.source in copy.tiles]:
                viewed[0].tiles.append(op.result)
                continue
            if needed := [n + 1 for n, copy in enumerate(under_way) if self._must_land_before(op, copy)]:
                land(needed[-1], op)
            for region in op.regions if op.name != "partitions" else ():
                self.rewrite(region)
            if conversion := self._conversion_of(op):
                replaced.add(conversion)
                op = Op("nv.load_to_shared", op.operands, {**op.attrs, "ends_group": False}, location=op.location)
                op.result.layout = conversion.result.layout
                under_way.append(_Copy(op, [conversion.result]))
            block.ops.append(op)
        if under_way:
            land(len(under_way), old[-1])
        for wait, copies in later_copies.items():
            wait.attrs["pending"] = sum(copy.op.attrs["ends_group"] for copy in copies)


@compiler_pass
def copy_directly(function: Function) -> None:
    """In place, once tiles have layouts."""
    if function.allows("direct-copies") and function.allows("asynchronous-copies"):
        _Copier(function).rewrite(function.body)
