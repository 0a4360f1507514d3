"""Ping-pong: the two waves of each SIMD take turns, one at the matrix unit while the other moves data.

A loop that is fed by direct loads is cut into a memory phase and a matrix phase, with a barrier after each. Half of the
waves pass one more barrier before the loop, and the others one more after it, so the halves are always a phase apart.

    for:                                  wait_loads; barrier; barrier, in waves 4 to 7
        wait_loads; barrier               for:
        start the direct loads      →         start the direct loads; read LDS
        read LDS; multiply                    wait_loads; barrier
                                              set_priority 1; multiply; set_priority 0; barrier
                                          barrier, in waves 0 to 3

The wait moves to the end of the memory phase, since the other half reads the next slot right after that barrier. So the
ring needs three slots: with two, the wait would be for the loads that have just been started.

It assumes that the ring is all that the loop's waves tell one another: any other barrier or write rules it out.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.cost.registers import BESIDE_TILES, registers_of
from ....compiler.ir import Block, Builder, Effect, Function, Op, Value, compiler_pass
from ....compiler.layout.registers import Team
from .waits import DIRECT_LOADS

_SIMDS = 4  # of a compute unit. A workgroup's waves go to them in turn, so waves n and n + 4 share one
_REGISTERS = 256  # of each of two waves on a SIMD
_HARMLESS = (*DIRECT_LOADS, "amd.commit", "amd.step", "cell.set")


def _phases(loop: Op) -> tuple[Op, list[Op], list[Op]] | None:
    """The loop's wait, its memory phase and its matrix phase, if it has that form."""
    effects = [op for op in loop.body.ops if op.effect is Effect.WRITE]
    if [op.name for op in effects[:2]] != ["amd.wait_loads", "barrier"] or not effects[0].attrs["count"]:
        return None
    if any(op.name not in _HARMLESS for op in effects[2:]) or any(op.regions for op in loop.body.ops):
        return None
    memory, matrix, products = list[Op](), list[Op](), set[Value]()
    for op in loop.body.ops:
        if op.name == "amd.mma" or products.intersection(op.operands):
            matrix.append(op)
            products.update(op.results)
        elif op not in effects[:2] and op.name != "amd.step":
            memory.append(op)
    # An iteration's operands are all in registers at once.
    held = [op.result for op in memory if "reads" in op.attrs] + loop.body.args
    fits = registers_of(held, threads=1) + BESIDE_TILES <= _REGISTERS
    only_computes = all(op.name == "amd.mma" or op.effect is Effect.NONE for op in matrix)
    return (effects[0], memory, matrix) if matrix and fits and only_computes else None


def _staggered(loop: Op, wait: Op, memory: Sequence[Op], matrix: Sequence[Op]) -> list[Op]:
    b = Builder()
    b.location = loop.location

    def barrier() -> None:
        b.emit("barrier")

    with b.inside(Block()) as body:
        body.ops += [*memory, wait]
        barrier()
        b.emit("amd.set_priority", level=1)
        body.ops += matrix
        b.emit("amd.set_priority", level=0)
        barrier()
    loop.body.ops = body.ops
    b.emit(wait.name, **wait.attrs)
    barrier()
    b.branch(b.le(_SIMDS, wave := b.op("subgroup_id")), barrier)
    b.append(loop)
    b.branch(b.lt(wave, _SIMDS), barrier)
    return b.block.ops


@compiler_pass
def ping_pong(function: Function, team: Team) -> None:
    """In place, once barriers have been placed."""

    def visit(block: Block) -> None:
        ops = []
        for op in block.ops:
            for region in op.regions:
                visit(region)
            phases = _phases(op) if op.name == "for" else None
            ops += _staggered(op, *phases) if phases else [op]
            if phases:
                function.remark("pipeline", "ping-pong: two groups of waves take turns at the MFMAs", op.location)
        block.ops = ops

    if team.subgroups == 2 * _SIMDS and function.allows("ping-pong"):
        visit(function.body)
