"""Lane IR for rings between a producer and its consumers, which mbarriers guard.

Each slot of a ring between partitions has two mbarriers. One lane of each producer warp arrives on *full*, which also
waits for the copies' bytes; one lane of each consumer warp arrives on *empty*. The MMA warp, on either side,
arrives by tcgen05.commit, which takes effect once its dots are done.

Where a pair of blocks does each dot together, only the leader's MMA warp issues it, and its commits arrive in both. The
other's MMA warp tells the leader when its own half of a slot is full, and its consumers give accumulators back there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ....compiler.ir import Block, Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import int64
from ....compiler.layout.shared import in_order
from ....compiler.lowering import registers, rings
from ....compiler.lowering.rings import advance, slot_tiles
from ....compiler.lowering.shared import SharedTile, read_shared, to_memory_type, write_shared
from ....compiler.schedule.operands import place_in_ring
from ..copies.gathers import plan_gathers
from ..matrix.atoms import uses_wgmma
from ..targets import MMA_WARP, PRODUCERS
from . import cp_async_lowering, tcgen05_lowering
from .cp_async_lowering import copy_asynchronously, in_registers
from .tcgen05_lowering import is_leader, issuer, slot_address

if TYPE_CHECKING:
    from .lowering import NvidiaLowering

RULES = Rules()

MBARRIER_BYTES = 8
_MAILBOX_BYTES = 8
_ONE_WARP_COPY = 256  # elements
_NO_LOADS = ("permute", "ring.part", "ring.async_copy", "nv.tma_load", "nv.tensor_mma")  # of those that take a slot


def is_busy_copy(op: Op) -> bool:
    """Whether it is a copy by the producer's own threads that one warp could not keep up with."""
    if op.name != "ring.async_copy" or op.attrs.get("rare"):
        return False
    return not op.attrs["auxiliary"] or op.pointer.type.numel > _ONE_WARP_COPY


def _places(ops: Iterable[Op]) -> set[tuple[Ring, int]]:
    return {place for op in ops for place in map(place_in_ring, op.operands) if place}


class RingGuards:
    """The mbarriers and the fences that the rings between partitions need."""

    def __init__(self, function: Function) -> None:
        self.mbarriers: dict[Ring, tuple[Buffer, Value]] = {}
        self.filling: dict[Buffer, Value] = {}  # the full barrier of the slot that each ring's producer holds
        ops = list(function.body.walk())
        # Instructions that read shared memory themselves see what threads have copied only after a proxy fence.
        copies = [op for op in ops if op.name == "ring.async_copy" and not op.attrs.get("rare")]
        scales = _places(copies) & _places(op for op in ops if op.name == "nv.tensor_mma")
        self.fenced = {ring for ring, _ in scales | _places(op for op in copies if not op.attrs.get("auxiliary"))}
        # And without one, TMA could refill a slot before the threads' own loads from it have their values.
        loaded = _places(op for op in ops if op.name not in _NO_LOADS and not uses_wgmma(op))
        self.loaded_from = {ring for ring, _ in loaded & _places(op for op in ops if op.name == "nv.tma_load")}
        self.has_tma_loads = any(op.name == "nv.tma_load" for op in ops)
        self.passes_scalars = any(op.name == "rendezvous" and op.operands for op in ops)
        self.mailbox: SharedTile  # for those scalars, one at a time


def first_lane(ctx: NvidiaLowering) -> Value:
    return ctx.eq(ctx.lane(), 0)


def mbarrier(ctx: NvidiaLowering, ring: Ring, slot: Value | int, empty: bool) -> Value:
    index = ctx.add(ctx.coerce(slot), ring.stages * empty)
    return ctx.add(ctx.guards.mbarriers[ring][1], ctx.mul(index, MBARRIER_BYTES))


def _is_relayed(ctx: NvidiaLowering, ring: Ring) -> bool:
    return ctx.blocks_per_dot > 1 and MMA_WARP in ring.read_by


def _fillers(partitions: Op, ring: Ring) -> int:
    """The warps that commit each slot. Auxiliary warps may do so beside the producers, or in their place."""
    subgroups = partitions.attrs["subgroups"]

    def commits(partition: Block) -> bool:
        return any(op.name == "ring.commit" and op.attrs["ring"] is ring for op in partition.walk())

    fetching = (count for count, partition in zip(subgroups, partitions.regions) if commits(partition))
    return max(1, sum(fetching)) if ring.filled_by == PRODUCERS else subgroups[ring.filled_by]


@RULES.on("ring.new")
def lower_ring_new(ctx: NvidiaLowering, op: Op) -> Value:
    ring = op.attrs["ring"]
    if ring.between_partitions and ctx.partitions:
        buffer = Buffer(2 * ring.stages * MBARRIER_BYTES, sharing="none")
        ctx.guards.mbarriers[ring] = buffer, ctx.op("shared.base", buffer=buffer)
        subgroups = ctx.partitions.attrs["subgroups"]
        readers = sum(subgroups[partition] for partition in ring.read_by)
        readers *= ctx.blocks_per_dot if ring.filled_by == MMA_WARP else ctx.cluster
        for empty, count in ((True, readers), (False, _fillers(ctx.partitions, ring))):
            for slot in range(ring.stages):
                first, address = ctx.eq(ctx.thread(), 0), mbarrier(ctx, ring, slot, empty)
                if _is_relayed(ctx, ring) and not empty:
                    ctx.emit("nv.mbarrier_init", ctx.and_(first, is_leader(ctx)), address, count=count + 1)
                    first = ctx.and_(first, ctx.logical_not(is_leader(ctx)))
                ctx.emit("nv.mbarrier_init", first, address, count=count)
    if ring.space == "shared":
        return rings.lower_ring_new(ctx, op)
    cursors = rings.new_cursors(ctx, "acquire", "commit", "wait", "release")
    ctx.rings[ring] = rings.RingState(Buffer(0), [], [], cursors)
    ctx.tensor_memory.rings.append(ring)
    return ctx.constant(0)  # its address is known only once the program has allocated


@RULES.on("partitions")
def lower_partitions(ctx: NvidiaLowering, op: Op) -> None:
    if ctx.guards.passes_scalars:
        buffer = Buffer(_MAILBOX_BYTES, sharing="none")
        ctx.guards.mailbox = SharedTile(buffer, ctx.op("shared.base", buffer=buffer), in_order((), []), int64)
    # By a warp that has no mbarriers to set up.
    ctx.emit("nv.map_prefetch", ctx.eq(ctx.thread(), ctx.team.subgroup_size))
    ctx.emit("nv.proxy_fence")
    if ctx.blocks_per_dot > 1:
        ctx.emit("nv.cluster_barrier")
    if ctx.tensor_memory.rings:
        tcgen05_lowering.allocate(ctx)
    else:
        ctx.emit("barrier")
    if ctx.cluster > 1:
        ctx.emit("nv.cluster_barrier")
    ctx.gathers = plan_gathers(ctx, op.regions[PRODUCERS + 1 :])
    registers.lower_partitions(ctx, op)


@RULES.on("rendezvous")
def lower_rendezvous(ctx: NvidiaLowering, op: Op, *given: Value) -> list[Value]:
    """TMA reads through another proxy than threads write through, so there is a fence on each side. A scalar takes a
    second barrier, or the next one could overwrite it."""
    assert ctx.partitions
    meet = partial(ctx.emit, "nv.partitions_barrier", subgroups=sum(ctx.partitions.attrs["subgroups"]))
    layout, is_consumer = ctx.team.layout(()), ctx.first_subgroup == 0
    for value in given:
        box, stored = ctx.guards.mailbox, ctx.take(to_memory_type(ctx, value), [0])
        address = ctx.take(box.address, [0])
        ctx.emit("shared.store", address, stored, ctx.is_original(layout), offsets=(0,), writes=(box.buffer,))
    if ctx.guards.has_tma_loads and is_consumer:
        ctx.emit("nv.global_proxy_fence")
    meet()
    if ctx.guards.has_tma_loads and not is_consumer:
        ctx.emit("nv.global_proxy_fence")
    passed = [read_shared(ctx, replace(ctx.guards.mailbox, dtype=result.dtype), layout) for result in op.results]
    if given or passed:
        meet()
    return list(map(ctx.shaped_like, passed, op.results))


def _wait(ctx: NvidiaLowering, ring: Ring, slot: Value, empty: bool, parity: Value) -> None:
    ctx.emit("nv.mbarrier_wait", mbarrier(ctx, ring, slot, empty), parity, reads=(ctx.guards.mbarriers[ring][0],))
    if ring.space == "tensor" or ctx.in_mma_warp:
        ctx.emit("nv.tcgen05_fence", side="after")


def _finish_with(ctx: NvidiaLowering, ring: Ring) -> None:
    """Before one lane tells another partition that its whole warp is done with a slot. In the MMA warp, that lane is
    the only one that uses slots."""
    if ctx.in_mma_warp:
        return
    if ring.space == "tensor":
        ctx.emit("nv.tcgen05_fence", side="before")
    ctx.emit("subgroup_barrier")


def _arrive(ctx: NvidiaLowering, address: Value) -> None:
    if ctx.in_mma_warp:
        ctx.emit("nv.tcgen05_commit", issuer(ctx), address, blocks=ctx.blocks_per_dot)
    else:
        ctx.emit("nv.mbarrier_arrive", first_lane(ctx), address)


def _tiles(ctx: NvidiaLowering, op: Op, base: Value, slot: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    return slot_tiles(ctx, op, base, slot) if ring.space == "shared" else [slot_address(ctx, ring, slot)]


@RULES.on("ring.acquire")
def lower_ring_acquire(ctx: NvidiaLowering, op: Op, base: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    if not ring.between_partitions:
        return rings.lower_ring_acquire(ctx, op, base)
    slot, parity = advance(ctx, ring, "acquire")
    # A new mbarrier counts the phase before its first as over, so slots start empty unless they are lent.
    wait = partial(_wait, ctx, ring, slot, True, parity if ring.is_lent else ctx.xor(parity, 1))
    if ctx.in_mma_warp:
        ctx.branch(is_leader(ctx), wait)
    else:
        wait()
    if ring in ctx.guards.loaded_from and ctx.cluster == 1 and not ctx.in_auxiliary_warps:
        ctx.emit("nv.proxy_fence")
    ctx.guards.filling[ctx.rings[ring].buffer] = mbarrier(ctx, ring, slot, empty=False)
    return _tiles(ctx, op, base, slot)


@RULES.on("ring.held")
def lower_ring_held(ctx: NvidiaLowering, op: Op, base: Value) -> Sequence[Value]:
    """The MMA warp holds the accumulators that it fills, and any partition what it reads."""
    ring = op.attrs["ring"]
    is_filling = ctx.in_mma_warp and ring.filled_by == MMA_WARP
    cursor = ctx.rings[ring].cursors["commit" if is_filling else "release"]
    return _tiles(ctx, op, base, ctx.op("cell.get", cursor.slot))


@RULES.on("ring.async_copy")
def lower_ring_async_copy(ctx: NvidiaLowering, op: Op, *operands: Value) -> None:
    tile, (pointers, masks, other) = ctx.shared_tile(op.tile), operands[:3]
    if tile.buffer not in ctx.guards.filling:
        cp_async_lowering.lower_ring_async_copy(ctx, op, *operands)
        return
    if op in ctx.gathers:
        write_shared(ctx, tile, ctx.gathers[op].load(ctx, pointers, masks, other), op.pointer.layout)
    elif not op.attrs.get("rare") and copy_asynchronously(ctx, op, pointers, masks, other):
        ctx.emit("nv.cp_async_arrive", ctx.constant(True, masks.dtype), ctx.guards.filling[tile.buffer])
    else:
        write_shared(ctx, tile, in_registers(ctx, op, *operands), op.pointer.layout)
    if op.attrs.get("rare"):
        ctx.emit("nv.proxy_fence")  # here, so that the consumers need none in every iteration
    ctx.emit("subgroup_barrier")


@RULES.on("ring.commit")
def lower_ring_commit(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    ring = op.attrs["ring"]
    if not ring.between_partitions:
        cp_async_lowering.lower_ring_commit(ctx, op, base)
        return
    if ring.filled_by != PRODUCERS:
        _finish_with(ctx, ring)
    if ctx.in_mma_warp:
        _arrive(ctx, mbarrier(ctx, ring, advance(ctx, ring, "commit")[0], empty=False))
    else:
        _arrive(ctx, ctx.guards.filling[ctx.rings[ring].buffer])


@RULES.on("ring.wait")
def lower_ring_wait(ctx: NvidiaLowering, op: Op, base: Value) -> Sequence[Value]:
    ring = op.attrs["ring"]
    if not ring.between_partitions:
        return rings.lower_ring_wait(ctx, op, base)
    slot, parity = advance(ctx, ring, "wait")
    _wait(ctx, ring, slot, False, parity)
    if ring in ctx.guards.fenced and (ctx.has_wgmma or ctx.in_mma_warp):
        ctx.emit("nv.proxy_fence")
    if ctx.in_mma_warp and _is_relayed(ctx, ring):
        relay = ctx.and_(ctx.op("nv.elect"), ctx.logical_not(is_leader(ctx)))
        ctx.emit("nv.mbarrier_arrive_at", relay, mbarrier(ctx, ring, slot, empty=False), ctx.constant(0))
    return _tiles(ctx, op, base, slot)


@RULES.on("ring.release")
def lower_ring_release(ctx: NvidiaLowering, op: Op, base: Value) -> None:
    ring = op.attrs["ring"]
    if ring in ctx.guards.loaded_from and ctx.cluster > 1:  # the producer's own fence would not reach its partner
        ctx.emit("nv.proxy_fence")
    _finish_with(ctx, ring)
    empty = mbarrier(ctx, ring, advance(ctx, ring, "release")[0], empty=True)
    if ctx.cluster > 1:
        lane = ctx.lane()
        ctx.emit("nv.mbarrier_arrive_at", ctx.lt(lane, ctx.cluster), empty, ctx.and_(lane, ctx.cluster - 1))
    elif ctx.blocks_per_dot > 1 and ring.filled_by == MMA_WARP:
        ctx.emit("nv.mbarrier_arrive_at", first_lane(ctx), empty, ctx.constant(0))
    else:
        _arrive(ctx, empty)
