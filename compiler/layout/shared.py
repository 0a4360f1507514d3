"""Layouts of tiles in shared memory, and the instructions that move tiles between there and registers.

A swizzle is an XOR of offsets, so it assumes that a tile's address is added last, and is aligned to the widest vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..ir.types import Shape
from .bits import axis_bits, image, log2, moved_bits, powers_below
from .registers import Layout

# The bytes that one lane moves at a time. No target could use more: a launch tells only whether 16 divides a pointer.
WIDEST_ACCESS = 16
BANK_ROW = 128  # bytes in 32 banks of 4: the default of `Hardware.bank_row`


@dataclass(frozen=True)
class SharedLayout:
    """`offsets[n]` is what bit n of an element's index adds, by XOR, to its offset in elements."""

    space = "shared"

    shape: Shape
    offsets: tuple[int, ...]

    def offset(self, index: int) -> int:
        return image(self.offsets, index)

    @property
    def size(self) -> int:
        return 1 << max(self.offsets, default=0).bit_length()

    def adjacent(self) -> tuple[int, ...]:
        """The index bits that step 1, 2, 4, ... elements on, for as long as no swizzle disturbs them."""
        found: list[int] = []
        while sum(bool(offset & (step := 1 << len(found))) for offset in self.offsets) == 1 and step in self.offsets:
            found.append(1 << self.offsets.index(step))
        return tuple(found)

    @property
    def inner_axis(self) -> int:
        first = self.adjacent()[:1]
        return next((n for n in range(len(self.shape)) if first and first[0] in axis_bits(self.shape, n)), -1)

    def permuted(self, order: Sequence[int]) -> SharedLayout:
        return self.with_axes(tuple(self.shape[axis] for axis in order), order)

    def with_axes(self, shape: Shape, sources: Sequence[int]) -> SharedLayout:
        """The layout of a view whose axis n is this one's axis `sources[n]`, perhaps shortened."""
        source = {now: was for was, now in moved_bits(self.shape, shape, sources).items()}
        return SharedLayout(shape, tuple(self.offset(source[bit]) for bit in powers_below(math.prod(shape))))

    def __repr__(self) -> str:
        return f"<shared {' '.join(map(str, self.offsets))}>"


def in_order(shape: Shape, bits: Sequence[int], swizzle: dict[int, int] | None = None) -> SharedLayout:
    """`bits` from the fastest to the slowest. `swizzle[a] = b` makes bit a flip the place of bit b as well."""
    place = {bit: 1 << position for position, bit in enumerate(bits)}
    flips = {bit: place[other] for bit, other in (swizzle or {}).items()}
    return SharedLayout(shape, tuple(place.get(bit, 0) ^ flips.get(bit, 0) for bit in powers_below(math.prod(shape))))


@lru_cache(maxsize=1024)
def swizzled(
    shape: Shape, itemsize: int, axis: int, row_bytes: int = BANK_ROW, bank_row: int = BANK_ROW
) -> SharedLayout:
    """Panels of rows that run along `axis`. Each 16-byte chunk moves within its row by the number of its bank row,
    so that a column of chunks covers all banks."""
    along = axis_bits(shape, axis)
    row = along[: log2(row_bytes // itemsize)]
    others = [
        bit for other in reversed(range(len(shape))) if other != axis % len(shape) for bit in axis_bits(shape, other)
    ]
    bits = [*row, *others, *along[len(row) :]]
    chunks, bank_rows = row[log2(WIDEST_ACCESS // itemsize) :], bits[log2(bank_row // itemsize) :]
    return in_order(shape, bits, dict(zip(bank_rows, chunks)))


class Bit(NamedTuple):
    of: str  # "lane" or "register"
    position: int


def lane_bits(*positions: int) -> tuple[Bit, ...]:
    return tuple(Bit("lane", position) for position in positions)


def register_bits(*positions: int) -> tuple[Bit, ...]:
    return tuple(Bit("register", position) for position in positions)


@dataclass(frozen=True)
class CopyAtom:
    """One instruction between shared memory and a subgroup's registers. Each lane gives the address of one row.

    `row` says which lanes or registers get the elements along a row; `address` says, for each bit of the number of
    the lane that gave the address, which lanes or registers get that row.
    """

    op: str
    itemsize: int
    row: tuple[Bit, ...]
    address: tuple[Bit, ...]
    attrs: tuple[tuple[str, object], ...] = ()


class Copy(NamedTuple):
    """An atom fitted to a layout."""

    atom: CopyAtom
    registers: tuple[int, ...]  # the index bits of one instruction's registers, in its order
    addresses: tuple[int, ...]  # the index bit of the row that each bit of the lane's number addresses


def _fit(atom: CopyAtom, layout: Layout, adjacent: Sequence[int], registers: Sequence[int]) -> Copy | None:
    chosen: dict[int, int] = {}
    if len(adjacent) < len(atom.row):
        return None
    for (of, position), bit in zip(atom.row, adjacent):
        if (layout.lanes[position] != bit) if of == "lane" else (bit not in registers):
            return None
        if of == "register":
            chosen[position] = bit
    spare = [bit for bit in registers if bit not in chosen.values()]
    open_positions = sorted(position for of, position in atom.address if of == "register")
    if len(spare) < len(open_positions):
        return None
    chosen |= zip(open_positions, spare)
    addresses = tuple((layout.lanes if of == "lane" else chosen)[position] for of, position in atom.address)
    ignored = (0,) * (len(layout.lanes) - len(addresses))  # an instruction with few rows reads only the first lanes
    return Copy(atom, tuple(chosen[position] for position in sorted(chosen)), addresses + ignored)


def best_copy(
    op: str, layout: Layout, adjacent: Sequence[int], itemsize: int, atoms: Sequence[CopyAtom], registers: Sequence[int]
) -> Copy:
    """The instruction that moves the most at a time: one of `atoms`, or else `op` on a plain vector.

    `registers` are the bits to be moved, those that should share an instruction first.
    """
    lanes = lane_bits(*range(len(layout.lanes)))
    widths = reversed(range(log2(WIDEST_ACCESS // itemsize) + 1))
    plain = [CopyAtom(op, itemsize, register_bits(*range(width)), lanes) for width in widths]
    fitted = (_fit(atom, layout, adjacent, registers) for atom in (*plain, *atoms) if atom.itemsize == itemsize)
    return max(filter(None, fitted), key=lambda copy: len(copy.registers))


def conflict_free(
    shape: Shape, bits: Sequence[int], vector: Sequence[int], copies: Sequence[Copy], bank_row: int
) -> SharedLayout:
    """A layout of `bits`, starting with `vector`, in which neither of two copies has bank conflicts."""
    itemsize = copies[0].atom.itemsize
    width = log2(bank_row // itemsize) - len(vector)
    # The lanes whose rows together fill the banks once are served together, so they must all differ in their bank.
    together = [copy.addresses[: max(0, log2(bank_row // itemsize) - len(copy.atom.row))] for copy in copies]
    first, second = ([bit for bit in lanes if bit and bit not in vector] for lanes in together)
    order = list(dict.fromkeys([*first, *second, *(bit for bit in bits if bit not in vector)]))
    banks = order[:width]
    unplaced, unused = [bit for bit in second if bit not in banks], [bit for bit in banks if bit not in second]
    return in_order(shape, [*vector, *order], dict(zip(unplaced, reversed(unused))))
