"""Works out the facts of every value of a function, by abstract interpretation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

from ...ir import Block, Function, Op, Value
from ...ir.effects import CONTROL_FLOW, carried_groups
from ..sources import SHAPE_CHANGES, increment_of, sources
from .hints import hints_on_runs, is_hint, with_promised_divisor
from .intervals import Interval, interval_of
from .runs import ANY, RULES, Axis, Facts, lowest_bit, moved_axes, run_limits

# A kernel is analysed a dozen times between its passes, which leave most operations as they were.
DERIVED: dict[Hashable, Facts] = {}  # by `_premises`
_MOST_DERIVED = 20_000  # some megabytes
_LOCAL = frozenset({"constant", "arange", "broadcast", "reshape", "permute"})


def _premises(op: Op, operands: list[Facts]) -> Hashable:
    """All that the facts of an elementwise or `_LOCAL` operation may rest on. No rule looks further back."""
    inputs = [(value.dtype, value.shape, value.constant) for value in op.operands]
    return op.name, *op.attrs.items(), *inputs, *operands


def _has_one_result(op: Op) -> bool:
    return len(op.results) == 1 and not op.regions


def _is_likely_non_negative(op: Op, operands: list[Facts]) -> bool:
    signs = [facts.likely_non_negative for facts in operands]
    if op.name == "cast":
        return signs[0] and op.operands[0].dtype.is_int_signed()
    if op.name in ("max", "and"):
        return any(signs)
    if op.name in ("rem", "shr", "bounded"):
        return signs[0]
    return op.name in ("add", "mul", "quot", "min", "select", "or", "shl") and all(signs)


class IndexAnalysis:
    """`facts[value]` is a value's facts. It also answers for values built later from those that it has seen."""

    def __init__(self, function: Function, trusts_contiguity_hints: bool = True, lazily: bool = False) -> None:
        """`lazily` works out only what questions need, and is for a pass that does not work in place."""
        self.function, self.most_programs = function, function.most_programs
        self._trusts_contiguity_hints = trusts_contiguity_hints
        self._known: dict[Value, Facts] = {}
        for value, parameter in zip(function.body.args, function.parameters):
            interval = Interval.of_type(value.dtype)
            if parameter.non_negative:
                interval = interval.within(0, parameter.largest or interval.high)
            self._known[value] = self._make(value, [Axis(divisor=parameter.divisor)], interval)
        self._is_pending = lazily
        if not lazily:
            self._block(function.body)

    def __getitem__(self, value: Value) -> Facts:
        if value not in self._known:
            makers = sources([value], lambda op: _has_one_result(op) and op.result not in self._known)
            if self._is_pending and any(map(self._is_carried, (value, *(v for op in makers for v in op.operands)))):
                self._is_pending = False
                self._block(self.function.body)
                return self[value]
            for op in makers:
                self._known[op.result] = self._result(op)
            if value not in self._known:
                self._known[value] = self._unknown(value)
        return self._known[value]

    def _is_carried(self, value: Value) -> bool:
        """Whether its facts come through control flow, which takes an analysis of the whole function."""
        return value not in self._known and (value.op is None or value.op.name in CONTROL_FLOW)

    @cached_property
    def strict(self) -> IndexAnalysis:
        """The facts without `tl.max_contiguous`, which lets indices fall back to 0 inside a run, as `% N` makes them.
        The hint may widen an aligned access. It does not show that addresses differ, or that a whole run exists."""
        has_hints = any(is_hint(op, "contiguity") for op in self.function.body.walk())
        return IndexAnalysis(self.function, trusts_contiguity_hints=False) if has_hints else self

    def inherit(self, new: Value, old: Value) -> None:
        """For a pass that asks about the function that it is building: `new` stands for `old`."""
        self._known.setdefault(new, self[old])

    def vector_width(self, pointer: Value, axis: int) -> int:
        """How many elements along `axis` are adjacent in memory, with the group aligned to its own size."""
        facts = self[pointer]
        return max(1, min(facts.axes[axis].contiguity, facts.axes[axis].divisor // facts.unit))

    def _make(self, value: Value, axes: Sequence[Axis], interval: Interval, likely_non_negative: bool = False) -> Facts:
        dtype = value.dtype
        if dtype.is_int() and (dtype.bits < 32 or dtype.is_int_unsigned()):
            # These wrap in ordinary use, so only a run that cannot straddle the wrap is one.
            runs = [min(axis.contiguity, axis.divisor, 1 << dtype.bits - 1) for axis in axes]
            axes = [a if a.contiguity == run else Axis(run, run, a.constancy) for a, run in zip(axes, runs)]
            likely_non_negative = False
        if dtype.is_int() and not value.shape:
            interval = interval.multiples_of(axes[0].divisor)
        unit = dtype.element_ty.itemsize if dtype.is_ptr() else 1
        return Facts(tuple(axes), interval, likely_non_negative or interval.low >= 0, unit)

    def _unknown(self, value: Value) -> Facts:
        return self._make(value, [Axis()] * len(run_limits(value)), Interval.of_type(value.dtype))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "if":
                self._branch(op)
            elif op.name in CONTROL_FLOW:
                self._loop(op)
            elif op.name == "partitions":
                for region in op.regions:
                    self._block(region)
            elif _has_one_result(op):
                self._known[op.results[0]] = self._result(op)

    def _branch(self, op: Op) -> None:
        for region in op.regions:
            self._block(region)
        for (then, otherwise), (result,) in carried_groups(op):
            self._known[result] = self[then].meet(self[otherwise])

    def _loop(self, loop: Op) -> None:
        """Runs start from those of the initial values, and shrink until an iteration keeps them. Intervals would take
        as many rounds as the loop has iterations, so they are settled first, from what is known before the loop."""
        groups = carried_groups(loop)
        if loop.name == "for":
            counter, most = loop.regions[0].args[0], max(self[loop.operands[0]].interval.high, 1)
            self._known[counter] = self._make(counter, [Axis()], Interval(0, most - 1))
        intervals = [self._carried_interval(loop, first, last, targets[-2]) for (first, last), targets in groups]

        def merge(side: int) -> bool:
            changed = False
            for (incoming, targets), interval in zip(groups, intervals):
                # What an earlier round of an enclosing loop found is kept, or a nest would take exponential time.
                old, arriving = self._known.get(targets[0]), self[incoming[side]]
                new = (old.meet(arriving) if old else arriving)._replace(interval=interval)
                self._known.update(dict.fromkeys(targets, new))
                changed |= new != old
            return changed

        merge(0)
        while True:
            for region in loop.regions:
                self._block(region)
            if not merge(1):
                return

    def _carried_interval(self, loop: Op, initial: Value, following: Value, argument: Value) -> Interval:
        """An induction variable is bounded by its step and the trip count. Anything else may take any value."""
        step = increment_of(argument, following) if loop.name == "for" and initial.dtype.is_int() else None
        if step is None:
            return Interval.of_type(initial.dtype)
        amount, sign = step
        while spread := amount.made_by("broadcast"):
            amount = spread.operands[0]
        if amount.constant is None and amount in loop.regions[0].defined():
            return Interval.of_type(initial.dtype)
        moved = self[amount].interval.times(Interval(0, max(self[loop.operands[0]].interval.high, 0)))
        start = self[initial].interval
        return (start.minus(moved) if sign < 0 else start.plus(moved)).wrapped_to(initial.dtype)

    def _promised(self, hints: Sequence[Op]) -> Facts:
        facts = self[hints[-1].source]
        for hint in hints:
            if is_hint(hint, "contiguity") and self._trusts_contiguity_hints:
                facts = facts._replace(axes=tuple(moved_axes(hint, facts)))
        return facts._replace(axes=tuple(with_promised_divisor(facts, hints)))

    def _result(self, op: Op) -> Facts:
        operands = [self[value] for value in op.operands]
        if not (op.definition.elementwise or op.name in _LOCAL):
            return self._derived(op, operands)
        if (facts := DERIVED.get(premises := _premises(op, operands))) is None:
            if len(DERIVED) >= _MOST_DERIVED:
                DERIVED.clear()
            facts = DERIVED[premises] = self._derived(op, operands)
        return facts

    def _derived(self, op: Op, operands: list[Facts]) -> Facts:
        result, sizes = op.result, run_limits(op.result)
        if op.name == "constant":
            number = op.attrs["value"]
            divisor = lowest_bit(number) if isinstance(number, int) else 1
            interval = Interval.around(int(number)) if result.dtype.is_int() else Interval.of_type(result.dtype)
            return self._make(result, [Axis(1, divisor, size) for size in sizes], interval)
        if op.name == "arange":
            divisor = ANY if sizes[0] == result.shape[0] else sizes[0]
            return self._make(result, [Axis(sizes[0], divisor)], Interval(0, result.shape[0] - 1))
        if op.name == "program_id":
            return self._make(result, [Axis()], Interval(0, self.most_programs - 1))
        if op.name == "num_programs":
            return self._make(result, [Axis()], Interval(1, self.most_programs))
        if op.name == "convert":
            return operands[0]
        if result.shape and (hints := hints_on_runs(result)):
            return self._promised(hints)
        if is_hint(op, "non_negative"):
            interval = operands[0].interval
            return operands[0]._replace(interval=interval.within(0, interval.high), likely_non_negative=True)
        if op.name in SHAPE_CHANGES:
            facts = operands[0]
            if result.shape:
                return facts._replace(axes=tuple(moved_axes(op, facts)))
            return self._make(result, moved_axes(op, facts), facts.interval, facts.likely_non_negative)
        if not (op.definition.elementwise or op.name == "load" and not op.attrs.get("volatile")):
            return self._unknown(result)
        integral = op.operands[-1].dtype.is_int() or op.operands[-1].dtype.is_ptr()
        rule = RULES.get(op.name) if integral and not result.dtype.is_floating() else None
        axes = []
        for n in range(len(sizes)):
            known = rule(op, n, *operands) if rule else Axis()
            constancy = max(known.constancy, min(facts.axes[n].constancy for facts in operands))
            axes.append(Axis(known.contiguity, min(known.divisor, ANY), constancy))
        interval = interval_of(op, [facts.interval for facts in operands])
        return self._make(result, axes, interval, bool(rule) and _is_likely_non_negative(op, operands))
