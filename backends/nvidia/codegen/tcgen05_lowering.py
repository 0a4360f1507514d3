"""Lane IR for tensor memory: its allocation, the consumers' loads and stores, and the MMA warp's dots.

An address in it is `lane << 16 | column`. A program allocates once, for all its rings.

It assumes that the tensor cores do one thread's copies and dots in the order in which it issues them, so that all dots
can share the columns of the scales.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from ....compiler.ir import Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import int1, int32
from ....compiler.layout.bits import log2
from ....compiler.layout.mma import TiledMma
from ....compiler.layout.registers import Layout
from ....compiler.layout.shared import SharedLayout
from ....compiler.layout.tensor_memory import WORD, TensorLayout
from ....compiler.lowering.shared import write_shared
from ..matrix.descriptors import CHUNK, Descriptor, address_field, derive_descriptor
from ..matrix.tcgen05 import DESCRIPTOR_VERSION, FEWEST_COLUMNS, LANES, SCALE_CHUNK, instruction_descriptor
from ..schedule.hand_overs import slot_columns
from ..targets import SWIZZLE_ROWS, WARP, WARPGROUP

if TYPE_CHECKING:
    from .lowering import NvidiaLowering

RULES = Rules()

_LANE_AT = 16
_LONGEST_RUN = 32  # words that one instruction moves; its registers must be neighbours, which ptxas finds hard for more


@dataclass
class Allocation:
    """A program's tensor memory: its rings, and then room for one dot's scales."""

    scale_columns: int
    rings: list[Ring] = field(default_factory=list)
    mailbox: Buffer = field(default_factory=lambda: Buffer(WORD, sharing="none"))  # where its address arrives
    base: Value | None = None

    def first_column(self, ring: Ring | None) -> int:
        before = self.rings[: self.rings.index(ring)] if ring else self.rings
        return sum(other.stages * slot_columns(other) for other in before)

    @property
    def columns(self) -> int:
        return max(FEWEST_COLUMNS, 1 << (self.first_column(None) + self.scale_columns - 1).bit_length())


def _in_first_warp(ctx: NvidiaLowering) -> Value:
    return ctx.eq(ctx.op("subgroup_id"), 0)


def _extent(ctx: NvidiaLowering) -> dict[str, Any]:
    return {"columns": ctx.tensor_memory.columns, "blocks": ctx.blocks_per_dot}


def is_leader(ctx: NvidiaLowering) -> Value:
    """Whether this is the block that issues the dots: in a pair, the first."""
    return ctx.eq(ctx.op("nv.cluster_place", what="rank"), 0) if ctx.blocks_per_dot > 1 else ctx.constant(True, int1)


def issuer(ctx: NvidiaLowering) -> Value:
    return ctx.and_(ctx.op("nv.elect"), is_leader(ctx))


def allocate(ctx: NvidiaLowering) -> None:
    """Has the barrier that the program starts with."""
    memory = ctx.tensor_memory
    mailbox = ctx.op("shared.base", buffer=memory.mailbox)
    ctx.emit("nv.tcgen05_alloc", _in_first_warp(ctx), mailbox, **_extent(ctx), writes=(memory.mailbox,))
    _barrier(ctx)
    attrs = {"offsets": (0,), "type": int32.with_shape((1,)), "reads": (memory.mailbox,)}
    memory.base = ctx.op("take", ctx.op("shared.load", ctx.broadcast(mailbox, (1,)), **attrs), indices=0)


def _barrier(ctx: NvidiaLowering, name: str = "barrier") -> None:
    ctx.emit("nv.tcgen05_fence", side="before")
    ctx.emit(name)
    ctx.emit("nv.tcgen05_fence", side="after")


@RULES.on("nv.tensor_memory_end")
def lower_nv_tensor_memory_end(ctx: NvidiaLowering, op: Op) -> None:
    """The consumers have read every dot's result, so after their barrier nothing uses it any more. A pair frees it
    together, and neither block may end while the other's arrivals are on their way to it."""
    memory = ctx.tensor_memory
    assert memory.base
    _barrier(ctx, "barrier" if ctx.blocks_per_dot == 1 else "nv.cluster_meet")
    ctx.emit("nv.tcgen05_dealloc", _in_first_warp(ctx), memory.base, **_extent(ctx), reads=(memory.mailbox,))


def slot_address(ctx: NvidiaLowering, ring: Ring, slot: Value) -> Value:
    memory = ctx.tensor_memory
    assert memory.base
    return ctx.add(ctx.add(memory.base, ctx.mul(slot, slot_columns(ring))), memory.first_column(ring))


def _column(tile: Value, index: int) -> int:
    return tile.layout.offset(index) * tile.dtype.itemsize // WORD


def _own_address(ctx: NvidiaLowering, tile: Value, layout: Layout) -> Value:
    """Where this warp's part of a tile starts."""
    warp = ctx.op("subgroup_id")
    address = ctx.add(ctx[tile], ctx.shl(ctx.and_(warp, WARPGROUP - 1), _LANE_AT + log2(WARP)))
    for position, bit in enumerate(layout.subgroups):
        address = ctx.add(address, ctx.mul(ctx.bit_of(warp, position), _column(tile, bit)))
    return address


def _runs(tile: Value, layout: Layout) -> Iterator[tuple[dict[str, Any], list[int]]]:
    """For each tcgen05.ld or st: its attributes, and the index of each element that a thread moves by it. A word
    that the tile does not fill repeats its first element."""
    memory: TensorLayout = tile.layout
    packed, at = WORD // tile.dtype.itemsize, {memory.offset(index): index for index in layout.register_of}
    columns = sorted({offset // packed for offset in at})
    count = min(_LONGEST_RUN, 1 << log2(next((n for n, column in enumerate(columns) if column != n), len(columns))))
    for first in columns[::count]:
        offsets = range(first * packed, (first + count) * packed)
        indices = [at.get(offset, at[offset - offset % packed]) for offset in offsets]
        yield {"column": first, "split": _column(tile, layout.lanes[-1])}, indices


@RULES.on("ring.read")
def lower_ring_read(ctx: NvidiaLowering, op: Op, tile: Value) -> Value:
    layout, dtype = op.result.layout, op.result.dtype
    address, runs = _own_address(ctx, op.tile, layout), list(_runs(op.tile, layout))
    parts = [ctx.op("nv.tcgen05_ld", address, type=dtype.with_shape((len(run),)), **attrs) for attrs, run in runs]
    parts = ctx.emit("nv.tcgen05_wait", *parts, passes_through=len(parts), access="ld").results
    return ctx.in_index_order(parts, [index for _, run in runs for index in run])


@RULES.on("ring.write")
def lower_ring_write(ctx: NvidiaLowering, op: Op, values: Value, tile: Value) -> None:
    layout = op.value.layout
    if isinstance(op.tile.layout, SharedLayout):
        write_shared(ctx, ctx.shared_tile(op.tile), values, layout)
        ctx.emit("nv.proxy_fence")
        return
    address = _own_address(ctx, op.tile, layout)
    # Warpgroups that hold copies would race. The warps of one each have their own lanes to fill.
    copies = layout.copies >> log2(WARP) & -WARPGROUP
    is_original = ctx.eq(ctx.and_(ctx.op("subgroup_id"), copies), 0) if copies else ctx.constant(True, int1)
    for attrs, run in _runs(op.tile, layout):
        ctx.emit("nv.tcgen05_st", is_original, address, ctx.take(values, layout.find(run)), **attrs)
    ctx.emit("nv.tcgen05_wait", passes_through=0, access="st")


def _first_word(ctx: NvidiaLowering, tile: Value, descriptor: Descriptor) -> tuple[Value, int]:
    """The two words of the descriptor for a tile's start."""
    low = ctx.add(address_field(ctx, ctx[tile]), descriptor.bits & 0xFFFFFFFF)
    return low, (descriptor.bits | DESCRIPTOR_VERSION) >> 32


def _operand(
    ctx: NvidiaLowering, tile: Value, mma: TiledMma, name: str
) -> tuple[Callable[[int], Value], int | None, bool]:
    """What an instruction that starts at an index takes; its descriptor's high word; whether it is transposed."""
    if isinstance(tile.layout, TensorLayout):
        return lambda start: ctx.add(ctx[tile], _column(tile, start)), None, False
    descriptor = derive_descriptor(tile.layout, mma.atom, name)
    assert descriptor
    word, high = _first_word(ctx, tile, descriptor)
    return lambda start: ctx.add(word, descriptor.start(start)), high, descriptor.transposed


def _copy_scales(ctx: NvidiaLowering, lane: Value, tiles: Sequence[Value]) -> list[Value]:
    """Where each tile of them then starts in tensor memory. The copies follow the dots before, which may still be
    reading those columns, and the next dots follow the copies."""
    memory, starts = ctx.tensor_memory, []
    assert memory.base
    column = memory.first_column(None)
    for tile in tiles:
        starts.append(ctx.add(memory.base, column))
        unswizzled = Descriptor(tile.layout, 1, CHUNK, 0, SWIZZLE_ROWS * CHUNK, False)
        word, high = _first_word(ctx, tile, unswizzled)
        for offset in range(0, tile.type.numel, prod(SCALE_CHUNK)):
            target, source = ctx.add(starts[-1], offset // LANES), ctx.add(word, offset // CHUNK)
            ctx.emit("nv.tcgen05_cp", lane, target, source, high=high, reads=(ctx.buffers[tile],))
        column += tile.type.numel // LANES
    return starts


def _scale_column(tile: Value, row: int, block: int) -> int:
    """For a row that starts a chunk."""
    chunk = tile.layout.offset(row * tile.shape[1] + block) // prod(SCALE_CHUNK)
    return chunk * prod(SCALE_CHUNK) // LANES


@RULES.on("nv.tensor_mma")
def lower_nv_tensor_mma(ctx: NvidiaLowering, op: Op, *operands: Value) -> None:
    mma: TiledMma = op.attrs["mma"]
    (in_a, a_high, a_transposed), (in_b, b_high, b_transposed) = (_operand(ctx, op.operand(n), mma, n) for n in "ab")
    reads = tuple(ctx.buffers[tile] for tile in (op.a, op.b) if tile in ctx.buffers)
    attrs: dict[str, Any] = {"atom": mma.atom, "a_high": a_high, "b_high": b_high, "reads": reads}
    (_, n, depth), stored_depth, lane = mma.workgroup_tile, op.a.shape[1], issuer(ctx)
    scales = list(zip(op.operands[4:], _copy_scales(ctx, lane, op.operands[4:])))
    steps = [range(0, whole, step) for whole, step in zip(mma.workgroup_tile, mma.mma_shape)]
    for k, row, column in product(steps[2], *steps[:2]):
        accumulates = ctx.constant(True, int1) if k else ctx[op.operand("accumulates")]
        d, stored = ctx.add(ctx[op.c], _column(op.c, row * n + column)), k * stored_depth // depth
        factors = in_a(row * stored_depth + stored), in_b(stored * op.b.shape[1] + column)
        block = k // mma.atom.block if mma.atom.block else 0
        columns = [ctx.add(start, _scale_column(tile, at, block)) for (tile, start), at in zip(scales, (row, column))]
        descriptor = instruction_descriptor(mma.atom, a_transposed, b_transposed, block % WORD)
        ctx.emit("nv.tcgen05_mma", lane, *factors, d, accumulates, *columns, descriptor=descriptor, **attrs)
