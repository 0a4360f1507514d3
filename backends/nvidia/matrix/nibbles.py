"""Unpacks the two 4-bit weights of a byte together, where they end up in one register.

    digit(word >> 8 * place), digit(word >> 8 * place + 4)   →   digits(byte(word, place) * 0x1001)

The product has the low nibble at the bottom of its lower half, and the high one at the bottom of its upper half, which
is where a pair of 16-bit floats wants them. That replaces two shifts and a permutation, on the unit that bounds
unpacking, by one instruction on another. A byte of a word in shared memory is loaded as a byte, and so costs nothing.

Which byte a thread takes depends on its lane. It assumes nothing: the shifts are worked out for every thread.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....compiler.analysis.constants import by_definition, known_integers
from ....compiler.analysis.sources import sources
from ....compiler.gpu import MOST_THREADS
from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.numbers import Array, storage
from ....compiler.ir.types import int32, uint8, uint16
from ....compiler.layout.bits import log2

_NIBBLE, _BYTE = 4, 8  # bits
_BOTH_HALVES = 1 + (1 << 16 - _NIBBLE)


def _in_every_thread(op: Op, *operands: Array) -> Array | None:
    """The registers of its result, with a row for each thread, if they follow from its operands and the thread."""
    array: Array | None
    if op.name == "thread_id":
        array = np.arange(MOST_THREADS)[:, None]
    elif op.name in ("constant", "literal"):
        array = np.array(op.attrs.get("values", op.result.constant))
    elif op.name == "take":
        array = np.hstack(operands)[:, np.atleast_1d(op.attrs["indices"])]
    elif op.name == "broadcast":
        array = operands[0]
    else:
        array = by_definition(op, *operands) if op.definition.elementwise else None
    if array is None:
        return None
    return np.broadcast_to(array.astype(storage(op.result.dtype)), (MOST_THREADS, op.result.type.numel))


def _before_widening(value: Value) -> Value:
    """The integer from which it was cast without losing a bit."""
    while (cast := value.made_by("cast")) and cast.source.dtype.is_int():
        if not _BYTE <= cast.source.dtype.bits <= value.dtype.bits:
            break
        value = cast.source
    return value


class _Bytes(NamedTuple):
    """Digits of which each pair is the low and the high nibble of one byte."""

    words: Op  # the `take` that repeats each word for both
    amounts: Value  # by which they are shifted

    @property
    def firsts(self) -> tuple[int, ...]:
        return tuple(range(0, self.amounts.type.numel, 2))


def _as_bytes(digit: Op) -> _Bytes | None:
    shift = _before_widening(digit.source).made_by("shr")
    words = shift and _before_widening(shift.left).made_by("take")
    if not shift or not words or len(words.operands) > 1 or digit.attrs["mask"] >> _NIBBLE:
        return None
    indices, bits = words.attrs["indices"], words.result.dtype.bits
    if bits > int32.bits or indices[::2] != indices[1::2]:
        return None
    if (amounts := known_integers(shift.right, lambda op: len(op.results) == 1, _in_every_thread)) is None:
        return None
    low, high = amounts[:, ::2], amounts[:, 1::2]
    is_a_byte = (low % _BYTE == 0) & (0 <= low) & (low < bits) & (high == low + _NIBBLE)
    return _Bytes(words, shift.right) if is_a_byte.all() else None


class _Unpacker(Rewriter):
    def __init__(self, function: Function, found: Mapping[Op, _Bytes]) -> None:
        super().__init__(function)
        self.found, self.users = found, function.body.users()
        self.narrowed = {load: digit for digit in found if (load := self._only_load(digit))}
        self.loaded: dict[Op, Value] = {}  # the bytes of the digits whose load is narrowed

    def _only_load(self, digit: Op) -> Op | None:
        """One from shared memory, a word at a time, whose words each give one byte to these digits and no more."""
        load, pairs = self.found[digit].words.source.made_by("shared.load"), digit.result.type.numel // 2
        if not load or not load.operands[0].type.numel == load.result.type.numel == pairs:
            return None
        user = load
        while user is not digit and len(user.results) == len(self.users[user.results[0]]) == 1:
            (user,) = self.users[user.result]
        return load if user is digit else None

    def _places(self, found: _Bytes) -> Value:
        """Which byte of its word each pair is. That follows from the thread's number, so it can be had anywhere."""
        with self.own_mapping():
            self.copy_ops(sources([found.amounts], lambda op: True))
            return self.shr(self.cast(self.op("take", self[found.amounts], indices=found.firsts), int32), log2(_BYTE))

    def _narrow_load(self, load: Op, found: _Bytes) -> Value:
        words = found.words.attrs["indices"][::2]
        addresses = self.add(self.op("take", self[load.operands[0]], indices=words), self._places(found))
        attrs = {"offsets": tuple(load.attrs["offsets"][n] for n in words), "type": uint8.with_shape((len(words),))}
        return self.op(load.name, addresses, **load.attrs | attrs)

    def _bytes(self, digit: Op) -> Value:
        found = self.found[digit]
        if digit in self.loaded:
            return self.cast(self.loaded[digit], int32)
        words = self.op("take", self[found.words.result], indices=found.firsts)
        if words.dtype.bits == _BYTE:
            return self.cast(self.bitcast(words, uint8), int32)
        return self.op("nv.byte", self.cast(words, int32), self._places(found))

    def visit(self, op: Op) -> Sequence[Value]:
        if digit := self.narrowed.get(op):
            self.loaded[digit] = self._narrow_load(op, self.found[digit])
        if op not in self.found:
            return self.copy(op)
        self.function.remark("arithmetic", "these 4-bit integers are unpacked a byte at a time", op.location)
        return self.copy(op, [self.op("repack", self.mul(self._bytes(op), _BOTH_HALVES), to=uint16)])


@compiler_pass
def unpack_whole_bytes(lanes: Function) -> Function:
    """Takes lane IR whose pairs are as they will be used. Returns its argument, or else leaves dead code."""
    found = {op: each for op in lanes.body.walk() if op.name == "nv.digit" and (each := _as_bytes(op))}
    return _Unpacker(lanes, found).run() if found else lanes
