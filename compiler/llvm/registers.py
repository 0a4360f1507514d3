"""A thread's registers as LLVM scalars, and the operations that only make, move or rename them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..ir import Op
from ..ir.rules import Rules
from .writer import Typed

if TYPE_CHECKING:
    from .lanes import LaneWriter

RULES = Rules()

Registers = list[Typed]


def chunks(registers: Registers, count: int) -> list[Registers]:
    """`count` equal shares."""
    size = len(registers) // count
    return [registers[start : start + size] for start in range(0, len(registers), size)]


def pairs_of(registers: Registers) -> list[Registers]:
    """For instructions that take two at a time. A register on its own is paired with itself."""
    return [registers * 2] if len(registers) == 1 else chunks(registers, len(registers) // 2)


@RULES.on("constant")
def write_constant(w: LaneWriter, op: Op) -> Registers:
    return [w.constant(op.attrs["value"], op.result.dtype)] * op.result.type.numel


@RULES.on("literal")
def write_literal(w: LaneWriter, op: Op) -> Registers:
    return [w.constant(value, op.result.dtype) for value in op.attrs["values"]]


@RULES.on("broadcast")
def write_broadcast(w: LaneWriter, op: Op, value: Registers) -> Registers:
    return value * op.result.type.numel


@RULES.on("take")
def write_take(w: LaneWriter, op: Op, *operands: Registers) -> Registers:
    registers, indices = [register for operand in operands for register in operand], op.attrs["indices"]
    return [registers[indices]] if isinstance(indices, int) else [registers[index] for index in indices]


@RULES.on("repack")
def write_repack(w: LaneWriter, op: Op, registers: Registers) -> Registers:
    return w.repacked(registers, op.source.dtype, op.result.dtype)


@RULES.on("pinned")
def write_pinned(w: LaneWriter, op: Op, value: Registers) -> Registers:
    return value


@RULES.on("cell.new")
def write_cell_new(w: LaneWriter, op: Op, initial: Registers) -> Registers:
    cell = [w.variable("i32")]
    write_cell_set(w, op, cell, initial)
    return cell


@RULES.on("cell.get")
def write_cell_get(w: LaneWriter, op: Op, cell: Registers) -> Registers:
    return [w.effect("i32", f"load i32, {cell[0]}")]


@RULES.on("cell.set")
def write_cell_set(w: LaneWriter, op: Op, cell: Registers, value: Registers) -> None:
    w.line(f"store {value[0]}, {cell[0]}")
