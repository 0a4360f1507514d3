"""Runs several tiny programs in one workgroup: a subgroup each, or a few lanes each.

A GPU starts only so many workgroups a microsecond (an H100 about 1600), so programs that move a few hundred bytes each
leave its memory idle. Such a program gets at most one subgroup, which needs no barriers, and the launch packs as many
of those into a workgroup as its grid is large enough for. A row of 64 halves fills only 8 lanes with 16 bytes each, so
it is compiled for a subgroup of 8, and four such programs run in step:

    if %mine                              %ours = and %mask, %mine
      global.store %p, %mask, %x     →    global.store %p, %ours, %x

Programs are unordered and each keeps its own shared memory, so only text that asks the hardware where it runs could
tell, and a kernel with any is left alone. Running both arms of a branch assumes that arithmetic never traps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..analysis.sources import sources
from ..ir import Function, Op, Parameter, Rewriter, Value, compiler_pass
from ..ir.types import int32
from ..lane_program import LaneProgram
from ..layout.bits import log2
from ..layout.registers import Team
from ..passes.allocate_shared import touched_buffers

MOST_SUBGROUPS = 8  # of a packed workgroup
_MOST_SHARED = 4096  # bytes, for each subgroup


def _accesses_global_memory(op: Op) -> bool:
    """It goes by the operands' names, so as to include a back end's own instructions, such as an asynchronous copy."""
    schema = op.definition.schema
    return schema is not None and (schema.positions.get("pointer"), schema.positions.get("mask")) == (0, 1)


class _Packer(Rewriter):
    def __init__(self, code: LaneProgram, subgroup_size: int, shared_bytes: int) -> None:
        super().__init__(code.function)
        self.lanes, self.shared_bytes = code.team.subgroup_size, shared_bytes
        self.together = subgroup_size // self.lanes  # programs in a subgroup
        self.subgroup_size = subgroup_size
        self.is_active: Value | None = None  # where programs run in step: whether this lane's has come this way

    def run(self) -> Function:
        body, hidden = self.function.body, [Parameter(name, int32, 1, True) for name in ("grid.x", "packed")]

        def workgroup(*args: Value) -> None:
            self.location, (*own, self.programs, packed) = self.function.location, args
            first = self.mul(self.op("program_id", axis=0), packed)
            left = self.sub(self.programs, first)  # the last workgroup may have room for more
            if self.together == 1:
                self.place = self.op("subgroup_id")
                self.number = self.add(first, self.place)
                self.branch(self.lt(self.place, left), lambda: self.inline(body, own))
                return
            self.place = self.shr(self.op("thread_id"), log2(self.lanes))
            self.number = self.add(first, self.min(self.place, self.sub(left, 1)))
            with self._only_where(self.lt(self.place, left)):
                self.inline(body, own)

        types = [*(arg.type for arg in body.args), int32, int32]
        return replace(
            self.function, parameters=[*self.function.parameters, *hidden], body=self.region(types, workgroup)
        )

    @contextmanager
    def _only_where(self, condition: Value) -> Iterator[None]:
        outer, self.is_active = self.is_active, self.and_(self.is_active, condition) if self.is_active else condition
        yield
        self.is_active = outer

    def _is_the_same_in_all(self, condition: Value) -> bool:
        """Whether it follows from the kernel's arguments alone, or from a vote of the whole subgroup."""
        makers = sources([condition], lambda op: not op.name.endswith("vote"))
        return all(op.definition.elementwise or op.name in ("constant", "num_programs") for op in makers)

    def _both_arms(self, op: Op) -> list[Value]:
        condition, arms = self[op.operands[0]], list[list[Value]]()
        both_share = all(any(map(touched_buffers, region.walk())) for region in op.regions)
        for region, taken in zip(op.regions, (condition, self.logical_not(condition))):
            if arms and both_share:  # their buffers may overlap, and barriers were placed for one arm or the other
                self.emit("subgroup_barrier")
            with self._only_where(taken):
                arms.append(self.inline(region, ()))
        return [self.select(condition, *pair) for pair in zip(*arms)]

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
        if not self.is_active:
            return self.copy(op)
        operands = self.mapped(op.operands)
        if op.name == "if" and not self._is_the_same_in_all(op.operands[0]):
            return self._both_arms(op)
        if _accesses_global_memory(op):
            operands[1] = self.and_(operands[1], self.is_active)
        if op.name == "shuffle":
            first_lane = self.and_(self.op("thread_id"), self.subgroup_size - self.lanes)
            operands[1] = self.or_(first_lane, self.and_(operands[1], self.lanes - 1))
        return self.copy(op, operands)


@compiler_pass
def _packed(function: Function, code: LaneProgram, subgroup_size: int, shared_bytes: int) -> Function:
    return _Packer(code, subgroup_size, shared_bytes).run()


def pack_programs(code: LaneProgram, subgroup_size: int, alignment: int) -> LaneProgram | None:
    """For finished code of one subgroup, which may be narrower than the hardware's; None if it takes too much shared
    memory, or cannot run in step with others. The kernel gets two more arguments: the grid's size along its first
    axis, and how many programs along that axis each workgroup runs, which must fill whole subgroups."""
    each, together = -(-code.shared_bytes // alignment) * alignment, subgroup_size // code.team.subgroup_size
    has_loops = any(op.is_loop for op in code.function.body.walk())
    if each * together > _MOST_SHARED or together > 1 and has_loops:
        return None
    packed = _packed(code.function, code, subgroup_size, each)
    return LaneProgram(packed, Team(subgroup_size, MOST_SUBGROUPS), each * together * MOST_SUBGROUPS)
