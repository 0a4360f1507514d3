"""A simulated launch: the shape of its grid, its wait for the kernel before, and the clusters that split a sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ....compiler.cost.workload import bytes_loaded
from ....compiler.evaluate.evaluator import Grid
from ....compiler.evaluate.memory import Memory
from ....compiler.evaluate.scheduler import Thread, Wait
from ....compiler.evaluate.simulator import Machine, Meeting, as_registers
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir.numbers import Array, storage
from ...interface import Simulation
from ..copies.tensor_maps import pitch_source
from ..grid.shapes import FEW_PROGRAMS, SHARES, shares_for
from .hopper_simulator import HopperSimulator, Launch, tiled_map

if TYPE_CHECKING:
    from ..pipeline import Lowered

_MULTIPROCESSORS = 2  # so few that small tests too make a persistent grid loop
_ROOM = {shares: 2 * FEW_PROGRAMS // shares for shares in SHARES}


class _NotYetWritten:
    """Global memory, to a subgroup that has not waited for the kernel before."""

    version = 0

    def _refuse(self, op: Op, *operands: Any) -> None:
        raise ExecutionError("an access to global memory before the wait for the earlier kernel", op.location)

    load = store = update = _refuse


class LaunchSimulator(HopperSimulator):
    def __init__(self, dependent: bool, *args: Any) -> None:
        super().__init__(*args)
        self.meetings_so_far = 0
        if dependent:
            self.memory = self.warp.memory = _NotYetWritten()  # type: ignore[assignment]

    def do_nv_grid_wait(self, op: Op) -> None:
        self.memory = self.warp.memory = self.machine.memory

    def do_nv_grid_release(self, op: Op, mask: Array) -> None:
        if self.memory is not self.machine.memory:
            raise ExecutionError("the next kernel may start before the earlier one has ended", op.location)

    def main(self, args: Sequence[Array]) -> Thread:
        yield from super().main(args)
        if self.launch.cluster > 1:
            self.launch.ended[self.program] += 1

    def _member(self, rank: int) -> Grid:
        x, y, z = self.program
        return x - x % self.launch.cluster + rank, y, z

    def do_nv_cluster_place(self, op: Op) -> Array:
        size = self.launch.cluster
        number, rank = divmod(self.program[0], size)
        places = {"rank": rank, "size": size, "id": number, "count": self.grid[0] // size}
        return self.scalar(places[op.attrs["what"]], "i4")

    def do_nv_cluster_meet(self, op: Op) -> Thread:
        if self.launch.cluster == 1:
            return
        members, self.meetings_so_far = list(map(self._member, range(self.launch.cluster))), self.meetings_so_far + 1
        meeting = self.launch.meetings.setdefault((members[0], self.meetings_so_far), Meeting(self.clock.known.size))
        meeting.arrived, meeting.told = meeting.arrived + 1, np.maximum(meeting.told, self.clock.release())

        def is_complete() -> bool:
            return meeting.arrived + sum(self.launch.ended[member] for member in members) >= meeting.expected

        yield Wait(is_complete, "a cluster's barrier that not all of its threads reach", op.location)
        self.clock.acquire(meeting.told)

    def do_nv_cluster_load(self, op: Op, addresses: Array, ranks: Array) -> Array:
        rank, dtype = self.uniform(op, ranks), storage(op.result.dtype)
        other = self.warp.block.cluster.get(rank)
        if other is None or self.launch.ended[self._member(rank)] == self.machine.code.team.subgroups:
            raise ExecutionError("a load from the shared memory of a block that is not running", op.location)
        size = op.result.type.numel // len(addresses) * dtype.itemsize
        return as_registers(other.shared.load(op, self.clock, self.shared_addresses(op, addresses), size), dtype)


def simulation(lowered: Lowered) -> Simulation:
    has_tensor_memory = any(op.name == "nv.tcgen05_alloc" for op in lowered.code.function.body.ops)

    def simulate(grid: Grid, arguments: Sequence[Any], memory: Memory) -> None:
        code, cluster = lowered.code, lowered.cluster
        if lowered.persistent:
            grid, arguments = (min(max(math.prod(grid), cluster), _MULTIPROCESSORS), 1, 1), [*arguments, *grid]
        if lowered.split:
            cluster = shares_for(_ROOM, math.prod(grid), bytes_loaded(lowered.workload, arguments))
            grid = (grid[0] * cluster, *grid[1:])
        if lowered.packed:  # as many as fit, whatever the grid's size, so that small tests meet packing too
            warps = min(-(-grid[0] // lowered.packed), code.team.subgroups)
            code, count = replace(code, team=replace(code.team, subgroups=warps)), warps * lowered.packed
            grid, arguments = (-(-grid[0] // count), *grid[1:]), [*arguments, grid[0], count]
        names = {f"a{n}": argument for n, argument in enumerate(arguments)}
        maps = [tiled_map(each, eval(pitch_source(each.pitch), names)) for each in lowered.maps]
        simulator = partial(LaunchSimulator, lowered.dependent, Launch(maps, cluster, has_tensor_memory))
        Machine(code, grid, arguments, memory).run(simulator)

    return simulate
