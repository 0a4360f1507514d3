"""Lane IR for direct loads into a ring (see copies/direct.py), and for the waits that let them land.

It assumes that a wave's loads return in order, and that a masked-off lane is to get zeros.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.analysis.along import Along, extends, operands_along
from ....compiler.analysis.sources import SHAPE_CHANGES
from ....compiler.ir import Op, Value
from ....compiler.ir.planned import Ring
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import axis_bits, coordinate, image, log2, powers_below, span
from ....compiler.lowering import rings
from ....compiler.lowering.memory import access_vectors
from ..copies.direct import column_arithmetic, lds_order
from . import buffer_accesses

if TYPE_CHECKING:
    from .lowering import AmdLowering

RULES = Rules()

_MOST_COUNTED = 63  # the largest count that `s_waitcnt vmcnt` can hold


def _sources(copy: Op) -> list[int] | None:
    """For each bit of an offset within one instruction's piece of the slot, the index of the element that lies there.
    None unless the piece holds the rows that the lanes have, so that the copy can be direct."""
    order, slot = lds_order(copy), copy.tile.layout
    if order is None:
        return None
    columns, width = sum(axis_bits(slot.shape, copy.attrs["axis"])), copy.attrs["width"]
    own = order[: log2(width) + len(copy.pointer.layout.lanes)]
    index_at = {slot.offset(index): index for index in span(own)}
    if set(index_at) != set(range(1 << len(own))) or slot.adjacent()[: log2(width)] != tuple(own[: log2(width)]):
        return None
    sources = [index_at[offset] for offset in powers_below(1 << len(own))]
    moves = [bit ^ source for bit, source in zip(own, sources)]
    moves += [image(sources, slot.offset(bit)) for bit in order[len(own) :]]
    return None if any(move & ~columns for move in moves) else sources


def _at_columns(ctx: AmdLowering, copy: Op, starts: list[int], columns: Value) -> list[Value]:
    """The pointer and the mask of each of a lane's vectors, if those began at `columns` of their rows."""
    shape, axis = copy.pointer.shape, copy.attrs["axis"]
    rows = [coordinate(shape, 1 - axis, start) if len(shape) > 1 else 0 for start in starts]
    done: dict[Along, Value] = {}

    def heads(tile: Along) -> Value:
        value = tile[0]
        if extends(*tile):
            return done[tile]
        return (
            ctx.take(ctx[value], value.layout.find(rows)) if value.shape else ctx.broadcast(ctx[value], columns.shape)
        )

    for tile in column_arithmetic(copy, axis):
        op, operands = tile[0].op, [heads(operand) for operand in operands_along(tile)]
        assert op
        if op.name == "arange":
            done[tile] = columns
        elif op.name == "constant":
            done[tile] = ctx.constant(op.result.constant, op.result.dtype.with_shape(columns.shape))
        else:
            done[tile] = operands[0] if op.name in SHAPE_CHANGES else ctx.op(op.name, *operands, **op.attrs)
    return [heads((copy.pointer, axis)), heads((copy.mask, axis))]


@RULES.on("ring.async_copy")
def lower_ring_async_copy(ctx: AmdLowering, op: Op, pointers: Value, masks: Value, other: Value, slot: Value) -> None:
    if (sources := _sources(op)) is None:
        return rings.lower_ring_async_copy(ctx, op, pointers, masks, other, slot)
    tile, layout, starts = ctx.shared_tile(op.tile), op.pointer.layout, access_vectors(ctx, op)[0]
    axis, width, itemsize, piece = op.attrs["axis"], op.attrs["width"], tile.dtype.itemsize, 1 << len(sources)

    def first_in_piece(index: int) -> int:
        """The column of the element that lies first in the same piece as this one."""
        return coordinate(layout.shape, axis, index ^ image(sources, tile.layout.offset(index)))

    def piece_at(index: int) -> int:
        return tile.layout.offset(index) // piece * piece * itemsize

    of_lanes = [coordinate(layout.shape, axis, index) for index in sources[log2(width) :]]
    own = ctx.thread_image([*of_lanes, *map(first_in_piece, layout.subgroups)])
    pointers, masks = _at_columns(ctx, op, starts, ctx.xor(own, ctx.literal(map(first_in_piece, starts))))
    # From the wave's number, so that LLVM keeps it in a scalar register.
    for position, bit in enumerate(layout.subgroups):
        slot = ctx.add(slot, ctx.mul(ctx.bit_of(ctx.op("subgroup_id"), position), piece_at(bit)))
    attrs = {"offsets": tuple(map(piece_at, starts)), "size": width * itemsize, "writes": (tile.buffer,)}
    attrs["footprint"] = ctx.ownership.footprint(op)
    if root := buffer_accesses.compact_root(ctx, op):
        buffer = buffer_accesses.buffer_operands(ctx, op, root, pointers, masks, list(range(len(starts))))
        ctx.emit("amd.buffer_load_lds", *buffer, slot, **attrs)
    else:
        ctx.emit("amd.global_load_lds", pointers, masks, slot, **attrs)
    return None


@RULES.on("ring.commit")
def lower_ring_commit(ctx: AmdLowering, op: Op, base: Value) -> None:
    rings.lower_ring_commit(ctx, op, base)
    ctx.emit("amd.commit")


def land(ctx: AmdLowering, ring: Ring, pending: int) -> None:
    """Loads return in order, and the hardware counts those that are out. So it is enough that no more are out than the
    last `pending` commits started. Other accesses in between only make the wait longer than it need be."""

    def instructions(acquire: Op) -> int:
        copies = [copy for slot in acquire.results for copy in ctx.users[slot] if _sources(copy)]
        return sum(copy.pointer.layout.count // copy.attrs["width"] for copy in copies)

    acquires = [op for op in ctx.function.body.walk() if op.name == "ring.acquire" and op.attrs["ring"] is ring]
    ctx.emit("amd.wait_loads", count=min(pending * min(map(instructions, acquires)), _MOST_COUNTED))
