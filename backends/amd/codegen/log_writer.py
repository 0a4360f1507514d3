"""`print` and `assert` as records that the kernel appends to a log in global memory, for the launcher to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....compiler.ir import Op
from ....compiler.ir.types import int64, integer
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ...reports import Site, describe
from ..log import FAILURE, FIRST_RECORD, LOG_WORDS, USED
from .instructions import InstructionWriter


class KernelWriter(InstructionWriter):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sites: list[Site] = []

    def _word(self, index: Typed | int) -> Typed:
        log = Typed(self.global_pointer, "%log")
        self.extra_parameters = [log]
        at = index if isinstance(index, Typed) else self.constant(index, int64)
        return self.pure(log.type, f"getelementptr i64, {log}, {at}")

    def _fill(self, start: Typed, values: Sequence[Typed]) -> None:
        """A record: the site's number from 1, the program, and the values, each in a word."""
        words = [self.int32(len(self.sites)), *map(self.program_id, range(3)), *values]
        for n, word in enumerate(words):
            self.line(f"store {self.convert('zext', word, 'i64')}, {self._word(self.binary('add', start, n))}")

    def write_print_lanes(self, op: Op, masks: Registers, *columns: Registers) -> None:
        rank = op.attrs["rank"]
        self.sites.append(describe(op, rank, op.operands[1 + rank :]))
        dtypes, size = [value.dtype for value in op.operands[1:]], 4 + len(columns)

        def append(row: Sequence[Typed]) -> None:
            start = self.effect("i64", f'atomicrmw add {self._word(USED)}, i64 {size} syncscope("agent") monotonic')
            start = self.binary("add", start, FIRST_RECORD)
            fits = self.compare("icmp ule", start, self.constant(LOG_WORDS - size, int64))
            self.only_when(fits, self._fill, start, row)

        bits = [self.repacked(registers, dtype, integer(dtype.bits)) for registers, dtype in zip(columns, dtypes)]
        for mask, *row in zip(masks, *bits):
            self.only_when(mask, append, row)

    def write_assert(self, op: Op, holds: Registers) -> None:
        """A wave that fails ends. A trap would end the user's process as well."""
        self.sites.append(describe(op, 0, ()))
        fails = self.binary("xor", self.all_of(holds), 1)
        lanes = f"i{self.team.subgroup_size}"

        def fail() -> None:
            earlier = self.effect("i64", f'atomicrmw add {self._word(FAILURE)}, i64 1 syncscope("agent") monotonic')
            is_first = self.compare("icmp eq", earlier, self.constant(0, int64))
            self.only_when(is_first, self._fill, self.constant(FAILURE + 1, int64), ())
            self.amdgcn("void", "endpgm")

        self.when(self.compare("icmp ne", self.amdgcn(lanes, f"ballot.{lanes}", fails), Typed(lanes, "0")), fail)
