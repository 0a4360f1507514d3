"""Keeps the tensor cores fed in a loop with one dot, whose operand the threads compute or whose result they work on.

Such a loop is one chain of waits: for the slot, for the operand, for the dot, and for the scaling. So what the dot does
not need moves behind its start, and where registers allow, the loop is unrolled to start two iterations' dots together.

    for i in range(n):                   for i in range(0, n - 1, 2):
        scale = load(i + 1)                  first = dot(slot i); second = dot(slot i + 1)
        part = dot(slot i)        →          load(i + 1); total += first * scale         under the second dot
        total += part * scale                load(i + 2); total += second * scale
                                         one iteration more, if n is odd

Weights that are unpacked for a few rows gain likewise: the second iteration's are computed under the first's dot.

It assumes that the loop writes nothing, so that its loads have no order, and that an iteration takes one slot of each
ring. Two are then held at once, so a ring must have more, or the producer would stand still.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from ....compiler.analysis.index.views import untransposed
from ....compiler.cost.registers import RegisterPressure, registers_of
from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.layout.registers import Team
from ....compiler.passes.dead_code import needed_for
from ....compiler.schedule.operands import slot_of
from ....compiler.schedule.stretches import is_boundary, takes_a_ring_twice
from ..matrix.atoms import uses_wgmma
from ..targets import CONSUMERS

_TURNS = ("nv.ping_pong_wait", "nv.ping_pong_pass")
_PAIR = 2
_FEWEST_SLOTS = 4  # two that are held, and two on their way
_FEWEST_ITERATIONS = 4
_NARROW = 32  # columns of a dot that is over before its latency is
_LANES_IN_A_ROW = 4  # of wgmma's result
_BESIDE_TILES = 20  # registers; fewer than other loops need, since the producer has all the addresses


class _Order(NamedTuple):
    head: list[Op]  # the dot, and all that it needs from this iteration or hands to the next one's
    tail: list[Op]
    unroll: int
    accumulates: bool  # whether each dot adds to the one before


class _Planner:
    def __init__(self, function: Function, team: Team, room: int, resident: int) -> None:
        self.function, self.team, self.room, self.resident = function, team, room, resident

    @cached_property
    def pressure(self) -> RegisterPressure:
        return RegisterPressure(self.function, self.team.size)

    def order(self, loop: Op) -> _Order | None:
        ops, dots = loop.body.ops, [op for op in loop.walk() if op.name == "dot"]
        if len(dots) != 1 or not uses_wgmma(dot := dots[0]) or any(map(is_boundary, ops)):
            return None
        if any(op.effect is Effect.WRITE and op.name not in ("ring.wait", "ring.release", *_TURNS) for op in ops):
            return None
        needed = needed_for(Block(ops=[loop]), [dot])
        head = [op for op in ops if op in needed or op.name in _TURNS]
        tail = [op for op in ops if op not in head]
        if any(op.regions for op in head):
            return None
        accumulates = dot.c.constant is None
        if self._may_unroll(loop, dot) and self._pays(loop, dot, tail):
            return _Order(head, tail, _PAIR, accumulates)
        loads_first = any(op.name == "load" for op in ops[: ops.index(dot)] if op in tail)
        return _Order(head, tail, 1, accumulates) if loads_first else None

    def _may_unroll(self, loop: Op, dot: Op) -> bool:
        """A right operand that the threads write to shared memory would need a second buffer."""
        rings = [op.attrs["ring"] for op in loop.body.ops if op.name == "ring.wait"]
        is_short = loop.iterations.constant is not None and loop.iterations.constant < _FEWEST_ITERATIONS
        is_deep = all(ring.stages >= _FEWEST_SLOTS for ring in rings) and not takes_a_ring_twice(loop.body)
        return self.function.allows("dot-pairing") and is_deep and not is_short and bool(slot_of(dot.b))

    def _pays(self, loop: Op, dot: Op, tail: Sequence[Op]) -> bool:
        """Another program would fill the gaps that scaling leaves, and a wide dot those of computing its operand."""
        if dot.c.constant is None:
            is_computed = not slot_of(dot.a) and untransposed(dot.a)[0] in loop.body.defined()
            gains, more = is_computed and dot.result.shape[-1] <= _NARROW, registers_of([dot.a], self.team.size)
        else:
            # Both iterations' scales are read before the first dot, and a thread holds a quarter of the columns.
            spread = [op.source for op in tail if op.name == "broadcast" and op.source.shape]
            columns = sum(tile.shape[-1] // _LANES_IN_A_ROW for tile in spread)
            slots = (tile for op in loop.body.ops if op.name == "ring.wait" for tile in op.results)
            whole = [tile for tile in slots if any(tile in op.operands and op.definition.elementwise for op in tail)]
            gains = self.resident == 1 and slot_of(dot.a) is not None
            more = registers_of([dot.result, *whole, *whole], self.team.size) + _PAIR * columns
        return gains and self.pressure.in_loop[loop] + more <= self.room


class _Reorderer(Rewriter):
    def __init__(self, function: Function, orders: Mapping[Op, _Order]) -> None:
        super().__init__(function)
        self.orders = orders

    def _iterations(self, loop: Op, first: Value, count: int, carried: Sequence[Value]) -> list[Value]:
        """The heads of `count` iterations, and then their tails. Each has a mapping of its own."""
        order, (index, *args), outer = self.orders[loop], loop.body.args, self.mapping
        mappings = [{**outer, index: self.add(first, n)} for n in range(count)]
        mappings[0].update(zip(args, carried))
        inside = loop.body.defined()
        for ops in (order.head, order.tail):
            for n, self.mapping in enumerate(mappings):
                if n:  # a head needs only what the head before it has made
                    handed = zip(args, loop.body.yields)
                    known = mappings[n - 1]
                    self.mapping |= {
                        arg: known.get(old, old) for arg, old in handed if old in known or old not in inside
                    }
                # Dots that follow each other at once share a turn.
                skipped = [name for name, kept in zip(_TURNS, (0, count - 1)) if n != kept and not order.accumulates]
                self.copy_ops(op for op in ops if op.name not in skipped)
        results, self.mapping = self.mapped(loop.body.yields), outer
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        if not (order := self.orders.get(op)):
            return self.copy(op)
        (count, *initial), unroll = self.mapped(op.operands), order.unroll

        def trip(number: Value, *carried: Value) -> list[Value]:
            return self._iterations(op, self.mul(number, unroll), unroll, carried)

        results = self.loop(self.quot(count, unroll), initial, trip, **op.attrs)
        if unroll == 1:
            return results
        self.function.remark("pipeline", "unrolled, so that two iterations' dots are under way at once", op.location)
        last = partial(self._iterations, op, self.sub(count, 1), 1, results)
        return self.branch(self.lt(0, self.rem(count, unroll)), last, lambda: results)


@compiler_pass
def start_dots_first(function: Function, team: Team, registers: int, resident: int) -> Function:
    """In a specialised kernel whose loads have been pipelined. A consumer has `registers`, and `resident` programs
    share a multiprocessor. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    if not function.allows("asynchronous-dots"):
        return function
    planner, consumers = (
        _Planner(function, team, registers - _BESIDE_TILES, resident),
        function.body.ops[-1].regions[CONSUMERS],
    )
    loops = (op for op in consumers.walk() if op.name == "for" and not op.attrs.get("over_programs"))
    orders = {loop: order for loop in loops if (order := planner.order(loop))}
    return _Reorderer(function, orders).run() if orders else function
