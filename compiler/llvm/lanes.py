"""Lane IR as an LLVM kernel. Vectors of registers become scalars here, and `take` only renames them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ..ir import Block, CompilationError, Function, Op, Options, Value
from ..ir.types import integer
from .line_table import LineTable
from .memory import MemoryWriter
from .registers import Registers
from .writer import Typed, symbol


class LaneWriter(MemoryWriter):
    """The method `write_<name>` (dots become underscores) writes an operation, given each operand's registers.

    A back end supplies those for `thread_id`, `subgroup_id`, `program_id`, `num_programs`, the shuffles, the barriers,
    `print_lanes`, `assert` and its own operations, and `header`.
    """

    llvm_contracts = False  # passes/contraction.py has done so
    line_emission: str | None = None  # see LineTable; None leaves the binary without line information

    def __init__(self, function: Function, options: Options, shared_bytes: int) -> None:
        super().__init__(options, shared_bytes)
        self.function, self.symbol = function, symbol(function.name)
        self.values: dict[Value, Registers] = {}
        emission, kernel = self.line_emission, function.location
        self.line_table = LineTable(self.symbol, kernel, emission) if emission and kernel else None

    def header(self, parameters: Sequence[Typed]) -> str:
        """The `define` line, without its brace."""
        raise NotImplementedError

    def footer(self) -> list[str]:
        return []

    def text(self) -> str:
        parameters = []
        for n, arg in enumerate(self.function.body.args):
            # A bool is passed as a byte.
            parameters.append(Typed(self.type(integer(8) if arg.dtype.bits == 1 else arg.dtype), f"%arg{n}"))
            self.values[arg] = [self.convert("trunc", parameters[-1], self.type(arg.dtype))]
        self.write(self.function.body)
        self.line("ret void")
        self.lines[:0] = self.variables
        header, footer = self.header(parameters), self.footer()
        if self.line_table:
            header, footer = f"{header} !dbg {self.line_table.function}", [*footer, *self.line_table.metadata()]
        return self.module(header, footer)

    def write(self, block: Block) -> list[Registers]:
        outer = self.attachment
        for op in block.ops:
            self.attachment = self.line_table.attachment(op.location) if self.line_table and op.location else outer
            operands = [self.values[value] for value in op.operands]
            method = getattr(self, f"write_{op.name.replace('.', '_')}", None)
            results: Any = method(op, *operands) if method else self.each(op, *operands)
            listed: Any = [results] if len(op.results) == 1 and not op.regions else results or ()
            self.values.update(zip(op.results, listed))
        self.attachment = outer
        return [self.values[value] for value in block.yields]

    def each(self, op: Op, *operands: Registers) -> Registers:
        if not op.definition.elementwise:
            raise CompilationError(f"this target cannot do `{op.name}`", op.location)
        done: dict[tuple[Typed, ...], Typed] = {}
        for arguments in zip(*operands):
            if arguments not in done:
                done[arguments] = self.elementwise(op, arguments)
        return [done[arguments] for arguments in zip(*operands)]

    def all_of(self, flags: Registers) -> Typed:
        return reduce(partial(self.binary, "and"), dict.fromkeys(flags))

    def write_constant(self, op: Op) -> Registers:
        return [self.constant(op.attrs["value"], op.result.dtype)] * op.result.type.numel

    def write_literal(self, op: Op) -> Registers:
        return [self.constant(value, op.result.dtype) for value in op.attrs["values"]]

    def write_broadcast(self, op: Op, value: Registers) -> Registers:
        return value * op.result.type.numel

    def write_take(self, op: Op, *operands: Registers) -> Registers:
        registers, indices = [register for operand in operands for register in operand], op.attrs["indices"]
        return [registers[indices]] if isinstance(indices, int) else [registers[index] for index in indices]

    def write_repack(self, op: Op, registers: Registers) -> Registers:
        return self.repacked(registers, op.operands[0].dtype, op.result.dtype)

    def write_pinned(self, op: Op, value: Registers) -> Registers:
        return value

    def write_cell_new(self, op: Op, initial: Registers) -> Registers:
        cell = [self.variable("i32")]
        self.write_cell_set(op, cell, initial)
        return cell

    def write_cell_get(self, op: Op, cell: Registers) -> Registers:
        return [self.effect("i32", f"load i32, {cell[0]}")]

    def write_cell_set(self, op: Op, cell: Registers, value: Registers) -> None:
        self.line(f"store {value[0]}, {cell[0]}")

    def write_if(self, op: Op, condition: Registers) -> list[Registers]:
        def arm(region: Block) -> Registers:
            return self.packed(region.yields, self.write(region))

        then, otherwise = (partial(arm, region) for region in op.regions)
        return self.unpacked(op.results, self.either(condition[0], then, otherwise))

    def _enter(self, region: Block, words: Registers) -> list[Registers]:
        self.values.update(zip(region.args, self.unpacked(region.args, words)))
        return self.write(region)

    def write_for(self, op: Op, iterations: Registers, *initial: Registers) -> list[Registers]:
        (region,) = op.regions

        def body(carried: Registers) -> Registers:
            following = self.packed(region.yields, self._enter(region, carried))
            return [self.binary("add nuw nsw", carried[0], 1), *following]

        start = [Typed(iterations[0].type, "0"), *self.packed(op.results, initial)]
        rolled = op.attrs.get("rolled", False)
        carried = self.repeat(start, lambda carried: self.compare("icmp slt", carried[0], iterations[0]), body, rolled)
        return self.unpacked(op.results, carried[1:])

    def write_while(self, op: Op, *initial: Registers) -> list[Registers]:
        test, body = op.regions
        carried = self.repeat(
            self.packed(op.results, initial),
            lambda carried: self._enter(test, carried)[0][0],
            lambda carried: self.packed(body.yields, self._enter(body, carried)),
        )
        return self.unpacked(op.results, carried)
