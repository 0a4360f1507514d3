"""The 2D block copies as copy atoms, and which one moves a tile that lies in a given layout.

The shapes are from cl_intel_subgroup_2d_block_io, and their fragments from SPV_INTEL_2d_block_io, "Mapping Block Data
to Invocations". Here a row is whatever is contiguous in memory, which may be a column of the tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ....compiler.layout.bits import coordinate, powers_below, span
from ....compiler.layout.mma import Fragment, Step, columns, rows
from ....compiler.layout.registers import Layout

WORD = 4  # bytes; a block starts at a multiple of this within its row
_READ_HEIGHTS = (8, 16, 32)  # lower ones exist, but the hardware pads some of them; the surface cuts these short
_WRITE_HEIGHTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class BlockAtom:
    """One instruction between global memory and a subgroup's registers."""

    name: str  # of the built-in, after "intel_sub_group_2d_block_"
    itemsize: int
    fragment: Fragment
    word: int  # the bytes in each item of the array that a lane passes
    unit: int  # the bytes in which its x coordinate counts

    @property
    def stores(self) -> bool:
        return self.name.startswith("write")

    def __repr__(self) -> str:
        return self.name


def _plain(kind: str, itemsize: int, height: int, width: int, blocks: int = 1) -> BlockAtom:
    """Rows are dealt to the lanes: two elements to a lane if there are 32, and two rows at a time if there are 8."""
    across, down = columns(*powers_below(width)), rows(*powers_below(height))
    packed, steps = int(width == 32), across + down
    further = columns(*(width * block for block in powers_below(blocks)))
    fragment = Fragment(steps[:packed] + steps[packed + 4 :] + further, steps[packed : packed + 4])
    word = WORD if kind == "read_transform" else itemsize << packed
    return BlockAtom(f"{kind}_{8 * itemsize}b_{height}r{width}x{blocks}c", itemsize, fragment, word, itemsize)


def _transposing(itemsize: int) -> BlockAtom:
    """Each lane gets eight words of its own row. It moves words, so narrower elements travel packed."""
    fragment = Fragment(columns(*powers_below(8 * WORD // itemsize)), rows(1, 2, 4, 8))
    return BlockAtom("read_transpose_32b_16r8x1c", itemsize, fragment, WORD, WORD)


def _table() -> Iterator[BlockAtom]:
    for height, blocks in product(_READ_HEIGHTS, (1, 2)):
        yield from (_plain("read", itemsize, height, 32 // itemsize, blocks) for itemsize in (1, 2, 4))
    yield from (_plain("read", 4, height, 16) for height in _READ_HEIGHTS)
    yield from (_plain("read_transform", 1, 32, 16, blocks) for blocks in (1, 2, 4))
    yield from (_plain("read_transform", 2, height, 16, blocks) for height, blocks in product((16, 32), (1, 2)))
    yield from map(_transposing, (1, 2, 4))
    yield from (_plain("write", itemsize, height, 16) for itemsize, height in product((1, 2, 4), _WRITE_HEIGHTS))


ATOMS = tuple(_table())
_STEP_BYTES = 32  # of K, in one DPAS
_MOST_HELD = 256  # bytes of B in each lane: a quarter of its registers


@dataclass(frozen=True)
class BlockCopy:
    """An atom fitted to a layout."""

    atom: BlockAtom
    layout: Layout
    axis: int  # of the tile, along which memory is contiguous

    def step(self, index: int) -> Step:
        """An index into the tile as (row, column) in memory."""
        return coordinate(self.layout.shape, 1 - self.axis, index), coordinate(self.layout.shape, self.axis, index)

    @property
    def own_bits(self) -> list[int | None]:
        """The index bit of each of the atom's register bits; None where it reads what this subgroup does not need."""
        bit_of = {self.step(bit): bit for bit in self.layout.registers}
        return [bit_of.get(step) for step in self.atom.fragment.registers]

    @property
    def starts(self) -> list[int]:
        """The index at which each of a subgroup's instructions starts."""
        return span(bit for bit in self.layout.registers if bit not in self.own_bits)

    def fits(self) -> bool:
        splits_a_word = any(0 < self.step(bit)[1] * self.atom.itemsize < WORD for bit in self.layout.subgroups)
        exact = not self.atom.stores or None not in self.own_bits
        return tuple(map(self.step, self.layout.lanes)) == self.atom.fragment.lanes and exact and not splits_a_word

    def __repr__(self) -> str:
        return f"{len(self.starts)} x {self.atom}"


def best_block_copy(layout: Layout, axis: int, itemsize: int, stores: bool, packs_rows: bool) -> BlockCopy | None:
    """The fewest instructions, and then the least waste. Only the layout decides, so C and D get atoms of their own:
    A's would fit them only when all are 16 bits wide. With `packs_rows`, rows should share words, as in DPAS's B."""
    copies = (BlockCopy(atom, layout, axis) for atom in ATOMS if (atom.itemsize, atom.stores) == (itemsize, stores))

    def cost(copy: BlockCopy) -> tuple[bool, bool, int, int]:
        # Blocks that serve two steps along K would all have to stay in registers for the second.
        is_tall = any(row * itemsize >= _STEP_BYTES for row, _ in copy.atom.fragment.registers)
        lingers = packs_rows and is_tall and layout.count * itemsize > _MOST_HELD
        return ("transform" in copy.atom.name) != packs_rows, lingers, len(copy.starts), copy.own_bits.count(None)

    return min(filter(BlockCopy.fits, copies), key=cost, default=None)
