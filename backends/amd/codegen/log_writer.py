"""`print` and `assert` as records that the kernel appends to a log in global memory, for the launcher to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir.rules import Rules
from ....compiler.ir.types import int64, integer
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ...reports import describe
from ..log import FAILURE, FIRST_RECORD, LOG_WORDS, USED

if TYPE_CHECKING:
    from .writer import AmdWriter

RULES = Rules()


def _word(w: AmdWriter, index: Typed | int) -> Typed:
    log = Typed(w.global_pointer, "%log")
    w.extra_parameters = [log]
    at = index if isinstance(index, Typed) else w.constant(index, int64)
    return w.pure(log.type, f"getelementptr i64, {log}, {at}")


def _fill(w: AmdWriter, start: Typed, values: Sequence[Typed]) -> None:
    """A record: the site's number from 1, the program, and the values, each in a word."""
    words = [w.int32(len(w.sites)), *map(w.program_id, range(3)), *values]
    for n, word in enumerate(words):
        w.line(f"store {w.convert('zext', word, 'i64')}, {_word(w, w.binary('add', start, n))}")


@RULES.on("print_lanes")
def write_print_lanes(w: AmdWriter, op: Op, masks: Registers, *columns: Registers) -> None:
    rank = op.attrs["rank"]
    w.sites.append(describe(op, rank, op.operands[1 + rank :]))
    dtypes, size = [value.dtype for value in op.operands[1:]], 4 + len(columns)

    def append(row: Sequence[Typed]) -> None:
        start = w.effect("i64", f'atomicrmw add {_word(w, USED)}, i64 {size} syncscope("agent") monotonic')
        start = w.binary("add", start, FIRST_RECORD)
        fits = w.compare("icmp ule", start, w.constant(LOG_WORDS - size, int64))
        w.only_when(fits, _fill, w, start, row)

    bits = [w.repacked(registers, dtype, integer(dtype.bits)) for registers, dtype in zip(columns, dtypes)]
    for mask, *row in zip(masks, *bits):
        w.only_when(mask, append, row)


@RULES.on("assert")
def write_assert(w: AmdWriter, op: Op, holds: Registers) -> None:
    """A wave that fails ends. A trap would end the user's process as well."""
    w.sites.append(describe(op, 0, ()))
    fails = w.binary("xor", w.all_of(holds), 1)
    lanes = f"i{w.team.subgroup_size}"

    def fail() -> None:
        earlier = w.effect("i64", f'atomicrmw add {_word(w, FAILURE)}, i64 1 syncscope("agent") monotonic')
        is_first = w.compare("icmp eq", earlier, w.constant(0, int64))
        w.only_when(is_first, _fill, w, w.constant(FAILURE + 1, int64), ())
        w.amdgcn("void", "endpgm")

    w.when(w.compare("icmp ne", w.amdgcn(lanes, f"ballot.{lanes}", fails), Typed(lanes, "0")), fail)
