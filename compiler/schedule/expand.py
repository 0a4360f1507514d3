"""Writes any schedule of a loop as a prologue, a steady state and an epilogue.

A schedule divides the body into steps, and gives each a lead: how many iterations ahead it runs. With the loads one
ahead, and masked where there is no such iteration:

    for i in range(n):                 x = load(p, 0 < n)                       prologue
        x = load(p + i)        →       for i in range(n):
        use(x)                             next = load(p + i + 1, i + 1 < n)    lead 1
                                           use(x)                               lead 0
                                           x = next

What one step makes for a step with a smaller lead is carried round the loop. An operation may be in several steps, as
address arithmetic is, and each step then has its own copy of the state that the loop carries for it.

Whether the new order keeps the meaning is for whoever makes the schedule to know: see dependences.py.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from ..ir import Function, InvalidIR, Op, Rewriter, Value
from ..ir.types import int1
from .addressing import LOADS, Addressing, carried_arguments, masked

_Instance = tuple[Value, int]  # a value of the old loop, so many iterations after the one that is being written
_MASKED = (*LOADS, "ring.async_copy", "prefetch")


class Guard(enum.Enum):
    """What keeps a step from doing harm in an iteration that does not exist."""

    MASK = enum.auto()  # its accesses are masked off
    BRANCH = enum.auto()  # it is skipped, and other steps can use nothing of it but its `state`


@dataclass(frozen=True)
class Step:
    lead: int
    ops: Sequence[Op]  # of the body, or new ones. A new one may have an old one's results, and so stand for it
    guard: Guard | None = None
    state: Sequence[Value] = ()  # if it may be skipped: the body's arguments that it computes the next values of

    @cached_property
    def inputs(self) -> list[Value]:
        used = [value for op in self.ops for value in op.uses()]
        made = {value for op in self.ops for value in op.results}
        return [value for value in dict.fromkeys(used) if value not in made]


@dataclass(frozen=True)
class Schedule:
    loop: Op
    steps: Sequence[Step]  # in the order of the steady state
    before: Sequence[Op] = ()  # new operations around the loop
    after: Sequence[Op] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)  # to add to the loop's
    # For leads of 0 and 1 that need no guards: the steady state runs once less, and an epilogue follows. The test of a
    # `while` may then use nothing of the steps with lead 0.
    is_peeled: bool = False
    unroll: int = 1  # iterations of a `for` in each trip. Leads then count trips, and a step runs for each in turn
    most_iterations: int = 0  # that a `for` can have; needed where a step runs more than one ahead
    # Where the one step ahead only gives hints: whether to run it. Its prologue is then a loop, which a short loop or
    # a false condition cuts short.
    only_if: Value | None = None


def _too_early(old: Value, ahead: int) -> NoReturn:
    raise InvalidIR(f"a schedule uses {old} before a step has made it")


class _LoopWriter:
    def __init__(self, b: Rewriter, schedule: Schedule) -> None:
        loop, body = schedule.loop, schedule.loop.regions[-1]
        self.b, self.schedule, self.loop, self.unroll = b, schedule, loop, schedule.unroll
        self.depth = max(step.lead for step in schedule.steps)
        self.args, self.index = carried_arguments(loop, body), body.args[0] if loop.name == "for" else None
        self.count = b[loop.iterations] if self.index else None
        self.initial = dict(zip(self.args, b.mapped(loop.operands[bool(self.index) :])))
        self.yields = dict(zip(self.args, body.yields))
        # Whether an iteration exists. A `while` loop carries that, since its test counts only after it has held.
        self.exists, self.existed = Value(int1), Value(int1)
        self.same = {} if self.index else dict(zip(loop.test.args, self.args))
        self.test = Step(0, () if self.index else Addressing.of(loop, ()).test)
        if not self.index:
            self.initial[self.existed], self.yields[self.existed] = b.constant(True, int1), self.exists
        # What stands for each of the yields after a step that may have been skipped.
        self.handed_on = {arg: Value(arg.type) for arg in self.yields}
        made = (value for step in (self.test, *schedule.steps) for op in step.ops for value in op.results)
        self.own = {*body.args, *made, *(value for op in body.ops for value in op.results), self.exists, self.existed}

    # The values of one trip.

    def _begin(
        self,
        first: Value | None,
        from_before: Callable[[Value, int], Value],
        known: Iterable[tuple[_Instance, Value]] = (),
    ) -> None:
        """`first` is the index of the trip's own iteration, or None in the prologue. `from_before` gives what the trip
        does not compute."""
        self.first, self.from_before, self.known = first, from_before, dict(known)

    def _value(self, old: Value, ahead: int) -> Value:
        old = self.same.get(old, old)
        if old not in self.own:
            return self.b[old]
        if (old, ahead) not in self.known:
            if old is self.index:
                new = self._index(self.first, ahead) if self.first else self.b.constant(ahead, old.type)
            elif old is self.exists:
                new = self._exists(ahead)
            elif old in self.yields and (ahead % self.unroll or (self.yields[old], ahead - 1) in self.known):
                new = self._next(old, ahead - 1)
            else:
                new = self.from_before(old, ahead)
            self.known[old, ahead] = new
        return self.known[old, ahead]

    def _index(self, first: Value, ahead: int) -> Value:
        """Rather than wrap, it stops at its type's largest, which no iteration has."""
        last = first.dtype.get_int_max_value() - ahead
        return self.b.add(self.b.min(first, last) if self.schedule.most_iterations > last else first, ahead)

    def _next(self, arg: Value, ahead: int) -> Value:
        return self.known.get((self.handed_on[arg], ahead)) or self._value(self.yields[arg], ahead)

    def _from_the_start(self, old: Value, ahead: int) -> Value:
        if old not in self.initial:
            _too_early(old, ahead)
        return self._next(old, ahead - 1) if ahead else self.initial[old]

    def _exists(self, ahead: int) -> Value:
        if self.index and self.count:
            return self.b.lt(self._value(self.index, ahead), self.count)
        existed = self._value(self.existed, ahead)
        self._copy(self.test, ahead, existed)
        return self.b.and_(existed, self._value(self.loop.test.yields[0], ahead))

    # Steps.

    def _bind(self, step: Step, ahead: int) -> None:
        inputs = (old for old in step.inputs if self.same.get(old, old) in self.own)
        self.b.mapping.update((old, self._value(old, ahead)) for old in inputs)

    def _copy(self, step: Step, ahead: int, mask: Value | None = None) -> None:
        b = self.b
        mask = self._value(self.exists, ahead) if step.guard is Guard.MASK else mask
        self._bind(step, ahead)
        for op in step.ops:
            if mask and op.name in _MASKED:
                b.location = op.location
                b.mapping.update(zip(op.results, b.copy(op, masked(b, op, mask))))
            else:
                b.copy_ops([op])
            self.known.update(((value, ahead), b[value]) for value in op.results)

    def _copy_if(self, condition: Value, step: Step, ahead: int) -> None:
        self._bind(step, ahead)
        state, known = [self._value(arg, ahead) for arg in step.state], dict(self.known)

        def run() -> list[Value]:
            self._copy(step, ahead)
            return [self._next(arg, ahead) for arg in step.state]

        results, self.known = self.b.branch(condition, run, lambda: state), known
        self.known.update(((self.handed_on[arg], ahead), result) for arg, result in zip(step.state, results))

    def _trip(self, shift: int, leads: range) -> None:
        for step in (step for step in self.schedule.steps if step.lead in leads):
            for ahead in range((step.lead + shift) * self.unroll, (step.lead + shift + 1) * self.unroll):
                if step.lead and self.schedule.only_if:
                    self._copy_if(self.b[self.schedule.only_if], step, ahead)
                elif step.guard is Guard.BRANCH:
                    self._copy_if(self._value(self.exists, ahead), step, ahead)
                else:
                    self._copy(step, ahead)

    # The three parts.

    def _prologue(self) -> None:
        if not (self.schedule.only_if and self.count):
            self._begin(None, self._from_the_start)
            for shift in range(-self.depth, 0):
                self._trip(shift, range(-shift, self.depth + 1))
            return
        b, (step,) = self.b, (step for step in self.schedule.steps if step.lead)

        def iteration(index: Value, *state: Value) -> list[Value]:
            self._begin(index, _too_early, (((arg, 0), value) for arg, value in zip(step.state, state)))
            self._copy(step, 0)
            return [self._next(arg, 0) for arg in step.state]

        count = b.select(b[self.schedule.only_if], b.min(self.count, self.depth), 0)
        state = b.loop(count, [self.initial[arg] for arg in step.state], iteration, rolled=True)
        self._begin(None, self._from_the_start, (((arg, self.depth), value) for arg, value in zip(step.state, state)))

    def _steady_state(self, carried: dict[_Instance, Value], trip: Value | None) -> list[Value]:
        """Fills `carried` with the new body's arguments as they turn out to be needed, and returns what it yields."""

        def carry(old: Value, ahead: int) -> Value:
            if ahead >= (self.depth + 1) * self.unroll:
                _too_early(old, ahead)
            return carried.setdefault((old, ahead), Value(old.type))

        self._begin(trip and self.b.mul(trip, self.unroll), carry)
        has_whole_trips = self.count and self.count.constant is not None  # what is left over is in an epilogue
        for ahead in range(self.unroll if has_whole_trips else 1):
            self.known[self.exists, ahead] = self.b.constant(True, int1)
        early = {value for step in self.schedule.steps if step.lead for op in step.ops for value in op.results}
        for arg in self.args:
            is_late = self.yields[arg].op and self.yields[arg] in self.own and self.yields[arg] not in early
            ahead = int(self.schedule.is_peeled and not is_late)
            self.known[arg, ahead] = carry(arg, ahead)  # even where it could be computed: a `while` tests it
        if self.index and self.schedule.is_peeled:
            self._value(self.index, 1)  # at the top, and not among the work that runs under the dots
        self._trip(0, range(self.depth + 1))
        following: dict[_Instance, Value] = {}
        while open_ends := [instance for instance in carried if instance not in following]:
            for old, ahead in open_ends:
                end = ahead + self.unroll
                following[old, ahead] = self._next(old, end - 1) if old in self.yields else self._value(old, end)
        for instance in sorted(carried, key=self._rank):
            carried[instance] = carried.pop(instance)
        self.b.block.args += carried.values()
        return [following[instance] for instance in carried]

    def _rank(self, instance: _Instance) -> tuple[int, ...]:
        """The loop's own values come first and keep their order. A dot's C takes the place of its result."""
        old, ahead = instance
        for place, (arg, value) in enumerate(self.yields.items()):
            if old is arg or (dot := value.made_by("dot")) and dot.c is old:
                return (0, 0 if self.schedule.is_peeled else ahead, place)
        return (1,)

    def _written(self) -> dict[_Instance, Value]:
        """The prologue and the loop. Returns what that leaves."""
        b, loop, carried = self.b, self.loop, dict[_Instance, Value]()
        self._prologue()
        prologue, b.location = self.known, loop.location
        count = self._trips()
        body = b.region([each.type for each in count], lambda trip=None: self._steady_state(carried, trip))
        self._begin(None, self._from_the_start, prologue.items())
        initial = [self._value(*instance) for instance in carried]

        def test(*args: Value) -> list[Value]:
            given = dict(zip(carried, args))
            ahead = int(self.schedule.is_peeled)
            return b.inline(loop.test, [given.get((arg, ahead)) or given[arg, 0] for arg in self.args])

        regions = [body] if count else [b.region([value.type for value in initial], test), body]
        attrs = {**loop.attrs, **self.schedule.attrs}
        return dict(zip(carried, b.emit(loop.name, *count, *initial, regions=regions, **attrs).results))

    def _trips(self) -> list[Value]:
        b, count = self.b, self.count
        if count and self.schedule.is_peeled:
            return [b.sub(count, 1)]
        if count and self.unroll > 1 and count.constant is not None:
            return [b.quot(count, self.unroll)]
        if count and self.unroll > 1:
            return [b.select(b.lt(0, count), b.add(b.quot(b.sub(count, 1), self.unroll), 1), 0)]
        return [count] if count else []

    def _with_epilogue(self, first: Value | None, iterations: int) -> list[Value]:
        """The loop, and then the steps with no lead for so many iterations from the index `first`."""
        left = self._written()
        self._begin(first, _too_early, left.items())
        for ahead in range(iterations):
            for step in (step for step in self.schedule.steps if not step.lead):
                self._copy(step, ahead)
        return [self._value(arg, iterations) for arg in self.args]

    def write(self) -> Sequence[Value]:
        b, count, initial = self.b, self.count, [self.initial[arg] for arg in self.args]
        b.copy_ops(self.schedule.before)
        if self.schedule.is_peeled:
            runs = b.lt(0, count) if count else b.inline(self.loop.test, initial)[0]
            results = b.branch(runs, lambda: self._with_epilogue(count and b.sub(count, 1), 1), lambda: initial)
        else:
            left_over = count.constant % self.unroll if count and count.constant else 0
            results = self._with_epilogue(b.sub(count, left_over) if count and left_over else None, left_over)
        b.copy_ops(self.schedule.after)
        return results


class _Expander(Rewriter):
    def __init__(self, function: Function, schedules: Iterable[Schedule]) -> None:
        super().__init__(function)
        self.schedules = {schedule.loop: schedule for schedule in schedules}

    def visit(self, op: Op) -> Sequence[Value]:
        return _LoopWriter(self, self.schedules[op]).write() if op in self.schedules else self.copy(op)


def expand(function: Function, schedules: Sequence[Schedule]) -> Function:
    """Returns its argument if there are none. Otherwise it leaves dead code."""
    return _Expander(function, schedules).run() if schedules else function
