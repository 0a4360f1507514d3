"""Lane IR for TMA: loads into a ring's slots, and stores by way of a staging area."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import int32, int64, uint64
from ....compiler.layout.bits import axis_bits, coordinate, log2, powers_below, span
from ....compiler.layout.registers import Layout
from ....compiler.layout.shared import SharedLayout, swizzled
from ....compiler.lowering.conversions import converted
from ....compiler.lowering.shared import SharedTile, to_memory_type, write_shared
from ..copies.tensor_maps import ALIGNMENT, HIGH_BITS, LONGEST_SIDE, LOW_BITS, TensorMap
from ..matrix.descriptors import unswizzled
from ..targets import TILE_ALIGNMENT, WIDEST_SWIZZLE
from .partition_lowering import first_lane

if TYPE_CHECKING:
    from .lowering import NvidiaLowering

RULES = Rules()


class Staging(NamedTuple):
    """The shared memory through which tiles leave. Each warp has `slots` slots of it."""

    buffer: Buffer
    base: Value
    slots: int
    size: int  # of each


def _own_box(layout: Layout, axis: int, itemsize: int, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The index bits, along `axis` and across it, of the largest box that one warp holds and `size` bytes take."""

    def own(bits: tuple[int, ...], most: int) -> tuple[int, ...]:
        return bits[: next((n for n, bit in enumerate(bits) if bit in layout.subgroups), len(bits))][: log2(most)]

    along = own(axis_bits(layout.shape, axis), WIDEST_SWIZZLE // itemsize)
    return along, own(axis_bits(layout.shape, 1 - axis), size // itemsize >> len(along))


def _partner_wants(ctx: NvidiaLowering, tile: Sequence[Value]) -> Value:
    """Whether the neighbouring lane, which stands for the other program of the cluster, has the same tile."""
    same = [
        ctx.eq(v, ctx.op("take", ctx.shuffled("shuffle_xor", v, mask=1), indices=0))
        for v in (to_memory_type(ctx, part) for part in tile)
        if v.constant is None
    ]
    return reduce(ctx.and_, same)


@RULES.on("nv.from_lane")
def lower_nv_from_lane(ctx: NvidiaLowering, op: Op, value: Value) -> Value:
    return ctx.op("take", ctx.shuffled("shuffle", value, ctx.constant(op.attrs["lane"])), indices=0)


def _map(ctx: NvidiaLowering, op: Op, itemsize: int, columns: int, rows: int) -> int:
    description = TensorMap(itemsize, columns, rows, columns * itemsize, op.attrs["pitch"])
    if description not in ctx.maps:
        ctx.maps.append(description)
    return ctx.maps.index(description)


def _box(ctx: NvidiaLowering, op: Op, number: int, tile: Sequence[Value], start: Sequence[Value | int]) -> Value:
    """The coordinates of the box at `start` (column, row) of a tile (origin, columns, rows, pitch)."""
    description, (origin, *counts, pitch) = ctx.maps[number], tile
    address, skips = ctx.bitcast(origin, int64), list[Value]()
    for count, first, size, step in zip(counts, start, description.box, (ctx.constant(1, int64), pitch)):
        whole = count.constant is not None and count.constant >= op.attrs["sizes"][len(skips)]
        skips.append(ctx.constant(0) if whole else ctx.sub(size, ctx.max(ctx.min(ctx.sub(count, first), size), 0)))
        moved = ctx.mul(ctx.cast(ctx.sub(ctx.coerce(first), skips[-1]), int64), step)
        address = ctx.add(address, ctx.mul(moved, description.itemsize))
    distance = ctx.bitcast(ctx.sub(address, ctx.op("nv.map_base")), uint64)
    low = ctx.and_(ctx.shr(distance, LOW_BITS), (1 << HIGH_BITS - LOW_BITS) - 1)
    return ctx.concatenate([*skips, ctx.cast(low, int32), ctx.cast(ctx.shr(distance, HIGH_BITS), int32)])


@RULES.on("nv.tma_load")
def lower_nv_tma_load(ctx: NvidiaLowering, op: Op, *operands: Value) -> None:
    tile, axis = ctx.shared_tile(op.tile), op.attrs["axis"]
    shape, itemsize, full = tile.layout.shape, tile.dtype.itemsize, ctx.guards.filling[tile.buffer]
    along, down = axis_bits(shape, axis), axis_bits(shape, 1 - axis)
    swizzle = 1 << log2(tile.layout.offset(down[0]) * itemsize)
    columns, rows = swizzle // itemsize, min(shape[1 - axis] // ctx.cluster, LONGEST_SIDE)
    number, first = _map(ctx, op, itemsize, columns, rows), ctx.eq(ctx.thread(), 0)
    ctx.emit("nv.mbarrier_expect", first, full, size=shape[0] * shape[1] * itemsize)
    shared = _partner_wants(ctx, operands[:3]) if ctx.cluster > 1 else first
    for index in span(along[log2(columns) :] + down[log2(rows) :]):
        box = _box(ctx, op, number, operands[:-1], [coordinate(shape, n, index) for n in (axis, 1 - axis)])
        address = ctx.add(tile.address, unswizzled(tile.layout.offset(index) * itemsize, swizzle))
        senders = {False: first}
        if ctx.cluster > 1:  # each program fetches half of a shared tile, for both
            rank = ctx.and_(ctx.op("program_id", axis=0), 1)
            own_half = ctx.eq(rank, int(bool(index & down[-1])))
            senders = {
                False: ctx.and_(first, ctx.logical_not(shared)),
                True: ctx.and_(first, ctx.and_(shared, own_half)),
            }
        for multicast, sender in senders.items():
            ctx.emit("nv.bulk_load", sender, address, full, box, map=number, multicast=multicast, writes=(tile.buffer,))


@RULES.on("nv.staging_begin")
def lower_nv_staging_begin(ctx: NvidiaLowering, op: Op) -> None:
    slots, size = op.attrs["slots"], op.attrs["size"]
    buffer = Buffer(ctx.team.subgroups * slots * size, TILE_ALIGNMENT, "none")
    ctx.staging = Staging(buffer, ctx.op("shared.base", buffer=buffer), slots, size)


@RULES.on("nv.staging_end")
def lower_nv_staging_end(ctx: NvidiaLowering, op: Op) -> None:
    ctx.emit("nv.bulk_wait", pending=0, complete=False, reads=(ctx.staging.buffer,))


@RULES.on("nv.stores_landed")
def lower_nv_stores_landed(ctx: NvidiaLowering, op: Op) -> None:
    ctx.emit("nv.bulk_wait", pending=0, complete=True)
    ctx.emit("barrier")


@RULES.on("nv.tma_store")
def lower_nv_tma_store(ctx: NvidiaLowering, op: Op, values: Value, *where: Value) -> None:
    """Each warp stages and stores its own boxes, so that no warp waits for another."""
    layout, axis, dtype, size = op.value.layout, op.attrs["axis"], op.value.dtype, ctx.staging.size
    shape, (along, down) = layout.shape, _own_box(layout, axis, dtype.itemsize, size)
    if dtype.itemsize << len(along) < ALIGNMENT or not {*along, *down, 0}.issuperset(layout.lanes):
        # A warp's rows are too short for TMA, or its lanes lie in several boxes.
        box = [*axis_bits(shape, axis)[: log2(WIDEST_SWIZZLE // dtype.itemsize)], *axis_bits(shape, 1 - axis)[:3]]
        rest = [bit for bit in reversed(powers_below(shape[0] * shape[1])) if bit not in box]
        given, layout = layout, ctx.team.layout(shape, box[-log2(ctx.team.subgroup_size) :], rest)
        values, (along, down) = converted(ctx, values, given, layout), _own_box(layout, axis, dtype.itemsize, size)
    box_layout = swizzled((1 << len(down), 1 << len(along)), dtype.itemsize, 1)
    offsets = dict(zip((*along, *down), box_layout.offsets))
    staged = SharedLayout(shape, tuple(offsets.get(1 << n, 0) for n in range(log2(shape[0] * shape[1]))))
    number, warp = _map(ctx, op, dtype.itemsize, 1 << len(along), 1 << len(down)), ctx.op("subgroup_id")
    corner, sender = [ctx.constant(0)] * 2, first_lane(ctx)
    for position, bit in enumerate(layout.subgroups):
        is_set = ctx.bit_of(warp, position)
        corner = [ctx.add(at, ctx.mul(is_set, coordinate(shape, n, bit))) for at, n in zip(corner, (axis, 1 - axis))]
        sender = sender if bit else ctx.and_(sender, ctx.eq(is_set, 0))
    # An earlier store, of this program or the one before, may still be reading the staging area.
    ctx.emit("nv.bulk_wait", pending=0, complete=True)
    footprint = Footprint("write", ctx.ownership.roots[op.operand("origin")])
    for count, index in enumerate(span(bit for bit in layout.registers if bit not in offsets)):
        if count >= ctx.staging.slots:
            ctx.emit("nv.bulk_wait", pending=ctx.staging.slots - 1, complete=False)
        ctx.emit("subgroup_barrier")
        address = ctx.add(
            ctx.staging.base,
            ctx.mul(ctx.add(ctx.mul(warp, ctx.staging.slots), count % ctx.staging.slots), size),
        )
        inside = [bit for bit in layout.registers if bit in offsets]
        write_shared(ctx, SharedTile(ctx.staging.buffer, address, staged, dtype), values, layout, inside, index)
        ctx.emit("nv.proxy_fence")
        ctx.emit("subgroup_barrier")
        start = [ctx.add(at, coordinate(shape, n, index)) for at, n in zip(corner, (axis, 1 - axis))]
        attrs: dict[str, Any] = {"footprint": footprint} if count == 0 else {}
        ctx.emit(
            "nv.bulk_store",
            sender,
            address,
            _box(ctx, op, number, where, start),
            map=number,
            reads=(ctx.staging.buffer,),
            **attrs,
        )
