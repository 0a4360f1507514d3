"""Hoists the loads that are the same in every iteration out of their loop, and merges loads that are the same.

    for i in range(n):                x = load(p, mask & (0 < n))
        x = load(p, mask)      →      for i in range(n):
        use(x)                            use(x)

Both ask dependences.py whether anything in between could change what is read. For the sake of a plan, a load can also
be lifted out of a branch:

    if wanted:                        x = load(p, mask & wanted)
        x = load(p, mask)      →      if wanted:
        use(x)                            use(x)
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from ..analysis.sources import sources
from ..cost.registers import registers_of
from ..ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import int1
from ..layout.registers import Team
from ..passes.dead_code import needed_for
from ..passes.simplify import simplify
from .addressing import LOADS, masked
from .dependences import Dependences
from .operands import dots_fed_by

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
        if op.name in ("for", "while") and self.function.allows("load-hoisting"):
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
    if len(set(loads)) == len(loads) and not any(op.name in ("for", "while") for op in function.body.walk()):
        return function
    mover = _Mover(function, team)
    moved = mover.run()
    loops = [op for op in function.body.walk() if op.name in ("for", "while")]
    if any(sum(load in loop.walk() for loop in loops) > 1 for load in mover.hoisted):  # it may leave the next one too
        return move_loads(simplify(moved), team)
    return moved if mover.has_moved else function


class _Speculator(Rewriter):
    def __init__(self, function: Function, wanted: Container[Op | Value]) -> None:
        super().__init__(function)
        self.wanted, self.has_moved = wanted, False

    def visit(self, op: Op) -> Sequence[Value]:
        results = list(self.copy(op))
        if op.name != "if" or not results:
            return results
        branch = self.block.ops.pop()
        for place in (place for place, old in enumerate(op.results) if old in self.wanted and not old.shape):
            inside, chosen = set(branch.walk()), [arm.yields[place] for arm in branch.regions]
            makers = sources(chosen, inside.__contains__)
            if all(maker.name == "constant" or maker.definition.elementwise for maker in makers):
                for arm in branch.regions:
                    arm.ops = [inner for inner in arm.ops if inner not in makers]
                self.block.ops += makers
                results[place], self.has_moved = self.select(branch.condition, *chosen), True
        self.append(branch)
        return results


@compiler_pass
def lift_counters(function: Function) -> Function:
    """Takes out of a loop's branches the scalar arithmetic that its loads and its end depend on, so that looking ahead
    need not run the branches. It assumes that arithmetic never traps. Returns its argument if there is none.

        at = if wanted: use(load(at)); at + 64     →     if wanted: use(load(at))
             else: at                                    at = select(wanted, at + 64, at)
    """
    repeated = [op for loop in function.body.walk() if loop.name in ("for", "while") for op in loop.walk()]
    chosen = {value for op in repeated if op.name == "if" for value in op.results if not value.shape}
    if not chosen or not function.allows("load-lifting"):
        return function
    speculator = _Speculator(function, chosen & needed_for(function.body, [op for op in repeated if op.name in LOADS]))
    lifted = speculator.run()
    return lifted if speculator.has_moved else function


class _Lifter(Rewriter):
    def __init__(self, function: Function, loads: Sequence[Op]) -> None:
        super().__init__(function)
        self.loads, self.lifted = loads, set[Op]()

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.lifted:
            return self.mapped(op.results)
        if op.name == "if" and (loads := [load for load in _under_branches(op) if load in self.loads]):
            self._lift(op, needed_for(Block(ops=[op]), loads), self.constant(True, int1))
            self.location = op.location
        return self.copy(op)

    def _lift(self, branch: Op, needed: set[Op | Value], is_reached: Value) -> None:
        condition = self[branch.condition]
        for region, holds in zip(branch.regions, (condition, self.logical_not(condition))):
            is_taken = self.and_(is_reached, holds)
            for op in (op for op in region.ops if op in needed and op not in self.lifted):
                if op.name == "if":
                    self._lift(op, needed, is_taken)
                    continue
                self.location = op.location
                operands = masked(self, op, is_taken) if op.name in LOADS else None
                self.mapping.update(zip(op.results, self.copy(op, operands)))
                self.lifted.add(op)


def _under_branches(op: Op) -> list[Op]:
    """What is inside an `if`, and not in a loop there."""
    if op.name != "if":
        return [op]
    return [each for region in op.regions for inner in region.ops for each in _under_branches(inner)]


@compiler_pass
def lift_loads(function: Function, loads: Sequence[Op]) -> Function:
    """Each of these leaves the branches around it in its loop. Its address must not be the result of one."""
    return _Lifter(function, loads).run() if loads else function
