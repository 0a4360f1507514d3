"""Global memory as the evaluator sees it: the bytes of the host tensors that a launch may touch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..ir import ExecutionError, Op
from ..ir.numbers import Array, decode, encode, held_as_bits, storage
from ..ir.types import DType, Type


@dataclass(frozen=True)
class Buffer:
    name: str
    address: int
    size: int

    @cached_property
    def bytes(self) -> Array:
        return np.frombuffer((ctypes.c_ubyte * self.size).from_address(self.address), "u1")

    def view(self, dtype: np.dtype) -> tuple[Array, int]:
        """The aligned elements of this buffer, and the address of the first."""
        skip = -self.address % dtype.itemsize
        return self.bytes[skip : skip + (self.size - skip) // dtype.itemsize * dtype.itemsize].view(
            dtype
        ), self.address + skip


_UPDATES = {
    **{"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"min": np.minimum, "max": np.maximum, "xchg": lambda old, new: new},
}


class Memory:
    """`find_others` lists the process's other tensors, for pointers that a kernel loads from a table."""

    def __init__(self, buffers: Iterable[Buffer], find_others: Callable[[], Iterable[Buffer]] = tuple) -> None:
        self.buffers, self.find_others = list(buffers), find_others
        self.version = 0  # changes whenever the contents may have, so that a spinning program knows when to look again

    def _places(self, op: Op, addresses: Array, dtype: np.dtype) -> Iterable[tuple[Array, Array, Array]]:
        """For each buffer touched: its elements, which of the addresses fall in it, and their indices."""
        if (addresses & np.uint64(dtype.itemsize - 1)).any():
            raise ExecutionError(f"{op.name} at an address that is not a multiple of {dtype.itemsize}", op.location)
        remaining = np.arange(addresses.size)
        while remaining.size:
            elements, base = self._buffer_at(op, int(addresses[remaining[0]]), dtype.itemsize).view(dtype)
            index = (addresses[remaining] - np.uint64(base)) // np.uint64(dtype.itemsize)
            inside = index < elements.size
            yield elements, remaining[inside], index[inside]
            remaining = remaining[~inside]

    def _buffer_at(self, op: Op, address: int, size: int) -> Buffer:
        for buffer in self.buffers:
            if buffer.address <= address <= buffer.address + buffer.size - size:
                return buffer
        for buffer in self.find_others():
            if buffer.address <= address <= buffer.address + buffer.size - size:
                self.buffers.append(buffer)
                return buffer
        raise ExecutionError(f"{op.name} at address {address:#x}, which is outside every tensor", op.location)

    def load(self, op: Op, addresses: Array, mask: Array, other: Array, scalar: Type) -> Array:
        addresses, mask, other = np.broadcast_arrays(addresses, mask, other)
        result, live = other.copy(), addresses[mask]
        loaded = np.empty(live.size, storage(scalar))
        for elements, which, index in self._places(op, live, loaded.dtype):
            loaded[which] = elements[index]
        result[mask] = loaded
        return result

    def store(self, op: Op, addresses: Array, mask: Array, values: Array, scalar: Type) -> None:
        addresses, mask, values = np.broadcast_arrays(addresses, mask, values)
        live = values[mask]
        for elements, which, index in self._places(op, addresses[mask], storage(scalar)):
            self.version += elements[index].tobytes() != live[which].tobytes()
            elements[index] = live[which]

    def update(self, op: Op, addresses: Array, mask: Array, *operands: Array) -> Array:
        """An `atomic` or an `atomic_cas`. Elements that share an address take their turns in order."""
        scalar: DType = op.operands[-1].dtype
        addresses, mask, *arrays = np.broadcast_arrays(addresses, mask, *operands)
        old, waiting = np.zeros(addresses.size, storage(scalar)), np.flatnonzero(mask)
        flat, arrays = addresses.ravel(), [array.ravel() for array in arrays]
        while waiting.size:
            first = np.unique(flat[waiting], return_index=True)[1]
            turn, waiting = waiting[first], np.delete(waiting, first)
            old[turn] = before = self.load(op, flat[turn], True, old[turn], scalar)
            if len(arrays) == 2:
                after = np.where(before == arrays[0][turn], arrays[1][turn], before)
            else:
                after = _UPDATES[op.attrs["kind"]](decode(before, scalar), decode(arrays[0][turn], scalar))
            self.store(op, flat[turn], True, encode(after, scalar) if held_as_bits(scalar) else after, scalar)
        return old.reshape(addresses.shape)
