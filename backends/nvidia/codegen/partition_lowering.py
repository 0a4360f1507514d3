"""Lane IR for rings between a producer and its consumers, which mbarriers guard.

Each slot of a ring between partitions has two mbarriers. One lane of each producer warp arrives on *full*, which also
waits for the copies' bytes; one lane of each consumer warp arrives on *empty*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ....compiler.ir.rules import Rules
from ....compiler.lowering import registers, rings
from ....compiler.lowering.memory import loaded
from ....compiler.lowering.rings import advance, slot_tiles
from ....compiler.lowering.shared import write_shared
from ..matrix.atoms import uses_wgmma
from . import cp_async_lowering
from .cp_async_lowering import copy_asynchronously

if TYPE_CHECKING:
    from .lowering import NvidiaLowering

RULES = Rules()

MBARRIER_BYTES = 8
_ONE_WARP_COPY = 256  # elements
_NO_LOADS = ("permute", "ring.part", "ring.async_copy", "nv.tma_load")  # of the operations that take a slot's tile


def is_busy_copy(op: Op) -> bool:
    """Whether it is a copy by the producer's own threads that one warp could not keep up with."""
    if op.name != "ring.async_copy" or op.attrs.get("rare"):
        return False
    return not op.attrs["auxiliary"] or op.pointer.type.numel > _ONE_WARP_COPY


def _place_in_ring(tile: Value) -> tuple[Ring, int] | None:
    """For a slot's tile, or a view of one: the ring, and which of its tiles this is."""
    while view := tile.made_by("ring.part", "permute"):
        tile = view.operands[0]
    slot = tile.made_by("ring.acquire", "ring.wait")
    return (slot.attrs["ring"], slot.results.index(tile)) if slot else None


def _places(ops: Iterable[Op]) -> set[tuple[Ring, int]]:
    return {place for op in ops for place in map(_place_in_ring, op.operands) if place}


class RingGuards:
    """The mbarriers and the fences that the rings between partitions need."""

    def __init__(self, function: Function) -> None:
        self.mbarriers: dict[Ring, tuple[Buffer, Value]] = {}
        self.filling: dict[Buffer, Value] = {}  # the full barrier of the slot that each ring's producer holds
        ops = list(function.body.walk())
        # wgmma sees what threads have copied only after a proxy fence.
        copies = [
            op for op in ops if op.name == "ring.async_copy" and not (op.attrs.get("rare") or op.attrs.get("auxiliary"))
        ]
        self.fenced = {ring for ring, _ in _places(copies) if any(map(uses_wgmma, ops))}
        # And without one, TMA could refill a slot before the threads' own loads from it have their values.
        loaded = _places(op for op in ops if op.name not in _NO_LOADS and not uses_wgmma(op))
        self.loaded_from = {ring for ring, _ in loaded & _places(op for op in ops if op.name == "nv.tma_load")}


def first_lane(ctx: NvidiaLowering) -> Value:
    return ctx.eq(ctx.lane(), 0)


def mbarrier(ctx: NvidiaLowering, ring: Ring, slot: Value | int, empty: bool) -> Value:
    index = ctx.add(ctx.coerce(slot), ring.stages * empty)
    return ctx.add(ctx.guards.mbarriers[ring][1], ctx.mul(index, MBARRIER_BYTES))


@RULES.on("ring.new")
def lower_ring_new(ctx: NvidiaLowering, op: Op) -> Value:
    ring = op.attrs["ring"]
    if ring.between_partitions and ctx.partitions:
        buffer = Buffer(2 * ring.stages * MBARRIER_BYTES, sharing="none")
        ctx.guards.mbarriers[ring] = buffer, ctx.op("shared.base", buffer=buffer)
        consumers, producers = ctx.partitions.attrs["subgroups"]
        for empty, count in ((True, consumers * ctx.cluster), (False, producers)):
            for slot in range(ring.stages):
                ctx.emit("nv.mbarrier_init", ctx.eq(ctx.thread(), 0), mbarrier(ctx, ring, slot, empty), count=count)
    return rings.lower_ring_new(ctx, op)


@RULES.on("partitions")
def lower_partitions(ctx: NvidiaLowering, op: Op) -> None:
    # By a warp that has no mbarriers to set up.
    ctx.emit("nv.map_prefetch", ctx.eq(ctx.thread(), ctx.team.subgroup_size))
    ctx.emit("nv.proxy_fence")
    ctx.emit("barrier")
    if ctx.cluster > 1:
        ctx.emit("nv.cluster_barrier")
    registers.lower_partitions(ctx, op)


def _wait(ctx: NvidiaLowering, ring: Ring, slot: Value, empty: bool, parity: Value) -> None:
    ctx.emit("nv.mbarrier_wait", mbarrier(ctx, ring, slot, empty), parity, reads=(ctx.guards.mbarriers[ring][0],))


def _arrive(ctx: NvidiaLowering, address: Value) -> None:
    ctx.emit("nv.mbarrier_arrive", first_lane(ctx), address)


@RULES.on("ring.acquire")
def lower_ring_acquire(ctx: NvidiaLowering, op: Op, base: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    if not ring.between_partitions:
        return rings.lower_ring_acquire(ctx, op, base)
    slot, parity = advance(ctx, ring, "acquire")
    _wait(ctx, ring, slot, True, ctx.xor(parity, 1))  # a new mbarrier counts the phase before its first as over
    if ring in ctx.guards.loaded_from and ctx.cluster == 1:
        ctx.emit("nv.proxy_fence")
    ctx.guards.filling[ctx.rings[ring].buffer] = mbarrier(ctx, ring, slot, empty=False)
    return slot_tiles(ctx, op, base, slot)


@RULES.on("ring.async_copy")
def lower_ring_async_copy(
    ctx: NvidiaLowering, op: Op, pointers: Value, masks: Value, other: Value, address: Value
) -> None:
    tile = ctx.shared_tile(op.tile)
    if tile.buffer not in ctx.guards.filling:
        cp_async_lowering.lower_ring_async_copy(ctx, op, pointers, masks, other, address)
        return
    if not op.attrs.get("rare") and copy_asynchronously(ctx, op, pointers, masks, other):
        ctx.emit("nv.cp_async_arrive", ctx.constant(True, masks.dtype), ctx.guards.filling[tile.buffer])
    else:
        write_shared(ctx, tile, loaded(ctx, op, pointers, masks, other), op.pointer.layout)
    if op.attrs.get("rare"):
        ctx.emit("nv.proxy_fence")  # here, so that the consumers need none in every iteration
    ctx.emit("subgroup_barrier")


@RULES.on("ring.commit")
def lower_ring_commit(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    ring = op.attrs["ring"]
    if ring.between_partitions:
        _arrive(ctx, ctx.guards.filling[ctx.rings[ring].buffer])
    else:
        cp_async_lowering.lower_ring_commit(ctx, op, base)


@RULES.on("ring.wait")
def lower_ring_wait(ctx: NvidiaLowering, op: Op, base: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    if not ring.between_partitions:
        return rings.lower_ring_wait(ctx, op, base)
    slot, parity = advance(ctx, ring, "wait")
    _wait(ctx, ring, slot, False, parity)
    if ring in ctx.guards.fenced:
        ctx.emit("nv.proxy_fence")
    return slot_tiles(ctx, op, base, slot)


@RULES.on("ring.release")
def lower_ring_release(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    ring = op.attrs["ring"]
    if ring in ctx.guards.loaded_from and ctx.cluster > 1:  # the producer's own fence would not reach its partner
        ctx.emit("nv.proxy_fence")
    ctx.emit("subgroup_barrier")
    empty = mbarrier(ctx, ring, advance(ctx, ring, "release")[0], empty=True)
    if ctx.cluster == 1:
        _arrive(ctx, empty)
        return
    lane = ctx.lane()
    ctx.emit("nv.mbarrier_arrive_at", ctx.lt(lane, ctx.cluster), empty, ctx.and_(lane, ctx.cluster - 1))
