"""AMD's instructions, written from the formulas in the ISA manuals and not from the compiler's own tables."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...compiler.evaluate.banks import Banked
from ...compiler.evaluate.simulator import Simulator, as_bytes
from ...compiler.ir import ExecutionError, Op
from ...compiler.ir.numbers import Array, decode, storage
from ...compiler.ir.types import DType, float8e4nv, float8e5, uint32


def _numbers(elements: Array, dtype: DType, name: str) -> Array:
    if name.endswith("xf32"):
        elements = (elements.view("u4") & np.uint32(0xFFFFE000)).view("f4")
    return decode(elements, dtype).astype("f8")


def _phases_of(*firsts: tuple[int, ...]) -> Array:
    """A phase of the wave's first half is runs of four lanes, which start at these. The second half's are alike."""
    half = (np.array(firsts)[..., None] + np.arange(4)).reshape(len(firsts), -1)
    return np.concatenate([half, half + 32])


class WaveSimulator(Simulator):
    """What all chips share."""

    @property
    def lane(self) -> Array:
        return np.arange(self.lanes)

    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        """The k of each lane's elements of A or B. Their row of A, or column of B, is the lane modulo `size`."""
        raise NotImplementedError

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        """The row of each lane's elements of C. Their column is the lane's number modulo `size`."""
        raise NotImplementedError

    def _places(self, atom: Any, items: tuple[int, ...]) -> list[Array]:
        """Where each of a lane's elements of A, B and C lies in its flattened matrix; B is taken transposed."""
        if (atom.name, items) not in self.machine.tables:
            (size, _, depth), across = atom.shape, self.lane % atom.shape[0]
            a, b, c = (np.arange(count)[:, None] for count in items)
            places = [across * depth + self.depths(item, size, dtype) for item, dtype in zip((a, b), atom.dtypes)]
            places.append(self.rows(c, size, atom.dtypes[2]) * size + across)
            self.machine.tables[atom.name, items] = [place.ravel() for place in places]
        return self.machine.tables[atom.name, items]

    def do_amd_mma(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        atom, matrices = op.attrs["atom"], []
        size, _, depth = atom.shape
        count = len(c) * self.lanes // size**2
        *operands, results = self._places(atom, (len(a) // count, len(b) // count, len(c) // count))
        for registers, dtype, places in zip((a, b), atom.dtypes, operands):
            held, matrix = self.full(registers).reshape(count, -1), np.empty((count, size * depth), registers.dtype)
            matrix[:, places] = held
            if places.size > size * depth and matrix.take(places, 1).tobytes() != held.tobytes():
                raise ExecutionError(f"{atom.name}: lanes that must hold copies of an operand differ", op.location)
            matrices.append(_numbers(matrix, dtype, atom.name).reshape(count, size, depth))
        product = (matrices[0] @ matrices[1].transpose(0, 2, 1)).reshape(count, -1).take(results, 1)
        product = product.reshape(-1, self.lanes)
        return ((product if c.dtype.kind == "f" else product.astype("i8")) + c).astype(c.dtype)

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

    def dpp_sources(self, control: int) -> Array | None:
        """The lane that each lane reads, or -1 for none."""
        lane = self.lane
        if control <= 0xFF:  # quad_perm
            return lane // 4 * 4 + (control >> 2 * (lane % 4) & 3)
        if 0x121 <= control <= 0x12F:  # row_ror
            return lane // 16 * 16 + (lane - control % 16) % 16
        if control in (0x140, 0x141):  # row_mirror, row_half_mirror
            width = 16 if control == 0x140 else 8
            return lane // width * width + width - 1 - lane % width
        return None

    def do_amd_dpp(self, op: Op, values: Array) -> Array:
        sources = self.dpp_sources(op.attrs["control"])
        if sources is None:
            raise ExecutionError(f"this chip has no DPP control {op.attrs['control']:#x}", op.location)
        return np.where(sources < 0, np.int32(0), self.full(values)[..., sources])

    def do_amd_swizzle(self, op: Op, values: Array) -> Array:
        keep, set, flip = (op.attrs["control"] >> at & 31 for at in (0, 5, 10))
        return self.full(values)[..., self.lane // 32 * 32 + ((self.lane & keep | set) ^ flip)]

    def do_amd_readlane(self, op: Op, values: Array) -> Array:
        return self.full(values)[..., [op.attrs["lane"]]]


class CdnaSimulator(WaveSimulator):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        return self.lane // size * len(item) + item

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        height = 1 if dtype.is_fp64() else 4  # consecutive rows stay in one lane
        return item % height + height * (self.lane // size + 64 // size * (item // height))

    def dpp_sources(self, control: int) -> Array | None:
        if control == 0x142:  # row_bcast:15
            return self.lane // 16 * 16 - 1
        return np.where(self.lane < 32, -1, 31) if control == 0x143 else super().dpp_sources(control)

    def do_amd_bpermute(self, op: Op, values: Array, address: Array) -> Array:
        return self.full(values)[..., address // 4 % 64]

    def bank_phases(self, size: int, reads: bool) -> tuple[Array, int]:
        if not reads or size < 16:
            return super().bank_phases(size, reads)
        return _phases_of((0, 20), (4, 16), (8, 28), (12, 24)), 32


class Cdna4Simulator(CdnaSimulator):
    banked = Simulator.banked | {"amd.read_transposed": Banked(reads=True)}

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each direct load that is out, oldest first: what makes it land. Other accesses are not counted, since LLVM
        # may move or merge them, so a wait must be enough without them.
        self.loads: deque[Callable[[], None]] = deque()

    def _load_to_lds(self, op: Op, places: tuple[Array, Array], address: Array) -> None:
        """The address comes from the scalar register M0, and the hardware adds the lane's own place to it."""
        size, offsets = op.attrs["size"], op.attrs["offsets"]
        if size not in (4, 12, 16):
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
        if not reads or size < 8:
            return super().bank_phases(size, reads)
        return self.lane.reshape(2, 32) if size == 8 else _phases_of((0, 12, 20, 24), (4, 8, 16, 28)), 64

    def _scaled(self, registers: Array, code: int, scales: Array, size: int) -> Array:
        """One operand of each of several block-scaled instructions, as [instruction, row or column, k]."""
        count, group, depth = len(scales), self.lane // size, 32 * 64 // size
        data, item = self.full(registers).view("u1").reshape(count, -1, 64), np.arange(32)[:, None]
        if code == 4:  # e2m1: a lane has one block, the earlier of two elements in a byte's low bits
            nibbles = np.stack([data & 15, data >> 4], 2).reshape(count, 32, 64).astype("i4")
            exponent, fraction = nibbles >> 1 & 3, (nibbles & 1) / 2
            values = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 1), fraction) * (1 - (nibbles >> 3) * 2)
            k = 32 * group + item
        else:  # a lane has 16 elements from each half of K
            dtype = (float8e4nv, float8e5)[code]
            values, k = decode(data.view(storage(dtype)), dtype), item // 16 * (depth // 2) + 16 * group + item % 16
        matrices = np.empty((count, size, depth))
        matrices[:, self.lane % size, k] = values
        exponents = self.full(scales).reshape(count, -1, size).transpose(0, 2, 1).astype("f8")  # block g in group g
        return matrices * np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127)).repeat(32, -1)

    def do_amd_mma(self, op: Op, a: Array, b: Array, c: Array, *scales: Array) -> Array:
        if not scales:
            return super().do_amd_mma(op, a, b, c)
        size, codes = op.attrs["atom"].shape[0], op.attrs["atom"].detail.flags
        left, right = (self._scaled(*operand, size) for operand in zip((a, b), codes, scales))
        rows = self.rows(np.arange(size * size // 64)[:, None], size, op.result.dtype)
        return ((left @ right.transpose(0, 2, 1))[:, rows, self.lane % size].reshape(-1, 64) + c).astype(c.dtype)

    def do_amd_permlane_swap(self, op: Op, values: Array) -> Array:
        """The odd groups of lanes in the first register change places with the even groups in the second."""
        shape = (-1, 32 // op.attrs["distance"], 2, op.attrs["distance"])
        first, second = (self.full(values).reshape(shape).copy() for _ in range(2))
        first[:, :, 1], second[:, :, 0] = second[:, :, 0].copy(), first[:, :, 1].copy()
        return (first, second)[op.attrs["result"]].reshape(-1, 64)

    def do_amd_read_transposed(self, op: Op, addresses: Array) -> Array:
        read = self.do_shared_load(op, addresses).reshape(-1, 4, 4, 16)  # instruction, element, group, lane
        matrices = read.transpose(0, 2, 3, 1).reshape(-1, 4, 4, 16)  # instruction, group, row, column
        return matrices.transpose(0, 2, 1, 3).reshape(-1, 64)


class Rdna3Simulator(WaveSimulator):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        return item + 0 * self.lane

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        return item * (self.lanes // 16) + self.lane // 16

    def dpp_sources(self, control: int) -> Array | None:
        return self.lane ^ control % 16 if 0x160 <= control <= 0x16F else super().dpp_sources(control)  # row_xmask

    def do_amd_bpermute(self, op: Op, values: Array, address: Array) -> Array:
        return self.full(values)[..., self.lane // 32 * 32 + address // 4 % 32]

    def do_amd_permlanex16(self, op: Op, values: Array) -> Array:
        return self.full(values).reshape(-1, 2, 16)[:, ::-1].reshape(-1, self.lanes)

    def do_amd_permlane64(self, op: Op, values: Array) -> Array:
        return np.roll(self.full(values), 32, -1)


class Rdna4Simulator(Rdna3Simulator):
    def depths(self, item: Array, size: int, dtype: DType) -> Array:
        if dtype.bits == 8:
            return self.rows(item, size, dtype)
        return item // 4 * 8 + self.lane // 16 * 4 + item % 4

    def rows(self, item: Array, size: int, dtype: DType) -> Array:
        return self.lane // 16 % 2 * 8 + self.lane // 32 * 4 + item


SIMULATORS: dict[str, type[WaveSimulator]] = {
    "cdna2": CdnaSimulator,
    "cdna3": CdnaSimulator,
    "cdna4": Cdna4Simulator,
    "rdna3": Rdna3Simulator,
    "rdna4": Rdna4Simulator,
}
