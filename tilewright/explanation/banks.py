"""Counts bank conflicts, by working out the addresses that one subgroup's accesses to shared memory would have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..backends.interface import Stages
from ..compiler.evaluate.banks import lost_cycles
from ..compiler.evaluate.memory import Memory
from ..compiler.evaluate.shared_memory import SharedMemory
from ..compiler.evaluate.simulator import LaneProgram, Machine, ProgramState, Simulator, is_arithmetic
from ..compiler.ir import Op, Remark, Value
from ..compiler.ir.effects import CONTROL_FLOW, carried_groups
from ..compiler.ir.numbers import Array, storage

_READS, _WRITES = ("shared.load", "nv.ldmatrix", "amd.read_transposed"), ("shared.store", "nv.stmatrix", "nv.cp_async")


def _accesses(code: LaneProgram, lanes: Simulator) -> Iterator[tuple[Op, Array, Array, int]]:
    """Each access with its addresses, the lanes that take part and their bytes each, on a loop's first trip. Unknown
    scalars, which only move a whole access, count as 0; addresses that depend on data are left out."""
    known: dict[Value, Array] = {}

    def assume(values: Sequence[Value]) -> None:
        known.update({value: np.zeros(1, storage(value.dtype)) for value in values if not value.shape})

    assume(code.function.body.args)
    for op in code.function.body.walk():
        operands = [known.get(value) for value in op.operands]
        if is_arithmetic(op):
            if all(operand is not None for operand in operands):
                known[op.result] = lanes.compute(op, operands)
            continue
        assume([*op.results, *(arg for region in op.regions for arg in region.args)])
        for (first, *_), targets in carried_groups(op) if op.name in CONTROL_FLOW else ():
            known |= dict.fromkeys(targets, known[first]) if first in known else {}
        if op.name not in (*_READS, *_WRITES) or (starts := operands[2 * (op.name == "nv.cp_async")]) is None:
            continue
        addresses, live = lanes.shared_addresses(op, starts), np.ones(lanes.lanes, bool)
        if op.name == "nv.cp_async":
            yield op, addresses, live, op.attrs["size"]
            continue
        moved = op.result if op.name in _READS else op.operands[1]
        size = moved.type.numel * moved.dtype.itemsize // len(addresses)
        if op.name.endswith("matrix"):  # eight lanes give the rows of each matrix, and a lane gets 4 bytes of each
            live, size = np.arange(lanes.lanes) < 2 * size, 16
        elif op.name == "shared.store" and (mask := operands[2]) is not None and mask.any():
            live = lanes.full(mask)
        yield op, addresses, live, size


def bank_remarks(stages: Stages) -> list[Remark]:
    if stages.code is None:
        return []
    machine, state = Machine(stages.code, (1, 1, 1), (), Memory(())), ProgramState(SharedMemory(0, 1))
    lanes, remarks = (stages.simulator or Simulator)(machine, (0, 0, 0), state, 0), []
    with np.errstate(all="ignore"):
        accesses = list(_accesses(stages.code, lanes))
    for op, addresses, live, size in accesses:
        phases, banks = lanes.bank_phases(size, op.name in _READS)
        if lost := lost_cycles(addresses, live, size, phases, banks):
            least = len(addresses) * int(live[phases].any(1).sum())
            access = f"{'reads from' if op.name in _READS else 'writes to'} shared memory, of {size} bytes a lane,"
            text = f"{1 + lost / least:.2g}-way bank conflict: {access} take {least + lost} cycles instead of {least}"
            remarks.append(Remark("banks", text, op.location))
    return list(dict.fromkeys(remarks))
