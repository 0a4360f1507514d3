"""Moves tiles between registers and shared memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ..ir import Function, Op, Value
from ..ir.lanes import Buffer
from ..ir.types import Type, int1, int8, int64
from ..layout.bits import span
from ..layout.hardware import Hardware
from ..layout.registers import Layout
from ..layout.shared import Copy, SharedLayout, best_copy
from .registers import Registers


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


class SharedMemory(Registers):
    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function, hardware)
        self.buffers: dict[Value, Buffer] = {}  # of the old values that are in shared memory
        self.parts: dict[Value, SharedTile] = {}  # those of them that are part of a larger tile

    def shared_tile(self, old: Value) -> SharedTile:
        return self.parts.get(old) or SharedTile(self.buffers[old], self[old], old.layout, old.dtype)

    def moved(self, tile: SharedTile, number: Value, bits: Sequence[int]) -> SharedTile:
        """The part of a tile in which these bits of the index are those of a number that is known at run time."""
        shift, shift_bits = tile.shift or self.constant(0), tile.shift_bits
        for position, bit in enumerate(bits):
            offset = tile.layout.offset(bit) * in_memory(tile.dtype).itemsize
            shift, shift_bits = self.xor(shift, self.mul(self.bit_of(number, position), offset)), shift_bits | offset
        return replace(tile, shift=shift, shift_bits=shift_bits)

    def allocate(self, layout: SharedLayout, dtype: Type, sharing: str = "program") -> SharedTile:
        size = layout.size * in_memory(dtype).itemsize
        # Two buffers never share a 4-byte word, which is the unit in which the simulator looks for races.
        buffer = Buffer(size, max(4, min(size, self.hardware.tile_alignment)), sharing)
        return SharedTile(buffer, self.op("shared.base", buffer=buffer), layout, dtype)

    def to_memory_type(self, values: Value) -> Value:
        return (self.bitcast if values.dtype.is_ptr() else self.cast)(values, in_memory(values.dtype))

    def from_memory_type(self, values: Value, dtype: Type) -> Value:
        return (self.bitcast if dtype.is_ptr() else self.cast)(values, dtype)

    def shared_addresses(
        self, tile: SharedTile, threads: Sequence[int], indices: Iterable[int]
    ) -> tuple[Value, tuple[int, ...]]:
        """The addresses of the elements `index ^ own`, where `threads` gives the bases of this thread's `own`.

        They come as registers and constant offsets: only the bits that a thread's number also touches need a
        register each.
        """
        itemsize = in_memory(tile.dtype).itemsize
        bases = [tile.layout.offset(bit) * itemsize for bit in threads]
        own, touched = self.thread_image(bases), reduce(operator.or_, bases, 0)
        if tile.shift:
            own, touched = self.xor(own, tile.shift), touched | tile.shift_bits
        offsets = [tile.layout.offset(index) * itemsize for index in indices]
        addresses = self.add(tile.address, self.xor(own, self.literal(offset & touched for offset in offsets)))
        return addresses, tuple(offset & ~touched for offset in offsets)

    def choose_copy(
        self, store: bool, layout: Layout, adjacent: Sequence[int], dtype: Type, bits: Sequence[int]
    ) -> Copy:
        op = "shared.store" if store else "shared.load"
        atoms = self.hardware.shared_stores if store else self.hardware.shared_loads
        return best_copy(op, layout, adjacent, in_memory(dtype).itemsize, atoms, bits)

    def _plan_copy(
        self, store: bool, tile: SharedTile, layout: Layout, bits: Sequence[int]
    ) -> tuple[Copy, list[int], list[int]]:
        """The instruction; the index at which each use of it starts; and the index of every element, in its order."""
        copy = self.choose_copy(store, layout, tile.layout.adjacent(), tile.dtype, bits)
        others = [bit for bit in bits if bit not in copy.registers]
        return copy, span(others), span([*copy.registers, *others])

    def write(
        self, tile: SharedTile, values: Value, layout: Layout, bits: Sequence[int] | None = None, start: int = 0
    ) -> None:
        """Store the registers whose index is `start` plus any of `bits` (by default, all registers)."""
        copy, starts, indices = self._plan_copy(True, tile, layout, layout.registers if bits is None else bits)
        addresses, offsets = self.shared_addresses(tile, copy.addresses + layout.subgroups, (start ^ n for n in starts))
        ordered = self.take(self.to_memory_type(values), layout.find(start ^ index for index in indices))
        attrs: dict[str, Any] = {"offsets": offsets, "writes": (tile.buffer,), **dict(copy.atom.attrs)}
        self.emit(copy.atom.op, addresses, ordered, self.constant(True, int1), **attrs)

    def read(self, tile: SharedTile, layout: Layout, bits: Sequence[int] | None = None, start: int = 0) -> Value:
        """Load the elements whose index is `start` plus any of `bits`, in ascending order. Bits that come first in
        `bits` share an instruction where there is a choice."""
        copy, starts, indices = self._plan_copy(False, tile, layout, layout.registers if bits is None else bits)
        threads = copy.addresses + layout.subgroups
        addresses, offsets = self.shared_addresses(tile, threads, (start ^ n for n in starts))
        type = in_memory(tile.dtype).with_shape((len(indices),))
        loaded = self.op(
            copy.atom.op, addresses, offsets=offsets, type=type, reads=(tile.buffer,), **dict(copy.atom.attrs)
        )
        return self.from_memory_type(self.in_index_order(loaded, indices), tile.dtype)

    def lower_permute(self, op: Op, value: Value) -> Value:
        if op.operands[0] not in self.buffers:
            return super().lower_permute(op, value)
        self.buffers[op.result] = self.buffers[op.operands[0]]
        return value
