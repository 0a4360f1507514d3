"""Starts a load together with the one before it, where something that would hold it up lies between them.

    x = load(row)                   x = load(row)
    s = reduce(x * x)       →       w = load(weight)
    w = load(weight)                s = reduce(x * x)

A code generator moves no load above a barrier, a branch or a store, so each would wait for memory in turn. Whether the
load may go first is for dependences.py to say. Loops have the scheduler, and their bodies are left to it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ...analysis.sources import is_arithmetic, sources
from ...cost.registers import RegisterPressure
from ...ir import Block, Effect, Function, Op, compiler_pass
from ...layout.registers import Team
from ...schedule.dependences import Dependences
from ...schedule.operands import dots_fed_by

_MOST_UNDER_WAY = 16  # registers, for the loads that join one
_CROWDED = 128  # registers of tiles, from which a kernel has none to spare but for scalars
_FURTHEST = 400  # operations that a load passes, which keeps compile time linear


@dataclass
class _Batch:
    """Loads that start together, and the operations since."""

    ops: list[Op] = field(default_factory=list)
    passed: list[Op] = field(default_factory=list)
    registers: int = 0


def _holds_loads_up(op: Op) -> bool:
    return bool(op.regions) or op.name == "dot" or op.effect is Effect.WRITE


class _Scheduler:
    def __init__(self, function: Function, team: Team) -> None:
        self.function, self.dependences = function, Dependences(function)
        self.pressure = RegisterPressure(function, team.size)
        self.is_crowded = self.pressure.peak >= _CROWDED

    def _joins(self, load: Op, batch: _Batch) -> bool:
        if load.result.shape and self.is_crowded:
            return False
        needed, passed = self.pressure.in_flight(load), set(batch.passed)
        if batch.registers + needed > _MOST_UNDER_WAY or dots_fed_by(load, self.dependences.users):
            return False
        # An address that comes from one of the batch's own loads would hold up all that follows.
        makers = sources(load.operands, lambda op: op in passed or op in batch.ops and op.name == "load")
        if not all(map(is_arithmetic, makers)):
            return False
        if self.dependences.conflict(load, self.dependences.overtaken(batch.passed)):
            return False
        self.function.remark("pipeline", "moved up, to start together with an earlier load", load.location)
        batch.ops += [*makers, load]
        batch.passed = [op for op in batch.passed if op not in makers]
        batch.registers += needed
        return True

    def schedule(self, block: Block) -> None:
        ops, block.ops, batch = block.ops, [], _Batch()
        for op in ops:
            for region in op.regions if op.name == "if" else ():
                self.schedule(region)
            if op.name == "load" and batch.ops and any(map(_holds_loads_up, batch.passed)) and self._joins(op, batch):
                continue
            has_loops = any(inner.is_loop for inner in op.walk())
            if op.name == "load" or has_loops or len(batch.passed) > _FURTHEST:
                block.ops += batch.ops + batch.passed
                batch = _Batch()
            (batch.ops if op.name == "load" else batch.passed).append(op)
        block.ops += batch.ops + batch.passed


@compiler_pass
def start_loads_early(function: Function, team: Team) -> Function:
    """In place, on simplified IR."""
    if function.allows("early-loads") and sum(op.name == "load" for op in function.body.walk()) > 1:
        scheduler = _Scheduler(function, team)
        if not scheduler.is_crowded or all(op.name != "dot" for op in function.body.walk()):
            scheduler.schedule(function.body)
    return function
