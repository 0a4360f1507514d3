"""Counts bank conflicts, by working out the addresses that one subgroup's accesses to shared memory would have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..backends.interface import Stages
from ..compiler.evaluate.memory import Memory
from ..compiler.evaluate.shared_memory import SharedMemory
from ..compiler.evaluate.simulator import LaneProgram, Machine, ProgramState, Simulator
from ..compiler.ir import Op, Remark, Value
from ..compiler.ir.effects import CONTROL_FLOW, carried_groups
from ..compiler.ir.numbers import Array, storage
from ..compiler.layout.bits import span

_BANK = 4  # bytes
_READS, _WRITES = ("shared.load", "nv.ldmatrix", "amd.read_transposed"), ("shared.store", "nv.stmatrix", "nv.cp_async")
_ARITHMETIC = ("constant", "literal", "broadcast", "take", "repack", "thread_id", "subgroup_id", "shared.base")


def turns(addresses: Array, size: int, row: int, together: Sequence[int]) -> float:
    """How many turns the banks take for each group of lanes, on average; 1 means no conflict.

    `addresses` is instructions by lanes, and negative where a lane takes no part. All banks together hold `row` bytes.
    Lanes are served together if their numbers differ by an XOR of some of `together`.
    """
    lanes, counts = addresses.shape[1], []
    groups = {tuple(sorted(lane ^ step for step in span(together) if lane ^ step < lanes)) for lane in range(lanes)}
    for starts in (instruction[list(group)] for instruction in addresses for group in groups):
        # Lanes that want the same word get it in one turn.
        words = np.unique(starts[starts >= 0, None] // _BANK + np.arange(max(1, size // _BANK)))
        counts += [np.bincount(words % (row // _BANK)).max()] if words.size else []
    return float(np.mean(counts)) if counts else 1.0


def _accesses(code: LaneProgram) -> Iterator[tuple[Op, Array, int]]:
    """Each access with its addresses and its bytes for each lane, on a loop's first trip. Unknown scalars, which only
    move a whole access, count as 0; an address that depends on data is left out."""
    machine = Machine(code, (1, 1, 1), (), Memory(()))
    lanes = Simulator(machine, (0, 0, 0), ProgramState(SharedMemory(0, code.team.subgroups)), 0)
    known: dict[Value, Array] = {}

    def assume(values: Sequence[Value]) -> None:
        known.update({value: np.zeros(1, storage(value.dtype)) for value in values if not value.shape})

    assume(code.function.body.args)
    for op in code.function.body.walk():
        operands = [known.get(value) for value in op.operands]
        if op.name in _ARITHMETIC or op.definition.elementwise:
            if all(operand is not None for operand in operands):
                _, evaluate, is_method, _ = lanes.step(op)
                known[op.result] = evaluate(lanes, op, *operands) if is_method else evaluate(op, *operands)
            continue
        assume([*op.results, *(arg for region in op.regions for arg in region.args)])
        for (first, *_), targets in carried_groups(op) if op.name in CONTROL_FLOW else ():
            known |= dict.fromkeys(targets, known[first]) if first in known else {}
        if op.name not in (*_READS, *_WRITES) or (starts := operands[2 * (op.name == "nv.cp_async")]) is None:
            continue
        addresses = lanes.shared_addresses(op, starts) % 2**20
        if op.name == "nv.cp_async":
            yield op, addresses, op.attrs["size"]
            continue
        moved = op.result if op.name in _READS else op.operands[1]
        size = moved.type.numel * moved.dtype.itemsize // len(addresses)
        if op.name.endswith("matrix"):  # eight lanes give the rows of each matrix, and a lane gets 4 bytes of each
            addresses, size = addresses[:, : 2 * size], 16
        elif op.name == "shared.store" and (mask := operands[2]) is not None and mask.any():
            addresses = np.where(mask, addresses, -1)
        yield op, addresses, size


def bank_remarks(stages: Stages) -> list[Remark]:
    remarks = []
    with np.errstate(all="ignore"):
        for op, addresses, size in _accesses(stages.code) if stages.code else ():
            reads = op.name in _READS
            if (count := turns(addresses, size, *stages.bank_phase(reads, size))) > 1:
                access = f"{'reads from' if reads else 'writes to'} shared memory ({size} bytes a lane)"
                text = f"{count:.2g}-way bank conflict: {access} take {count:.2g} turns where one would do"
                remarks.append(Remark("banks", text, op.location))
    return list(dict.fromkeys(remarks))
