"""Layouts of tiles in tensor memory: a matrix unit's own store for its accumulators and some of its operands.

It has several times as many lanes as a subgroup. Each subgroup reaches only its own share of them, and moves runs of
neighbouring words between each of those lanes and a thread's registers.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.types import Shape
from .bits import image, log2, powers_below
from .registers import Layout, Team

WORD = 4  # bytes; a column of tensor memory has one in each lane


@dataclass(frozen=True)
class TensorLayout:
    """`lanes` says which bit of an element's index each bit of the lane's number stands for, and `offsets[n]` is what
    bit n of the index adds to the element's offset along its lane, in elements. Where a bit of the lane's number
    stands for none, the lanes that a subgroup's number tells apart hold copies, and other lanes stay empty."""

    space = "tensor"

    shape: Shape
    lanes: tuple[int, ...]
    offsets: tuple[int, ...]

    inner_axis = -1

    def offset(self, index: int) -> int:
        return image(self.offsets, index)

    def columns(self, itemsize: int) -> int:
        return -(-(sum(self.offsets) + 1) * itemsize // WORD)

    def in_registers(self, team: Team, itemsize: int, run: int) -> Layout:
        """The layout in which a team reads and writes it. Subgroups that reach the same lanes divide the columns, the
        farthest first. The threads of lanes that stay empty take every other `run` of a neighbour's elements."""
        own = log2(team.subgroup_size)
        whole_words = (bit for bit in powers_below(1 << len(self.offsets)) if self.offset(bit) * itemsize >= WORD)
        spare = sorted(whole_words, key=self.offset)
        subgroups = list(self.lanes[own:])
        while len(subgroups) < log2(team.subgroups):
            subgroups.append(spare.pop() if spare else 0)
        near = [0, *(bit for bit in spare if self.offset(bit) <= run)]
        return Layout(self.shape, tuple(bit or near[-1] for bit in self.lanes[:own]), tuple(subgroups))

    def __repr__(self) -> str:
        return f"<tensor {' '.join(map(str, self.lanes))} | {' '.join(map(str, self.offsets))}>"
