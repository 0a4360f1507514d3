"""Lane IR's mbarriers, named barriers, clusters and TMA, on the models of `warps.py`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....compiler.evaluate.evaluator import Grid, Step
from ....compiler.evaluate.scheduler import Thread, Wait
from ....compiler.evaluate.shared_memory import Clock, SharedMemory
from ....compiler.evaluate.simulator import Meeting
from ....compiler.ir import Op
from ....compiler.ir.numbers import Array
from ..copies.tensor_maps import TensorMap
from ..targets import WARPGROUP
from . import tcgen05_rules
from .simulator import MatrixSimulator
from .tcgen05 import TensorCore
from .warps import Mbarrier, ThreadBlock, TiledMap, Warp

_MAP_BASE = 0x7F12_3456_7800  # any address will do


def tiled_map(description: TensorMap, pitch: int, base: int = _MAP_BASE) -> TiledMap:
    """What the driver is asked to encode."""
    strides = description.strides(pitch)
    return TiledMap(base, description.itemsize, description.extents, strides, description.box, description.swizzle)


@dataclass
class Launch:
    """What a launch's subgroups share."""

    maps: Sequence[TiledMap]
    cluster: int
    has_tensor_memory: bool
    clusters: dict[Grid, dict[int, ThreadBlock]] = field(default_factory=dict)  # the blocks of each, by rank
    meetings: dict[Any, Meeting] = field(default_factory=dict)  # of whole clusters
    ended: Counter[Grid] = field(default_factory=Counter)  # the subgroups of each block that have
    at_cluster_barrier: Counter[int] = field(default_factory=Counter)


class HopperSimulator(MatrixSimulator):
    def __init__(self, launch: Launch, *args: Any) -> None:
        self.launch = launch
        super().__init__(*args)
        if launch.has_tensor_memory:
            self.core = TensorCore(self.warp)

    def step(self, op: Op) -> Step:
        rule = tcgen05_rules.RULES.get(op.name)
        return (op, rule, True, False) if rule else super().step(op)

    def new_warp(self) -> Warp:
        if self.launch.cluster > 1:  # clocks then count the whole cluster's subgroups
            own, everyone = len(self.partition), len(self.partition) * self.launch.cluster
            cluster, rank = divmod(self.program[0], self.launch.cluster)
            if self.subgroup == 0:
                self.state.shared = SharedMemory(self.shared.size, everyone)
                members = self.launch.clusters.setdefault((cluster, *self.program[1:]), {})
                self.state.other["block"] = ThreadBlock(self.state.shared, rank, members)
            self.shared, self.clock = self.state.shared, Clock(rank * own + self.subgroup, everyone)
        return super().new_warp()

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
        self.warp.exit()
        if self.launch.has_tensor_memory:
            self.core.exit()

    def _mbarrier(self, op: Op, address: Array, rank: int | None = None) -> Mbarrier:
        """The program's own, or that of another in its cluster."""
        block = self.warp.block if rank is None else self.warp.block.cluster[rank]
        return block.mbarrier(op, self.uniform(op, address))

    def _lanes(self, mask: Array) -> int:
        return int(self.full(mask).sum())

    def do_nv_mbarrier_init(self, op: Op, mask: Array, address: Array) -> None:
        if self._lanes(mask):
            self.warp.block.mbarriers[self.uniform(op, address)] = Mbarrier(op.attrs["count"], op.attrs["count"])

    def do_nv_mbarrier_expect(self, op: Op, mask: Array, address: Array) -> None:
        self._mbarrier(op, address).bytes_due += op.attrs["size"] * self._lanes(mask)

    def do_nv_mbarrier_arrive(self, op: Op, mask: Array, address: Array) -> None:
        self.warp.arrive(op, self._mbarrier(op, address), self._lanes(mask))

    def do_nv_mbarrier_arrive_at(self, op: Op, mask: Array, address: Array, ranks: Array) -> None:
        for rank in self.full(ranks)[self.full(mask)]:
            self.warp.arrive(op, self._mbarrier(op, address, int(rank)), 1)

    def do_nv_cp_async_arrive(self, op: Op, mask: Array, address: Array) -> None:
        self.warp.cp_async_arrive(self._mbarrier(op, address))

    def do_nv_mbarrier_wait(self, op: Op, address: Array, parity: Array) -> Thread:
        yield from self.warp.wait(op, self._mbarrier(op, address), self.uniform(op, parity))

    def do_nv_partitions_barrier(self, op: Op) -> Thread:
        yield from self.meet(op, "partitions", op.attrs["subgroups"])

    def do_nv_ping_pong_begin(self, op: Op) -> None:
        if self.subgroup >= WARPGROUP:
            self.do_nv_ping_pong_pass(op)

    def do_nv_ping_pong_wait(self, op: Op) -> Thread:
        yield from self.meet(op, ("ping-pong", self.subgroup // WARPGROUP), 2 * WARPGROUP)

    def do_nv_ping_pong_pass(self, op: Op) -> None:
        self.arrive(("ping-pong", 1 - self.subgroup // WARPGROUP), 2 * WARPGROUP)

    def do_nv_map_base(self, op: Op) -> Array:
        return self.scalar(_MAP_BASE, "i8")

    def _box(self, op: Op, address: Array, coordinates: Array) -> tuple[TiledMap, list[int], int]:
        """The coordinates are the first lane's, which is the one that starts copies."""
        return self.launch.maps[op.attrs["map"]], coordinates[:, 0].tolist(), self.uniform(op, address)

    def do_nv_bulk_load(self, op: Op, mask: Array, address: Array, full: Array, coordinates: Array) -> None:
        if self._lanes(mask):
            blocks = self.warp.block.cluster.values() if op.attrs["multicast"] else [self.warp.block]
            receivers = [(block, self._mbarrier(op, full, block.rank)) for block in blocks]
            self.warp.bulk_load(op, *self._box(op, address, coordinates), receivers)

    def do_nv_bulk_store(self, op: Op, mask: Array, address: Array, coordinates: Array) -> None:
        if self._lanes(mask):
            self.warp.bulk_store(op, *self._box(op, address, coordinates))
        self.warp.bulk_commit()

    def do_nv_global_proxy_fence(self, op: Op) -> None:
        """A thread's simulated stores to global memory land at once, so there is nothing for it to order."""

    def do_nv_bulk_wait(self, op: Op) -> None:
        self.warp.bulk_wait(op.attrs["pending"], op.attrs["complete"])
