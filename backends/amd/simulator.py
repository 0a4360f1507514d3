"""Runs AMD's own operations of lane IR, through the models of its instructions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...compiler.evaluate.banks import Banked
from ...compiler.evaluate.simulator import Simulator, as_bytes
from ...compiler.ir import ExecutionError, Op
from ...compiler.ir.numbers import Array, storage
from ...compiler.ir.types import uint32
from .models import CdnaModel, UnequalCopies, WaveModel, model_of, swapped_groups, transposed_read


def _phases_of(*firsts: tuple[int, ...]) -> Array:
    """A phase of the wave's first half is runs of four lanes, which start at these. The second half's are alike."""
    half = (np.array(firsts)[..., None] + np.arange(4)).reshape(len(firsts), -1)
    return np.concatenate([half, half + 32])


class WaveSimulator(Simulator):
    """What all chips share."""

    family = "cdna"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.model: WaveModel = model_of(self.family, self.lanes)
        self.lane = self.model.lane

    def do_amd_mma(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        atom = op.attrs["atom"]
        try:
            return self.model.multiply(atom.name, atom.shape, atom.dtypes, self.full(a), self.full(b), c)
        except UnequalCopies as error:
            raise ExecutionError(str(error), op.location) from None

    def do_amd_step(self, op: Op) -> None:
        pass

    do_amd_commit = do_amd_step

    def do_amd_opaque(self, op: Op, values: Array) -> Array:
        return values

    def _in_buffer(
        self, op: Op, base: Array, size: Array, offsets: Array, count: int, itemsize: int
    ) -> tuple[Array, Array]:
        offsets = self.full(offsets).view("u4").astype("u8")
        inside = offsets + np.uint64(count * itemsize) <= self.uniform(op, size)
        return self.elements_at(op, np.uint64(self.uniform(op, base)) + offsets, inside, count, itemsize)

    def do_amd_buffer_load(self, op: Op, base: Array, size: Array, offsets: Array) -> Array:
        dtype = op.result.dtype
        places = self._in_buffer(op, base, size, offsets, op.result.type.numel // len(offsets), dtype.itemsize)
        return self.memory.load(op, *places, np.zeros((), storage(dtype)), dtype)

    def do_amd_buffer_store(self, op: Op, base: Array, size: Array, offsets: Array, values: Array) -> None:
        places = self._in_buffer(op, base, size, offsets, len(values) // len(offsets), values.itemsize)
        self.memory.store(op, *places, values, op.value.dtype)

    def do_amd_dpp(self, op: Op, values: Array) -> Array:
        sources = self.model.dpp_sources(op.attrs["control"])
        if sources is None:
            raise ExecutionError(f"this chip has no DPP control {op.attrs['control']:#x}", op.location)
        return np.where(sources < 0, np.int32(0), self.full(values)[..., sources])

    def do_amd_swizzle(self, op: Op, values: Array) -> Array:
        return self.full(values)[..., self.model.swizzle_sources(op.attrs["control"])]

    def do_amd_bpermute(self, op: Op, values: Array, address: Array) -> Array:
        return self.full(values)[..., self.model.bpermute_sources(address)]

    def do_amd_readlane(self, op: Op, values: Array) -> Array:
        return self.full(values)[..., [op.attrs["lane"]]]


class CdnaSimulator(WaveSimulator):
    model: CdnaModel
    direct_sizes: tuple[int, ...] = (4,)  # the bytes that a lane can load straight to LDS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each direct load that is out, oldest first: what makes it land. Other accesses are not counted, since LLVM
        # may move or merge them, so a wait must be enough without them.
        self.loads: deque[Callable[[], None]] = deque()

    def _load_to_lds(self, op: Op, places: tuple[Array, Array], address: Array) -> None:
        """The address comes from the scalar register M0, and the hardware adds the lane's own place to it."""
        size, offsets = op.attrs["size"], op.attrs["offsets"]
        if size not in self.direct_sizes:
            raise ExecutionError(f"no direct load moves {size} bytes", op.location)
        for offset, data in zip(offsets, as_bytes(self.memory.load(op, *places, np.uint32(0), uint32), len(offsets))):
            targets = self.uniform(op, address) + offset + size * self.lane
            words = self.shared.begin_copy(op, self.clock, targets, size)
            self.loads.append(partial(self.shared.land, self.clock, targets, data, words))

    def do_amd_buffer_load_lds(self, op: Op, base: Array, size: Array, sources: Array, address: Array) -> None:
        self._load_to_lds(op, self._in_buffer(op, base, size, sources, op.attrs["size"] // 4, 4), address)

    def do_amd_global_load_lds(self, op: Op, pointers: Array, masks: Array, address: Array) -> None:
        self._load_to_lds(op, self.elements_at(op, pointers, masks, op.attrs["size"] // 4, 4), address)

    def do_amd_wait_loads(self, op: Op) -> None:
        while len(self.loads) > op.attrs["count"]:
            self.loads.popleft()()

    def do_amd_set_priority(self, op: Op) -> None:
        """It changes only which wave goes first, and the scheduler's order is random anyway."""

    def bank_phases(self, size: int, reads: bool) -> tuple[Array, int]:
        if not reads or size < 16:
            return super().bank_phases(size, reads)
        return _phases_of((0, 20), (4, 16), (8, 28), (12, 24)), 32


class Cdna4Simulator(CdnaSimulator):
    banked = Simulator.banked | {"amd.read_transposed": Banked(reads=True)}
    direct_sizes = 4, 12, 16

    def bank_phases(self, size: int, reads: bool) -> tuple[Array, int]:
        if not reads or size < 8:
            return super().bank_phases(size, reads)
        return self.lane.reshape(2, 32) if size == 8 else _phases_of((0, 12, 20, 24), (4, 8, 16, 28)), 64

    def do_amd_mma(self, op: Op, a: Array, b: Array, c: Array, *scales: Array) -> Array:
        if not scales:
            return super().do_amd_mma(op, a, b, c)
        size, codes = op.attrs["atom"].shape[0], op.attrs["atom"].detail.flags
        return self.model.multiply_scaled(size, codes, self.full(a), self.full(b), c, *map(self.full, scales))

    def do_amd_permlane_swap(self, op: Op, values: Array) -> Array:
        return swapped_groups(self.full(values), self.full(values), op.attrs["distance"])[op.attrs["result"]]

    def do_amd_read_transposed(self, op: Op, addresses: Array) -> Array:
        return transposed_read(self.do_shared_load(op, addresses))


class Rdna3Simulator(WaveSimulator):
    family = "rdna3"

    def do_amd_permlanex16(self, op: Op, values: Array) -> Array:
        return self.full(values).reshape(-1, 2, 16)[:, ::-1].reshape(-1, self.lanes)

    def do_amd_permlane64(self, op: Op, values: Array) -> Array:
        return np.roll(self.full(values), 32, -1)


class Rdna4Simulator(Rdna3Simulator):
    family = "rdna4"


SIMULATORS: dict[str, type[WaveSimulator]] = {
    "cdna2": CdnaSimulator,
    "cdna3": CdnaSimulator,
    "cdna4": Cdna4Simulator,
    "rdna3": Rdna3Simulator,
    "rdna4": Rdna4Simulator,
}
