"""Copies a tile straight to shared memory where it is loaded only to be put there, as a dot's operand is.

    %x = load %p                          %s = nv.load_to_shared %p
    %s = convert %x (to shared)    →      ...
    ...                                   nv.landed %s
    dot %s                                dot %s

This is for the loads that no ring takes: those outside loops, and those of loops with one stage. They then hold no
registers, and are all under way at once. A copy has landed before anything writes what it may be reading.
"""

from __future__ import annotations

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

    def _must_land_before(self, op: Op, copy: Op, views: set[Value]) -> bool:
        used = {value for inner in op.walk() for value in inner.operands}
        used |= {value for inner in op.walk() for region in inner.regions for value in region.yields}
        if used & views and op.name != "permute" or any("ring" in inner.attrs for inner in op.walk()):
            return True
        overtaken = self.dependences.overtaken([op])
        is_ordered = overtaken.listens or overtaken.has_barrier or op.name.startswith("atomic")
        return is_ordered or may_alias(self.dependences.aliases[copy.operands[0]], overtaken.written)

    def rewrite(self, block: Block) -> None:
        old, block.ops = block.ops, []
        under_way: list[tuple[Op, set[Value]]] = []  # oldest first, each with its tile and the views of that
        replaced: set[Op] = set()
        later_copies: dict[Op, list[Op]] = {}  # those that each wait leaves under way

        def land(count: int, place: Op) -> None:
            copies = [copy for copy, _ in under_way]
            del under_way[:count]
            copies[count - 1].attrs["ends_group"] = True
            tiles = [copy.result for copy in copies[:count]]
            block.ops.append(Op("nv.landed", tiles, {"pending": 0}, location=place.location))
            later_copies[block.ops[-1]] = copies[count:]

        for op in (op for op in old if op not in replaced):
            needed = [n + 1 for n, (copy, views) in enumerate(under_way) if self._must_land_before(op, copy, views)]
            if needed:
                land(needed[-1], op)
            for _, views in under_way if op.name == "permute" else ():
                views.update(op.results if op.operands[0] in views else ())
            for region in op.regions if op.name != "partitions" else ():
                self.rewrite(region)
            if conversion := self._conversion_of(op):
                replaced.add(conversion)
                op = Op("nv.load_to_shared", op.operands, {**op.attrs, "ends_group": False}, location=op.location)
                op.results, conversion.result.op = conversion.results, op
                under_way.append((op, {op.result}))
            block.ops.append(op)
        if under_way:
            land(len(under_way), old[-1])
        for wait, copies in later_copies.items():
            wait.attrs["pending"] = sum(copy.attrs["ends_group"] for copy in copies)


@compiler_pass
def copy_directly(function: Function) -> None:
    """In place, once tiles have layouts."""
    if function.allows("direct-copies") and function.allows("asynchronous-copies"):
        _Copier(function).rewrite(function.body)
