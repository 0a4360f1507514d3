"""Reads a tile as `origin + Σ index × stride`.

The origin and the strides are scalars, which a reader builds on demand where its builder stands; dead-code removal
takes away those that go unused. Sums and products keep a tile affine even when they wrap. Everything else (widening,
comparing, `%`) needs a tile that does not wrap inside itself. Where intervals cannot prove that, the reading comes with
`conditions`: scalar bools to be tested at run time. So does that of `rows % M`, which holds only for most tiles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...ir import Builder, Op, Value
from ...ir.types import Shape, Type, int1, int64
from ..sources import SHAPE_CHANGES, is_index_arithmetic, sources
from .facts import IndexAnalysis
from .intervals import TRUE, Interval
from .views import is_view, source_axis

# Within these, the extremes of a tile of 2**20 int64 elements can be computed in 64 bits.
_LARGEST_ORIGIN, _LARGEST_STRIDE = 1 << 62, 1 << 40


@dataclass(frozen=True)
class Affine:
    origin: Value  # the element at index 0, of the tile's own dtype
    strides: tuple[Value, ...]  # for a pointer: int64, in elements
    conditions: tuple[Value, ...] = ()
    # That no sum or product wrapped before it was widened. An address may take these for granted; nothing else may.
    no_overflow: tuple[Value, ...] = ()

    @property
    def is_uniform(self) -> bool:
        return all(stride.constant == 0 for stride in self.strides)


def still_open(*groups: Iterable[Value]) -> tuple[Value, ...]:
    """The conditions that are not known to hold, each once."""
    return tuple(dict.fromkeys(test for group in groups for test in group if test.constant is not True))


def is_index_type(dtype: Type) -> bool:
    """Narrow and unsigned integers wrap by design, so tiles of them are not read."""
    return dtype.is_ptr() or dtype.is_int_signed() and dtype.bits >= 32


def moved_per_axis(op: Op, per_axis: tuple[Value, ...], new_axis: Value) -> tuple[Value, ...] | None:
    """Carry one item per axis through a change of shape, or None if it splits or merges axes."""
    if not is_view(op):
        return None
    origins = (source_axis(op, axis) for axis in range(len(op.result.shape)))
    return tuple(new_axis if axis is None else per_axis[axis] for axis in origins)


class FormReader:
    """Use one reader at one place in the program: what it has built is visible only from there on."""

    def __init__(self, builder: Builder, facts: IndexAnalysis) -> None:
        self.b, self.facts = builder, facts
        self._forms: dict[Value, Affine | None] = {}
        self._likely: set[Value] = set()

    def form(self, value: Value) -> Affine | None:
        """Of pointers, it holds for the live elements if the first is live. Of integers, only as they wrap."""
        if not value.shape:
            return Affine(value, ())
        for op in sources([value], lambda op: is_index_arithmetic(op) and op.result not in self._forms):
            if op.result not in self._forms:  # reading a `select` reads its mask's operands
                self._forms[op.result] = self._read(op)
        return self._forms.get(value)

    def exact(self, value: Value) -> Affine | None:
        """A tile of integers, with the conditions under which none of its elements has wrapped."""
        form = self.form(value)
        if form is None:
            return None
        fits = self._fits(form, value.shape, value.dtype)
        return Affine(form.origin, form.strides, still_open(form.conditions, form.no_overflow, fits))

    def nowhere_negative(self, value: Value) -> Value | None:
        """For a tile that only counts up by one: a scalar that is true if it starts at 0 or more, and does not wrap."""
        form = self.exact(value)
        if not form or not self.are_likely(form.conditions) or any(s.constant not in (0, 1) for s in form.strides):
            return None
        return self.all_of([self.b.le(0, form.origin), *form.conditions])

    def everywhere(self, mask: Value) -> Value | None:
        """A scalar that is true only if the whole mask is. masks.py supplies it."""
        raise NotImplementedError

    def all_of(self, conditions: Sequence[Value]) -> Value:
        return reduce(self.b.and_, conditions, self.b.constant(True, int1))

    def test(self, name: str, left: Value | int, right: Value | int, likely: bool = False) -> Value:
        """A comparison, which is a constant if intervals prove it. A `likely` one fails only after an overflow."""
        result = self.b.apply(name, left, right)
        if result.constant is None and self.facts[result].interval == TRUE:
            return self.b.constant(True, int1)
        if likely:
            self._likely.add(result)
        return result

    def are_likely(self, conditions: Iterable[Value]) -> bool:
        """Whether the code for when they fail should be small rather than fast."""
        return self._likely.issuperset(still_open(conditions))

    def extreme(self, form: Affine, shape: Shape, name: str) -> Value:
        """The "min" or "max" over a tile that does not wrap."""
        b, total = self.b, form.origin
        for stride, size in zip(form.strides, shape):
            total = b.add(total, b.mul(b.apply(name, stride, 0), size - 1))
        return total

    def why_no_form(self, pointer: Value) -> str:
        """Names the first step at which a tile stopped being affine."""
        value = pointer
        while (op := value.op) and is_index_arithmetic(op):
            unread = [operand for operand in op.operands[op.name == "select" :] if self.form(operand) is None]
            if not unread:
                break
            value = unread[0]
        if op is None or op.regions:
            return "its addresses come out of a loop, a branch or a reduction, and do not all move by one amount"
        if op.name in ("load", "gather"):
            return "its addresses are read from memory, as with gathered rows"
        if op.name == "bitcast" and value.dtype.is_ptr():
            return "its tile of pointers is recast, as those to bools always are; recast the base before adding indices"
        if op.definition.elementwise and not is_index_type(value.dtype):
            return f"its indices are computed in {value.dtype}, which may wrap or round; use int32 or int64"
        cause = op.location and op.location.quoted("")
        return "its addresses are not a base plus indices times strides" + (f", because of {cause}" if cause else "")

    def _fits(self, form: Affine, shape: Shape, dtype: Type) -> tuple[Value, ...]:
        """The conditions under which stepping from the origin stays inside the type's range."""
        if form.is_uniform:
            return ()
        b, (lowest, highest), origin = self.b, Interval.of_type(dtype), form.origin
        bounds: list[tuple[Value | int, Value | int]]
        if all(stride.constant is not None for stride in form.strides):
            spans = [stride.constant * (size - 1) for stride, size in zip(form.strides, shape)]
            first, last = lowest - sum(min(span, 0) for span in spans), highest - sum(max(span, 0) for span in spans)
            if first > last:
                return (b.constant(False, int1),)
            bounds = [(first, origin), (origin, last)]
        elif dtype.bits < 64:
            wide = Affine(b.cast(origin, int64), tuple(b.cast(stride, int64) for stride in form.strides))
            bounds = [(lowest, self.extreme(wide, shape, "min")), (self.extreme(wide, shape, "max"), highest)]
        else:
            limits = [(origin, _LARGEST_ORIGIN), *((stride, _LARGEST_STRIDE) for stride in form.strides)]
            bounds = [(-limit, value) for value, limit in limits]
            bounds += limits
        return still_open(self.test("le", low, high, likely=True) for low, high in bounds)

    def _zero(self, value: Value) -> Value:
        return self.b.constant(0, int64 if value.dtype.is_ptr() else value.dtype)

    def _read(self, op: Op) -> Affine | None:
        b, result = self.b, op.result
        if op.name == "constant":
            return Affine(b.constant(result.constant, result.dtype), (self._zero(result),) * len(result.shape))
        if op.name == "arange":
            return Affine(b.constant(0), (b.constant(int(result.shape[0] > 1)),))
        if op.name == "select" and (whole := self.everywhere(op.operands[0])) and whole.constant is not False:
            if (condition := self.form(op.operands[0])) is None or not condition.is_uniform:
                chosen = self.form(op.operands[1])
                return chosen and replace(chosen, conditions=still_open(chosen.conditions, [whole]))
        forms = [form for form in map(self.form, op.operands) if form]
        if len(forms) < len(op.operands):
            return None
        if op.name in SHAPE_CHANGES:
            strides = moved_per_axis(op, forms[0].strides, self._zero(result))
            return None if strides is None else replace(forms[0], strides=strides)
        origin = b.op(op.name, *(form.origin for form in forms), **op.attrs)
        conditions = still_open(*(form.conditions for form in forms))
        no_overflow = still_open(*(form.no_overflow for form in forms))
        if all(form.is_uniform for form in forms):
            return Affine(origin, (self._zero(result),) * len(result.shape), still_open(conditions, no_overflow))
        if not is_index_type(result.dtype):
            return None
        if op.name in ("rem", "min", "max"):
            return self._unclamped(op, origin)
        steps = self._strides(op, forms)
        if steps is None:
            return None
        form, source = Affine(origin, tuple(steps), conditions, no_overflow), op.operands[-1]
        if op.name == "cast" and result.dtype.bits < source.dtype.bits:  # dropping bits is no overflow, so it is tested
            return replace(form, conditions=still_open(conditions, self._fits(form, result.shape, result.dtype)))
        if op.name == "cast":
            return replace(form, no_overflow=still_open(no_overflow, self._fits(forms[0], result.shape, source.dtype)))
        return form

    def _strides(self, op: Op, forms: list[Affine]) -> Sequence[Value] | None:
        b, first, last = self.b, forms[0], forms[-1]
        if op.name in ("add", "sub"):
            return [b.op(op.name, *pair) for pair in zip(first.strides, last.strides)]
        if op.name == "offset":
            return [b.add(own, b.cast(added, int64)) for own, added in zip(first.strides, last.strides)]
        if op.name == "cast":
            return [b.cast(stride, op.result.dtype) for stride in first.strides]
        if op.name == "select" and first.is_uniform:
            return [b.select(first.origin, *pair) for pair in zip(forms[1].strides, last.strides)]
        if op.name in ("mul", "shl") and last.is_uniform:
            return [s if s.constant == 0 else b.op(op.name, s, last.origin) for s in first.strides]
        if op.name == "mul" and first.is_uniform:
            return [b.mul(stride, first.origin) for stride in last.strides]
        return None

    def _unclamped(self, op: Op, origin: Value) -> Affine | None:
        """`x % limit`, `min(x, limit)` and `max(x, limit)`, for the tiles that the limit does not cut."""
        (x, limit), shape = map(self.exact, op.operands), op.result.shape
        assert x and limit
        if op.name != "rem" and x.is_uniform:
            x, limit = limit, x
        if not limit.is_uniform:
            return None
        if op.name == "rem":
            reduced, dividend = Affine(origin, x.strides), self.facts[op.operands[0]]
            tests = [self.test("lt", self.extreme(reduced, shape, "max"), limit.origin)]
            tests += [self.test("le", 0, self.extreme(reduced, shape, "min"))]
            tests += [] if dividend.non_negative else [self.test("le", 0, self.extreme(x, shape, "min"))]
        elif op.name == "min":
            tests = [self.test("le", self.extreme(x, shape, "max"), limit.origin)]
        else:
            tests = [self.test("le", limit.origin, self.extreme(x, shape, "min"))]
        return Affine(origin, x.strides, still_open(x.conditions, limit.conditions, tests))
