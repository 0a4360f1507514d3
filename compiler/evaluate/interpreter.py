"""The reference meaning of block IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..ir import Block, Function, Op
from ..ir.numbers import Array, to_python
from .evaluator import Evaluator, Grid, Step, argument_arrays
from .memory import Memory
from .scheduler import run_programs


def combine(combiner: Block, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
    """Apply a combiner to whole arrays."""
    values = dict(zip(combiner.args, (*earlier, *later)))
    for op in combiner.ops:
        assert op.definition.evaluate
        values[op.result] = op.definition.evaluate(op, *(values[value] for value in op.operands))
    return [np.broadcast_to(values[value], earlier[0].shape) for value in combiner.yields]


def print_line(op: Op, program: Grid, index: Sequence[int], elements: Sequence[Array]) -> None:
    """One line of a `print`, as every target writes it. `elements` are those of the last operands."""
    texts = []
    for element, value in zip(elements, op.operands[len(op.operands) - len(elements) :]):
        number = to_python(element, value.dtype)
        if op.attrs["hex"] or value.dtype.is_ptr():
            texts.append(f"0x{int(element.view(f'u{element.itemsize}')):0{2 * element.itemsize}x}")
        else:
            texts.append(f"{number:f}" if value.dtype.is_floating() else f"{number:d}")
    print(" ".join([f"pid {program} idx ({', '.join(map(str, index))})", op.attrs["prefix"], *texts]))


class Interpreter(Evaluator):
    def do_load(self, op: Op, pointer: Array, mask: Array, other: Array) -> Array:
        return self.memory.load(op, pointer, mask, other, op.result.dtype)

    def do_store(self, op: Op, pointer: Array, mask: Array, value: Array) -> None:
        self.memory.store(op, pointer, mask, value, op.value.dtype)

    def do_atomic(self, op: Op, *operands: Array) -> Array:
        return self.memory.update(op, *operands)

    do_atomic_cas = do_atomic

    def do_barrier(self, op: Op) -> None:
        pass

    def do_reduce(self, op: Op, *tiles: Array) -> list[Array]:
        rows = [np.moveaxis(tile, op.attrs["axis"], 0) for tile in tiles]
        while (count := len(rows[0])) > 1:
            paired = count - count % 2
            pairs = combine(op.combiner, [row[0:paired:2] for row in rows], [row[1:paired:2] for row in rows])
            rows = [np.concatenate([pair, row[paired:]]) for pair, row in zip(pairs, rows)]
        return [row[0] for row in rows]

    def do_scan(self, op: Op, *tiles: Array) -> list[Array]:
        axis, direction = op.attrs["axis"], -1 if op.attrs["reverse"] else 1
        rows, distance = [np.moveaxis(tile, axis, 0)[::direction] for tile in tiles], 1
        while distance < len(rows[0]):
            later = combine(op.combiner, [row[:-distance] for row in rows], [row[distance:] for row in rows])
            rows, distance = [np.concatenate([row[:distance], new]) for row, new in zip(rows, later)], 2 * distance
        return [np.moveaxis(row[::direction], 0, axis) for row in rows]

    def do_print(self, op: Op, *tiles: Array) -> None:
        for index in np.ndindex(op.attrs.get("extent", tiles[0].shape) if tiles else ()):
            print_line(op, self.program, index, [tile[index] for tile in tiles])

    def do_callback(self, op: Op, *tiles: Array) -> None:
        op.attrs["call"](self.program, tiles)


def programs_of(grid: Grid) -> Iterator[Grid]:
    return ((x, y, z) for z, y, x in itertools.product(*map(range, grid[::-1])))


def interpret(function: Function, grid: Grid, arguments: Sequence[int | float], memory: Memory) -> None:
    args = argument_arrays(function, arguments)
    plans: dict[Block, list[Step]] = {}
    run_programs([Interpreter(memory, grid, program, plans).run(function.body, args)] for program in programs_of(grid))
