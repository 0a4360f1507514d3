"""What the cost model needs to predict a launch: the cost of NVIDIA's own operations, and the shape of the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...compiler.cost.chip import Chip, Pipe
from ...compiler.cost.instructions import Cost, Instructions, products
from ...compiler.cost.prediction import Launch, Model, Subject
from ...compiler.cost.registers import RegisterPressure
from ...compiler.cost.residency import registers_for, residency
from ...compiler.cost.sampling import Sampler, Transfer
from ...compiler.ir import Op
from ...compiler.ir.numbers import Array
from ...compiler.layout.shared import BANK_ROW
from .copies.tensor_maps import HIGH_BITS, LOW_BITS, TensorMap, pitch_source
from .grid import shapes
from .pipeline import Lowered
from .targets import WARP, WARPGROUP

_MMA_SYNC_SHARE = 0.62  # of wgmma's rate, which is all that mma.sync reaches on Hopper
_SHIFTING = 24  # selects, shifts and masks, that make one vector of two aligned ones
_WGMMA_LATENCY, _MBARRIER_LATENCY = 60, 20  # cycles


class _Instructions(Instructions):
    cost_nv_ldmatrix = cost_nv_stmatrix = cost_nv_cluster_load = Instructions.cost_shared_load
    cost_nv_cluster_barrier = cost_nv_cluster_meet = cost_nv_ping_pong_wait = Instructions.cost_barrier
    cost_nv_partitions_barrier = Instructions.cost_barrier
    cost_nv_computed = cost_nv_shared_address = cost_nv_map_base = Instructions.free

    def cost_nv_mma(self, op: Op) -> Cost:
        return self.multiplication(op, _MMA_SYNC_SHARE)

    def cost_nv_wgmma(self, op: Op) -> Cost:
        (rows, columns, depth), size = op.attrs["atom"].shape, op.attrs["atom"].dtypes[0].itemsize
        read = (columns + rows * (op.attrs["a_high"] is not None)) * depth * size / BANK_ROW
        work = {Pipe.MATRIX: products(op.attrs["atom"]) / WARPGROUP, Pipe.SHARED: read / WARPGROUP}
        return Cost(work, _WGMMA_LATENCY, joins="dots")

    def cost_nv_tcgen05_mma(self, op: Op) -> Cost:
        return Cost({Pipe.ARITHMETIC: 1, Pipe.MATRIX: products(op.attrs["atom"])})

    def cost_nv_wgmma_commit(self, op: Op) -> Cost:
        return Cost(commits="dots")

    def cost_nv_wgmma_wait(self, op: Op) -> Cost:
        return Cost({Pipe.ARITHMETIC: 1}, is_fence=True, awaits="dots")

    def cost_nv_load_misaligned(self, op: Op) -> Cost:
        vectors = op.operand("pointers").type.numel
        return Cost({Pipe.ACCESS: 2 * vectors, Pipe.LOGIC: _SHIFTING * vectors}, self.chip.latencies[Pipe.LOGIC])

    def cost_nv_load_around(self, op: Op) -> Cost:
        return Cost({Pipe.ACCESS: op.pointer.type.numel})

    def cost_nv_cp_async(self, op: Op) -> Cost:
        return Cost({Pipe.ACCESS: op.pointer.type.numel}, joins="copies")

    def cost_nv_cp_async_commit(self, op: Op) -> Cost:
        return Cost(commits="copies")

    def cost_nv_cp_async_wait(self, op: Op) -> Cost:
        return Cost({Pipe.ARITHMETIC: 1}, is_fence=True, awaits="copies")

    def cost_nv_mbarrier_wait(self, op: Op) -> Cost:
        return Cost({Pipe.ARITHMETIC: 2}, _MBARRIER_LATENCY, is_fence=True)

    cost_nv_proxy_fence = cost_nv_mbarrier_wait

    def cost_nv_bulk_load(self, op: Op) -> Cost:
        return Cost({Pipe.ARITHMETIC: 4}, joins="boxes")

    cost_nv_bulk_store = cost_nv_bulk_load


class _Sampler(Sampler):
    addressing = Sampler.addressing | {"nv.cp_async": ("pointer", "mask"), "nv.load_misaligned": ("pointers", "room")}
    addressing |= dict.fromkeys(("nv.bulk_load", "nv.bulk_store"), ("mask", "coordinates"))
    maps: Sequence[tuple[TensorMap, int]]  # each with its pitch
    cluster: int

    def do_nv_map_base(self, op: Op) -> Array:
        return np.zeros(1, "i8")

    def do_nv_vote(self, op: Op, flags: Array) -> Array:
        return self.for_lanes(self.by_sample(flags).any(-1))

    def do_nv_cluster_place(self, op: Op) -> Array:
        number, rank = divmod(self.programs[0], self.cluster)
        places = {"rank": rank, "size": [self.cluster], "id": number, "count": [self.grid[0] // self.cluster]}
        return np.array(places[op.attrs["what"]], "i4")

    def touch_nv_cp_async(self, op: Op, runs: Array, pointers: Array, masks: Array) -> Transfer:
        return self.transfer(op, "copy", runs, pointers, masks, op.attrs["size"])

    def touch_nv_load_misaligned(self, op: Op, runs: Array, pointers: Array, room: Array) -> Transfer:
        size = op.result.type.numel // len(pointers) * op.result.dtype.itemsize
        transfer = self.transfer(op, "load", runs, pointers, room > 0, size, op.operand("pointers"))
        return replace(transfer, lines=2 * transfer.lines)

    def touch_nv_bulk_load(self, op: Op, runs: Array, masks: Array, coordinates: Array) -> Transfer:
        """tensor_maps.py explains the coordinates."""
        (box, pitch), senders = self.maps[op.attrs["map"]], self.by_sample(masks).sum(-1) * runs
        column, row, low, high = self.by_sample(coordinates)[..., 0].astype("i8")
        addresses = (high << HIGH_BITS) + (low << LOW_BITS) + (column + row * pitch) * box.itemsize
        size = (box.columns - column) * (box.rows - row) * box.itemsize
        kind, allocation = "copy" if op.name == "nv.bulk_load" else "store", self.allocation_at(addresses, senders > 0)
        return Transfer(kind, allocation, runs, senders * size, 0 * runs)

    touch_nv_bulk_store = touch_nv_bulk_load


def _estimated_registers(lowered: Lowered, chip: Chip, maxnreg: int | None) -> tuple[int, int]:
    """And spills, where ptxas has not said."""
    team = lowered.code.team
    most = min(maxnreg or chip.thread_registers, registers_for(chip, team, lowered.resident))
    if any(op.name == "partitions" for op in lowered.planned.body.ops):  # the warps share out all that they can get
        return most, 0
    pressure = RegisterPressure(lowered.planned, WARP // lowered.packed if lowered.packed else team.size)
    return pressure.allocated(most), pressure.spilled(most)


def model_of(lowered: Lowered, chip: Chip, maxnreg: int | None, subject: Subject) -> Model:
    chip, metadata, code = replace(chip, **subject.figures), subject.metadata, lowered.code
    if lowered.maps:  # TMA must fetch a map before it can fetch a tile
        chip = replace(chip, launch_latency=chip.launch_latency + chip.memory_latency)
    by_ptxas = (metadata["n_regs"], metadata["n_spills"]) if "n_regs" in metadata else None
    registers, spills = by_ptxas or _estimated_registers(lowered, chip, maxnreg)
    arguments = {f"a{n}": each for n, each in enumerate(subject.numbers)}
    shape, room = shapes.shaping(metadata, list(arguments)), {n: chip.multiprocessors // n for n in shapes.SHARES}
    resident = max(1, residency(chip, code.team, registers, code.shared_bytes).programs) * chip.multiprocessors
    names = {**arguments, **dict(zip("xyz", subject.grid)), "resident": resident}
    names["shares_for"] = partial(shapes.shares_for, room)
    exec(shape.first, names)
    grid, threads, shared, cluster = (
        eval(each, names) for each in (shape.grid, shape.threads, shape.shared, shape.cluster)
    )
    code = replace(code, team=replace(code.team, subgroups=threads // WARP), shared_bytes=shared)
    passed = [*arguments, *shape.added]
    sampler = _Sampler(code, grid, subject.allocations, chip)
    sampler.maps = [(each, eval(pitch_source(each.pitch, passed), names)) for each in lowered.maps]
    sampler.cluster = cluster
    launch = Launch(code, math.prod(grid), registers, spills)
    profiles = sampler.profiles([eval(each, names) for each in passed])
    return Model(launch, profiles, _Instructions(code.function, chip, WARP).costs, chip)
