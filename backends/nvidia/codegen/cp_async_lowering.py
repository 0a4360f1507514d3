"""Lane IR for copies by cp.async, and for the rings that they fill for the threads that start them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op, Value
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.lowering import rings
from ....compiler.lowering.memory import access_vectors
from ....compiler.lowering.shared import shared_addresses
from ..targets import NARROWEST_ASYNC_COPY

if TYPE_CHECKING:
    from .lowering import NvidiaLowering


def copy_asynchronously(ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value) -> bool:
    """Start a copy as cp.async, if it can be one."""
    if not ctx.function.allows("asynchronous-copies"):
        return False
    tile, layout, width = ctx.shared_tile(op.tile), op.pointer.layout, op.attrs["width"]
    vector, size = axis_bits(layout.shape, op.attrs["axis"])[: log2(width)], width * tile.dtype.itemsize
    fills_with_zero = masks.constant is True or other.is_all_zero_bits
    if size < NARROWEST_ASYNC_COPY or tile.layout.adjacent()[: len(vector)] != vector or not fills_with_zero:
        return False
    starts = access_vectors(ctx, op)[0]
    addresses, offsets = shared_addresses(ctx, tile, layout.threads, starts)
    heads = [ctx.take(registers, layout.find(starts)) for registers in (pointers, masks)]
    footprint = ctx.ownership.footprint(op)
    ctx.emit("nv.cp_async", *heads, addresses, offsets=offsets, size=size, writes=(tile.buffer,), footprint=footprint)
    return True


def lower_ring_async_copy(
    ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value, address: Value
) -> None:
    if not copy_asynchronously(ctx, op, pointers, masks, other):
        rings.lower_ring_async_copy(ctx, op, pointers, masks, other, address)


def lower_ring_commit(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    rings.lower_ring_commit(ctx, op, base)
    ctx.emit("nv.cp_async_commit")
