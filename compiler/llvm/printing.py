"""What `print_lanes` and `assert` pass to a printf and an assertion handler of the C kind."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Op
from ..ir.types import float64, int64, integer
from .lanes import LaneWriter
from .registers import Registers
from .writer import Typed


def printf_call(writer: LaneWriter, op: Op, columns: Sequence[Registers], long: str) -> tuple[str, list[Registers]]:
    """The format, and for each of its fields after the program's three numbers, a register for each line.

    `long` is the length modifier of a 64-bit integer.
    """
    rank = op.attrs["rank"]
    formats, arguments = [], [*columns[:rank]]
    for value, registers in zip(op.operands[1 + rank :], columns[rank:]):
        dtype = value.dtype
        if op.attrs["hex"] or dtype.is_ptr():
            formats.append(f"0x%0{2 * dtype.itemsize}{long}x")
            bits = writer.repacked(registers, dtype, integer(dtype.bits))
            arguments.append([writer.convert("zext", register, "i64") for register in bits])
        else:
            formats.append("%f" if dtype.is_floating() else f"%{long}d" if dtype.is_int_signed() else f"%{long}u")
            arguments.append([writer.cast(r, dtype, float64 if dtype.is_floating() else int64) for r in registers])
    head = f"pid (%d, %d, %d) idx ({', '.join(['%d'] * rank)})"
    prefix = op.attrs["prefix"].replace("%", "%%").replace("\0", "\\0")  # a NUL would end the format
    return " ".join([head, prefix, *formats]) + "\n", arguments


def assertion_call(writer: LaneWriter, op: Op, generic_pointer: str) -> list[Typed]:
    """The message, the file, the line and the function: the arguments of C's `__assert_fail`."""
    where = op.location.user if op.location else None
    texts = (op.attrs["message"], where.file if where else "", where.function if where else "")
    strings = (writer.string(text, address_space=1) for text in texts)
    message, file, function = (writer.convert("addrspacecast", string, generic_pointer) for string in strings)
    return [message, file, writer.int32(where.line if where else 0), function]
