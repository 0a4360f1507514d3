"""A simulated program's shared memory, which finds races by keeping vector clocks.

Every subgroup has a clock, and knows the times up to which it has synchronised with each of the others. An access must
know of the last write to its bytes, and a write of every read since.
"""

from __future__ import annotations

from functools import cache, lru_cache

import numpy as np

from ..ir import ExecutionError, Op
from ..ir.numbers import Array

_WORD = 4  # races are tracked by word; two subgroups may write different bytes of one
_NOBODY, _IN_FLIGHT = -1, -2


@cache
def _unit(size: int) -> np.dtype:
    return np.dtype(f"V{size}")


@lru_cache(maxsize=2048)  # every iteration of a loop, in every program, has much the same addresses
def _covered(raw: bytes, size: int) -> tuple[Array, bool]:
    addresses = np.frombuffer(raw, "i4")
    words = np.unique(addresses // _WORD + np.arange(-(-size // _WORD))[:, None])
    return words, not (addresses % size).any()


class Clock:
    def __init__(self, subgroup: int, subgroups: int) -> None:
        self.subgroup, self.known = subgroup, np.zeros(subgroups, "i4")
        self.known[subgroup] = 1

    def release(self) -> Array:
        """What another subgroup learns by synchronising with this one now."""
        told = self.known.copy()
        self.known[self.subgroup] += 1
        return told

    def acquire(self, told: Array) -> None:
        np.maximum(self.known, told, out=self.known)


class SharedMemory:
    def __init__(self, size: int, subgroups: int) -> None:
        words = -(-size // 16) * 16 // _WORD
        self.size, self.bytes = size, np.full(words * _WORD, 0xFF, "u1")  # NaN in every float type
        self.writer, self.written_at = np.full(words, _NOBODY, "i4"), np.zeros(words, "i4")
        self.read_at = np.zeros((subgroups, words), "i4")
        self.loaded_at = np.zeros((subgroups, words), "i4")  # the same, for the reads that go to registers
        self.held = np.zeros(words, "i4")  # by how many asynchronous reads
        # A subgroup that knows of everyone's last write needs no check word by word, unless copies are asynchronous.
        self.last_write, self.has_copies = np.zeros(subgroups, "i4"), False

    def _fail(self, op: Op, problem: str) -> ExecutionError:
        return ExecutionError(f"{op.name} on shared memory: {problem}", op.location)

    def words(self, op: Op, addresses: Array, size: int) -> Array:
        """The words that accesses of `size` bytes cover, each once. They must be aligned and in bounds."""
        words, aligned = _covered(addresses.astype("i4").tobytes(), size)
        if words.size and (words[0] < 0 or words[-1] >= -(-self.size // _WORD)):
            raise self._fail(op, "out of bounds")
        if not aligned:
            raise self._fail(op, f"not aligned to {size} bytes")
        return words

    def _unseen_writes(self, op: Op, clock: Clock, words: Array) -> Array:
        if not self.has_copies and (self.last_write <= clock.known).all():
            return np.zeros(words.shape, bool)
        writer = self.writer.take(words)
        if (writer == _IN_FLIGHT).any():
            raise self._fail(op, "an asynchronous copy to it has not been waited for")
        return (writer >= 0) & (self.written_at.take(words) > clock.known.take(writer, mode="clip"))

    def note_read(self, op: Op, clock: Clock, words: Array) -> None:
        if self._unseen_writes(op, clock, words).any():
            raise self._fail(op, "race: it reads what other threads wrote, with no barrier between")
        self.read_at[clock.subgroup][words] = clock.known[clock.subgroup]

    def check_write(self, op: Op, clock: Clock, words: Array) -> Array:
        """Returns which of the words another subgroup has written, unseen."""
        if (self.read_at.take(words, 1) > clock.known[:, None]).any():
            raise self._fail(op, "race: it overwrites what other threads read, with no barrier between")
        if self.held[words].any():
            raise self._fail(op, "it overwrites what an asynchronous read has not finished with")
        return self._unseen_writes(op, clock, words)

    def units(self, size: int) -> Array:
        return self.bytes.view(_unit(size))

    def load(self, op: Op, clock: Clock, addresses: Array, size: int) -> Array:
        """For each address, `size` bytes along a new last axis."""
        self.note_read(op, clock, words := self.words(op, addresses, size))
        self.loaded_at[clock.subgroup][words] = clock.known[clock.subgroup]
        return self.units(size).take(addresses >> size.bit_length() - 1)[..., None].view("u1")

    def store(self, op: Op, clock: Clock, addresses: Array, data: Array) -> None:
        """`data` has each address's bytes along its last axis."""
        size = data.shape[-1]
        words = self.words(op, addresses, size)
        contested = words[self.check_write(op, clock, words)]
        before = self.bytes.view("u4")[contested]
        self.land(clock, addresses, data, words)
        # Subgroups that hold copies of a tile all write the same values, which is harmless.
        if size >= _WORD and (before != self.bytes.view("u4")[contested]).any():
            raise self._fail(op, "race: two threads write it, with no barrier between")

    def begin_copy(self, op: Op, clock: Clock, addresses: Array, size: int) -> Array:
        """Start an asynchronous write. Until `land` is given the words that this returns, nobody may touch them."""
        words = self.words(op, addresses, size)
        if (self.read_at.take(words, 1) > clock.known[:, None]).any() or self.held[words].any():
            raise self._fail(op, "race: it overwrites what may still be being read")
        self.writer[words], self.has_copies = _IN_FLIGHT, True
        return words

    def land(self, clock: Clock, addresses: Array, data: Array, words: Array) -> None:
        size = data.shape[-1]
        self.units(size)[addresses // size] = np.ascontiguousarray(data).view(_unit(size))[..., 0]
        self.note_write(clock, words)

    def note_write(self, clock: Clock, words: Array) -> None:
        self.writer[words] = clock.subgroup
        self.written_at[words] = self.last_write[clock.subgroup] = clock.known[clock.subgroup]
