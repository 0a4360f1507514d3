"""Lane IR's matrix and copy instructions, on the models of `matrices.py` and `warps.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....compiler.evaluate.banks import Banked
from ....compiler.evaluate.simulator import Simulator, as_bytes, as_registers
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir import types as t
from ....compiler.ir.numbers import Array, storage
from .matrices import SHARED_WINDOW, SharedMatrix, mma_sync, numbers, scaled_mma_sync, wgmma_rows, wgmma_sum
from .warps import Group, ThreadBlock, Warp


@dataclass(frozen=True)
class _Unfinished:
    """The registers of a wgmma that is still running. Only another wgmma may use them."""

    registers: Array
    group: Group
    op: Op

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ExecutionError("the result of a wgmma is read before it has been waited for", self.op.location)

    def __getattr__(self, name: str) -> Any:
        return self.__array__()

    def tobytes(self) -> bytes:
        return self.registers.tobytes()


def _registers(value: Any) -> Array:
    return value.registers if isinstance(value, _Unfinished) else value


class MatrixSimulator(Simulator):
    banked = Simulator.banked | {
        "nv.ldmatrix": Banked(reads=True, row=16),
        "nv.stmatrix": Banked(reads=False, row=16),
        "nv.cp_async": Banked(reads=False, addresses=2),
    }

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.warp = self.new_warp()

    def new_warp(self) -> Warp:
        if "block" not in self.state.other:
            self.state.other["block"] = ThreadBlock(self.shared)
        return Warp(self.state.other["block"], self.subgroup, self.clock, self.memory)

    def do_nv_shared_address(self, op: Op, offset: Array) -> Array:
        return offset + np.int32(SHARED_WINDOW)

    def do_nv_vote(self, op: Op, flag: Array) -> Array:
        return flag.any(-1, keepdims=True)

    def do_nv_mma(self, op: Op, a: Array, b: Array, c: Array, *scales: Array) -> Array:
        shape, (a_type, b_type, _) = op.attrs["atom"].shape, op.attrs["atom"].dtypes
        count = len(c) * 32 // (shape[0] * shape[1])
        a, b, c = (self.full(registers).reshape(count, -1, 32) for registers in (a, b, c))
        if scales:
            shifts = 8 * self.attribute(op, "scale_bytes").reshape(2, count, 1).astype("u4")
            words = (self.full(each).view("u4") >> shift for each, shift in zip(scales, shifts))
            return scaled_mma_sync(op.attrs["atom"].name, a, b, c, *words).reshape(-1, 32)
        return mma_sync(numbers(a, a_type), numbers(b, b_type), c, shape, a_type.bits).reshape(-1, 32)

    def _matrix_rows(self, op: Op, addresses: Array, total_bytes: int) -> Array:
        """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i."""
        count = total_bytes // 4 // len(addresses)
        return self.shared_addresses(op, addresses)[:, : 8 * count].reshape(-1, 8)

    def do_nv_ldmatrix(self, op: Op, addresses: Array) -> Array:
        dtype = storage(op.result.dtype)
        rows = self._matrix_rows(op, addresses, op.result.type.numel * dtype.itemsize)
        return as_registers(self.warp.ldmatrix(op, rows, op.attrs["transposed"]), dtype)

    def do_nv_stmatrix(self, op: Op, addresses: Array, values: Array, mask: Array) -> None:
        rows = self._matrix_rows(op, addresses, len(values) * values.itemsize)
        self.warp.stmatrix(op, rows, as_bytes(self.full(values), len(rows)).view("u2"), op.attrs["transposed"])

    def do_nv_cp_async(self, op: Op, pointers: Array, masks: Array, addresses: Array) -> None:
        words = op.attrs["size"] // 4
        zero = np.uint32(0)
        data = as_bytes(
            self.memory.load(op, *self.elements_at(op, pointers, masks, words, 4), zero, t.uint32), len(pointers)
        )
        self.warp.cp_async(op, self.shared_addresses(op, addresses), data)

    def do_nv_load_misaligned(self, op: Op, pointers: Array, room: Array) -> Array:
        dtype, steps = op.result.dtype, np.arange(op.result.type.numel // len(pointers))[:, None]
        addresses = self.full(pointers)[:, None] + (steps * dtype.itemsize).astype("u8")
        is_live, zero = steps < self.full(room)[:, None], np.zeros((), storage(dtype))
        return self.memory.load(op, addresses, is_live, zero, dtype).reshape(-1, self.lanes)

    def do_nv_load_around(self, op: Op, pointers: Array, masks: Array, other: Array) -> Array:
        """Only the word that is pointed to must be in a tensor. Its neighbours outside one come back as NaN's bits."""
        pointers, masks, outside = self.full(pointers), self.full(masks), np.int32(-1)
        self.memory.load(op, pointers, masks, outside, t.int32)
        addresses = (pointers & ~np.uint64(15))[:, None] + np.arange(0, 16, 4, dtype="u8")[:, None]
        is_inside = np.any(
            [addresses - np.uint64(each.address) <= each.size - 4 for each in self.memory.buffers if each.size >= 4],
            axis=0,
        )
        loaded = self.memory.load(op, addresses, masks[:, None] & is_inside, outside, t.int32)
        return np.where(masks[:, None], loaded, self.full(other).reshape(loaded.shape)).reshape(-1, self.lanes)

    def do_nv_cp_async_commit(self, op: Op) -> None:
        self.warp.copies.commit()

    def do_nv_cp_async_wait(self, op: Op) -> None:
        self.warp.copies.wait(op.attrs["pending"])

    def do_nv_proxy_fence(self, op: Op) -> None:
        self.warp.proxy_fence()

    def _shared_operand(self, op: Op, side: int, low: Array, rows: range) -> Array:
        dtype, high = op.attrs["atom"].dtypes[side], op.attrs["b_high" if side else "a_high"]
        matrix = SharedMatrix.of_wgmma(high << 32 | self.uniform(op, low) % 2**32)
        transposed, group = op.attrs["transposed"][side], self.warp.products.open
        data = self.warp.shared_operand(op, matrix, rows, dtype.itemsize, transposed, group)
        return numbers(data.view(storage(dtype)), dtype)

    def do_nv_wgmma(self, op: Op, a: Array, b: Array, c: Any) -> _Unfinished:
        """Each warp of the four does 16 rows."""
        atom, first = op.attrs["atom"], 16 * (self.subgroup % 4)
        self.warp.check_wgmma_fence(op)
        if op.attrs["a_high"] is None:
            left = wgmma_rows(numbers(self.full(a), atom.dtypes[0]), atom.dtypes[0].bits)
        else:
            left = self._shared_operand(op, 0, a, range(first, first + 16))
        right, c = self._shared_operand(op, 1, b, range(atom.shape[1])), _registers(c)
        total = wgmma_sum(left, right, c if op.attrs["accumulate"] else np.zeros_like(c), atom.dtypes[0].is_fp8())
        return _Unfinished(total, self.warp.products.open, op)

    def do_take(self, op: Op, *operands: Any) -> Any:
        running = [operand for operand in operands if isinstance(operand, _Unfinished)]
        taken = super().do_take(op, *map(_registers, operands))
        return _Unfinished(taken, running[-1].group, running[-1].op) if running else taken

    def do_nv_wgmma_fence(self, op: Op, *operands: Any) -> tuple[Any, ...]:
        self.warp.has_wgmma_fence = True
        return operands

    def do_nv_computed(self, op: Op, registers: Array) -> None:
        """It only holds back LLVM."""

    def do_nv_wgmma_commit(self, op: Op) -> None:
        self.warp.wgmma_commit()

    def do_nv_wgmma_wait(self, op: Op, *operands: Any) -> list[Any]:
        self.warp.products.wait(op.attrs["pending"])
        return [v.registers if isinstance(v, _Unfinished) and v.group.done else v for v in operands]
