"""Rings whose slots are filled and read by the same threads. A back end with asynchronous copies has its own rule
for `ring.async_copy`, and overrides the hook `land`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from ..ir import Op, Value
from ..ir.lanes import Buffer
from ..ir.planned import Ring
from ..ir.rules import Rules
from ..layout.bits import axis_bits, log2
from .memory import loaded
from .shared import part_at, write_shared

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


@dataclass
class RingState:
    buffer: Buffer
    starts: list[int]  # of each tile's slots, which lie together
    sizes: list[int]
    cursors: dict[str, Value]  # cells that count through the slots twice, so that they also tell the lap's parity
    at_commit: list[Callable[[], None]] = field(default_factory=list)


def slot_sizes(ring: Ring, alignment: int) -> list[int]:
    sizes = (layout.size * type.scalar.itemsize for type, layout in zip(ring.types, ring.layouts))
    return [-(-size // alignment) * alignment for size in sizes]


@RULES.on("ring.new")
def lower_ring_new(ctx: Lowering, op: Op) -> Value:
    ring, alignment = op.attrs["ring"], ctx.hardware.tile_alignment
    sizes = slot_sizes(ring, alignment)
    *starts, total = itertools.accumulate((size * ring.stages for size in sizes), initial=0)
    cursors = {name: ctx.op("cell.new", ctx.constant(0)) for name in ("acquire", "wait", "release")}
    ctx.rings[ring] = state = RingState(Buffer(total, alignment, "none"), starts, sizes, cursors)
    return ctx.op("shared.base", buffer=state.buffer)


def advance(ctx: Lowering, ring: Ring, cursor: str) -> tuple[Value, Value]:
    """The slot that a cursor is at and the parity of its lap. The cursor moves on."""
    cell = ctx.rings[ring].cursors[cursor]
    count = ctx.op("cell.get", cell)
    if ring.stages.bit_count() == 1:
        ctx.emit("cell.set", cell, ctx.add(count, 1))
    else:
        ctx.emit("cell.set", cell, ctx.select(ctx.eq(count, 2 * ring.stages - 1), 0, ctx.add(count, 1)))
    return slot_and_parity(ctx, ring, count)


def slot_and_parity(ctx: Lowering, ring: Ring, count: Value) -> tuple[Value, Value]:
    if ring.stages.bit_count() == 1:
        return ctx.and_(count, ring.stages - 1), ctx.bit_of(count, log2(ring.stages))
    second_lap = ctx.le(ring.stages, count)
    return ctx.select(second_lap, ctx.sub(count, ring.stages), count), ctx.cast(second_lap, count.dtype)


def next_slot(ctx: Lowering, ring: Ring, cursor: str) -> Value:
    """Like `advance`, in fewer instructions, for a ring whose laps nobody counts. The cursor moves first, so that the
    slot and what the next iteration needs share a register."""
    if ring.stages.bit_count() == 1:
        return advance(ctx, ring, cursor)[0]
    cell = ctx.rings[ring].cursors[cursor]
    last = ctx.op("cell.get", cell)
    slot = ctx.select(ctx.eq(last, ring.stages - 1), 0, ctx.add(last, 1))
    ctx.emit("cell.set", cell, slot)
    return slot


def slot_tiles(ctx: Lowering, op: Op, base: Value, slot: Value) -> Sequence[Value]:
    state = ctx.rings[op.attrs["ring"]]
    ctx.buffers.update(dict.fromkeys(op.results, state.buffer))
    return [ctx.add(ctx.add(base, ctx.mul(slot, size)), start) for start, size in zip(state.starts, state.sizes)]


@RULES.on("ring.acquire")
def lower_ring_acquire(ctx: Lowering, op: Op, base: Value) -> Sequence[Value]:
    return slot_tiles(ctx, op, base, next_slot(ctx, op.attrs["ring"], "acquire"))


def ring_of(ctx: Lowering, tile: Value) -> RingState:
    return next(state for state in ctx.rings.values() if state.buffer is ctx.buffers[tile])


@RULES.on("ring.async_copy")
def lower_ring_async_copy(ctx: Lowering, op: Op, pointers: Value, masks: Value, other: Value, address: Value) -> None:
    write_to_slot(ctx, op, loaded(ctx, op, pointers, masks, other))


def write_to_slot(ctx: Lowering, op: Op, values: Value) -> None:
    """For a copy that has passed through registers."""
    write = partial(write_shared, ctx, ctx.shared_tile(op.tile), values, op.pointer.layout)
    if op.attrs.get("at_once"):
        write()
    else:
        ring_of(ctx, op.tile).at_commit.append(write)


@RULES.on("ring.part")
def lower_ring_part(ctx: Lowering, op: Op, address: Value, *starts: Value) -> Value:
    tile = ctx.shared_tile(op.tile)
    for axis, (start, size) in enumerate(zip(starts, op.result.shape)):
        tile = part_at(ctx, tile, ctx.shr(start, log2(size)), axis_bits(tile.layout.shape, axis)[log2(size) :])
    ctx.buffers[op.result], ctx.parts[op.result] = tile.buffer, replace(tile, layout=op.result.layout)
    return address


@RULES.on("ring.commit")
def lower_ring_commit(ctx: Lowering, op: Op, base: Value) -> None:
    waiting = ctx.rings[op.attrs["ring"]].at_commit
    while waiting:
        waiting.pop(0)()


@RULES.on("ring.wait")
def lower_ring_wait(ctx: Lowering, op: Op, base: Value) -> Sequence[Value]:
    ctx.land(op.attrs["ring"], op.attrs["pending"])
    ctx.emit("barrier")
    return slot_tiles(ctx, op, base, next_slot(ctx, op.attrs["ring"], "wait"))


@RULES.on("ring.drain")
def lower_ring_drain(ctx: Lowering, op: Op, base: Value) -> None:
    ctx.land(op.attrs["ring"], 0)
    ctx.emit("barrier", writes=(ctx.rings[op.attrs["ring"]].buffer,))
