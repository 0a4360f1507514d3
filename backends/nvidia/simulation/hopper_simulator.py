"""Hopper's mbarriers, named barriers and TMA, written from the PTX ISA manual."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ....compiler.evaluate.evaluator import Grid
from ....compiler.evaluate.memory import Memory
from ....compiler.evaluate.scheduler import Thread, Wait
from ....compiler.evaluate.shared_memory import Clock, SharedMemory
from ....compiler.evaluate.simulator import LaneProgram, Machine
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir.numbers import Array, storage
from ....compiler.ir.types import integer
from ...interface import Simulation
from ..copies.tensor_maps import TensorMap, pitch_source
from ..targets import WARPGROUP
from .simulator import SHARED_WINDOW, MatrixSimulator, Queue, swizzled_address

_MAP_BASE = 0x7F12_3456_7800  # any address will do
_MULTIPROCESSORS = 2  # so few that small tests too make a persistent grid loop


@dataclass
class _Mbarrier:
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0
    told: Array = 0
    copies: list[Callable[[], None]] = field(default_factory=list)  # which land only when somebody waits for them
    landed: tuple[Array, list[Callable[[], None]]] = (0, [])

    def settle(self) -> None:
        if self.pending == 0 and self.bytes_due == 0:
            self.landed, self.copies = (self.told, self.copies), []
            self.phase, self.pending = self.phase + 1, self.count


@dataclass
class _Launch:
    """What a launch's subgroups share."""

    maps: Sequence[tuple[TensorMap, int]]  # each with its pitch
    cluster: int
    programs: dict[int, HopperSimulator] = field(default_factory=dict)  # a subgroup of each, by the program's number
    at_cluster_barrier: Counter[int] = field(default_factory=Counter)


class HopperSimulator(MatrixSimulator):
    def __init__(self, launch: _Launch, *args: Any) -> None:
        super().__init__(*args)
        self.launch, self.maps, self.reading, self.writing = launch, launch.maps, Queue(), Queue()
        self.mbarriers: dict[int, _Mbarrier] = self.state.other.setdefault("mbarriers", {})
        if launch.cluster > 1:  # clocks then count the whole cluster's subgroups
            own, everyone = len(self.partition), len(self.partition) * launch.cluster
            if self.subgroup == 0:
                self.state.shared = SharedMemory(self.shared.size, everyone)
                self.state.other["fences"] = np.zeros(everyone, "i4")
            self.shared, self.fences = self.state.shared, self.state.other["fences"]
            self.clock = Clock(self.program[0] % launch.cluster * own + self.subgroup, everyone)
            launch.programs[self.program[0]] = self

    def _member(self, rank: int) -> HopperSimulator:
        return self.launch.programs[self.program[0] - self.program[0] % self.launch.cluster + rank]

    def do_nv_shared_address(self, op: Op, offset: Array) -> Array:
        return super().do_nv_shared_address(op, offset) + np.int32(self.program[0] % self.launch.cluster << 24)

    def do_nv_map_prefetch(self, op: Op, mask: Array) -> None:
        """It changes nothing that a program can see."""

    def do_nv_cluster_barrier(self, op: Op) -> Thread:
        arrived, cluster = self.launch.at_cluster_barrier, self.program[0] // self.launch.cluster
        arrived[cluster] += 1
        yield Wait(lambda: arrived[cluster] == self.clock.known.size, "the cluster's barrier", op.location)

    def main(self, args: Sequence[Array]) -> Thread:
        yield from super().main(args)
        if self.reading.committed:
            raise ExecutionError("the program ends while TMA still reads its shared memory")
        self.writing.wait(0)

    def _mbarrier(self, op: Op, address: Array) -> _Mbarrier:
        if (key := self.uniform(op, address)) not in self.mbarriers:
            raise ExecutionError(f"{op.name} on an mbarrier that is not initialised", op.location)
        return self.mbarriers[key]

    def _lanes(self, mask: Array) -> int:
        return int(self.full(mask).sum())

    def do_nv_mbarrier_init(self, op: Op, mask: Array, address: Array) -> None:
        if self._lanes(mask):
            self.mbarriers[self.uniform(op, address)] = _Mbarrier(op.attrs["count"], op.attrs["count"])

    def do_nv_mbarrier_expect(self, op: Op, mask: Array, address: Array) -> None:
        self._mbarrier(op, address).bytes_due += op.attrs["size"] * self._lanes(mask)

    def _arrive(self, barrier: _Mbarrier, count: int) -> None:
        barrier.pending -= count
        barrier.told = np.maximum(barrier.told, self.clock.release())
        barrier.settle()

    def do_nv_mbarrier_arrive(self, op: Op, mask: Array, address: Array) -> None:
        self._arrive(self._mbarrier(op, address), self._lanes(mask))

    def do_nv_mbarrier_arrive_at(self, op: Op, mask: Array, address: Array, ranks: Array) -> None:
        for rank in self.full(ranks)[self.full(mask)]:
            self._arrive(self._member(int(rank))._mbarrier(op, address), 1)

    def do_nv_cp_async_arrive(self, op: Op, mask: Array, address: Array) -> None:
        known, own = self.clock.known, self.clock.subgroup
        time, finishers, self.copies.open.finishers = known[own], self.copies.open.finishers, []

        def land() -> None:
            now, known[own] = known[own], time
            for finish in finishers:
                finish()
            known[own] = now

        self._mbarrier(op, address).copies.append(land)

    def do_nv_mbarrier_wait(self, op: Op, address: Array, parity: Array) -> Thread:
        barrier, awaited = self._mbarrier(op, address), self.uniform(op, parity)
        yield Wait(lambda: barrier.phase % 2 != awaited, "an mbarrier's phase never completes", op.location)
        told, copies = barrier.landed
        self.clock.acquire(told)
        while copies:
            copies.pop(0)()

    def do_nv_ping_pong_begin(self, op: Op) -> None:
        if self.subgroup >= WARPGROUP:
            self.do_nv_ping_pong_pass(op)

    def do_nv_ping_pong_wait(self, op: Op) -> Thread:
        yield from self.meet(op, ("ping-pong", self.subgroup // WARPGROUP), 2 * WARPGROUP)

    def do_nv_ping_pong_pass(self, op: Op) -> None:
        self.arrive(("ping-pong", 1 - self.subgroup // WARPGROUP), 2 * WARPGROUP)

    def do_nv_map_base(self, op: Op) -> Array:
        return self.scalar(_MAP_BASE, "i8")

    def _box(self, op: Op, address: Array, coordinates: Array) -> tuple[Array, Array, Array, Any]:
        """For each element of a box: its address in global memory, whether it is in bounds, and its place in shared."""
        description, pitch = self.maps[op.attrs["map"]]
        itemsize, start = description.itemsize, self.uniform(op, address)
        corner = coordinates[:, 0].tolist()  # the first lane's, which is the one that starts copies
        pointers, inside = np.full((1, 1), _MAP_BASE, "u8"), np.ones((1, 1), bool)
        for axis, step in enumerate((itemsize, *description.strides(pitch))):
            index = (corner[axis] + np.arange(description.box[axis])).reshape((1, -1) if axis == 0 else (-1, 1))
            pointers = pointers + index.astype("u8") * np.uint64(step)
            inside = inside & (index >= 0) & (index < description.extents[axis])
        if start % 128 or int(pointers[0, 0]) % 16 or pitch * itemsize % 16 or description.columns * itemsize % 16:
            raise ExecutionError(f"{op.name} with a misaligned box", op.location)
        places = start + SHARED_WINDOW + np.arange(0, pointers.size * itemsize, 16)
        chunks = swizzled_address(places, description.swizzle) - SHARED_WINDOW
        return pointers, inside, chunks, integer(8 * itemsize, signed=False)

    def do_nv_bulk_load(self, op: Op, mask: Array, address: Array, full: Array, coordinates: Array) -> None:
        if not self._lanes(mask):
            return
        pointers, inside, chunks, dtype = self._box(op, address, coordinates)
        data = self.memory.load(op, pointers, inside, storage(dtype).type(0), dtype).view("u1").reshape(-1, 16)

        def land(shared: SharedMemory, words: Array) -> None:
            shared.land(self.clock, chunks, data, words)
            shared.written_at[words] = 0  # the copy engine's writes need no proxy fence

        for receiver in map(self._member, range(self.launch.cluster)) if op.attrs["multicast"] else [self]:
            barrier, words = receiver._mbarrier(op, full), receiver.shared.begin_copy(op, self.clock, chunks, 16)
            if (receiver.shared.loaded_at.take(words, 1) > receiver.fences[:, None]).any():
                raise ExecutionError(f"{op.name} overwrites what was loaded, with no proxy fence between", op.location)
            barrier.copies.append(partial(land, receiver.shared, words))
            barrier.bytes_due -= data.size
            barrier.settle()

    def do_nv_bulk_store(self, op: Op, mask: Array, address: Array, coordinates: Array) -> None:
        if self._lanes(mask):
            pointers, inside, chunks, dtype = self._box(op, address, coordinates)
            self.begin_asynchronous_read(op, self.shared.words(op, chunks, 16), self.reading)
            data = self.shared.units(16)[chunks // 16].view(storage(dtype)).reshape(pointers.shape)
            self.writing.open.finishers.append(lambda: self.memory.store(op, pointers, inside, data, dtype))
        self.reading.commit()
        self.writing.commit()

    def do_nv_bulk_wait(self, op: Op) -> None:
        self.reading.wait(op.attrs["pending"])
        if op.attrs["complete"]:
            self.writing.wait(op.attrs["pending"])


def simulation(
    code: LaneProgram, maps: Sequence[TensorMap], persistent: bool, cluster: int, packed: bool = False
) -> Simulation:
    def simulate(grid: Grid, arguments: Sequence[Any], memory: Memory) -> None:
        names = {f"a{n}": argument for n, argument in enumerate(arguments)}
        launch = _Launch([(description, eval(pitch_source(description.pitch), names)) for description in maps], cluster)
        if persistent:
            grid, arguments = (min(max(math.prod(grid), cluster), _MULTIPROCESSORS), 1, 1), [*arguments, *grid]
        launched = code
        if packed:  # as many as fit, whatever the grid's size, so that small tests meet packing too
            launched = replace(code, team=replace(code.team, subgroups=min(grid[0], code.team.subgroups)))
            count = launched.team.subgroups
            grid, arguments = (-(-grid[0] // count), *grid[1:]), [*arguments, grid[0], count]
        Machine(launched, grid, arguments, memory).run(partial(HopperSimulator, launch))  # type: ignore[arg-type]

    return simulate
