"""Rings whose slots are filled and read by the same threads. A back end with asynchronous copies has its own rule
for `ring.async_copy`, and overrides the hook `land`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..cost.registers import RegisterPressure
from ..cost.rings import lets_more_in
from ..ir import Op, Value
from ..ir.lanes import Buffer
from ..ir.planned import Ring
from ..ir.rules import Rules
from ..layout.bits import axis_bits, log2
from ..layout.registers import Layout
from ..layout.shared import WIDEST_ACCESS
from .memory import loaded
from .shared import part_at, write_shared

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


class Cursor(NamedTuple):
    """The cells that say how far one of a ring's operations has come."""

    slot: Value
    parity: Value  # of the lap


def new_cursors(ctx: Lowering, *names: str) -> dict[str, Cursor]:
    return {name: Cursor(*(ctx.op("cell.new", ctx.constant(0)) for _ in Cursor._fields)) for name in names}


@dataclass
class RingState:
    buffer: Buffer
    starts: list[int]  # of each tile's slots, which lie together
    strides: list[int]  # from one of them to the next, or 0 for a tile that has only one
    cursors: dict[str, Cursor]  # by the operation that moves each on
    at_commit: list[Callable[[], None]] = field(default_factory=list)


def slot_sizes(ring: Ring, alignment: int) -> list[int]:
    """Only threads read a vector, such as a dot's scales, so it needs no more alignment than their widest access."""
    sizes = (layout.size * type.scalar.itemsize for type, layout in zip(ring.types, ring.layouts))
    units = (alignment if len(type.shape) > 1 else WIDEST_ACCESS for type in ring.types)
    return [-(-size // unit) * unit for size, unit in zip(sizes, units)]


def _read_at_once(ctx: Lowering, ring: Ring) -> set[int]:
    """Which of the ring's tiles every iteration has in registers before it starts its next copies."""

    def readers(tile: Value) -> list[Op]:
        return [op for user in ctx.users[tile] for op in (readers(user.result) if user.name == "permute" else [user])]

    found = set(range(len(ring.types)))
    for block in ctx.function.body.blocks():
        own = [n for n, op in enumerate(block.ops) if op.attrs.get("ring") is ring]
        for start, end in itertools.pairwise([*own, None]):
            if start is not None and (wait := block.ops[start]).name == "ring.wait":
                reads = {op for op in block.ops[start:end] if op.name == "convert"}
                reads = {op for op in reads if isinstance(op.result.layout, Layout)}
                found -= {n for n, tile in enumerate(wait.results) if not reads.issuperset(readers(tile))}
    return found


def _slots(ctx: Lowering, ring: Ring, sizes: Sequence[int]) -> list[int]:
    """For each tile. With two stages, one that is read at once can be fetched again into the same place. That takes a
    second barrier in each iteration, so it is done only where it lets more programs onto a multiprocessor."""
    whole = [ring.stages] * len(sizes)
    if ring.stages != 2 or ring.between_partitions or ctx.hardware.rings_only_feed_dots:
        return whole
    if not ctx.function.allows("ring-trimming") or not (single := _read_at_once(ctx, ring)):
        return whole
    saved, pressure = sum(sizes[n] for n in single), RegisterPressure(ctx.function, ctx.hardware.team.size)
    is_better = lets_more_in(2 * sum(sizes), 2 * sum(sizes) - saved, pressure, ctx.hardware)
    return [2 - (n in single) for n in range(len(sizes))] if is_better else whole


@RULES.on("ring.new")
def lower_ring_new(ctx: Lowering, op: Op) -> Value:
    ring, alignment = op.attrs["ring"], ctx.hardware.tile_alignment
    sizes = slot_sizes(ring, alignment)
    slots = _slots(ctx, ring, sizes)
    starts, total = [0] * len(sizes), 0
    for n in sorted(range(len(sizes)), key=lambda n: sizes[n] % alignment > 0):  # the aligned ones first
        starts[n], total = total, total + sizes[n] * slots[n]
    strides = [size if count == ring.stages else 0 for size, count in zip(sizes, slots)]
    cursors = new_cursors(ctx, "acquire", "wait", "release")
    ctx.rings[ring] = state = RingState(Buffer(total, alignment, "none"), starts, strides, cursors)
    return ctx.op("shared.base", buffer=state.buffer)


def advance(ctx: Lowering, ring: Ring, cursor: str) -> tuple[Value, Value]:
    """The slot that a cursor is at and the parity of its lap. The cursor moves on, so a wait finds both ready."""
    cells = ctx.rings[ring].cursors[cursor]
    slot, parity = (ctx.op("cell.get", cell) for cell in cells)
    if ring.stages == 2:
        following, wraps = ctx.xor(slot, 1), slot
    else:
        is_last = ctx.eq(slot, ring.stages - 1)
        following, wraps = ctx.select(is_last, 0, ctx.add(slot, 1)), ctx.cast(is_last, slot.dtype)
    ctx.emit("cell.set", cells.slot, following)
    ctx.emit("cell.set", cells.parity, ctx.xor(parity, wraps))
    return slot, parity


def next_slot(ctx: Lowering, ring: Ring, cursor: str) -> Value:
    """Like `advance`, in fewer instructions, for a ring whose laps nobody counts."""
    cell = ctx.rings[ring].cursors[cursor].slot
    last = ctx.op("cell.get", cell)
    if ring.stages.bit_count() == 1:
        ctx.emit("cell.set", cell, ctx.add(last, 1))
        return ctx.and_(last, ring.stages - 1)
    # The cursor moves first, so that the slot and what the next iteration needs share a register.
    slot = ctx.select(ctx.eq(last, ring.stages - 1), 0, ctx.add(last, 1))
    ctx.emit("cell.set", cell, slot)
    return slot


def slot_tiles(ctx: Lowering, op: Op, base: Value, slot: Value) -> Sequence[Value]:
    state = ctx.rings[op.attrs["ring"]]
    ctx.buffers.update(dict.fromkeys(op.results, state.buffer))
    return [ctx.add(ctx.add(base, ctx.mul(slot, size)), start) for start, size in zip(state.starts, state.strides)]


@RULES.on("ring.acquire")
def lower_ring_acquire(ctx: Lowering, op: Op, base: Value) -> Sequence[Value]:
    if 0 in ctx.rings[op.attrs["ring"]].strides:  # every thread must have read what is about to be overwritten
        ctx.emit("barrier")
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
