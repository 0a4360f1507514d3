"""Runs several tiny programs in one workgroup, a subgroup each.

A GPU starts only so many workgroups a microsecond (an H100 about 1600), so programs that move a few hundred bytes each
leave its memory idle. Such a program gets one subgroup, which needs no barriers, and the launch packs as many of those
into a workgroup as its grid is large enough for. Programs are unordered and each keeps its own shared memory, so only
text that asks the hardware where it runs could tell, and a kernel with any is left alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..cost.chip import Chip
from ..cost.workload import bytes_moved
from ..evaluate.simulator import LaneProgram
from ..ir import Function, Op, Parameter, Rewriter, Value, compiler_pass
from ..ir.types import int32
from ..layout.registers import Team

MOST_PACKED = 8
_MOST_PER_LANE = 16  # elements of one tile
_MOST_SHARED = 4096  # bytes, for each program
_LEFT_ALONE = ("for", "while", "dot", "dot_scaled", "print", "assert", "inline_asm")


def is_tiny(function: Function, subgroup_size: int, chip: Chip) -> bool:
    """For the front end's block IR."""
    ops = list(function.body.walk())
    largest = max((value.type.numel for op in ops for value in op.results), default=0)
    if largest > _MOST_PER_LANE * subgroup_size or any(op.name in _LEFT_ALONE for op in ops):
        return False
    return function.allows("program-packing") and bytes_moved(function.body) <= chip.bytes_per_start


class _Packer(Rewriter):
    def __init__(self, code: LaneProgram, shared_bytes: int) -> None:
        super().__init__(code.function)
        self.lanes, self.shared_bytes = code.team.subgroup_size, shared_bytes

    def run(self) -> Function:
        body, hidden = self.function.body, [Parameter(name, int32, 1, True) for name in ("grid.x", "packed")]

        def workgroup(*args: Value) -> None:
            self.location, (*own, self.programs, packed) = self.function.location, args
            self.place = self.op("subgroup_id")
            self.number = self.add(self.mul(self.op("program_id", axis=0), packed), self.place)
            # The last workgroup may have more subgroups than there are programs left. Their numbers may even wrap.
            is_real = self.lt(self.place, self.sub(self.programs, self.sub(self.number, self.place)))
            self.branch(is_real, lambda: self.inline(body, own))

        types = [*(arg.type for arg in body.args), int32, int32]
        return replace(
            self.function, parameters=[*self.function.parameters, *hidden], body=self.region(types, workgroup)
        )

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("program_id", "num_programs") and op.attrs["axis"] == 0:
            return [self.number if op.name == "program_id" else self.programs]
        if op.name == "thread_id":
            return [self.and_(self.op("thread_id"), self.lanes - 1)]
        if op.name == "subgroup_id":
            return [self.constant(0)]
        if op.name == "barrier":
            return self.emit("subgroup_barrier").results
        if op.name == "shared.base":
            return [self.add(self.copy(op)[0], self.mul(self.place, self.shared_bytes))]
        return self.copy(op)


@compiler_pass
def _packed(function: Function, code: LaneProgram, shared_bytes: int) -> Function:
    return _Packer(code, shared_bytes).run()


def pack_programs(code: LaneProgram, alignment: int) -> LaneProgram | None:
    """For finished code of one subgroup; None if it takes too much shared memory. The kernel gets two more arguments:
    the grid's size along its first axis, and how many programs along that axis each workgroup runs."""
    each = -(-code.shared_bytes // alignment) * alignment
    if each > _MOST_SHARED:
        return None
    team = Team(code.team.subgroup_size, MOST_PACKED)
    return LaneProgram(_packed(code.function, code, each), team, each * MOST_PACKED)
