"""Global memory as the evaluator sees it: the bytes of the host tensors that a launch may touch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from ..ir import ExecutionError, Op
from ..ir.numbers import Array, decode, encode, held_as_bits, storage
from ..ir.types import DType, Type
from .views import View


@dataclass(frozen=True)
class Buffer:
    name: str
    address: int
    size: int
    view: View | None = None  # the tensor, where it may not be the whole of this storage
    _elements: dict[np.dtype, tuple[Array, int]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def tensor(self) -> View:
        return self.view or View(self.address, (self.size,), (1,), 1)

    def holds(self, address: int, size: int) -> bool:
        return self.address <= address <= self.address + self.size - size

    def elements(self, dtype: np.dtype) -> tuple[Array, int]:
        """The aligned elements of this buffer, and the address of the first."""
        if dtype not in self._elements:
            first = self.address + -self.address % dtype.itemsize
            size = (self.address + self.size - first) // dtype.itemsize * dtype.itemsize
            raw = memoryview((ctypes.c_ubyte * size).from_address(first))
            self._elements[dtype] = np.frombuffer(raw, dtype), first
        return self._elements[dtype]


_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "xchg": lambda old, new: new,
    "store": lambda old, new: new,
}


class Memory:
    """`find_others` lists the process's other tensors, for pointers that a kernel loads from a table."""

    def __init__(self, buffers: Iterable[Buffer], find_others: Callable[[], Iterable[Buffer]] = tuple) -> None:
        self.buffers, self.find_others = list(buffers), find_others
        self.version = 0  # changes whenever the contents may have, so that a spinning program knows when to look again
        self._overwritten: list[tuple[Array, Array, Array]] | None = None

    @contextmanager
    def undone(self) -> Iterator[None]:
        """What is written inside is put back afterwards."""
        self._overwritten = []
        try:
            yield
        finally:
            for elements, index, old in reversed(self._overwritten):
                elements[index] = old
            self._overwritten = None

    def _buffer_at(self, address: int, size: int) -> Buffer | None:
        for buffer in self.buffers:
            if buffer.holds(address, size):
                return buffer
        for buffer in self.find_others():
            if buffer.holds(address, size):
                self.buffers.append(buffer)
                return buffer
        return None

    def reaches(self, addresses: Array, size: int) -> Array:
        """Whether each address is in some tensor's storage. It stops looking at the first that is not."""
        inside = np.zeros(addresses.size, bool)
        while not inside.all() and (buffer := self._buffer_at(int(addresses[inside.argmin()]), size)):
            inside |= addresses - np.uint64(buffer.address) <= buffer.size - size
        return inside

    def _places(self, op: Op, addresses: Array, dtype: np.dtype) -> Iterator[tuple[Array, Array, Array]]:
        """For each buffer touched: its elements, which of the addresses fall in it, and their indices."""
        if int(np.bitwise_or.reduce(addresses)) % dtype.itemsize:
            raise ExecutionError(f"{op.name} at an address that is not a multiple of {dtype.itemsize}", op.location)
        which, shift = None, np.uint64(dtype.itemsize.bit_length() - 1)
        while addresses.size:
            if not (buffer := self._buffer_at(first := int(addresses[0]), dtype.itemsize)):
                raise ExecutionError(f"{op.name} at address {first:#x}, which is outside every tensor", op.location)
            elements, base = buffer.elements(dtype)
            index = (addresses - np.uint64(base)) >> shift
            if index.max() < elements.size:
                yield elements, slice(None) if which is None else which, index.view("i8")
                return
            inside, which = index < elements.size, np.arange(index.size) if which is None else which
            yield elements, which[inside], index[inside].view("i8")
            addresses, which = addresses[~inside], which[~inside]

    def _read(self, op: Op, addresses: Array, dtype: np.dtype) -> Array:
        loaded = np.empty(addresses.size, dtype)
        for elements, which, index in self._places(op, addresses, dtype):
            loaded[which] = elements.take(index)
        return loaded

    def load(self, op: Op, addresses: Array, mask: Array, other: Array, scalar: Type) -> Array:
        if np.asarray(mask).all() and np.broadcast(addresses, mask, other).shape == addresses.shape:
            return self._read(op, addresses.ravel(), storage(scalar)).reshape(addresses.shape)
        addresses, mask, other = np.broadcast_arrays(addresses, mask, other)
        result = other.copy()
        result[mask] = self._read(op, addresses[mask], storage(scalar))
        return result

    def store(self, op: Op, addresses: Array, mask: Array, values: Array, scalar: Type) -> None:
        addresses, mask, values = np.broadcast_arrays(addresses, mask, values)
        live = values[mask]
        for elements, which, index in self._places(op, addresses[mask], storage(scalar)):
            old = elements.take(index)
            elements[index] = live[which]
            self.version += old.tobytes() != elements.take(index).tobytes()
            if self._overwritten is not None:
                self._overwritten.append((elements, index, old))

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
            if op.attrs.get("kind") == "load":
                continue
            if len(arrays) == 2:
                after = np.where(before == arrays[0][turn], arrays[1][turn], before)
            else:
                after = _UPDATES[op.attrs["kind"]](decode(before, scalar), decode(arrays[0][turn], scalar))
            self.store(op, flat[turn], True, encode(after, scalar) if held_as_bits(scalar) else after, scalar)
        return old.reshape(addresses.shape)
