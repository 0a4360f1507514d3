"""Lane IR for copies by cp.async, and for the rings that they fill for the threads that start them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Op, Value
from ....compiler.ir.planned import has_room
from ....compiler.ir.rules import Rules
from ....compiler.lowering import rings
from ....compiler.lowering.memory import access_vectors, loaded
from ....compiler.lowering.shared import SharedTile, allocate_tile, shared_addresses
from ..copies.direct import copy_width, is_asynchronous
from ..copies.misaligned import loaded_misaligned

if TYPE_CHECKING:
    from .lowering import NvidiaLowering


RULES = Rules()


def _start_copy(ctx: NvidiaLowering, op: Op, tile: SharedTile, pointers: Value, masks: Value) -> None:
    width = copy_width(op, tile.layout)
    layout, starts = op.pointer.layout, access_vectors(ctx, op, width)[0]
    addresses, offsets = shared_addresses(ctx, tile, layout.threads, starts)
    heads = [ctx.take(registers, layout.find(starts)) for registers in (pointers, masks)]
    size, footprint = width * tile.dtype.itemsize, ctx.ownership.footprint(op)
    ctx.emit("nv.cp_async", *heads, addresses, offsets=offsets, size=size, writes=(tile.buffer,), footprint=footprint)


def copy_asynchronously(ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value) -> bool:
    """Start a copy into a ring as cp.async, if it can be one."""
    tile = ctx.shared_tile(op.tile)
    if not ctx.function.allows("asynchronous-copies") or has_room(op) or not is_asynchronous(op, tile.layout):
        return False
    _start_copy(ctx, op, tile, pointers, masks)
    return True


@RULES.on("nv.load_to_shared")
def lower_load_to_shared(ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value) -> Value:
    tile = allocate_tile(ctx, op.result.layout, op.result.dtype)
    ctx.buffers[op.result] = tile.buffer
    _start_copy(ctx, op, tile, pointers, masks)
    if op.attrs["ends_group"]:
        ctx.emit("nv.cp_async_commit")
    return tile.address


@RULES.on("nv.landed")
def lower_landed(ctx: NvidiaLowering, op: Op, *addresses: Value) -> Sequence[Value]:
    """It counts as the write, so the barrier for the tiles' readers comes after it."""
    ctx.emit("nv.cp_async_wait", pending=op.attrs["pending"], writes=tuple(ctx.buffers[tile] for tile in op.operands))
    if ctx.has_wgmma:
        ctx.emit("nv.proxy_fence")
    ctx.buffers.update((result, ctx.buffers[tile]) for tile, result in zip(op.operands, op.results))
    return addresses


def in_registers(ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value, *rest: Value) -> Value:
    """The tile of a copy that cannot be asynchronous."""
    return loaded_misaligned(ctx, op, pointers, rest[0]) if has_room(op) else loaded(ctx, op, pointers, masks, other)


def lower_ring_async_copy(ctx: NvidiaLowering, op: Op, *operands: Value) -> None:
    if not copy_asynchronously(ctx, op, *operands[:3]):
        rings.write_to_slot(ctx, op, in_registers(ctx, op, *operands))


def lower_ring_commit(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    rings.lower_ring_commit(ctx, op, base)
    ctx.emit("nv.cp_async_commit")
