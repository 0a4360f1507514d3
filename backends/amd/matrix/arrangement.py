"""Decides which row, column and k of a dot each register and lane of its instruction stands for.

A product does not mind in which order k runs, so long as A and B agree, nor in which order n does, so long as B and C
agree. And the instruction is issued with A and B swapped, which transposes C. A lane then holds neighbours along a
row in all three: it reads 16 bytes of A at a time, stores 16 bytes of C at a time, reduces rows mostly by itself, and
has its part of C where the next dot wants its part of A.

    lane 0 holds C[0:4, 0]       →       lane 0 holds C[0, 0:4]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....compiler.analysis.index.views import untransposed
from ....compiler.ir import Function, Op, Value, compiler_pass
from ....compiler.ir.planned import slot_layout
from ....compiler.layout.bits import powers_below
from ....compiler.layout.mma import Fragment, MmaAtom, Step, TiledMma, columns, rows
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.passes.tile_dots import computed_from

# A transposing read takes four columns a lane. With longer runs, a 16 × 16 instruction would read only half of each 16
# bytes that a direct load keeps together, and so only half of the banks.
_TRANSPOSED_RUN = 4


def _renumbered(registers: Sequence[int], lanes: Sequence[int], extent: int, run: int) -> dict[int, int]:
    """A new step for each of an instruction's own, such that a lane holds up to `run` neighbours."""
    lanes = [step for step in lanes if step]
    run = min(run, extent >> len(lanes))
    moved = {step: run << n for n, step in enumerate(lanes)}
    return moved | dict(zip(registers, (bit for bit in powers_below(extent) if bit not in moved.values()))) | {0: 0}


def _along(steps: Sequence[Step], axis: int) -> list[int]:
    return [step[axis] for step in steps if step[axis]]


def _arranged(mma: TiledMma, run_of_c: int) -> MmaAtom:
    atom, (_, width, depth) = mma.atom, mma.subgroup_tile
    assert atom.a and atom.b
    size, (b, a, c) = atom.shape[0], atom.dtypes
    first = powers_below(size)
    n_registers, n_lanes = _along(atom.c.registers, 0), _along(atom.c.lanes, 0)
    n = _renumbered(n_registers, n_lanes, max(width, size), run_of_c).__getitem__

    def along_k(fragment: Fragment, axis: int) -> tuple[list[int], list[int]]:
        registers, lanes = _along(fragment.registers, axis), [step[axis] for step in fragment.lanes[len(first) :]]
        if atom.block:  # the order of k decides which elements share a scale
            return registers, lanes
        k = _renumbered(registers, lanes, depth, WIDEST_ACCESS // a.itemsize)
        return [k[step] for step in registers], [k[step] for step in lanes]

    (a_registers, a_lanes), (b_registers, b_lanes) = along_k(atom.b, 0), along_k(atom.a, 1)
    return replace(
        atom,
        dtypes=(a, b, c),
        a=Fragment(columns(*a_registers), rows(*first) + columns(*a_lanes)),
        b=Fragment(rows(*b_registers), columns(*map(n, first)) + rows(*b_lanes)),
        c=Fragment(columns(*map(n, n_registers)), rows(*first) + columns(*map(n, n_lanes))),
        b_scale=atom.a_scale and Fragment((), rows(*map(n, first)) + atom.a_scale.lanes[len(first) :]),
        detail=atom.detail if atom.block else atom,
    )


def _run_of_c(dots: Sequence[Op], stores: Sequence[Op], users: Mapping[Value, Sequence[Op]]) -> int:
    """The neighbours that a lane should hold: 16 bytes of them, for the dot or else the store that takes them."""
    uses = [use for dot in dots for use in computed_from(dot.result, users)]
    sizes = [value.dtype.itemsize for value, user in uses if user.name == "dot" and value is user.operands[0]]
    sizes = sizes or [op.operands[2].dtype.itemsize for op in stores if op.operands[2].shape == dots[0].result.shape]
    return WIDEST_ACCESS // min(sizes, default=dots[0].result.dtype.itemsize)


def _feeds_a_dot(dot: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    return any(user.name == "dot" and value is user.a for value, user in computed_from(dot.result, users))


def _reads_b_transposed_from_a_ring(dot: Op) -> bool:
    tile, order = untransposed(dot.b)
    return bool(tile.made_by("ring.wait")) and slot_layout(tile).inner_axis == order[-1]


@compiler_pass
def arrange_dots(function: Function) -> Function:
    """In place. Each dot's atom becomes its arranged form, whose `detail` is the instruction itself."""
    users, alike = function.body.users(), dict[tuple[int, ...], list[Op]]()
    for op in function.body.walk():
        if op.name == "dot" and op.attrs["mma"]:
            alike.setdefault(op.result.shape, []).append(op)
    stores = [op for op in function.body.walk() if op.name in ("store", "atomic")]
    for dots in alike.values():  # results of one shape tend to be combined, so they get one arrangement
        run = _run_of_c(dots, stores, users)
        last = [dot for dot in dots if not _feeds_a_dot(dot, users)]
        is_short = any(_reads_b_transposed_from_a_ring(dot) and dot.attrs["mma"].mma_shape[0] == 16 for dot in last)
        for dot in dots:
            own = min(run, _TRANSPOSED_RUN) if is_short and dot in last else run
            dot.attrs["mma"] = replace(dot.attrs["mma"], atom=_arranged(dot.attrs["mma"], own))
    return function
