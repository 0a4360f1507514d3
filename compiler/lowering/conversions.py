"""Moves a tile from one layout to another: by shuffles where a few will do, and otherwise through shared memory.

It assumes that threads which hold copies of an element hold the same bits, since any of them may be the one that is
read. `from_originals` makes that true of what only one thread can fetch, such as an atomic's result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from ..cost.tiles import shuffles_pay
from ..ir import Op, Value
from ..ir.rules import Rules
from ..ir.types import Type, int32, integer
from ..layout.bits import axis_bits, log2, powers_below, span, stride
from ..layout.registers import Layout
from ..layout.shared import WIDEST_ACCESS, Copy, SharedLayout, conflict_free, in_order
from .shared import (
    SharedTile,
    allocate_tile,
    choose_copy,
    from_memory_type,
    in_memory,
    read_shared,
    shared_addresses,
    to_memory_type,
    write_shared,
)

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()

_LARGEST_SCRATCH = 16384  # bytes; a larger tile crosses in several rounds
# Without "whole-tiles", so does one for which rounds cost extra reads. Code grows with their number.
_LARGEST_PART, _MOST_PARTS = 32768, 8


def _part_bits(ctx: Lowering, elements: int, dtype: Type, candidates: Sequence[int]) -> list[int]:
    """The highest of `candidates`, which cut a tile into parts that pass through shared memory one after another."""
    parts = min(elements * in_memory(dtype).itemsize // _LARGEST_PART, _MOST_PARTS)
    return [] if parts < 2 or ctx.function.allows("whole-tiles") else list(candidates[-log2(parts) :])


def shuffled(ctx: Lowering, name: str, values: Value, *operands: Value, **attrs: int) -> Value:
    """The usual `Lowering.shuffled`: registers cross as 32-bit words."""
    stored, count = to_memory_type(ctx, values), values.type.numel
    padded = ctx.take(stored, (n % count for n in range(max(count, 32 // stored.dtype.bits))))
    words = ctx.op(name, ctx.op("repack", padded, to=int32), *operands, **attrs)
    return from_memory_type(ctx, ctx.take(ctx.op("repack", words, to=stored.dtype), range(count)), values.dtype)


def _is_private(source: Layout, target: Layout) -> bool:
    return source.subgroups == target.subgroups and 0 not in source.subgroups


def converted(ctx: Lowering, values: Value, source: Layout, target: Layout, fragment: Sequence[int] = ()) -> Value:
    """`fragment` are the bits of the elements that their user wants in consecutive registers."""
    if all(was in (0, now) for was, now in zip(source.subgroups, target.subgroups)):
        if not set(source.subgroups) & set(target.lanes) - {0}:
            choices = [n for n, bit in enumerate(target.threads) if bit in source.registers]
            words = math.ceil(target.count * in_memory(values.dtype).bits / 32)
            stays = all(was in (0, now) for was, now in zip(source.lanes, target.lanes))
            is_cheap = shuffles_pay(words, 1 << len(choices), _is_private(source, target), ctx.hardware.chip)
            if stays or is_cheap and ctx.function.allows("shuffle-conversions"):
                return _by_shuffles(ctx, values, source, target, choices, stays)
    return _through_shared(ctx, values, source, target, fragment)


def _by_shuffles(
    ctx: Lowering, values: Value, source: Layout, target: Layout, choices: list[int], stays: bool
) -> Value:
    """`choices` are the bits of this thread's number that decide which of the source's registers it wants."""
    lane_of = {bit: 1 << position for position, bit in enumerate(source.lanes) if bit}
    own_lane = ctx.thread_image([lane_of.get(bit, 0) for bit in target.threads])
    from_lanes = [bit for bit in target.registers if bit in lane_of]
    from_registers = span(bit for bit in target.registers if bit not in lane_of)

    def candidate(start: int) -> Value:
        wanted = ctx.take(values, source.find(start ^ index for index in from_registers))
        if stays:
            return wanted
        lanes = span(lane_of[bit] for bit in from_lanes)
        return ctx.concatenate([ctx.shuffled("shuffle", wanted, ctx.xor(own_lane, lane)) for lane in lanes])

    candidates = [candidate(start) for start in span(target.threads[position] for position in choices)]
    for position in choices:
        pairs = zip(candidates[::2], candidates[1::2])
        candidates = [ctx.select(ctx.has_bit(position), high, low) for low, high in pairs]
    indices = [lane ^ index for lane in span(from_lanes) for index in from_registers]
    return ctx.in_index_order(candidates[0], indices)


def _scratch_layout(
    ctx: Lowering, source: Layout, target: Layout, dtype: Type, fragment: Sequence[int], order: Sequence[int]
) -> tuple[SharedLayout, list[int]]:
    """The layout that takes the fewest instructions to write and read, and the bits left to separate rounds. The
    target's registers are read in `order`."""
    shape, itemsize, bank_row = source.shape, in_memory(dtype).itemsize, ctx.hardware.bank_row
    longest, common = log2(WIDEST_ACCESS // itemsize), [bit for bit in source.registers if bit in target.registers]
    vectors = [tuple(common[:longest]), *(axis_bits(shape, axis)[:longest] for axis in range(len(shape)))]
    if fragment and 0 not in target.lanes[:longest]:  # a row of a matrix copy is spread over the first lanes
        vectors.append(target.lanes[:longest])

    def copies(vector: tuple[int, ...], rounds: list[int]) -> list[Copy]:
        sides = ((True, source, source.registers), (False, target, order))
        return [
            choose_copy(ctx, store, side, vector, dtype, [bit for bit in bits if bit not in rounds])
            for store, side, bits in sides
        ]

    def instructions(copy: Copy, side: Layout, vector: tuple[int, ...]) -> int:
        # A copy that moves less than the vector leaves gaps between its lanes, which conflict, unless lanes fill them.
        together = copy.addresses[: log2(bank_row // itemsize) - len(copy.atom.row)] if fragment else ()
        gaps = [bit for bit in vector[len(copy.atom.row) :] if bit not in together]
        return (side.count >> len(copy.registers)) * (1 + len(gaps))

    def cost(vector: tuple[int, ...]) -> float:
        write, read = copies(vector, [])
        is_moved = any(arrives != wanted for arrives, wanted in zip(read.registers, fragment))
        return instructions(write, source, vector) + instructions(read, target, vector) + is_moved * target.count

    vector = min(vectors, key=cost)
    excess = max(0, log2(math.prod(shape) * itemsize) - log2(_LARGEST_SCRATCH))
    if not ctx.function.allows("whole-tiles"):  # rounds come before vectors
        vector = tuple(takewhile(lambda bit: bit not in common[::-1][:excess], vector))
    rounds = [bit for bit in reversed(common) if bit not in vector][:excess]
    kept = [bit for bit in powers_below(math.prod(shape)) if bit not in rounds]
    return conflict_free(shape, kept, vector, copies(vector, rounds), bank_row), rounds


def _through_shared(ctx: Lowering, values: Value, source: Layout, target: Layout, fragment: Sequence[int]) -> Value:
    elements = math.prod(source.shape) >> len(set(source.registers) & set(target.registers))
    if bits := _part_bits(ctx, elements, values.dtype, [bit for bit in source.registers if bit in target.threads]):
        # Each thread reads its place in every part, and keeps the one that is its own.
        wider = target.renamed(target.shape, lambda bit: 0 if bit in bits else bit)
        return converted(ctx, _in_rounds(ctx, values, source, wider), wider, target)
    return _in_rounds(ctx, values, source, target, fragment)


def _in_rounds(ctx: Lowering, values: Value, source: Layout, target: Layout, fragment: Sequence[int] = ()) -> Value:
    order = list(dict.fromkeys([*fragment, *target.registers]))
    layout, rounds = _scratch_layout(ctx, source, target, values.dtype, fragment, order)
    tile = allocate_tile(ctx, layout, values.dtype, "subgroup" if _is_private(source, target) else "program")
    written, read = ([bit for bit in bits if bit not in rounds] for bits in (source.registers, order))
    parts = []
    for start in span(rounds):
        write_shared(ctx, tile, values, source, written, start)
        parts.append(read_shared(ctx, tile, target, read, start))
    indices = span([*sorted(read), *rounds])
    return ctx.in_index_order(parts, indices)


def from_originals(ctx: Lowering, values: Value, layout: Layout) -> Value:
    """Hands the values of each original (see `is_original`) to the threads that should hold copies of them."""
    if not layout.copies:
        return values
    tile = allocate_tile(ctx, in_order(layout.shape, powers_below(math.prod(layout.shape))), values.dtype)
    addresses, offsets = shared_addresses(ctx, tile, layout.threads, layout.register_of)
    stored, original = to_memory_type(ctx, values), ctx.is_original(layout)
    ctx.emit("shared.store", addresses, stored, original, offsets=offsets, writes=(tile.buffer,))
    return read_shared(ctx, tile, layout)


def exchanged(ctx: Lowering, values: Value, layout: Layout, mask: int) -> Value:
    """The tile whose element i is this one's element i ^ mask."""
    values = ctx.take(values, layout.find(index ^ mask for index in layout.register_of))
    lanes = sum(1 << position for position, bit in enumerate(layout.lanes) if bit & mask)
    values = ctx.shuffled("shuffle_xor", values, mask=lanes) if lanes else values
    if far := mask & sum(layout.subgroups):
        vector = layout.registers[: log2(WIDEST_ACCESS // in_memory(values.dtype).itemsize)]
        parts = _part_bits(ctx, math.prod(layout.shape), values.dtype, layout.registers[len(vector) :])
        within = [bit for bit in layout.registers if bit not in parts]
        order = dict.fromkeys(bit for bit in (*vector, *layout.threads, *within) if bit)
        tile, read = allocate_tile(ctx, in_order(layout.shape, list(order)), values.dtype), []
        for start in span(parts):
            write_shared(ctx, tile, values, layout, within, start)
            read.append(read_shared(ctx, tile, layout, within, start ^ far))
        values = ctx.concatenate(read)
    return values


def _fragment_wanted(ctx: Lowering, tile: Value) -> list[int]:
    """For a dot's operand of whole words. Narrower elements are packed anyway, into whichever register."""
    for dot in (op for op in ctx.users[tile] if op.name == "dot" and op.attrs["mma"] and tile.dtype.itemsize == 4):
        for name in (name for name in "ab" if dot.operand(name) is tile):
            return [bit for bit in dot.attrs["mma"].fragment_bits(name) if bit]
    return []


@RULES.on("convert")
def lower_convert(ctx: Lowering, op: Op, values: Value) -> Value:
    (old,), target = op.operands, op.result.layout
    if isinstance(old.layout, SharedLayout):
        return read_shared(ctx, ctx.shared_tile(old), target)
    if not isinstance(target, SharedLayout):
        return converted(ctx, values, old.layout, target, _fragment_wanted(ctx, op.result))
    tile = allocate_tile(ctx, target, old.dtype)
    write_shared(ctx, tile, values, old.layout)
    ctx.buffers[op.result] = tile.buffer
    return tile.address


@RULES.on("butterfly")
def lower_butterfly(ctx: Lowering, op: Op, values: Value) -> Value:
    return exchanged(ctx, values, op.result.layout, op.attrs["mask"] * stride(op.result.shape, op.attrs["axis"]))


def _gathered_from(ctx: Lowering, op: Op, address: Value, index: Value) -> Value:
    """For each register, the address of its element in a source that starts at `address`, in row-major order."""
    shape, axis, itemsize = op.source.shape, op.attrs["axis"], in_memory(op.source.dtype).itemsize
    for other in range(len(shape)):
        along = ctx.and_(index, shape[axis] - 1) if other == axis else ctx.coordinates(op.result.layout, other)
        address = ctx.add(address, ctx.mul(along, stride(shape, other) * itemsize))
    return address


def _read_each(ctx: Lowering, tile: SharedTile, addresses: Value) -> Value:
    offsets, type = (0,) * addresses.type.numel, in_memory(tile.dtype).with_shape(addresses.shape)
    loaded = ctx.op("shared.load", addresses, offsets=offsets, type=type, reads=(tile.buffer,))
    return from_memory_type(ctx, loaded, tile.dtype)


@RULES.on("gather")
def lower_gather(ctx: Lowering, op: Op, source: Value, index: Value) -> Value:
    layout, dtype, elements = op.source.layout, op.source.dtype, op.source.type.numel
    if isinstance(layout, SharedLayout):
        return _read_each(ctx, ctx.shared_tile(op.source), _gathered_from(ctx, op, source, index))
    # In registers it is coalesced, so each thread has a share of every part.
    parts = _part_bits(ctx, elements, dtype, layout.registers)
    tile = allocate_tile(ctx, in_order(layout.shape, powers_below(elements >> len(parts))), dtype)
    places, size = _gathered_from(ctx, op, ctx.constant(0), index), tile.buffer.size
    addresses, found = ctx.add(tile.address, ctx.and_(places, size - 1)), ctx.constant(0, ctx.lane_type(op.result))
    for number, start in enumerate(span(parts)):
        write_shared(ctx, tile, source, layout, [bit for bit in layout.registers if bit not in parts], start)
        found = ctx.select(ctx.eq(ctx.shr(places, log2(size)), number), _read_each(ctx, tile, addresses), found)
    return found


@RULES.on("histogram")
def lower_histogram(ctx: Lowering, op: Op, values: Value) -> Value:
    bins, layout = op.attrs["bins"], op.result.layout
    tile = allocate_tile(ctx, in_order((bins,), powers_below(bins)), int32)
    write_shared(ctx, tile, ctx.constant(0, ctx.lane_type(op.result)), layout)
    ctx.emit("barrier")
    counted = ctx.lt(ctx.bitcast(values, integer(32, signed=False)), bins)
    counted = ctx.and_(counted, ctx.is_original(ctx.layout_of(op.source)))
    addresses = ctx.add(tile.address, ctx.mul(ctx.take(ctx.select(counted, values, 0), range(values.type.numel)), 4))
    ones, masks = ctx.constant(1, addresses.type), ctx.take(counted, range(values.type.numel))
    ctx.emit("shared.add", addresses, ones, masks, writes=(tile.buffer,))
    return read_shared(ctx, tile, layout)
