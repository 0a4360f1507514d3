"""Moves tiles between registers and shared memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from ..ir import Value
from ..ir.lanes import Buffer
from ..ir.types import Type, int1, int8, int64
from ..layout.bits import span
from ..layout.registers import Layout
from ..layout.shared import Copy, SharedLayout, best_copy

if TYPE_CHECKING:
    from .context import Lowering


@dataclass(frozen=True)
class SharedTile:
    buffer: Buffer
    address: Value
    layout: SharedLayout
    dtype: Type
    shift: Value | None = None  # for a part of a tile: a byte offset to XOR into each element's
    shift_bits: int = 0  # those that the shift may have


def in_memory(dtype: Type) -> Type:
    return int8 if dtype is int1 else int64 if dtype.is_ptr() else dtype


def part_at(ctx: Lowering, tile: SharedTile, number: Value, bits: Sequence[int]) -> SharedTile:
    """The part of a tile in which these bits of the index are those of a number that is known at run time."""
    shift, shift_bits = tile.shift or ctx.constant(0), tile.shift_bits
    for position, bit in enumerate(bits):
        offset = tile.layout.offset(bit) * in_memory(tile.dtype).itemsize
        shift, shift_bits = ctx.xor(shift, ctx.mul(ctx.bit_of(number, position), offset)), shift_bits | offset
    return replace(tile, shift=shift, shift_bits=shift_bits)


def allocate_tile(ctx: Lowering, layout: SharedLayout, dtype: Type, sharing: str = "program") -> SharedTile:
    size = layout.size * in_memory(dtype).itemsize
    # Two buffers never share a 4-byte word, which is the unit in which the simulator looks for races.
    buffer = Buffer(size, max(4, min(size, ctx.hardware.tile_alignment)), sharing)
    return SharedTile(buffer, ctx.op("shared.base", buffer=buffer), layout, dtype)


def to_memory_type(ctx: Lowering, values: Value) -> Value:
    return (ctx.bitcast if values.dtype.is_ptr() else ctx.cast)(values, in_memory(values.dtype))


def from_memory_type(ctx: Lowering, values: Value, dtype: Type) -> Value:
    return (ctx.bitcast if dtype.is_ptr() else ctx.cast)(values, dtype)


def shared_addresses(
    ctx: Lowering, tile: SharedTile, threads: Sequence[int], indices: Iterable[int]
) -> tuple[Value, tuple[int, ...]]:
    """The addresses of the elements `index ^ own`, where `threads` gives the bases of this thread's `own`.

    They come as registers and constant offsets: only the bits that a thread's number also touches need a
    register each.
    """
    itemsize = in_memory(tile.dtype).itemsize
    bases = [tile.layout.offset(bit) * itemsize for bit in threads]
    own, touched = ctx.thread_image(bases), reduce(operator.or_, bases, 0)
    if tile.shift:
        own, touched = ctx.xor(own, tile.shift), touched | tile.shift_bits
    offsets = [tile.layout.offset(index) * itemsize for index in indices]
    addresses = ctx.add(tile.address, ctx.xor(own, ctx.literal(offset & touched for offset in offsets)))
    return addresses, tuple(offset & ~touched for offset in offsets)


def choose_copy(
    ctx: Lowering, store: bool, layout: Layout, adjacent: Sequence[int], dtype: Type, bits: Sequence[int]
) -> Copy:
    op = "shared.store" if store else "shared.load"
    atoms = ctx.hardware.shared_stores if store else ctx.hardware.shared_loads
    return best_copy(op, layout, adjacent, in_memory(dtype).itemsize, atoms, bits)


def _plan_copy(
    ctx: Lowering, store: bool, tile: SharedTile, layout: Layout, bits: Sequence[int]
) -> tuple[Copy, list[int], list[int]]:
    """The instruction; the index at which each use of it starts; and the index of every element, in its order."""
    copy = choose_copy(ctx, store, layout, tile.layout.adjacent(), tile.dtype, bits)
    others = [bit for bit in bits if bit not in copy.registers]
    return copy, span(others), span([*copy.registers, *others])


def write_shared(
    ctx: Lowering, tile: SharedTile, values: Value, layout: Layout, bits: Sequence[int] | None = None, start: int = 0
) -> None:
    """Store the registers whose index is `start` plus any of `bits` (by default, all registers)."""
    copy, starts, indices = _plan_copy(ctx, True, tile, layout, layout.registers if bits is None else bits)
    addresses, offsets = shared_addresses(ctx, tile, copy.addresses + layout.subgroups, (start ^ n for n in starts))
    ordered = ctx.take(to_memory_type(ctx, values), layout.find(start ^ index for index in indices))
    attrs: dict[str, Any] = {"offsets": offsets, "writes": (tile.buffer,), **dict(copy.atom.attrs)}
    ctx.emit(copy.atom.op, addresses, ordered, ctx.constant(True, int1), **attrs)


def read_shared(
    ctx: Lowering, tile: SharedTile, layout: Layout, bits: Sequence[int] | None = None, start: int = 0
) -> Value:
    """Load the elements whose index is `start` plus any of `bits`, in ascending order. Bits that come first in
    `bits` share an instruction where there is a choice."""
    copy, starts, indices = _plan_copy(ctx, False, tile, layout, layout.registers if bits is None else bits)
    threads = copy.addresses + layout.subgroups
    addresses, offsets = shared_addresses(ctx, tile, threads, (start ^ n for n in starts))
    type = in_memory(tile.dtype).with_shape((len(indices),))
    loaded = ctx.op(copy.atom.op, addresses, offsets=offsets, type=type, reads=(tile.buffer,), **dict(copy.atom.attrs))
    return from_memory_type(ctx, ctx.in_index_order(loaded, indices), tile.dtype)
