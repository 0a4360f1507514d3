"""Matrix instructions as data, and how a `dot` is tiled over subgroups with one of them.

It assumes that a dot is at least as deep as its instruction. Rows and columns beyond a small tile's edge are copies,
which is harmless, but a copy along K would be added twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..ir.types import DType, Shape
from .bits import axis_bits, log2, span, stride
from .registers import Layout, Team

SCALES = ("a_scale", "b_scale")
OPERANDS = ("a", "b", "c", *SCALES)  # of a dot, in order
Step = tuple[int, int]  # (rows, columns); (0, 0) means a copy


@dataclass(frozen=True)
class Fragment:
    """How one instruction's operand lies in registers: the step that each bit of a register's, a lane's or (for an
    instruction that several subgroups issue together) a subgroup's number takes in the operand's matrix."""

    registers: tuple[Step, ...]
    lanes: tuple[Step, ...]
    subgroups: tuple[Step, ...] = ()


def rows(*steps: int) -> tuple[Step, ...]:
    return tuple((step, 0) for step in steps)


def columns(*steps: int) -> tuple[Step, ...]:
    return tuple((0, step) for step in steps)


@dataclass(frozen=True)
class MmaAtom:
    """D = A·B + C, with A of m × k and B of k × n. An operand with no fragment is read from shared memory.

    The lane operation `op` takes (a, b, c), each the fragments of several independent instructions end to end, and
    has this atom as its attribute `atom`. A block-scaled instruction's takes the fragments of both scales after those.
    """

    name: str
    op: str
    shape: tuple[int, int, int]  # m, n, k
    dtypes: tuple[DType, DType, DType]  # of A, B and C
    a: Fragment | None
    b: Fragment | None
    c: Fragment
    detail: Any = None  # for the back end's own use
    # The elements along K in each stored value of A and of B. Their fragments step through stored values.
    packing: tuple[int, int] = (1, 1)
    # For a block-scaled instruction: the elements along K that share a scale, and the fragments of A's scales, which
    # are m × k / block, and of B's, which are n × k / block.
    block: int | None = None
    a_scale: Fragment | None = None
    b_scale: Fragment | None = None

    def __repr__(self) -> str:
        return self.name


# Where an axis of C is another axis of an operand, or none of them.
_AXES_OF_C: dict[str, dict[int, int | None]] = {
    "a": {-1: None},
    "b": {-2: None},
    "c": {},
    "a_scale": {-1: None},
    "b_scale": {-2: None, -1: -2},
}


def _bit(shape: Shape, step: Step) -> int:
    """A step in the last two axes as an index bit. A step past the tile's edge makes a copy."""
    return step[0] * shape[-1] % (shape[-2] * shape[-1]) + step[1] % shape[-1]


@dataclass(frozen=True)
class TiledMma:
    """The three levels of a dot: the workgroup's tile, the tile of each subgroup (or team of subgroups that issues an
    instruction together), and the instruction's shape."""

    atom: MmaAtom
    batch: Shape
    workgroup_tile: tuple[int, int, int]
    # For each bit of the subgroup's number beyond the atom's own: (axis of C, step along it), or None for a copy.
    splits: tuple[tuple[int, int] | None, ...]

    @property
    def mma_shape(self) -> tuple[int, int, int]:
        return self.atom.shape

    @property
    def subgroup_tile(self) -> tuple[int, int, int]:
        (m, n, k), axes = self.workgroup_tile, [split[0] for split in self.splits if split]
        return m >> axes.count(-2), n >> axes.count(-1), k

    def shape(self, operand: str) -> Shape:
        """As it is stored."""
        (m, n, k), (in_a, in_b), block = self.workgroup_tile, self.atom.packing, self.atom.block or 1
        matrices = (m, k // in_a), (k // in_b, n), (m, n), (m, k // block), (n, k // block)
        return (*self.batch, *matrices[OPERANDS.index(operand)])

    def subgroup_bits(self, operand: str) -> tuple[int, ...]:
        """Where `splits` moves each subgroup within an operand."""
        shape = self.shape(operand)
        axes = ((split and _AXES_OF_C[operand].get(split[0], split[0])) for split in self.splits)
        return tuple(split[1] * stride(shape, axis) if split and axis else 0 for split, axis in zip(self.splits, axes))

    def layout(self, operand: str) -> Layout:
        shape, fragment = self.shape(operand), getattr(self.atom, operand)
        lanes, together = (tuple(_bit(shape, step) for step in steps) for steps in (fragment.lanes, fragment.subgroups))
        return Layout(shape, lanes, together + self.subgroup_bits(operand))

    def fragment_bits(self, operand: str) -> list[int]:
        return [_bit(self.shape(operand), step) for step in getattr(self.atom, operand).registers]

    def read_order(self, operand: str) -> tuple[int, ...]:
        """An operand's register bits, its fragment's first: an instruction takes consecutive registers, so those should
        come from one load."""
        return tuple(
            dict.fromkeys(bit for bit in (*self.fragment_bits(operand), *self.layout(operand).registers) if bit)
        )

    def instructions(self, k: int) -> list[tuple[int, int, int]]:
        """For each instruction that one subgroup issues at depth `k`: the index at which it starts in A, B and C."""
        (m, n, depth), own = self.workgroup_tile, self.fragment_bits("c")
        starts = span(bit for bit in self.layout("c").registers if bit not in own)
        in_a, in_b = self.atom.packing
        return [((c // n * depth + k) // in_a, (c // (m * n) * depth + k) // in_b * n + c % n, c) for c in starts]

    def scale_starts(self, k: int) -> tuple[list[int], list[int]]:
        """For the same instructions: the indices at which they start in A's scales, and in B's."""
        (m, n, depth), block, starts = self.workgroup_tile, self.atom.block, [c for *_, c in self.instructions(k)]
        assert block
        of_a, of_b = [c // n for c in starts], [c // (m * n) * n + c % n for c in starts]
        return [(row * depth + k) // block for row in of_a], [(row * depth + k) // block for row in of_b]

    def __repr__(self) -> str:
        levels = (self.workgroup_tile, self.subgroup_tile, self.mma_shape)
        return f"{self.atom} over {' / '.join('x'.join(map(str, level)) for level in levels)}"


def tile_mma(atom: MmaAtom, c_shape: Shape, depth: int, team: Team, whole_rows: bool) -> TiledMma:
    """Shares C out among subgroups: batches first, then whichever side keeps the subgroups' tiles squarest, since that
    reads the least of A and B. With `whole_rows`, rows are divided for as long as they last."""
    batch, (m, n) = c_shape[:-2], c_shape[-2:]
    left = {axis - len(c_shape): size for axis, size in enumerate(batch)} | {-2: m, -1: n}
    least = dict.fromkeys(left, 1) | {-2: atom.shape[0], -1: atom.shape[1]}
    axes: list[int | None] = []
    for _ in range(log2(team.subgroups) - len(atom.c.subgroups)):
        divisible = [axis for axis in left if left[axis] > least[axis]]
        axis = max(divisible, key=lambda a: (a < -2, whole_rows and a == -2, left[a]), default=None)
        axes.append(axis)
        if axis is not None:
            left[axis] //= 2
    splits = [None if axis is None else (axis, left[axis] << axes[:n].count(axis)) for n, axis in enumerate(axes)]
    return TiledMma(atom, batch, (m, n, depth), tuple(splits))


def outer_product_layout(shape: Shape, team: Team) -> Layout:
    """C's layout for a dot done by FMA: each thread has a squarish block, to reuse what it reads of A and B."""
    own = max(0, sum(map(log2, shape)) - log2(team.size))
    across, down = list(axis_bits(shape, -1)), list(axis_bits(shape, -2))
    batches: Sequence[int] = [bit for axis in range(len(shape) - 2) for bit in axis_bits(shape, axis)]
    own_across = min(len(across), max((own + 1) // 2, own - len(down)))
    vector = min(2, own_across)
    across = across[vector : len(across) - own_across + vector]
    bits = [*across[:3], *down[: max(0, len(down) - own + own_across)], *across[3:], *batches]
    return team.layout(shape, bits, bits[log2(team.subgroup_size) :])
