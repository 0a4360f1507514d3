"""Counts bank conflicts, by working out the addresses that one subgroup's accesses to shared memory would have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.interface import Stages
from ..compiler.evaluate.banks import lost_cycles
from ..compiler.evaluate.memory import Memory
from ..compiler.evaluate.shared_memory import SharedMemory
from ..compiler.evaluate.simulator import Machine, ProgramState, Simulator, is_arithmetic
from ..compiler.ir import Op, Remark, Value
from ..compiler.ir.effects import CONTROL_FLOW, carried_groups
from ..compiler.ir.numbers import Array, storage
from ..compiler.lane_program import LaneProgram


@dataclass(frozen=True)
class _Access:
    op: Op
    addresses: Array  # by instruction and lane
    live: Array  # which lanes take part
    size: int  # bytes for each lane


def _with_known_operands(code: LaneProgram, simulator: Simulator) -> Iterator[tuple[Op, list[Array | None]]]:
    """Each access to shared memory, as in a loop's first iteration. Unknown scalars, which only move a whole access,
    count as 0. An operand that depends on data is None."""
    known: dict[Value, Array] = {}

    def assume(values: Sequence[Value]) -> None:
        known.update({value: np.zeros(1, storage(value.dtype)) for value in values if not value.shape})

    assume(code.function.body.args)
    for op in code.function.body.walk():
        operands = [known.get(value) for value in op.operands]
        if is_arithmetic(op):
            if all(operand is not None for operand in operands):
                known[op.result] = simulator.compute(op, operands)
            continue
        assume([*op.results, *(arg for region in op.regions for arg in region.args)])
        if op.name in CONTROL_FLOW:
            for (first, *_), targets in carried_groups(op):
                if first in known:
                    known.update(dict.fromkeys(targets, known[first]))
        elif op.name in simulator.banked:
            yield op, operands


def _access(op: Op, operands: Sequence[Array | None], simulator: Simulator) -> _Access | None:
    kind = simulator.banked[op.name]
    if (starts := operands[kind.addresses]) is None:
        return None
    addresses, live = simulator.shared_addresses(op, starts), np.ones(simulator.lanes, bool)
    moved = op.result if kind.reads else op.operands[1]
    size = op.attrs.get("size") or moved.type.numel * moved.dtype.itemsize // len(addresses)
    if kind.row:
        return _Access(op, addresses, np.arange(simulator.lanes) < simulator.lanes * size // kind.row, kind.row)
    if kind.mask is not None and (mask := operands[kind.mask]) is not None and mask.any():
        live = simulator.full(mask)
    return _Access(op, addresses, live, size)


def _conflict(access: _Access, simulator: Simulator) -> Remark | None:
    reads = simulator.banked[access.op.name].reads
    phases, banks = simulator.bank_phases(access.size, reads)
    lost = lost_cycles(access.addresses, access.live, access.size, phases, banks)
    if not lost:
        return None
    least = len(access.addresses) * int(access.live[phases].any(1).sum())
    what = f"{'reads from' if reads else 'writes to'} shared memory, of {access.size} bytes a thread,"
    text = f"{1 + lost / least:.2g}-way bank conflict: {what} take {least + lost} cycles instead of {least}"
    return Remark("banks", text, access.op.location)


def bank_remarks(stages: Stages) -> list[Remark]:
    if stages.code is None:
        return []
    machine, state = Machine(stages.code, (1, 1, 1), (), Memory(())), ProgramState(SharedMemory(0, 1))
    simulator = (stages.simulator or Simulator)(machine, (0, 0, 0), state, 0)
    with np.errstate(all="ignore"):
        accesses = [_access(op, operands, simulator) for op, operands in _with_known_operands(stages.code, simulator)]
    conflicts = [_conflict(access, simulator) for access in accesses if access]
    return list(dict.fromkeys(filter(None, conflicts)))
