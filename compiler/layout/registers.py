"""Layouts of tiles in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..ir.types import Shape
from .bits import axis_bits, coordinate, log2, moved_bits, powers_below, span

REGISTER_BYTES = 4


@dataclass(frozen=True)
class Layout:
    """Which bit of an element's index each bit of the lane's number, and of the subgroup's, stands for.

    A 0 means that the threads which differ in that bit hold copies. The index's other bits choose a register, in
    ascending order: reordering registers is free, so no layout needs to record an order.
    """

    shape: Shape
    lanes: tuple[int, ...]
    subgroups: tuple[int, ...]

    @property
    def threads(self) -> tuple[int, ...]:
        return self.lanes + self.subgroups

    @cached_property
    def registers(self) -> tuple[int, ...]:
        return tuple(bit for bit in powers_below(math.prod(self.shape)) if bit not in self.threads)

    @cached_property
    def register_of(self) -> dict[int, int]:
        """For each element that thread 0 holds, in order, the number of its register."""
        return {index: register for register, index in enumerate(span(self.registers))}

    @property
    def count(self) -> int:
        return 1 << len(self.registers)

    def find(self, indices: Iterable[int]) -> tuple[int, ...]:
        """The register in which each of these elements lies, in whichever thread holds it."""
        mask, register_of = sum(self.registers), self.register_of
        return tuple(register_of[index & mask] for index in indices)

    @property
    def copies(self) -> int:
        """The bits of a thread's number that make no difference to what it holds."""
        return sum(1 << position for position, bit in enumerate(self.threads) if not bit)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` one thread holds."""
        bits = axis_bits(self.shape, axis)
        return 1 << next((n for n, bit in enumerate(bits) if bit in self.threads), len(bits))

    def along(self, axis: int) -> tuple[list[int], list[int]]:
        """The bits of the lane's number, and of the subgroup's, that stand for a place along an axis, by position."""
        bits = axis_bits(self.shape, axis)
        lanes, subgroups = ([n for n, bit in enumerate(side) if bit in bits] for side in (self.lanes, self.subgroups))
        return lanes, subgroups

    def renamed(self, shape: Shape, rename: Callable[[int], int]) -> Layout:
        return Layout(shape, tuple(map(rename, self.lanes)), tuple(map(rename, self.subgroups)))

    def reshaped(self, shape: Shape) -> Layout:
        return Layout(shape, self.lanes, self.subgroups)

    def with_axes(self, shape: Shape, sources: Sequence[int]) -> Layout:
        """The layout of a tile whose axis n is this one's axis `sources[n]`, perhaps shortened; other axes vanish."""
        moved = moved_bits(self.shape, shape, sources)
        return self.renamed(shape, lambda bit: moved.get(bit, 0))

    def permuted(self, order: Sequence[int]) -> Layout:
        return self.with_axes(tuple(self.shape[axis] for axis in order), order)

    def narrowed(self, shape: Shape) -> Layout:
        """The layout from which a tile of `shape` broadcasts to this one without moving between threads."""
        return self.with_axes(shape, range(len(shape)))

    def without(self, axis: int) -> Layout:
        kept = [other for other in range(len(self.shape)) if other != axis % len(self.shape)]
        return self.with_axes(tuple(self.shape[other] for other in kept), kept)

    def with_runs_beside(self, axis: int) -> Layout:
        """The threads share each other axis out as before, but in runs: each takes neighbours."""
        moved: dict[int, int] = {}
        for bits in (axis_bits(self.shape, other) for other in range(len(self.shape)) if other != axis):
            taken = [bit for bit in bits if bit in self.threads]
            moved.update(zip(taken, bits[len(bits) - len(taken) :]))
        return self.renamed(self.shape, lambda bit: moved.get(bit, bit))

    def __repr__(self) -> str:
        def names(bits: tuple[int, ...]) -> str:
            steps = ([coordinate(self.shape, axis, bit) for axis in range(len(self.shape))] for bit in bits)
            return " ".join(",".join(map(str, step)) if any(step) else "-" for step in steps)

        return f"<lanes {names(self.lanes)} | subgroups {names(self.subgroups)}>"


@dataclass(frozen=True)
class Team:
    """The threads that share tiles: a whole program, or one of its partitions."""

    subgroup_size: int
    subgroups: int

    @property
    def size(self) -> int:
        return self.subgroup_size * self.subgroups

    def layout(self, shape: Shape, lanes: Sequence[int] = (), subgroups: Sequence[int] = ()) -> Layout:
        """Hands out these bits in order; threads for which none is left hold copies."""

        def fit(bits: Sequence[int], count: int) -> tuple[int, ...]:
            return (*bits, *[0] * log2(count))[: log2(count)]

        return Layout(shape, fit(lanes, self.subgroup_size), fit(subgroups, self.subgroups))

    def transposing(self, shape: Shape, axis: int, other: int, run: int) -> Layout:
        """Each thread holds up to `run` neighbours along both axes, so that it moves vectors along either."""
        own = max(1, math.prod(shape) // self.size)
        down = min(run, shape[other], 1 << log2(own) // 2)
        across = axis_bits(shape, axis)[log2(min(run, own // down)) :]
        rest = [bit for n in range(len(shape)) if n not in (axis, other) for bit in axis_bits(shape, n)]
        bits = [*across[:2], *axis_bits(shape, other)[log2(down) :], *across[2:], *rest]
        return self.layout(shape, bits, bits[log2(self.subgroup_size) :])

    def coalesced(
        self, shape: Shape, axis: int, run: int, spare: Sequence[int] = (), width: int | None = None
    ) -> Layout:
        """Each thread holds up to `run` neighbours along `axis`, and the next lane the next ones. With a `width`, the
        lanes cover only so many elements before they turn to the other axes.

        Subgroups divide the axes in `spare` last, which keeps a reduction along those inside a subgroup.
        """
        run = max(1, min(run, math.prod(shape) // self.size))
        order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
        bits = [(other, bit) for other in order for bit in axis_bits(shape, other)][log2(min(run, shape[axis])) :]
        if width:
            far = axis_bits(shape, axis)[log2(width) :]
            bits.sort(key=lambda pair: 3 if pair[1] in far else 0 if pair[0] == axis else 1 + (pair[0] in spare))
        rest = sorted(bits[log2(self.subgroup_size) :], key=lambda pair: pair[0] in spare)
        return self.layout(shape, [bit for _, bit in bits], [bit for _, bit in rest])
