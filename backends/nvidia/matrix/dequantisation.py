"""Turns quantised weights into 16-bit floats two at a time, by bit tricks.

In bf16 the numbers from 128 to 255 are 1 apart, so a few bits put into the mantissa of 128 are 128 plus their value:

    ((word >> shift & 15) - 8).to(bf16)            →   digit(word >> shift, 15) - 136
    ((digits - zeros).to(fp32) * scale).to(bf16)   →   (digit(...) - digit(...)) * scale        where scale was bf16

The bits of the result do not change. Every sum is of whole numbers that the narrow type holds, which the index analysis
proves, and the product of two narrow floats is exact in fp32, so it is rounded once either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.index.intervals import Interval
from ....compiler.ir import Function, Op, Rewriter, Target, Value, compiler_pass
from ....compiler.ir.types import DType, float32

_VIEWS = ("broadcast", "reshape", "permute")
_DEEPEST = 8  # operations between an integer and its use; real kernels have three or four
_BYTE = Interval(-128, 127)


class _Whole(NamedTuple):
    """The whole numbers `tile - bias`, all inside `bounds`. A constant has no tile."""

    tile: Value | None
    bias: int
    bounds: Interval


class _Narrower(Rewriter):
    def __init__(self, function: Function, target: Target) -> None:
        super().__init__(function)
        self.target, self.has_changed = target, False

    @cached_property
    def facts(self) -> IndexAnalysis:
        return IndexAnalysis(self.function)

    def visit(self, op: Op) -> Sequence[Value]:
        narrows = op.name == "cast" and op.result.shape and op.result.dtype.name in self.target.narrow_arithmetic
        if narrows and not op.attrs.get("toward_zero") and (result := self._narrowed(op.source, op.result.dtype)):
            self.function.remark("arithmetic", "these small integers become floats by bit tricks", op.location)
            self.has_changed = True
            return [result]
        if (axis := self._counts_round(op)) is not None:
            # In int32, since a narrower type would make the later places negative, and their remainders too.
            places = self.apply(op.name, self.indices(op.result.shape, axis), op.right.constant, **op.attrs)
            return [self.cast(places, op.result.dtype)]
        return self.copy(op)

    def _counts_round(self, op: Op) -> int | None:
        """The axis, if this is `k % 8` or the like of numbers that count up along it from a multiple of 8. The place of
        a weight in its word then follows from its place in the tile, whatever the iteration."""
        if op.name not in ("rem", "and") or not op.result.shape or not op.right.constant or op.result.dtype.is_bool():
            return None
        period, facts = op.right.constant + (op.name == "and"), self.facts.strict[op.left]
        if period not in (2, 4, 8) or op.name == "rem" and not facts.non_negative:
            return None
        return next((n for n, axis in enumerate(facts.axes) if min(axis.contiguity, axis.divisor) >= period), None)

    def _narrowed(self, value: Value, dtype: DType) -> Value | None:
        if whole := self._whole(value, dtype):
            return self._plain(whole) if whole.tile else None
        product = value.made_by("mul") if value.dtype is float32 else None
        for left, right in (product.operands, product.operands[::-1]) if product else ():
            if (scale := self._before_widening(right, dtype)) and (whole := self._whole(left, dtype)) and whole.tile:
                return self.apply("mul", self._plain(whole), scale, exact=True)
        return None

    def _before_widening(self, value: Value, dtype: DType, depth: int = 0) -> Value | None:
        if (cast := value.made_by("cast")) and cast.source.dtype is dtype:
            return self[cast.source]
        view = value.made_by(*_VIEWS) if depth < _DEEPEST else None
        source = view and self._before_widening(view.operands[0], dtype, depth + 1)
        return self.op(view.name, source, **view.attrs) if view and source else None

    def _plain(self, whole: _Whole) -> Value:
        assert whole.tile
        return self.sub(whole.tile, whole.bias) if whole.bias else whole.tile

    def _whole(self, value: Value, dtype: DType, depth: int = 0) -> _Whole | None:
        """None unless the value is proven to be small whole numbers, none of them -0."""
        op, constant = value.op, value.constant
        if constant is not None:
            is_whole = abs(constant) <= _largest(dtype) and constant == int(constant) and str(constant) != "-0.0"
            return _Whole(None, -int(constant), Interval.around(int(constant))) if is_whole else None
        if not (value.dtype is float32 or value.dtype.is_int() and not value.dtype.is_bool()):
            return None
        found = self._from_operands(op, dtype, depth + 1) if op and not op.regions and depth < _DEEPEST else None
        if value.dtype is float32:
            return found
        has_not_wrapped = found and Interval.of_type(value.dtype).contains(found.bounds)
        return found if has_not_wrapped else self._digits(value, dtype)

    def _from_operands(self, op: Op, dtype: DType, depth: int) -> _Whole | None:
        if op.name not in ("cast", "add", "sub", *_VIEWS) or not (first := self._whole(op.operands[0], dtype, depth)):
            return None
        if op.name == "cast":
            return first
        if op.name in _VIEWS:
            return first._replace(tile=first.tile and self.op(op.name, first.tile, **op.attrs))
        second = self._whole(op.operands[1], dtype, depth)
        return self._combined(op.name, first, second, dtype) if second else None

    def _combined(self, name: str, first: _Whole, second: _Whole, dtype: DType) -> _Whole | None:
        sign, held = 1 if name == "add" else -1, Interval(-_largest(dtype), _largest(dtype))
        bounds = Interval.around(*(own + sign * other for own in first.bounds for other in second.bounds))
        bias = first.bias + sign * second.bias
        if not (first.tile and held.contains(bounds.union(Interval.around(bias)))):
            return None
        if not second.tile:
            return _Whole(first.tile, bias, bounds)
        if bias == 0 and name == "sub":
            return _Whole(self.sub(first.tile, second.tile), 0, bounds)
        return _Whole(self.apply(name, self._plain(first), self._plain(second)), 0, bounds)

    def _digits(self, value: Value, dtype: DType) -> _Whole | None:
        if not value.shape:
            return None
        base, bounds, source = 1 << dtype.fp_mantissa_width, self.facts[value].interval, self[value]

        def digit(source: Value, mask: int) -> Value:
            return self.op("nv.digit", source, mask=mask, to=dtype)

        if Interval(0, base - 1).contains(bounds):
            if (masking := value.made_by("and")) and masking.operands[1].constant in range(base):
                return _Whole(digit(self[masking.operands[0]], masking.operands[1].constant), base, bounds)
            return _Whole(digit(source, base - 1), base, bounds)
        if _BYTE.contains(bounds):  # its sign bit stands for -128, and in bf16 makes 256 of the base
            return _Whole(self.sub(digit(source, 127), digit(source, 128)), 0, bounds)
        return None


def _largest(dtype: DType) -> int:
    """The type holds every whole number up to this."""
    return 2 << dtype.fp_mantissa_width


@compiler_pass
def unpack_by_bit_tricks(function: Function, target: Target) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    casts = [op for op in function.body.walk() if op.name == "cast" and op.result.shape]
    if not function.allows("bit-tricks") or not any(
        op.source.dtype.is_int() and op.result.dtype.is_floating() for op in casts
    ):
        return function
    narrower = _Narrower(function, target)
    narrowed = narrower.run()
    return narrowed if narrower.has_changed else function
