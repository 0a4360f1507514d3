"""The operations of dependent launches and split sums: their lane IR and their PTX."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from ....compiler.ir import Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import powers_below
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.llvm.registers import Registers
from ..codegen.matrix_writer import hardware_addresses
from ..codegen.ptx import operand_list
from ..targets import CONSUMERS
from .shapes import SHARES

if TYPE_CHECKING:
    from ..codegen.lowering import NvidiaLowering
    from ..codegen.writer import NvidiaWriter

LOWERING_RULES, WRITING_RULES = Rules(), Rules()

_PLACES = {"rank": "cluster.ctarank", "size": "cluster.nctarank", "id": "clusterid.x", "count": "nclusterid.x"}


def _room_for_sums(ctx: NvidiaLowering, size: int) -> tuple[Buffer, Value]:
    """A buffer and its address. The ring of the kernel's one loop is idle once all consumers have left that: they have
    waited for every copy into it. A buffer beside it would cost the ring a third of its depth."""
    loops = [op for op in ctx.partitions.regions[CONSUMERS].walk() if op.name == "for"] if ctx.partitions else []
    for wait in (op for loop in loops for op in loop.body.ops if op.name == "ring.wait"):
        if (buffer := ctx.rings[wait.attrs["ring"]].buffer).size >= size:
            ctx.emit("barrier")
            return buffer, ctx[wait.operand("base")]
    buffer = Buffer(size)
    return buffer, ctx.op("shared.base", buffer=buffer)


@LOWERING_RULES.on("nv.cluster_sum")
def lower_cluster_sum(ctx: NvidiaLowering, op: Op, *tiles: Value) -> list[Value]:
    """In each round half of the blocks that are left put their sums in their shared memory, for a partner to add.
    All have the same layouts, so a thread reads what the thread of its own number wrote."""
    vectors = [ctx.take(tile, range(tile.type.numel)) for tile in tiles]
    sizes = [vector.type.numel * vector.dtype.itemsize for vector in vectors]
    starts = [0, *accumulate(max(size, WIDEST_ACCESS) * ctx.team.size for size in sizes)]
    buffer, base = _room_for_sums(ctx, starts[-1])
    rank, shares = (ctx.op("nv.cluster_place", what=what) for what in ("rank", "size"))

    def places(n: int) -> tuple[Value, tuple[int, ...]]:
        width = min(sizes[n], WIDEST_ACCESS)
        offsets = tuple(starts[n] + byte * ctx.team.size for byte in range(0, sizes[n], width))
        return ctx.broadcast(ctx.add(base, ctx.mul(ctx.thread(), width)), (len(offsets),)), offsets

    def one_round(number: Value, *sums: Value) -> Sequence[Value]:
        distance = ctx.shl(1, number)
        role = ctx.and_(rank, ctx.sub(ctx.add(distance, distance), 1))
        for n, own in enumerate(sums):
            addresses, offsets = places(n)
            ctx.emit("shared.store", addresses, own, ctx.eq(role, distance), offsets=offsets, writes=(buffer,))
        ctx.emit("nv.cluster_meet")

        def with_partners(n: int, own: Value) -> Value:
            (addresses, offsets), partner = places(n), ctx.add(rank, distance)
            return ctx.add(own, ctx.op("nv.cluster_load", addresses, partner, offsets=offsets, type=own.type))

        has_partner = ctx.and_(ctx.eq(role, 0), ctx.lt(ctx.add(rank, distance), shares))
        return ctx.branch(has_partner, lambda: [with_partners(*each) for each in enumerate(sums)], lambda: sums)

    rounds = ctx.constant(0)
    for distance in powers_below(max(SHARES)):
        rounds = ctx.add(rounds, ctx.cast(ctx.lt(distance, shares), t.int32))
    totals = ctx.loop(rounds, vectors, one_round)
    ctx.emit("nv.cluster_meet", writes=(buffer,))  # the buffer and its block must last until they have been read
    return [ctx.shaped_like(total, old) for total, old in zip(totals, op.results)]


@WRITING_RULES.on("nv.cluster_place")
def write_cluster_place(w: NvidiaWriter, op: Op) -> Registers:
    return w.special_register(_PLACES[op.attrs["what"]])


@WRITING_RULES.on("nv.cluster_meet")
def write_cluster_meet(w: NvidiaWriter, op: Op) -> None:
    w.ptx("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;")


@WRITING_RULES.on("nv.cluster_load")
def write_cluster_load(w: NvidiaWriter, op: Op, addresses: Registers, rank: Registers) -> Registers:
    count, words = op.result.type.numel * op.result.dtype.itemsize // 4 // len(addresses), []
    for address, offset in hardware_addresses(w, op, addresses):
        remote = w.ptx("mapa.shared::cluster.u32 $0, $1, $2;", address, *rank, outputs=["i32"], pure=True)
        name = f"ld.shared::cluster{f'.v{count}' * (count > 1)}.b32"
        words += w.ptx(f"{name} {operand_list(0, count)}, [${count}{offset}];", *remote, outputs=["i32"] * count)
    return w.repacked(words, t.int32, op.result.dtype)


@WRITING_RULES.on("nv.grid_wait")
def write_grid_wait(w: NvidiaWriter, op: Op) -> None:
    w.ptx("griddepcontrol.wait;")


@WRITING_RULES.on("nv.grid_release")
def write_grid_release(w: NvidiaWriter, op: Op, mask: Registers) -> None:
    w.ptx("@$0 griddepcontrol.launch_dependents;", mask[0])
