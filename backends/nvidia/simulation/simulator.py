"""NVIDIA's matrix and copy instructions, written from the PTX ISA manual and not from the compiler's own tables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from ....compiler.evaluate.banks import Banked
from ....compiler.evaluate.simulator import Simulator, as_bytes, as_registers
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir import types as t
from ....compiler.ir.numbers import Array, decode, storage

_LANE = np.arange(32)
_GROUP, _IN_GROUP = _LANE // 4, _LANE % 4  # the manual's groupID and threadID_in_group
_FP32_BITS, _FP8_SUM_BITS = 24, 14  # significant bits; the manual leaves the second open, and it is measured
SHARED_WINDOW = 1024  # where a program's shared memory starts among the hardware's addresses


def _a_places(count: int, itemsize: int) -> tuple[Array, Array]:
    """The row and the column of each of a lane's elements of A."""
    packed = max(1, 4 // itemsize)
    register, within = np.divmod(np.arange(count)[:, None], packed)
    return _GROUP + 8 * (register % 2), (_IN_GROUP + 4 * (register // 2)) * packed + within


def _b_places(count: int, itemsize: int) -> tuple[Array, Array]:
    packed = max(1, 4 // itemsize)
    register, within = np.divmod(np.arange(count)[:, None], packed)
    return (_IN_GROUP + 4 * register) * packed + within, _GROUP + 0 * register


@cache
def _c_places(count: int) -> tuple[Array, Array]:
    index = np.arange(count)[:, None]
    return _GROUP + 8 * (index // 2 % 2), 8 * (index // 4) + 2 * _IN_GROUP + index % 2


def _numbers(elements: Array, dtype: t.DType) -> Array:
    if dtype is t.float32:  # as tf32
        elements = (elements.view("u4") & np.uint32(0xFFFFE000)).view("f4")
    return decode(elements, dtype).astype("f8")


def _cut_to(numbers: Array, exponents: Array, bits: int) -> Array:
    """Toward zero, keeping `bits` bits below 2 ** `exponents`."""
    return np.ldexp(np.trunc(np.ldexp(numbers, bits - exponents)), exponents - bits)


def _accumulated(product: Array, c: Array) -> Array:
    """Tensor cores round an fp32 sum toward zero."""
    if c.dtype.kind != "f":
        return (product.astype("i8") + c).astype(c.dtype)
    total = product + c
    return (total if c.itemsize == 8 else _cut_to(total, np.frexp(total)[1], _FP32_BITS)).astype(c.dtype)


def _narrow_sum(terms: Array) -> Array:
    """How wgmma adds fp8 products and the accumulator, along the last axis: each is cut to a few bits below the
    largest, and so is their sum."""
    largest = np.frexp(np.abs(terms).max(-1, keepdims=True))[1]
    total = _cut_to(terms, largest, _FP8_SUM_BITS).sum(-1)
    return _cut_to(total, np.frexp(total)[1], _FP8_SUM_BITS).astype("f4")


def swizzled_address(address: Array, swizzle: int) -> Array:
    return address ^ ((address >> 7) & (swizzle // 16 - 1)) << 4


@cache
def _operand_addresses(descriptor: int, rows: range, depth: int, itemsize: int, transposed: bool) -> Array:
    """The address of each element of an M × K or N × K operand."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    width = {0: 16, 1: 128, 2: 64, 3: 32}[descriptor >> 62 & 3]
    row, k = np.array(rows)[:, None], np.arange(depth)
    if not transposed:
        offset = row // 8 * stride + row % 8 * width + k * itemsize // width * leading + k * itemsize % width
    else:
        along, down = (stride, leading) if width == 16 else (leading, stride)
        offset = row * itemsize // width * along + row * itemsize % width + k // 8 * down + k % 8 * width
    return swizzled_address(start + offset, width) - SHARED_WINDOW


@dataclass
class _Group:
    """Asynchronous work that is committed, and waited for, together."""

    finishers: list[Callable[[], None]] = field(default_factory=list)
    done: bool = False


class Queue:
    def __init__(self) -> None:
        self.open, self.committed = _Group(), list[_Group]()

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = _Group()

    def wait(self, pending: int) -> None:
        while len(self.committed) > pending:
            group = self.committed.pop(0)
            for finish in group.finishers:
                finish()
            group.done = True


@dataclass(frozen=True)
class _Unfinished:
    """The registers of a wgmma that is still running. Only another wgmma may use them."""

    registers: Array
    group: _Group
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
        self.copies, self.products, self.fenced = Queue(), Queue(), False
        # The time of each subgroup's last proxy fence; the tensor cores see no later store of its.
        self.fences = self.state.other.setdefault("fences", np.zeros(len(self.partition), "i4"))

    def do_nv_shared_address(self, op: Op, offset: Array) -> Array:
        return offset + np.int32(SHARED_WINDOW)

    def do_nv_vote(self, op: Op, flag: Array) -> Array:
        return flag.any(-1, keepdims=True)

    def do_nv_mma(self, op: Op, a: Array, b: Array, c: Array) -> Array:
        (m, n, k), (a_type, b_type, _) = op.attrs["atom"].shape, op.attrs["atom"].dtypes
        count = len(c) * 32 // (m * n)
        a, b, c = (self.full(registers).reshape(count, -1, 32) for registers in (a, b, c))
        left, right = np.empty((count, m, k)), np.empty((count, k, n))
        left[:, *_a_places(a.shape[1], a_type.itemsize)] = _numbers(a, a_type)
        right[:, *_b_places(b.shape[1], b_type.itemsize)] = _numbers(b, b_type)
        return _accumulated((left @ right)[:, *_c_places(c.shape[1])], c).reshape(-1, 32)

    def _matrix_rows(self, op: Op, addresses: Array, total_bytes: int) -> Array:
        """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i."""
        count = total_bytes // 4 // len(addresses)
        return self.shared_addresses(op, addresses)[:, : 8 * count].reshape(-1, 8)

    def do_nv_ldmatrix(self, op: Op, addresses: Array) -> Array:
        dtype = storage(op.result.dtype)
        rows = self._matrix_rows(op, addresses, op.result.type.numel * dtype.itemsize)
        matrices = self.shared.load(op, self.clock, rows, 16).view("u2")
        matrices = matrices.transpose(0, 2, 1) if op.attrs["transposed"] else matrices
        return as_registers(matrices.reshape(-1, 32, 2), dtype)

    def do_nv_stmatrix(self, op: Op, addresses: Array, values: Array, mask: Array) -> None:
        rows = self._matrix_rows(op, addresses, len(values) * values.itemsize)
        matrices = as_bytes(self.full(values), len(rows)).view("u2").reshape(-1, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if op.attrs["transposed"] else matrices
        self.shared.store(op, self.clock, rows, np.ascontiguousarray(matrices).view("u1"))

    def do_nv_cp_async(self, op: Op, pointers: Array, masks: Array, addresses: Array) -> None:
        words = op.attrs["size"] // 4
        zero = np.uint32(0)
        data = as_bytes(
            self.memory.load(op, *self.elements_at(op, pointers, masks, words, 4), zero, t.uint32), len(pointers)
        )
        targets = self.shared_addresses(op, addresses)
        claimed = self.shared.begin_copy(op, self.clock, targets, op.attrs["size"])
        self.copies.open.finishers.append(lambda: self.shared.land(self.clock, targets, data, claimed))

    def do_nv_cp_async_commit(self, op: Op) -> None:
        self.copies.commit()

    def do_nv_cp_async_wait(self, op: Op) -> None:
        self.copies.wait(op.attrs["pending"])

    def do_nv_proxy_fence(self, op: Op) -> None:
        """It covers this subgroup's stores so far, and those of others that it has synchronised with."""
        np.maximum(self.fences, self.clock.release(), out=self.fences)

    def begin_asynchronous_read(self, op: Op, words: Array, queue: Queue) -> None:
        shared = self.shared
        shared.note_read(op, self.clock, words)
        writer = shared.writer[words]
        if ((writer >= 0) & (shared.written_at[words] > self.fences[writer])).any():
            raise ExecutionError(f"{op.name} reads stores to shared memory that no proxy fence follows", op.location)
        shared.held[words] += 1

        def finish() -> None:
            shared.held[words] -= 1
            shared.read_at[self.clock.subgroup, words] = self.clock.known[self.clock.subgroup]

        queue.open.finishers.append(finish)

    def _shared_operand(self, op: Op, side: int, low: Array, rows: range) -> Array:
        atom = op.attrs["atom"]
        dtype, high = atom.dtypes[side], op.attrs["b_high" if side else "a_high"]
        descriptor = high << 32 | self.uniform(op, low) % 2**32
        addresses = _operand_addresses(descriptor, rows, atom.shape[2], dtype.itemsize, op.attrs["transposed"][side])
        step = max(1, 4 // dtype.itemsize)
        heads = addresses[::step] if op.attrs["transposed"][side] else addresses[:, ::step]
        self.begin_asynchronous_read(op, self.shared.words(op, heads, 4), self.products)
        return _numbers(self.shared.bytes.view(storage(dtype))[addresses // dtype.itemsize], dtype)

    def do_nv_wgmma(self, op: Op, a: Array, b: Array, c: Any) -> _Unfinished:
        """Each warp of the four does 16 rows."""
        atom, first = op.attrs["atom"], 16 * (self.subgroup % 4)
        if not self.fenced:
            raise ExecutionError("a wgmma follows other use of its registers with no wgmma.fence", op.location)
        if op.attrs["a_high"] is None:
            left = np.empty((16, atom.shape[2]))
            left[_a_places(len(a), a.itemsize)] = _numbers(self.full(a), atom.dtypes[0])
        else:
            left = self._shared_operand(op, 0, a, range(first, first + 16))
        right, c = self._shared_operand(op, 1, b, range(atom.shape[1])), _registers(c)
        c, (rows, columns) = c if op.attrs["accumulate"] else np.zeros_like(c), _c_places(len(c))
        if atom.dtypes[0].is_fp8():
            total = _narrow_sum(np.concatenate([left[rows] * right[columns], self.full(c)[..., None]], -1))
        else:
            total = _accumulated((left @ right.T)[rows, columns], c)
        return _Unfinished(total, self.products.open, op)

    def do_take(self, op: Op, *operands: Any) -> Any:
        running = [operand for operand in operands if isinstance(operand, _Unfinished)]
        taken = super().do_take(op, *map(_registers, operands))
        return _Unfinished(taken, running[-1].group, running[-1].op) if running else taken

    def do_nv_wgmma_fence(self, op: Op, *operands: Any) -> tuple[Any, ...]:
        self.fenced = True
        return operands

    def do_nv_computed(self, op: Op, registers: Array) -> None:
        """It only holds back LLVM."""

    def do_nv_wgmma_commit(self, op: Op) -> None:
        self.products.commit()
        self.fenced = False

    def do_nv_wgmma_wait(self, op: Op, *operands: Any) -> list[Any]:
        self.products.wait(op.attrs["pending"])
        return [v.registers if isinstance(v, _Unfinished) and v.group.done else v for v in operands]
