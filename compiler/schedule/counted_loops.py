"""Turns a `while` loop that counts to a bound into a `for`, whose trip count other passes can use.

    while k < n:                      for i in range(cdiv(n - start, 64)):
        use(k)                →           use(start + 64 * i)
        k += 64

The two differ if the counter wraps before it reaches the bound. Intervals must rule that out, unless the step is a
power of two: such a counter comes round to the same values again, so the loop would never end.
It assumes that the loop ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.index import IndexAnalysis
from ..analysis.index.intervals import Interval
from ..analysis.sources import increment_of
from ..frontend.loops import trip_count
from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import int32, int64, uint32


class _Counter(NamedTuple):
    place: int  # among what the loop carries
    bound: Value
    includes_bound: bool
    amount: Value  # that it moves by in each iteration,
    sign: int  # times this
    direction: int  # 1 if it goes up, and -1 if down


def _counter(loop: Op) -> _Counter | None:
    test, inside = loop.test.yields[0].made_by("lt", "le"), loop.test.defined() | loop.body.defined()
    if not test or loop.test.ops != [test] or not test.left.dtype.is_int_signed() or test.left.dtype.bits < 32:
        return None
    direction = 1 if test.left in loop.test.args else -1
    counter, bound = test.operands[::direction]
    if counter not in loop.test.args or bound in inside:
        return None
    place = loop.test.args.index(counter)
    increment = increment_of(loop.body.args[place], loop.body.yields[place])
    if not increment or increment[0] in inside:
        return None
    return _Counter(place, bound, test.name == "le", *increment, direction)


def _most_iterations(counter: _Counter, start: Value, facts: IndexAnalysis) -> int | None:
    """None if the counter may stand still, go the wrong way, or wrap and then end the loop. The intervals are turned
    so that it goes up."""
    turned, largest = Interval.around(counter.direction), start.dtype.get_int_max_value()
    step = facts[counter.amount].interval.times(Interval.around(counter.sign)).times(turned)
    first, end = facts[start].interval.times(turned).low, facts[counter.bound].interval.times(turned).high
    end += counter.includes_bound
    comes_round = step.low == step.high and step.low.bit_count() == 1
    if not 1 <= step.low <= step.high <= largest or not comes_round and end + step.high - 1 > largest:
        return None
    return max(0, -((first - end) // step.low))


class _Converter(Rewriter):
    def __init__(self, function: Function, counters: dict[Op, tuple[_Counter, int]]) -> None:
        """Each loop's counter comes with the most iterations that it can make."""
        super().__init__(function)
        self.counters = counters

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.counters:
            return self.copy(op)
        counter, most = self.counters[op]
        initial, amount = self.mapped(op.operands), self[counter.amount]
        start, step = initial[counter.place], amount if counter.sign > 0 else self.sub(0, amount)
        end = self.add(self[counter.bound], counter.direction * counter.includes_bound)

        def iteration(index: Value, *carried: Value) -> list[Value]:
            moved = self.mul(self.cast(index, step.dtype), step)
            variable = self.bounded(self.add(start, moved), *(start, end)[:: counter.direction])
            return self.inline(op.body, [*carried[: counter.place], variable, *carried[counter.place + 1 :]])

        count = trip_count(self, start, end, step)
        if count.dtype is int32 and most > int32.get_int_max_value():
            count = self.cast(self.cast(count, uint32), int64)
        return self.loop(count, initial, iteration, **op.attrs)


@compiler_pass
def count_while_loops(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    found = {op: counter for op in function.body.walk() if op.name == "while" and (counter := _counter(op))}
    if not found or not function.allows("counted-loops"):
        return function
    facts = IndexAnalysis(function)
    limits = {op: _most_iterations(each, op.operands[each.place], facts) for op, each in found.items()}
    counted = {op: (found[op], most) for op, most in limits.items() if most is not None}
    return _Converter(function, counted).run() if counted else function
