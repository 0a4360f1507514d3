"""What is known of each value along each axis: contiguity, divisibility and constancy; and its sign."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import Block, Function, Op, Value
from ..ir.effects import CONTROL_FLOW, carried_groups
from .sources import SHAPE_CHANGES, sources

_ANY = 1 << 30  # the divisor of zero


class Axis(NamedTuple):
    """Powers of two that hold along one axis. Runs start at indices that are multiples of their length."""

    contiguity: int = 1  # runs of this length count up by one
    divisor: int = 1  # divides the first element of each such run; in bytes, for a pointer
    constancy: int = 1  # runs of this length are equal


@dataclass(frozen=True)
class Facts:
    axes: tuple[Axis, ...]  # a scalar has one
    non_negative: bool = False  # assuming that signed arithmetic on 32 bits or more does not overflow
    unit: int = 1  # what "one" is in `divisor`'s terms

    def divisor(self, axis: int, run: int = 1) -> int:
        """What divides the first element of every run of this length."""
        known = self.axes[axis]
        own = known.divisor if run >= known.contiguity else min(known.divisor, run * self.unit)
        return max(own, *(other.divisor for other in self.axes if other.contiguity == 1), 1)

    @property
    def common_divisor(self) -> int:
        return self.divisor(0)

    def meet(self, other: Facts) -> Facts:
        def axis(n: int, a: Axis, b: Axis) -> Axis:
            run = min(a.contiguity, b.contiguity)
            return Axis(run, min(self.divisor(n, run), other.divisor(n, run)), min(a.constancy, b.constancy))

        axes = tuple(axis(n, *pair) for n, pair in enumerate(zip(self.axes, other.axes)))
        return Facts(axes, self.non_negative and other.non_negative, self.unit)


def lowest_bit(number: int) -> int:
    return min(number & -number, _ANY) if number else _ANY


def _sizes(value: Value) -> list[int]:
    return [lowest_bit(size) for size in value.shape or (1,)]


def _has_one_result(op: Op) -> bool:
    return len(op.results) == 1 and not op.regions


class AxisAnalysis:
    """`analysis[value]` is a value's facts. It also answers for values built later from those that it has seen."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.facts: dict[Value, Facts] = {}
        for value, parameter in zip(function.body.args, function.parameters):
            self.facts[value] = self._make(value, [Axis(divisor=parameter.divisor)], parameter.non_negative)
        self._block(function.body)

    def __getitem__(self, value: Value) -> Facts:
        if value not in self.facts:
            for op in sources([value], lambda op: _has_one_result(op) and op.result not in self.facts):
                self.facts[op.result] = self._result(op)
            if value not in self.facts:
                self.facts[value] = self._unknown(value)
        return self.facts[value]

    def vector_width(self, pointer: Value, axis: int) -> int:
        """How many elements along `axis` are adjacent in memory, with the group aligned to its own size."""
        facts = self[pointer]
        return max(1, min(facts.axes[axis].contiguity, facts.axes[axis].divisor // facts.unit))

    def _make(self, value: Value, axes: Sequence[Axis], non_negative: bool = False) -> Facts:
        dtype = value.dtype
        unit = dtype.element_ty.itemsize if dtype.is_ptr() else 1
        if dtype.is_int() and (dtype.bits < 32 or dtype.is_int_unsigned()):
            # These wrap in ordinary use, so only a run that cannot straddle the wrap is one.
            runs = [min(axis.contiguity, axis.divisor, 1 << dtype.bits - 1) for axis in axes]
            axes = [a if a.contiguity == run else Axis(run, run, a.constancy) for a, run in zip(axes, runs)]
            non_negative = dtype.is_int_unsigned()
        return Facts(tuple(axes), non_negative, unit)

    def _unknown(self, value: Value) -> Facts:
        return self._make(value, [Axis()] * len(_sizes(value)))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.name in CONTROL_FLOW:
                self._control_flow(op)
            elif op.name == "roles":
                for region in op.regions:
                    self._block(region)
            elif _has_one_result(op):
                self.facts[op.result] = self._result(op)

    def _control_flow(self, op: Op) -> None:
        groups = carried_groups(op)
        if op.name == "for":
            self.facts[op.regions[0].args[0]] = Facts((Axis(),), non_negative=True)

        def merge(sides: slice) -> bool:
            changed = False
            for incoming, targets in groups:
                old = self.facts.get(targets[0])
                for value in incoming[sides]:
                    new = self.facts[targets[0]].meet(self[value]) if targets[0] in self.facts else self[value]
                    self.facts.update(dict.fromkeys(targets, new))
                changed |= self.facts[targets[0]] != old
            return changed

        if op.name != "if":
            merge(slice(1))
        while True:
            for region in op.regions:
                self._block(region)
            if not merge(slice(None)) or op.name == "if":
                return

    def _result(self, op: Op) -> Facts:
        result, sizes = op.result, _sizes(op.result)
        operands = [self[value] for value in op.operands]
        if op.name == "constant":
            number = op.attrs["value"]
            divisor = lowest_bit(number) if isinstance(number, int) else 1
            return self._make(result, [Axis(1, divisor, size) for size in sizes], number >= 0)
        if op.name == "arange":
            return self._make(result, [Axis(sizes[0], _ANY if sizes[0] == result.shape[0] else sizes[0])], True)
        if op.name in ("program_id", "num_programs"):
            return self._make(result, [Axis()], True)
        if op.name == "hint" and op.attrs["fact"] == "non_negative":
            return replace(operands[0], non_negative=True)
        if op.name in SHAPE_CHANGES:
            return replace(operands[0], axes=tuple(_moved_axes(op, operands[0])))
        if not (op.definition.elementwise or op.name == "load" and not op.attrs.get("volatile")):
            return self._unknown(result)
        integral = op.operands[-1].dtype.is_int() or op.operands[-1].dtype.is_ptr()
        rule = _RULES.get(op.name) if integral and not result.dtype.is_floating() else None
        axes = []
        for n in range(len(sizes)):
            known = rule(op, n, *operands) if rule else Axis()
            constancy = max(known.constancy, min(facts.axes[n].constancy for facts in operands))
            axes.append(Axis(known.contiguity, min(known.divisor, _ANY), constancy))
        return self._make(result, axes, bool(rule) and _is_non_negative(op, operands))


def _moved_axes(op: Op, source: Facts) -> Sequence[Axis]:
    old, new, common = op.operands[0].shape, op.result.shape, source.common_divisor
    if op.name == "permute":
        return [source.axes[axis] for axis in op.attrs["order"]]
    if op.name == "hint":
        field = {"divisibility": "divisor"}.get(op.attrs["fact"], op.attrs["fact"])
        limits = [_ANY if field == "divisor" else size for size in _sizes(op.result)]
        promised = [min(lowest_bit(value), limit) for value, limit in zip(op.attrs["values"], limits)]
        return [axis._replace(**{field: max(getattr(axis, field), p)}) for axis, p in zip(source.axes, promised)]
    if op.name == "broadcast":
        kept = [old and old[n] == size for n, size in enumerate(new)]
        return [source.axes[n] if kept[n] else Axis(1, common, size) for n, size in enumerate(_sizes(op.result))]
    long_axes = [axis for axis, size in zip(source.axes, old) if size > 1]
    if [size for size in old if size > 1] == [size for size in new if size > 1]:
        remaining = iter(long_axes)
        return [next(remaining) if size > 1 else Axis(divisor=common) for size in new or (1,)]
    size, last = _sizes(op.result)[-1], source.axes[-1]
    run = min(last.contiguity, size)
    return [*[Axis(divisor=common)] * (len(new) - 1), Axis(run, source.divisor(-1, run), min(last.constancy, size))]


def _is_non_negative(op: Op, operands: list[Facts]) -> bool:
    signs = [facts.non_negative for facts in operands]
    if op.name == "cast":
        source, to = op.operands[0].dtype, op.result.dtype
        return signs[0] and (to.bits > source.bits or source.is_int_signed() and to.bits >= 32)
    if op.name in ("max", "and"):
        return any(signs)
    if op.name in ("rem", "shr"):
        return signs[0]
    return op.name in ("add", "mul", "quot", "min", "select", "or", "xor", "shl") and all(signs)


def _sum(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    run = min(a.axes[n].contiguity, b.axes[n].constancy)
    if op.name != "sub":
        run = max(run, min(a.axes[n].constancy, b.axes[n].contiguity))
    return Axis(run, min(a.divisor(n, run), b.divisor(n, run) * a.unit))


def _aligned_run(n: int, counter: Facts, bound: Facts) -> int:
    """The length of the runs of `counter` that no multiple of `bound` falls inside of."""
    return min(counter.axes[n].contiguity, counter.axes[n].divisor, bound.axes[n].constancy, bound.common_divisor)


def _remainder(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    run = _aligned_run(n, a, b) if a.non_negative else 1
    return Axis(run, min(a.divisor(n, run), b.common_divisor))


def _quotient(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    by = op.operands[1].constant
    exact = by is not None and by > 0 and by == lowest_bit(by)
    return Axis(1, max(1, a.common_divisor // by) if exact else 1, _aligned_run(n, a, b) if a.non_negative else 1)


def _shift(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    amount = op.operands[1].constant
    if amount is None or not 0 <= amount < 31:
        return Axis()
    if op.name == "shl":
        return Axis(divisor=a.common_divisor << amount)
    return Axis(1, max(1, a.common_divisor >> amount), min(a.axes[n].contiguity, a.axes[n].divisor, 1 << amount))


def _and(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    mask = op.operands[1].constant
    if mask is not None and mask & 1:
        run = min(a.axes[n].contiguity, a.axes[n].divisor, lowest_bit(mask + 1))
        return Axis(run, a.divisor(n, run))
    return Axis(1, max(a.common_divisor, b.common_divisor), _aligned_run(n, a, b))


def _either(op: Op, n: int, a: Facts, b: Facts) -> Axis:
    return Axis(divisor=min(a.common_divisor, b.common_divisor))


def _select(op: Op, n: int, condition: Facts, a: Facts, b: Facts) -> Axis:
    run = min(condition.axes[n].constancy, a.axes[n].contiguity, b.axes[n].contiguity)
    return Axis(run, min(a.divisor(n, run), b.divisor(n, run)))


def _cast(op: Op, n: int, a: Facts) -> Axis:
    source, to = op.operands[0].dtype, op.result.dtype
    same_step = a.unit == (to.element_ty.itemsize if to.is_ptr() else 1)
    return a.axes[n] if same_step and source.bits > 1 else Axis(divisor=a.common_divisor)


_RULES: dict[str, Callable[..., Axis]] = {
    "add": _sum,
    "sub": _sum,
    "offset": _sum,
    "or": _either,
    "xor": _either,
    "min": _either,
    "max": _either,
    "rem": _remainder,
    "quot": _quotient,
    "shl": _shift,
    "shr": _shift,
    "and": _and,
    "select": _select,
    "cast": _cast,
    "bitcast": _cast,
    "mul": lambda op, n, a, b: Axis(divisor=a.common_divisor * b.common_divisor),
    "lt": lambda op, n, a, b: Axis(constancy=_aligned_run(n, a, b)),
    "le": lambda op, n, a, b: Axis(constancy=_aligned_run(n, b, a)),
}
