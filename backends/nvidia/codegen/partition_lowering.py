"""Lane IR for rings between a producer and its consumers, which mbarriers guard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ....compiler.ir import Function, Op, Value
from ....compiler.ir.lanes import Buffer
from ....compiler.ir.planned import Ring
from ..matrix.atoms import NvidiaHardware, uses_wgmma
from .lowering import NvidiaLowering

MBARRIER_BYTES = 8
_ONE_WARP_COPY = 256  # elements
_NO_LOADS = ("permute", "ring.part", "ring.async_copy", "nv.tma_load")  # of the operations that take a slot's tile


def is_busy_copy(op: Op) -> bool:
    """Whether it is a copy by the producer's own threads that one warp could not keep up with."""
    if op.name != "ring.async_copy" or op.attrs.get("rare"):
        return False
    return not op.attrs["auxiliary"] or op.operands[0].type.numel > _ONE_WARP_COPY


def _place_in_ring(tile: Value) -> tuple[Ring, int] | None:
    """For a slot's tile, or a view of one: the ring, and which of its tiles this is."""
    while view := tile.made_by("ring.part", "permute"):
        tile = view.operands[0]
    slot = tile.made_by("ring.acquire", "ring.wait")
    return (slot.attrs["ring"], slot.results.index(tile)) if slot else None


def _places(ops: Iterable[Op]) -> set[tuple[Ring, int]]:
    return {place for op in ops for place in map(_place_in_ring, op.operands) if place}


class PartitionLowering(NvidiaLowering):
    """Each slot of a ring between partitions has two mbarriers. One lane of each producer warp arrives on *full*, which
    also waits for the copies' bytes; one lane of each consumer warp arrives on *empty*."""

    def __init__(self, function: Function, hardware: NvidiaHardware) -> None:
        super().__init__(function, hardware)
        self.mbarriers: dict[Ring, tuple[Buffer, Value]] = {}
        self.filling: dict[Buffer, Value] = {}  # the full barrier of the slot that each ring's producer holds
        self.partitions = next((op for op in function.body.ops if op.name == "partitions"), None)
        self.cluster = self.partitions.attrs["cluster"] if self.partitions else 1
        ops = list(function.body.walk())
        # The tensor cores see what threads have copied only after a proxy fence.
        copies = [
            op for op in ops if op.name == "ring.async_copy" and not (op.attrs.get("rare") or op.attrs.get("auxiliary"))
        ]
        self.fenced = {ring for ring, _ in _places(copies)}
        # And without one, TMA could refill a slot before the threads' own loads from it have their values.
        loaded = _places(op for op in ops if op.name not in _NO_LOADS and not uses_wgmma(op))
        self.loaded_from = {ring for ring, _ in loaded & _places(op for op in ops if op.name == "nv.tma_load")}

    def first_lane(self) -> Value:
        return self.eq(self.lane(), 0)

    def mbarrier(self, ring: Ring, slot: Value | int, empty: bool) -> Value:
        index = self.add(self.coerce(slot), ring.stages * empty)
        return self.add(self.mbarriers[ring][1], self.mul(index, MBARRIER_BYTES))

    def lower_ring_new(self, op: Op) -> Value:
        ring = op.attrs["ring"]
        if ring.between_partitions and self.partitions:
            buffer = Buffer(2 * ring.stages * MBARRIER_BYTES, sharing="none")
            self.mbarriers[ring] = buffer, self.op("shared.base", buffer=buffer)
            consumers, producers = self.partitions.attrs["subgroups"]
            for empty, count in ((True, consumers * self.cluster), (False, producers)):
                for slot in range(ring.stages):
                    self.emit(
                        "nv.mbarrier_init", self.eq(self.thread(), 0), self.mbarrier(ring, slot, empty), count=count
                    )
        return super().lower_ring_new(op)

    def lower_partitions(self, op: Op) -> None:
        self.emit("nv.proxy_fence")
        self.emit("barrier")
        if self.cluster > 1:
            self.emit("nv.cluster_barrier")
        super().lower_partitions(op)

    def _wait(self, ring: Ring, slot: Value, empty: bool, parity: Value) -> None:
        self.emit("nv.mbarrier_wait", self.mbarrier(ring, slot, empty), parity, reads=(self.mbarriers[ring][0],))

    def _arrive(self, address: Value) -> None:
        self.emit("nv.mbarrier_arrive", self.first_lane(), address)

    def lower_ring_acquire(self, op: Op, base: Value) -> Sequence[Value]:
        ring = op.attrs["ring"]
        if not ring.between_partitions:
            return super().lower_ring_acquire(op, base)
        slot, parity = self.advance(ring, "acquire")
        self._wait(ring, slot, True, self.xor(parity, 1))  # a new mbarrier counts the phase before its first as over
        if ring in self.loaded_from and self.cluster == 1:
            self.emit("nv.proxy_fence")
        self.filling[self.rings[ring].buffer] = self.mbarrier(ring, slot, empty=False)
        return self.slot_tiles(op, base, slot)

    def lower_ring_async_copy(self, op: Op, pointers: Value, masks: Value, other: Value, address: Value) -> None:
        tile = self.shared_tile(op.operands[3])
        if tile.buffer not in self.filling:
            super().lower_ring_async_copy(op, pointers, masks, other, address)
            return
        if not op.attrs.get("rare") and self.copy_asynchronously(op, pointers, masks, other):
            self.emit("nv.cp_async_arrive", self.constant(True, masks.dtype), self.filling[tile.buffer])
        else:
            self.write(tile, self.loaded(op, pointers, masks, other), op.operands[0].layout)
        if op.attrs.get("rare"):
            self.emit("nv.proxy_fence")  # here, so that the consumers need none in every iteration
        self.emit("subgroup_barrier")

    def lower_ring_commit(self, op: Op, base: Value) -> None:
        ring = op.attrs["ring"]
        if ring.between_partitions:
            self._arrive(self.filling[self.rings[ring].buffer])
        else:
            super().lower_ring_commit(op, base)

    def lower_ring_wait(self, op: Op, base: Value) -> Sequence[Value]:
        ring = op.attrs["ring"]
        if not ring.between_partitions:
            return super().lower_ring_wait(op, base)
        slot, parity = self.advance(ring, "wait")
        self._wait(ring, slot, False, parity)
        if ring in self.fenced:
            self.emit("nv.proxy_fence")
        return self.slot_tiles(op, base, slot)

    def lower_ring_release(self, op: Op, base: Value) -> None:
        ring = op.attrs["ring"]
        if ring in self.loaded_from and self.cluster > 1:  # the producer's own fence would not reach its partner
            self.emit("nv.proxy_fence")
        self.emit("subgroup_barrier")
        empty = self.mbarrier(ring, self.advance(ring, "release")[0], empty=True)
        if self.cluster == 1:
            self._arrive(empty)
            return
        lane = self.lane()
        self.emit("nv.mbarrier_arrive_at", self.lt(lane, self.cluster), empty, self.and_(lane, self.cluster - 1))
