"""Overlaps what a loop computes from a dot with the next iteration's dot, by running iterations in pairs.

    for k: total += dot(a[k], b[k]) * scale[k]     →     for k in steps of 2:
                                                             first, second = dot(a[k], b[k]), dot(a[k + 1], b[k + 1])
                                                             total += first * scale[k]       while the second runs
                                                             total += second * scale[k + 1]

This only unrolls the loop. `waits.py` then starts both dots first, since they need nothing but their slots.
"""

from __future__ import annotations

from ....compiler.analysis.cost import RegisterPressure
from ....compiler.ir import Block, Function, Op, compiler_pass
from ....compiler.layout.registers import Team
from ....compiler.passes.peeling import peel_and_unroll
from ....compiler.passes.simplify import simplify
from .dot_queries import leading_dots, registers_of, slot_of

_FEWEST_STAGES = 4  # a pair holds two slots, and the producer needs as many to stay ahead


def _dots_to_overlap(loop: Op) -> list[Op]:
    """The loop's dots, if each starts from nothing and reads only slots, and the loop has no other rings."""
    body, leading = loop.body, leading_dots(loop.body)
    dots = [op for op in body.walk() if op.name == "dot"]
    if any(op.regions for op in body.ops) or any(dot not in leading or dot.c.constant is None for dot in dots):
        return []
    waits = [op for op in body.ops if op.name == "ring.wait"]
    return dots if all(op in leading and op.attrs["ring"].stages >= _FEWEST_STAGES for op in waits) and waits else []


def pair_iterations(function: Function, team: Team, most_registers: int) -> Function:
    """`most_registers` is what each thread can spare for the tiles that are then alive together."""
    loops = {op: _dots_to_overlap(op) for op in function.body.walk() if op.name == "for"}
    if not (function.allows("iteration-pairing") and any(loops.values())):
        return function
    pressure = RegisterPressure(function, team.size)
    for loop, dots in loops.items():
        if dots and pressure.in_loop[loop] + registers_of([dot.result for dot in dots], team) <= most_registers:
            function.remark("pipeline", "each dot runs while the one before it is added up", dots[0].location)
            loop.attrs["unroll"] = 2
    return simplify(peel_and_unroll(function))


def _read_late(block: Block) -> None:
    """A ring's slots are released in the order in which they were waited for."""
    held: list[Op] = []  # the waits of the slots that are not released yet
    waiting: dict[Op, Op] = {}  # each read that is put off, with its slot's wait
    old, block.ops = block.ops, []
    for op in old:
        ended = next(
            (slot for slot in held if op.name == "ring.release" and slot.attrs["ring"] is op.attrs["ring"]), None
        )
        for read, slot in list(waiting.items()):
            if op.regions or slot is ended or read.result in op.operands:
                block.ops.append(read)
                del waiting[read]
        held = [slot for slot in held if slot is not ended and not op.regions]
        if op.name == "ring.wait" and op.attrs["ring"].between_partitions:
            held.append(op)
        if op.name == "convert" and (source := slot_of(op.source)) in held:
            waiting[op] = source
        else:
            block.ops.append(op)
    block.ops += waiting


@compiler_pass
def read_slots_late(function: Function) -> None:
    """In place, once tiles have layouts. A slot's scales go to registers where they are used, under a running dot."""
    for loop in (op for op in function.body.walk() if op.name == "for" and function.allows("iteration-pairing")):
        if any(op.attrs.get("asynchronous") for op in loop.body.ops):
            _read_late(loop.body)
