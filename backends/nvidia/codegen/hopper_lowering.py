"""Lane IR for TMA: loads into a ring's slots, and stores by way of a staging area."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.types import int32, int64, uint64
from ....compiler.layout.bits import axis_bits, coordinate, log2, powers_below, span
from ....compiler.layout.registers import Layout
from ....compiler.layout.shared import SharedLayout, swizzled
from ....compiler.lowering.shared import SharedTile
from ..copies.tensor_maps import ALIGNMENT, HIGH_BITS, LONGEST_SIDE, LOW_BITS, TensorMap
from ..matrix.atoms import NvidiaHardware
from ..matrix.descriptors import unswizzled
from ..targets import TILE_ALIGNMENT, WIDEST_SWIZZLE
from .partition_lowering import PartitionLowering

STAGING_SLOT = 16 * WIDEST_SWIZZLE  # a warp's rows of an accumulator, as wide as the widest swizzle


def _own_box(layout: Layout, axis: int, itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The index bits, along `axis` and across it, of the largest box that one warp holds and a staging slot takes."""

    def own(bits: tuple[int, ...], most: int) -> tuple[int, ...]:
        return bits[: next((n for n, bit in enumerate(bits) if bit in layout.subgroups), len(bits))][: log2(most)]

    along = own(axis_bits(layout.shape, axis), WIDEST_SWIZZLE // itemsize)
    return along, own(axis_bits(layout.shape, 1 - axis), STAGING_SLOT // itemsize >> len(along))


class HopperLowering(PartitionLowering):
    def __init__(self, function: Function, hardware: NvidiaHardware) -> None:
        super().__init__(function, hardware)
        self.maps: list[TensorMap] = []

    def lower_partitions(self, op: Op) -> None:
        # By a warp that has no mbarriers to set up.
        self.emit("nv.map_prefetch", self.eq(self.thread(), self.team.subgroup_size))
        super().lower_partitions(op)

    def _partner_wants(self, tile: Sequence[Value]) -> Value:
        """Whether the neighbouring lane, which stands for the other program of the cluster, has the same tile."""
        same = [
            self.eq(v, self.op("take", self.shuffled("shuffle_xor", v, mask=1), indices=0))
            for v in map(self.to_memory_type, tile)
            if v.constant is None
        ]
        return reduce(self.and_, same)

    def lower_nv_from_lane(self, op: Op, value: Value) -> Value:
        return self.op("take", self.shuffled("shuffle", value, self.constant(op.attrs["lane"])), indices=0)

    def _map(self, op: Op, itemsize: int, columns: int, rows: int) -> int:
        description = TensorMap(itemsize, columns, rows, columns * itemsize, op.attrs["pitch"])
        if description not in self.maps:
            self.maps.append(description)
        return self.maps.index(description)

    def _box(self, op: Op, number: int, tile: Sequence[Value], start: Sequence[Value | int]) -> Value:
        """The coordinates of the box at `start` (column, row) of a tile (origin, columns, rows, pitch)."""
        description, (origin, *counts, pitch) = self.maps[number], tile
        address, skips = self.bitcast(origin, int64), list[Value]()
        for count, first, size, step in zip(counts, start, description.box, (self.constant(1, int64), pitch)):
            whole = count.constant is not None and count.constant >= op.attrs["sizes"][len(skips)]
            skips.append(
                self.constant(0) if whole else self.sub(size, self.max(self.min(self.sub(count, first), size), 0))
            )
            moved = self.mul(self.cast(self.sub(self.coerce(first), skips[-1]), int64), step)
            address = self.add(address, self.mul(moved, description.itemsize))
        distance = self.bitcast(self.sub(address, self.op("nv.map_base")), uint64)
        low = self.and_(self.shr(distance, LOW_BITS), (1 << HIGH_BITS - LOW_BITS) - 1)
        return self.concatenate([*skips, self.cast(low, int32), self.cast(self.shr(distance, HIGH_BITS), int32)])

    def lower_nv_tma_load(self, op: Op, *operands: Value) -> None:
        tile, axis = self.shared_tile(op.operands[-1]), op.attrs["axis"]
        shape, itemsize, full = tile.layout.shape, tile.dtype.itemsize, self.filling[tile.buffer]
        along, down = axis_bits(shape, axis), axis_bits(shape, 1 - axis)
        swizzle = 1 << log2(tile.layout.offset(down[0]) * itemsize)
        columns, rows = swizzle // itemsize, min(shape[1 - axis] // self.cluster, LONGEST_SIDE)
        number, first = self._map(op, itemsize, columns, rows), self.eq(self.thread(), 0)
        self.emit("nv.mbarrier_expect", first, full, size=shape[0] * shape[1] * itemsize)
        shared = self._partner_wants(operands[:3]) if self.cluster > 1 else first
        for index in span(along[log2(columns) :] + down[log2(rows) :]):
            box = self._box(op, number, operands[:-1], [coordinate(shape, n, index) for n in (axis, 1 - axis)])
            address = self.add(tile.address, unswizzled(tile.layout.offset(index) * itemsize, swizzle))
            senders = {False: first}
            if self.cluster > 1:  # each program fetches half of a shared tile, for both
                rank = self.and_(self.op("program_id", axis=0), 1)
                own_half = self.eq(rank, int(bool(index & down[-1])))
                senders = {
                    False: self.and_(first, self.logical_not(shared)),
                    True: self.and_(first, self.and_(shared, own_half)),
                }
            for multicast, sender in senders.items():
                self.emit(
                    "nv.bulk_load", sender, address, full, box, map=number, multicast=multicast, writes=(tile.buffer,)
                )

    def lower_nv_staging_begin(self, op: Op) -> None:
        self.slots = op.attrs["slots"]
        self.staging = Buffer(self.team.subgroups * self.slots * STAGING_SLOT, TILE_ALIGNMENT, "none")
        self.staging_base = self.op("shared.base", buffer=self.staging)

    def lower_nv_staging_end(self, op: Op) -> None:
        self.emit("nv.bulk_wait", pending=0, complete=False, reads=(self.staging,))

    def lower_nv_tma_store(self, op: Op, values: Value, *where: Value) -> None:
        """Each warp stages and stores its own boxes, so that no warp waits for another."""
        layout, axis, dtype = op.operands[0].layout, op.attrs["axis"], op.operands[0].dtype
        shape, (along, down) = layout.shape, _own_box(layout, axis, dtype.itemsize)
        if dtype.itemsize << len(along) < ALIGNMENT or not {*along, *down, 0}.issuperset(layout.lanes):
            # A warp's rows are too short for TMA, or its lanes lie in several boxes.
            box = [*axis_bits(shape, axis)[: log2(WIDEST_SWIZZLE // dtype.itemsize)], *axis_bits(shape, 1 - axis)[:3]]
            rest = [bit for bit in reversed(powers_below(shape[0] * shape[1])) if bit not in box]
            given, layout = layout, self.team.layout(shape, box[-log2(self.team.subgroup_size) :], rest)
            values, (along, down) = self.converted(values, given, layout), _own_box(layout, axis, dtype.itemsize)
        box_layout = swizzled((1 << len(down), 1 << len(along)), dtype.itemsize, 1)
        offsets = dict(zip((*along, *down), box_layout.offsets))
        staged = SharedLayout(shape, tuple(offsets.get(1 << n, 0) for n in range(log2(shape[0] * shape[1]))))
        number, warp = self._map(op, dtype.itemsize, 1 << len(along), 1 << len(down)), self.op("subgroup_id")
        corner, sender = [self.constant(0)] * 2, self.first_lane()
        for position, bit in enumerate(layout.subgroups):
            is_set = self.bit_of(warp, position)
            corner = [
                self.add(at, self.mul(is_set, coordinate(shape, n, bit))) for at, n in zip(corner, (axis, 1 - axis))
            ]
            sender = sender if bit else self.and_(sender, self.eq(is_set, 0))
        # In a loop, an earlier store to the same place must have landed.
        self.emit("nv.bulk_wait", pending=0, complete=True)
        footprint = Footprint("write", self.ownership.roots[op.operands[1]])
        for count, index in enumerate(span(bit for bit in layout.registers if bit not in offsets)):
            if count >= self.slots:
                self.emit("nv.bulk_wait", pending=self.slots - 1, complete=False)
            self.emit("subgroup_barrier")
            address = self.add(
                self.staging_base, self.mul(self.add(self.mul(warp, self.slots), count % self.slots), STAGING_SLOT)
            )
            inside = [bit for bit in layout.registers if bit in offsets]
            self.write(SharedTile(self.staging, address, staged, dtype), values, layout, inside, index)
            self.emit("nv.proxy_fence")
            self.emit("subgroup_barrier")
            start = [self.add(at, coordinate(shape, n, index)) for at, n in zip(corner, (axis, 1 - axis))]
            attrs: dict[str, Any] = {"footprint": footprint} if count == 0 else {}
            self.emit(
                "nv.bulk_store",
                sender,
                address,
                self._box(op, number, where, start),
                map=number,
                reads=(self.staging,),
                **attrs,
            )
