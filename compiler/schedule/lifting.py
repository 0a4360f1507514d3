"""Lifts a load out of the branches in its loop, so that a plan can fetch it ahead.

    if wanted:                        x = load(p, mask & wanted)
        x = load(p, mask)      →      if wanted:
        use(x)                            use(x)

It assumes that plan.py has asked dependences.py whether the load may go first.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from ..analysis.sources import sources
from ..ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import int1
from ..passes.dead_code import needed_for
from .addressing import LOADS, masked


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
    repeated = [op for loop in function.body.walk() if loop.is_loop for op in loop.walk()]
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
