"""Hoists the loads that are the same in every iteration out of their loop, and merges loads that are the same.

    for i in range(n):                x = load(p, mask & (0 < n))
        x = load(p, mask)      →      for i in range(n):
        use(x)                            use(x)

Both ask dependences.py whether anything in between could change what is read.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...analysis.sources import sources
from ...cost.registers import registers_of
from ...ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ...layout.registers import Team
from ...schedule.addressing import LOADS, masked
from ...schedule.dependences import Dependences
from ...schedule.operands import dots_fed_by
from ..simplify import simplify

_MOST_HELD = 32  # registers for one tile that stays alive instead of being loaded again


class _Mover(Rewriter):
    def __init__(self, function: Function, team: Team) -> None:
        super().__init__(function)
        self.team, self.dependences = team, Dependences(function)
        self.whole_kernel = self.dependences.overtaken(function.body.ops)
        self.hoisted: dict[Op, Value] = {}
        self.available: dict[Hashable, Value] = {}
        self.perishable: dict[Hashable, Op] = {}  # those of them that something in the kernel may change
        self.has_moved = False

    def _is_small(self, load: Op) -> bool:
        return registers_of([load.result], self.team.size) <= _MOST_HELD

    def copy_region(self, block: Block) -> Block:
        outer, self.available = self.available, dict(self.available)
        region, self.available = super().copy_region(block), outer
        return region

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.hoisted:
            return [self.hoisted[op]]
        if op.is_loop and self.function.allows("load-hoisting"):
            self._hoist_from(op)
        if self.perishable and op.effect is Effect.WRITE:  # before its regions, which may be repeated
            effects = self.dependences.overtaken([op])
            for key in [key for key, load in self.perishable.items() if self.dependences.conflict(load, effects)]:
                self.available.pop(key, None)
                del self.perishable[key]
        if op.name != "load" or not self._may_merge(op):
            return self.copy(op)
        key = (*self.mapped(op.operands), *op.attrs.items())
        self.has_moved |= key in self.available
        if key not in self.available:
            (self.available[key],) = self.copy(op)
            self.perishable |= {key: op} if self.dependences.conflict(op, self.whole_kernel) else {}
        return [self.available[key]]

    def _may_merge(self, load: Op) -> bool:
        """A dot's operand is left alone, since each of its loads may get a ring of its own."""
        is_worth_it = self._is_small(load) and not dots_fed_by(load, self.dependences.users)
        allowed = self.function.allows("common-subexpressions")
        return allowed and is_worth_it and not load.attrs.get("volatile")

    def _hoist_from(self, loop: Op) -> None:
        body, overtaken = loop.body, self.dependences.overtaken([loop])
        if loop.name == "while" and not all(op.effect is Effect.NONE for op in loop.test.ops):
            return  # its test is asked once more, before the loop
        own, varying, invariant = set(body.ops), set(body.args), list[Op]()
        for op in body.ops:
            if op.regions or varying.intersection(op.operands):
                varying.update(op.results)
            elif op.name == "load" and (self._is_small(op) or dots_fed_by(op, self.dependences.users)):
                invariant.append(op)
        for load in invariant:
            addressing = sorted(sources(load.operands, own.__contains__), key=body.ops.index)
            if not self.dependences.obstacle(load, addressing, overtaken):
                self.hoisted[load], self.has_moved = self._before(loop, [*addressing, load]), True
                self.function.remark("pipeline", "loaded once, before its loop", load.location)

    def _before(self, loop: Op, ops: Sequence[Op]) -> Value:
        """Builds operations here, with their loads masked off in case the loop never runs."""
        with self.own_mapping():
            initial = self.mapped(loop.operands)
            runs = self.lt(0, initial[0]) if loop.name == "for" else self.inline(loop.test, initial)[0]
            for op in ops:
                self.location = op.location
                operands = masked(self, op, runs) if op.name in LOADS else None
                results = [self.hoisted[op]] if op in self.hoisted else self.copy(op, operands)
                self.mapping.update(zip(op.results, results))
            self.location = loop.location
            return self[ops[-1].result]


@compiler_pass
def move_loads(function: Function, team: Team) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    loads = [op.pointer for op in function.body.walk() if op.name == "load"]
    if len(set(loads)) == len(loads) and not any(op.is_loop for op in function.body.walk()):
        return function
    mover = _Mover(function, team)
    moved = mover.run()
    loops = [op for op in function.body.walk() if op.is_loop]
    if any(sum(load in loop.walk() for loop in loops) > 1 for load in mover.hoisted):  # it may leave the next one too
        return move_loads(simplify(moved), team)
    return moved if mover.has_moved else function
