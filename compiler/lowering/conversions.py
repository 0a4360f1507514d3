"""Moves a tile from one layout to another: by shuffles where a few will do, and otherwise through shared memory."""

from __future__ import annotations

import math

from ..ir import Op, Value
from ..ir.types import Type, int32, integer
from ..layout.bits import axis_bits, log2, powers_below, span, stride
from ..layout.registers import Layout
from ..layout.shared import WIDEST_ACCESS, Copy, SharedLayout, conflict_free, in_order
from .shared import SharedMemory, in_memory

_MOST_SHUFFLES = 16  # beyond these, shared memory is quicker
_LARGEST_SCRATCH = 16384  # bytes; a larger tile crosses in several rounds


class Conversions(SharedMemory):
    def shuffled(self, name: str, values: Value, *operands: Value, **attrs: int) -> Value:
        """A shuffle of registers of any type."""
        stored, count = self.to_memory_type(values), values.type.numel
        padded = self.take(stored, (n % count for n in range(max(count, 32 // stored.dtype.bits))))
        words = self.op(name, self.op("repack", padded, to=int32), *operands, **attrs)
        return self.from_memory_type(self.take(self.op("repack", words, to=stored.dtype), range(count)), values.dtype)

    def converted(self, values: Value, source: Layout, target: Layout) -> Value:
        if all(was in (0, now) for was, now in zip(source.subgroups, target.subgroups)):
            if not set(source.subgroups) & set(target.lanes) - {0}:
                choices = [n for n, bit in enumerate(target.threads) if bit in source.registers]
                words = math.ceil(target.count * in_memory(values.dtype).bits / 32)
                stays = all(was in (0, now) for was, now in zip(source.lanes, target.lanes))
                is_cheap = not choices or words << len(choices) <= _MOST_SHUFFLES
                if stays or is_cheap and self.function.allows("shuffle-conversions"):
                    return self._by_shuffles(values, source, target, choices, stays)
        return self._through_shared(values, source, target)

    def _by_shuffles(self, values: Value, source: Layout, target: Layout, choices: list[int], stays: bool) -> Value:
        """`choices` are the bits of this thread's number that decide which of the source's registers it wants."""
        lane_of = {bit: 1 << position for position, bit in enumerate(source.lanes) if bit}
        own_lane = self.thread_image([lane_of.get(bit, 0) for bit in target.threads])
        from_lanes = [bit for bit in target.registers if bit in lane_of]
        from_registers = span(bit for bit in target.registers if bit not in lane_of)

        def candidate(start: int) -> Value:
            wanted = self.take(values, source.find(start ^ index for index in from_registers))
            if stays:
                return wanted
            lanes = span(lane_of[bit] for bit in from_lanes)
            return self.concatenate([self.shuffled("shuffle", wanted, self.xor(own_lane, lane)) for lane in lanes])

        candidates = [candidate(start) for start in span(target.threads[position] for position in choices)]
        for position in choices:
            pairs = zip(candidates[::2], candidates[1::2])
            candidates = [self.select(self.has_bit(position), high, low) for low, high in pairs]
        indices = [lane ^ index for lane in span(from_lanes) for index in from_registers]
        return self.in_index_order(candidates[0], indices)

    def _scratch_layout(self, source: Layout, target: Layout, dtype: Type) -> tuple[SharedLayout, list[int]]:
        """The layout that takes the fewest instructions to write and read, and the bits left to separate rounds."""
        shape, itemsize = source.shape, in_memory(dtype).itemsize
        longest, common = log2(WIDEST_ACCESS // itemsize), [bit for bit in source.registers if bit in target.registers]
        vectors = [tuple(common[:longest]), *(axis_bits(shape, axis)[:longest] for axis in range(len(shape)))]

        def copies(vector: tuple[int, ...], rounds: list[int]) -> list[Copy]:
            sides = ((True, source), (False, target))
            return [
                self.choose_copy(s, side, vector, dtype, [b for b in side.registers if b not in rounds])
                for s, side in sides
            ]

        def cost(vector: tuple[int, ...]) -> float:
            # A copy that moves less than the vector leaves gaps between its lanes, which conflict.
            pairs = zip(copies(vector, []), (source, target))
            return sum((side.count >> len(c.registers)) * (1 + len(vector) - len(c.atom.row)) for c, side in pairs)

        vector = min(vectors, key=cost)
        excess = max(0, log2(math.prod(shape) * itemsize) - log2(_LARGEST_SCRATCH))
        rounds = [bit for bit in reversed(common) if bit not in vector][:excess]
        kept = [bit for bit in powers_below(math.prod(shape)) if bit not in rounds]
        return conflict_free(shape, kept, vector, copies(vector, rounds), self.hardware.bank_row), rounds

    def _through_shared(self, values: Value, source: Layout, target: Layout) -> Value:
        layout, rounds = self._scratch_layout(source, target, values.dtype)
        private = source.subgroups == target.subgroups and 0 not in source.subgroups
        tile = self.allocate(layout, values.dtype, "subgroup" if private else "program")
        written, read = ([bit for bit in side.registers if bit not in rounds] for side in (source, target))
        parts = []
        for start in span(rounds):
            self.write(tile, values, source, written, start)
            parts.append(self.read(tile, target, read, start))
        indices = span([*read, *rounds])
        return self.in_index_order(parts, indices)

    def from_originals(self, values: Value, layout: Layout) -> Value:
        """Hands the values of each original (see `is_original`) to the threads that should hold copies of them."""
        if not layout.copies:
            return values
        tile = self.allocate(in_order(layout.shape, powers_below(math.prod(layout.shape))), values.dtype)
        addresses, offsets = self.shared_addresses(tile, layout.threads, layout.register_of)
        stored, original = self.to_memory_type(values), self.is_original(layout)
        self.emit("shared.store", addresses, stored, original, offsets=offsets, writes=(tile.buffer,))
        return self.read(tile, layout)

    def exchanged(self, values: Value, layout: Layout, mask: int) -> Value:
        """The tile whose element i is this one's element i ^ mask."""
        values = self.take(values, layout.find(index ^ mask for index in layout.register_of))
        lanes = sum(1 << position for position, bit in enumerate(layout.lanes) if bit & mask)
        values = self.shuffled("shuffle_xor", values, mask=lanes) if lanes else values
        if far := mask & sum(layout.subgroups):
            vector = layout.registers[: log2(WIDEST_ACCESS // in_memory(values.dtype).itemsize)]
            order = dict.fromkeys(bit for bit in (*vector, *layout.threads, *layout.registers) if bit)
            tile = self.allocate(in_order(layout.shape, list(order)), values.dtype)
            self.write(tile, values, layout)
            values = self.read(tile, layout, start=far)
        return values

    def lower_convert(self, op: Op, values: Value) -> Value:
        (old,), target = op.operands, op.result.layout
        if isinstance(old.layout, SharedLayout):
            return self.read(self.shared_tile(old), target)
        if not isinstance(target, SharedLayout):
            return self.converted(values, old.layout, target)
        tile = self.allocate(target, old.dtype)
        self.write(tile, values, old.layout)
        self.buffers[op.result] = tile.buffer
        return tile.address

    def lower_butterfly(self, op: Op, values: Value) -> Value:
        return self.exchanged(values, op.result.layout, op.attrs["mask"] * stride(op.result.shape, op.attrs["axis"]))

    def lower_gather(self, op: Op, address: Value, index: Value) -> Value:
        source, layout, axis = self.shared_tile(op.operands[0]), op.result.layout, op.attrs["axis"]
        shape, type = source.layout.shape, in_memory(source.dtype)
        for other in range(len(shape)):
            along = self.and_(index, shape[axis] - 1) if other == axis else self.coordinates(layout, other)
            address = self.add(address, self.mul(along, stride(shape, other) * type.itemsize))
        offsets, reads = (0,) * layout.count, (source.buffer,)
        loaded = self.op("shared.load", address, offsets=offsets, type=type.with_shape(address.shape), reads=reads)
        return self.from_memory_type(loaded, source.dtype)

    def lower_histogram(self, op: Op, values: Value) -> Value:
        bins, layout = op.attrs["bins"], op.result.layout
        tile = self.allocate(in_order((bins,), powers_below(bins)), int32)
        self.write(tile, self.constant(0, self.lane_type(op.result)), layout)
        self.emit("barrier")
        counted = self.lt(self.bitcast(values, integer(32, signed=False)), bins)
        counted = self.and_(counted, self.is_original(self.layout_of(op.operands[0])))
        addresses = self.add(
            tile.address, self.mul(self.take(self.select(counted, values, 0), range(values.type.numel)), 4)
        )
        ones, masks = self.constant(1, addresses.type), self.take(counted, range(values.type.numel))
        self.emit("shared.add", addresses, ones, masks, writes=(tile.buffer,))
        return self.read(tile, layout)
