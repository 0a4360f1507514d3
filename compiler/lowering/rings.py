"""Rings whose slots are filled and read by the same threads. A back end with asynchronous copies overrides
`lower_ring_async_copy` and `land`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..ir import Function, Op, Value
from ..ir.lanes import Buffer
from ..ir.planned import Ring
from ..layout.bits import axis_bits, log2
from ..layout.hardware import Hardware
from .dots import Dots


@dataclass
class RingState:
    buffer: Buffer
    starts: list[int]  # of each tile's slots, which lie together
    sizes: list[int]
    cursors: dict[str, Value]  # cells that count through the slots twice, so that they also tell the lap's parity
    at_commit: list[Callable[[], None]] = field(default_factory=list)


def slot_sizes(ring: Ring, alignment: int) -> list[int]:
    sizes = (layout.size * type.scalar.itemsize for type, layout in zip(ring.types, ring.layouts))
    return [-(-size // alignment) * alignment for size in sizes]


class Rings(Dots):
    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function, hardware)
        self.rings: dict[Ring, RingState] = {}

    def lower_ring_new(self, op: Op) -> Value:
        ring, alignment = op.attrs["ring"], self.hardware.tile_alignment
        sizes = slot_sizes(ring, alignment)
        *starts, total = itertools.accumulate((size * ring.stages for size in sizes), initial=0)
        cursors = {name: self.op("cell.new", self.constant(0)) for name in ("acquire", "wait", "release")}
        self.rings[ring] = state = RingState(Buffer(total, alignment, "none"), starts, sizes, cursors)
        return self.op("shared.base", buffer=state.buffer)

    def advance(self, ring: Ring, cursor: str) -> tuple[Value, Value]:
        """The slot that a cursor is at and the parity of its lap. The cursor moves on."""
        cell = self.rings[ring].cursors[cursor]
        count = self.op("cell.get", cell)
        if ring.stages.bit_count() == 1:
            self.emit("cell.set", cell, self.add(count, 1))
            return self.and_(count, ring.stages - 1), self.bit_of(count, log2(ring.stages))
        self.emit("cell.set", cell, self.select(self.eq(count, 2 * ring.stages - 1), 0, self.add(count, 1)))
        second_lap = self.le(ring.stages, count)
        return self.select(second_lap, self.sub(count, ring.stages), count), self.cast(second_lap, count.dtype)

    def slot_tiles(self, op: Op, base: Value, slot: Value) -> Sequence[Value]:
        state = self.rings[op.attrs["ring"]]
        self.buffers.update(dict.fromkeys(op.results, state.buffer))
        return [self.add(self.add(base, self.mul(slot, size)), start) for start, size in zip(state.starts, state.sizes)]

    def lower_ring_acquire(self, op: Op, base: Value) -> Sequence[Value]:
        return self.slot_tiles(op, base, self.advance(op.attrs["ring"], "acquire")[0])

    def ring_of(self, tile: Value) -> RingState:
        return next(state for state in self.rings.values() if state.buffer is self.buffers[tile])

    def lower_ring_async_copy(self, op: Op, pointers: Value, masks: Value, other: Value, address: Value) -> None:
        values, tile = self.loaded(op, pointers, masks, other), self.shared_tile(op.operands[3])
        write = partial(self.write, tile, values, op.operands[0].layout)
        if op.attrs.get("at_once"):
            write()
        else:
            self.ring_of(op.operands[3]).at_commit.append(write)

    def lower_ring_part(self, op: Op, address: Value, *starts: Value) -> Value:
        tile = self.shared_tile(op.operands[0])
        for axis, (start, size) in enumerate(zip(starts, op.result.shape)):
            tile = self.moved(tile, self.shr(start, log2(size)), axis_bits(tile.layout.shape, axis)[log2(size) :])
        self.buffers[op.result], self.parts[op.result] = tile.buffer, replace(tile, layout=op.result.layout)
        return address

    def lower_ring_commit(self, op: Op, base: Value) -> None:
        waiting = self.rings[op.attrs["ring"]].at_commit
        while waiting:
            waiting.pop(0)()

    def land(self, ring: Ring, pending: int) -> None:
        """Wait until this thread's copies, but for its last `pending` commits, are in shared memory."""

    def lower_ring_wait(self, op: Op, base: Value) -> Sequence[Value]:
        self.land(op.attrs["ring"], op.attrs["pending"])
        self.emit("barrier")
        return self.slot_tiles(op, base, self.advance(op.attrs["ring"], "wait")[0])

    def lower_ring_drain(self, op: Op, base: Value) -> None:
        self.land(op.attrs["ring"], 0)
        self.emit("barrier", writes=(self.rings[op.attrs["ring"]].buffer,))
