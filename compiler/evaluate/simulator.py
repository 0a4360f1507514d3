"""Runs lane IR as a GPU would, a subgroup at a time. A back end's subclass adds its own instructions.

A scalar is an array over lanes, and a vector of registers has the shape (registers, lanes). The lanes' axis may have
size 1 where all of them agree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ..ir import Block, ExecutionError, Op, Value
from ..ir.numbers import Array, from_python, storage
from ..lane_program import LaneProgram
from .banks import BANKS, CONFLICTS, WORD, Banked, lost_cycles
from .evaluator import Evaluator, Grid, Step, argument_arrays
from .interpreter import print_line, programs_of
from .memory import Memory
from .scheduler import Thread, Wait, run_programs
from .shared_memory import Clock, SharedMemory

_REGISTER_MOVES = ("constant", "literal", "broadcast", "take", "repack", "thread_id", "subgroup_id", "shared.base")


@dataclass
class Meeting:
    """One use of a barrier."""

    expected: int
    arrived: int = 0
    told: Array = 0


@dataclass
class ProgramState:
    """What a program's subgroups share."""

    shared: SharedMemory
    meetings: dict[Any, Meeting] = field(default_factory=dict)
    other: dict[Any, Any] = field(default_factory=dict)  # for a back end's own instructions


def as_bytes(registers: Array, count: int) -> Array:
    """(count × n, lanes) registers as (count, lanes, bytes): what each of `count` accesses moves."""
    by_access = registers.reshape(count, -1, registers.shape[-1]).transpose(0, 2, 1)
    return np.ascontiguousarray(by_access).view("u1")


def as_registers(data: Array, dtype: np.dtype) -> Array:
    """The inverse of `as_bytes`."""
    return np.ascontiguousarray(data).view(dtype).transpose(0, 2, 1).reshape(-1, data.shape[1])


def is_arithmetic(op: Op) -> bool:
    """Whether its result follows from its operands and the thread's number alone."""
    return op.definition.elementwise and op.definition.evaluate is not None or op.name in _REGISTER_MOVES


@lru_cache(maxsize=64)
def _has_barrier(loop: Op) -> bool:
    return any(op.name == "barrier" for op in loop.walk())


class Simulator(Evaluator):
    """One subgroup."""

    # The operations whose bank conflicts `explain` reports.
    banked = {"shared.load": Banked(reads=True), "shared.store": Banked(reads=False, mask=2)}

    def __init__(self, machine: Machine, program: Grid, state: ProgramState, subgroup: int) -> None:
        super().__init__(machine.memory, machine.grid, program, machine.plans)
        self.machine, self.state, self.subgroup = machine, state, subgroup
        team = machine.code.team
        self.lanes, self.shared, self.clock = team.subgroup_size, state.shared, Clock(subgroup, team.subgroups)
        self.partition = range(team.subgroups)  # the subgroups that a barrier concerns

    def main(self, args: Sequence[Array]) -> Thread:
        body, fixed = self.machine.code.function.body, self.machine.fixed
        # Much of lane IR is addressing that is the same in every program and in every iteration, so it is done once.
        if self.subgroup not in fixed:
            known = fixed[self.subgroup] = dict(zip(body.args, args))
            for op in body.walk():
                if is_arithmetic(op) and all(value in known for value in op.operands):
                    known[op.result] = self.compute(op, [known[value] for value in op.operands])
        self.values.update(fixed[self.subgroup])
        yield from self.run(body, args)

    def plan(self, block: Block) -> list[Step]:
        fixed = self.machine.fixed[self.subgroup]
        return [self.step(op) for op in block.ops if not (op.results and op.results[0] in fixed)]

    def full(self, array: Array) -> Array:
        """With a real axis of lanes."""
        return array if array.shape[-1] == self.lanes else array.repeat(self.lanes, -1)

    def attribute(self, op: Op, name: str) -> Array:
        """An attribute of integers, or 0 if it is absent, as an array."""
        tables = self.machine.tables
        if (op, name) not in tables:
            tables[op, name] = np.array(op.attrs.get(name, 0), np.intp)
        return tables[op, name]

    def scalar(self, value: int, dtype: Any) -> Array:
        return np.array([value], dtype)

    def uniform(self, op: Op, array: Array) -> Any:
        if array.size > 1 and (array != array.flat[0]).any():
            raise ExecutionError(f"lanes that run in step disagree at `{op.name}`", op.location)
        return array.flat[0].item()

    def do_constant(self, op: Op) -> Array:
        return np.full((*op.result.shape, 1), from_python(op.attrs["value"], op.result.dtype))

    def do_literal(self, op: Op) -> Array:
        return np.array(op.attrs["values"], storage(op.result.dtype))[:, None]

    def do_broadcast(self, op: Op, value: Array) -> Array:
        return value.reshape(1, -1).repeat(op.result.type.numel, 0)

    def do_take(self, op: Op, *operands: Array) -> Array:
        if len(operands) > 1:
            operands = (np.concatenate([self.full(part).reshape(-1, self.lanes) for part in operands]),)
        return operands[0].reshape(-1, operands[0].shape[-1]).take(self.attribute(op, "indices"), 0)

    def do_repack(self, op: Op, registers: Array) -> Array:
        return as_registers(as_bytes(np.atleast_2d(registers), 1), storage(op.result.dtype))

    def do_thread_id(self, op: Op) -> Array:
        return np.arange(self.lanes, dtype="i4") + self.subgroup * self.lanes

    def do_subgroup_id(self, op: Op) -> Array:
        return self.scalar(self.subgroup, "i4")

    def do_shuffle(self, op: Op, values: Array, lane: Array) -> Array:
        return self.full(values)[..., lane % self.lanes]

    def do_shuffle_xor(self, op: Op, values: Array) -> Array:
        return self.full(values)[..., np.arange(self.lanes) ^ op.attrs["mask"]]

    def do_cell_new(self, op: Op, initial: Array) -> Array:
        return (self.full(initial) if op.attrs.get("varying") else initial).copy()

    def do_cell_get(self, op: Op, cell: Array) -> Array:
        return cell.copy()

    def do_cell_set(self, op: Op, cell: Array, value: Array) -> None:
        cell[:] = value if cell.size > 1 else self.uniform(op, value)

    def arrive(self, name: Any, expected: int) -> Meeting:
        meeting = self.state.meetings.setdefault(name, Meeting(expected))
        meeting.arrived, meeting.told = meeting.arrived + 1, np.maximum(meeting.told, self.clock.release())
        if meeting.arrived == expected:
            del self.state.meetings[name]
        return meeting

    def meet(self, op: Op, name: Any, expected: int) -> Thread:
        meeting = self.arrive(name, expected)
        yield Wait(lambda: meeting.arrived == expected, "a barrier that not all of its threads reach", op.location)
        self.clock.acquire(meeting.told)

    def do_barrier(self, op: Op) -> Thread:
        yield from self.meet(op, self.partition, len(self.partition))

    def do_subgroup_barrier(self, op: Op) -> None:
        pass

    def do_partitions(self, op: Op) -> Thread:
        whole, first = self.partition, 0
        for region, subgroups in zip(op.regions, op.attrs["subgroups"]):
            self.partition, first = range(first, first + subgroups), first + subgroups
            if self.subgroup in self.partition:
                yield from self.run(region, ())
        self.partition = whole

    def end_of_iteration(self, op: Op, unchanged: bool, version: int) -> Thread:
        # Subgroups meet inside a loop that spins, so one may sleep only if all of them saw the same memory.
        votes = self.state.other.setdefault((op, self.partition), {})
        votes[self.subgroup] = (unchanged, version)
        if not _has_barrier(op):
            yield from super().end_of_iteration(op, unchanged, version)
            return
        told = self.clock.known.copy()
        yield from self.meet(op, (op, self.partition), len(self.partition))
        idle = set(votes.values()) == {(True, version)}
        yield from self.meet(op, (op, self.partition), len(self.partition))
        np.copyto(self.clock.known, told, where=np.arange(told.size) != self.subgroup)  # these were no real barriers
        yield from super().end_of_iteration(op, idle, version)

    def elements_at(self, op: Op, pointers: Array, masks: Array, count: int, itemsize: int) -> tuple[Array, Array]:
        """The address and mask of every element, when each pointer serves a vector of `count`."""
        pointers, masks = self.full(pointers), self.full(masks)
        if int(np.bitwise_or.reduce(pointers, None, where=masks)) % (count * itemsize):
            raise ExecutionError(f"{count * itemsize} bytes are accessed at a misaligned address", op.location)
        steps = (np.arange(count) * itemsize).astype("u8")[:, None]
        return (pointers[:, None] + steps).reshape(-1, self.lanes), masks.repeat(count, 0)

    def _elements(self, op: Op, pointers: Array, masks: Array, values: Array) -> tuple[Array, Array]:
        return self.elements_at(op, pointers, masks, len(values) // len(pointers), values.itemsize)

    def do_global_load(self, op: Op, pointers: Array, masks: Array, other: Array) -> Array:
        return self.memory.load(op, *self._elements(op, pointers, masks, other), other, op.result.dtype)

    def do_global_prefetch(self, op: Op, pointers: Array, masks: Array) -> None:
        """Caches are not modelled."""

    def do_global_store(self, op: Op, pointers: Array, masks: Array, values: Array) -> None:
        self.memory.store(op, *self._elements(op, pointers, masks, values), values, op.value.dtype)

    def do_global_atomic(self, op: Op, pointers: Array, masks: Array, *values: Array) -> Array:
        return self.memory.update(op, *self._elements(op, pointers, masks, values[0]), *values)

    def shared_addresses(self, op: Op, addresses: Array) -> Array:
        return self.full(addresses) + self.attribute(op, "offsets").reshape(-1, 1)

    def bank_phases(self, size: int, reads: bool) -> tuple[Array, int]:
        """For an access of `size` bytes a lane: the lanes of each phase, and how many banks serve them."""
        together = min(self.lanes, BANKS * WORD // max(size, WORD))
        return np.arange(self.lanes).reshape(-1, together), BANKS

    def count_conflicts(self, op: Op, addresses: Array, size: int, reads: bool, live: Array | None = None) -> None:
        if (counts := CONFLICTS.get()) is not None:
            live = np.ones(self.lanes, bool) if live is None else live
            counts[op] += lost_cycles(self.shared_addresses(op, addresses), live, size, *self.bank_phases(size, reads))

    def do_shared_base(self, op: Op) -> Array:
        return self.scalar(op.attrs["buffer"].offset, "i4")

    def do_shared_load(self, op: Op, addresses: Array) -> Array:
        dtype = storage(op.result.dtype)
        size = op.result.type.numel // len(addresses) * dtype.itemsize
        self.count_conflicts(op, addresses, size, reads=True)
        return as_registers(self.shared.load(op, self.clock, self.shared_addresses(op, addresses), size), dtype)

    def do_shared_store(self, op: Op, addresses: Array, values: Array, mask: Array) -> None:
        live, data = self.full(mask), as_bytes(self.full(values), len(addresses))
        self.count_conflicts(op, addresses, data.shape[-1], reads=False, live=live)
        self.shared.store(op, self.clock, self.shared_addresses(op, addresses)[:, live], data[:, live])

    def do_shared_add(self, op: Op, addresses: Array, values: Array, masks: Array) -> None:
        live, shared = self.full(masks), self.shared
        addresses = self.full(addresses)[live]
        words = shared.words(op, addresses, WORD)
        shared.check_write(op, self.clock, words)
        np.add.at(shared.bytes.view("i4"), addresses // WORD, self.full(values)[live])
        shared.note_write(self.clock, words)

    def do_print_lanes(self, op: Op, masks: Array, *columns: Array) -> None:
        columns, rank = tuple(map(self.full, columns)), op.attrs["rank"]
        for lane, register in zip(*np.nonzero(self.full(masks).T)):
            row = [column[register, lane] for column in columns]
            print_line(op, self.program, [int(index) for index in row[:rank]], row[rank:])


class Machine:
    """One simulated launch."""

    def __init__(self, code: LaneProgram, grid: Grid, arguments: Sequence[Any], memory: Memory) -> None:
        self.code, self.grid, self.arguments, self.memory = code, grid, arguments, memory
        self.plans: dict[Block, list[Step]] = {}
        self.fixed: dict[int, dict[Value, Array]] = {}  # by subgroup
        self.tables: dict[Any, Any] = {}  # what instructions work out only once

    def run(self, simulator: Callable[..., Simulator], seed: int = 0) -> None:
        code = self.code
        args = [array.reshape(1) for array in argument_arrays(code.function, self.arguments)]

        def threads(program: Grid) -> list[Thread]:
            state = ProgramState(SharedMemory(code.shared_bytes, code.team.subgroups))
            return [simulator(self, program, state, subgroup).main(args) for subgroup in range(code.team.subgroups)]

        run_programs(map(threads, programs_of(self.grid)), seed, resident=2)
