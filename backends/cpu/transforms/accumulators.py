"""Turns `for ...: acc += x`, followed by `sum(acc)`, into a sum in each iteration; also masked, max and min.

    for …: totals += load(p)      →      for …: total += sum(load(p))
    total = sum(totals)

A GPU keeps such a tile in registers, and reducing it once saves shuffles. Here it would lie in memory, and be
cleared, read and written in full even where the row is much shorter.

It only regroups the terms: the tile must have no other reader, and the loop and the reduction must use one operation.
That is exact for integers, which wrap, and for max and min. A sum of floats is rounded in another order.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ..analysis.combiners import identity_of, plain_combiner

_SHORTEST_ROW = 64  # below it, finishing a reduction in every iteration costs more than the tile does


class _Shrinker(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users = function.body.users()
        self.reductions: dict[Value, Op] = {}  # for each old value that an accumulator passes through

    def _final_reduction(self, loop: Op, n: int) -> Op | None:
        body, result = loop.regions[0], loop.results[n]
        carried, final = body.args[1 + n], body.yields[n]
        choice = final.made_by("select") if final.op and final.op.operands[2:] == [carried] else None
        update = (choice.operands[1] if choice else final).made_by("add", "max", "min")
        steps = [op for op in (update, choice) if op]
        if not update or self.users[carried] != steps or len(self.users[result]) != 1:
            return None
        if any(self.users[op.result] != [user] for op, user in zip(steps, [*steps[1:], loop])):
            return None
        (reduction,) = self.users[result]
        if reduction.name != "reduce" or len(reduction.operands) > 1 or update.attrs:
            return None
        if plain_combiner(reduction) != update.name or reduction.attrs["axis"] != len(result.shape) - 1:
            return None
        return reduction if result.shape[-1] >= _SHORTEST_ROW and result.dtype.bits >= 32 else None

    def _reduced(self, value: Value, reduction: Op) -> Value:
        is_sum = reduction.regions[0].yields[0].made_by("add")
        if value.constant == 0 or value.constant is not None and not is_sum:
            return self.constant(value.constant, reduction.result.type)
        return self.copy(reduction, [value])[0]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "for":
            return self._loop(op)
        if op.name == "reduce" and op.operands[0] in self.reductions:
            return [self[op.operands[0]]]
        if op.definition.elementwise and (reduction := self.reductions.get(op.result)):
            return [self._accumulated(op, reduction)]
        if op.definition.elementwise and any(value in self.reductions for value in op.operands):
            return op.results  # an update under a mask, which is built with its `select`
        return self.copy(op)

    def _accumulated(self, op: Op, reduction: Op) -> Value:
        update = op.operands[1].op if op.name == "select" else op
        assert update
        carried, term = update.operands if update.operands[0] in self.reductions else update.operands[::-1]
        terms = self[term] if update is op else self.select(self[op.operands[0]], self[term], identity_of(reduction))
        return self.op(update.name, self[carried], self._reduced(terms, reduction))

    def _loop(self, op: Op) -> Sequence[Value]:
        (body,), operands = op.regions, self.mapped(op.operands)
        for n, result in enumerate(op.results):
            if reduction := self._final_reduction(op, n):
                self.reductions.update(dict.fromkeys((body.args[1 + n], body.yields[n], result), reduction))
                operands[1 + n] = self._reduced(operands[1 + n], reduction)
        return self.loop(operands[0], operands[1:], lambda *args: self.inline(body, args), **op.attrs)


@compiler_pass
def shrink_accumulators(function: Function) -> Function:
    return _Shrinker(function).run() if function.allows("accumulator-shrinking") else function
