"""Peels a loop's first iteration where the body asks whether it is the first, and unrolls a loop that asks for it.

    for i in range(n):                   if 0 < n:
        if i == 0: begin()       →           begin()
        else: go_on(i)                       for i in range(n - 1): go_on(i + 1)

Only an innermost loop without dots is peeled, so the code at most doubles, and no ring loses its first iteration.

It assumes that the loop's variable never comes back to its start: a range does not wrap, and a step of 0 runs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import int1


def _starts_at(variable: Value, start: Value, index: Value) -> bool:
    """Whether this is the loop's own variable, which never comes back to where it starts."""
    if variable is index:
        return start.constant == 0
    steps = bounded.operands[0] if (bounded := variable.made_by("bounded")) else None
    if steps and start.constant != 0:
        total = steps.made_by("add")
        steps = total.operands[1] if total and total.operands[0] is start else None
    if steps and (product := steps.made_by("mul")):
        steps = product.operands[0]
    return steps is index


def _tests_of_first(loop: Op) -> dict[Op, bool]:
    """The comparisons that tell the first iteration from all others, each with what it gives in the first."""
    (body,) = loop.regions
    tests = [op for op in body.ops if op.name in ("eq", "ne")]
    return {
        op: op.name == "eq"
        for op in tests
        if any(_starts_at(left, right, body.args[0]) for left, right in permutations(op.operands))
    }


class _Peeler(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.decided: dict[Op, bool] = {}
        self.has_changed = False

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.decided:
            return [self.constant(self.decided[op], int1)]
        if op.name != "for" or any(inner.name in ("for", "while") for inner in op.regions[0].walk()):
            return self.copy(op)
        if op.attrs.get("unroll", 1) > 1 and self.function.allows("loop-unrolling"):
            return self._unrolled(op, op.attrs["unroll"])
        has_dots = any(inner.name == "dot" for inner in op.walk())
        tests = {} if has_dots or not self.function.allows("loop-peeling") else _tests_of_first(op)
        return self._peeled(op, tests) if tests else self.copy(op)

    def _loop_from(self, loop: Op, first: Value | int, count: Value, initial: Sequence[Value]) -> list[Value]:
        def iteration(index: Value, *carried: Value) -> list[Value]:
            return self.inline(loop.regions[0], [self.add(index, first), *carried])

        attrs = {name: value for name, value in loop.attrs.items() if name != "unroll"}
        self.location, self.has_changed = loop.location, True
        return self.loop(count, initial, iteration, **attrs)

    def _peeled(self, loop: Op, tests: dict[Op, bool]) -> Sequence[Value]:
        count, *initial = self.mapped(loop.operands)

        def run() -> list[Value]:
            self.decided |= tests
            started = self.inline(loop.regions[0], [self.constant(0, count.type), *initial])
            self.decided |= {test: not outcome for test, outcome in tests.items()}
            return self._loop_from(loop, 1, self.sub(count, 1), started)

        return self.branch(self.lt(0, count), run, lambda: initial)

    def _unrolled(self, loop: Op, factor: int) -> Sequence[Value]:
        """Whole groups of `factor` iterations, and then a loop over the rest."""
        count, *initial = self.mapped(loop.operands)
        count = self.max(count, 0)
        groups = self.quot(count, factor)

        def group(index: Value, *carried: Value) -> Sequence[Value]:
            for step in range(factor):
                carried = (*self.inline(loop.regions[0], [self.add(self.mul(index, factor), step), *carried]),)
            return carried

        attrs = {name: value for name, value in loop.attrs.items() if name != "unroll"}
        done = self.loop(groups, initial, group, **attrs)
        rest = Op("for", loop.operands, {**attrs, "num_stages": 1}, loop.regions, loop.location)
        return self._loop_from(rest, self.mul(groups, factor), self.rem(count, factor), done)


@compiler_pass
def peel_and_unroll(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    peeler = _Peeler(function)
    peeled = peeler.run() if any(op.name == "for" for op in function.body.walk()) else function
    return peeled if peeler.has_changed else function
