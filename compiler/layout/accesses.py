"""How well a layout suits an access to global memory.

A vector's width assumes only what the index analysis has proven of its addresses and its mask. The rest is speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.index import IndexAnalysis
from ..ir import Op
from ..ir.planned import ROW_ACCESSES, has_room
from ..ir.remarks import Cause, reason
from ..ir.types import Shape
from .bits import axis_bits, log2
from .hardware import Hardware
from .registers import Layout, Team
from .shared import WIDEST_ACCESS


class Access(NamedTuple):
    """The shape of an access in memory. Counts are in elements."""

    shape: Shape
    itemsize: int
    axis: int  # along which addresses are contiguous, if along any
    contiguity: int
    widest: int  # the longest vector that is contiguous, aligned and under one mask
    writes: bool

    def width(self, layout: Layout) -> int:
        return min(self.widest, layout.run(self.axis))

    def coalesced(self, team: Team, spare: Sequence[int] = ()) -> Layout:
        return team.coalesced(self.shape, self.axis, self.widest, spare)

    def alternatives(self, team: Team, hardware: Hardware, spare: Sequence[int]) -> list[Layout]:
        """Layouts that move whole cache lines too, and may suit the tile's other users better: with lanes that cover
        only one line of each row, or with threads that hold neighbouring rows."""
        widths = (None, hardware.cache_line // self.itemsize)
        layouts = [team.coalesced(self.shape, self.axis, self.widest, spare, width) for width in widths]
        return [*layouts, *(layout.with_runs_beside(self.axis) for layout in layouts)]

    def coalesced_near(self, layout: Layout, team: Team, hardware: Hardware) -> Layout:
        """A coalesced layout that keeps every element in its subgroup if it can: converting to it needs no barrier."""
        best, line = (
            self.coalesced(team),
            axis_bits(self.shape, self.axis)[: log2(hardware.cache_line // self.itemsize)],
        )
        if 0 in layout.subgroups or set(line) & set(layout.subgroups):
            return best
        order = dict.fromkeys([*line[log2(self.width(best)) :], *best.threads, *best.registers])
        bits = [bit for bit in order if bit and bit not in (*layout.subgroups, *line[: log2(self.width(best))])]
        return team.layout(self.shape, bits, layout.subgroups)

    def sectors(self, layout: Layout, sector: int) -> int:
        """That one instruction of a subgroup touches. One that it writes only in part counts twice."""
        width = together = self.width(layout)
        for bit in axis_bits(self.shape, self.axis)[log2(width) : log2(self.contiguity)]:
            if bit not in layout.lanes:
                break
            together *= 2
        pieces = (1 << sum(map(bool, layout.lanes))) * width // together
        sectors = pieces * max(1, together * self.itemsize // sector)
        partial = self.writes and together * self.itemsize < sector
        return sectors * (2 if partial else 1)


def describe_access(op: Op, facts: IndexAnalysis) -> Access:
    """For a row, or any operation whose first operands are a tile of pointers and its mask."""
    if op.name in ROW_ACCESSES:
        shape, itemsize = op.operands[0].shape, op.operands[0].dtype.itemsize
        return Access(shape, itemsize, 0, shape[0], WIDEST_ACCESS // itemsize, op.name == "row.store")
    pointer, mask = op.operands[:2]
    known, itemsize, shape = facts[pointer], pointer.dtype.element_ty.itemsize, pointer.shape
    axis = max(range(len(shape)), key=lambda n: (known.axes[n].contiguity, known.axes[n].constancy < shape[n], n))
    widest = min(facts.vector_width(pointer, axis), facts[mask].axes[axis].constancy, WIDEST_ACCESS // itemsize)
    if has_room(op):
        widest = WIDEST_ACCESS // itemsize
    adds_floats = op.name == "atomic" and op.attrs["kind"] == "add" and op.result.dtype.is_floating()
    if op.name in ("atomic", "atomic_cas") and not adds_floats:  # `Lowering.atomic_width` may narrow the rest
        widest = 1
    if not facts.function.allows("vectorisation"):
        widest = 1
    writes = op.name not in ("load", "ring.async_copy", "prefetch")
    return Access(shape, itemsize, axis, known.axes[axis].contiguity, widest, writes)


def why_narrow(op: Op, access: Access, facts: IndexAnalysis) -> str:
    """What keeps an access from being wider, and what would mend it. No answer suggests a hint: a false one gives
    wrong results, and nothing here knows it to be true."""
    pointer, full = op.operands[0], min(WIDEST_ACCESS // access.itemsize, access.shape[access.axis])
    if access.widest >= full:
        return ""
    if not facts.function.allows("vectorisation"):
        return "vectorisation is disabled"
    if access.contiguity < full:
        return reason(Cause.NOT_ADJACENT, "neighbouring elements are not known to be adjacent")
    if facts.vector_width(pointer, access.axis) < full:
        return reason(Cause.UNALIGNED_ROWS, "rows are not known to start at multiples of 16 bytes; pad the stride")
    if op.name.startswith("atomic"):
        return "this atomic works on one element at a time"
    text = f"the mask may change inside a vector; a bound that is a multiple of {full} would not"
    return reason(Cause.RAGGED_MASK, text)
