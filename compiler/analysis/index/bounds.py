"""Names a comparison `start + index < limit`, so that two with one name agree at every index.

The two may differ in shape, and in the width that they compare in, as the wrap of a load and the mask of a store do.
"""

from __future__ import annotations

from typing import NamedTuple

from ...ir import Value
from ...ir.types import Type, int64
from ..sources import inputs_first
from .addresses import ValueNumbering
from .facts import IndexAnalysis
from .masks import AffineReader


class Bound(NamedTuple):
    """`index` counts along one axis."""

    start: Value
    limit: Value
    wraps_as: Type | None  # the type of the sum, if it may wrap

    def depends_on(self, values: set[Value]) -> bool:
        inputs = inputs_first([self.start, self.limit], lambda value: value.op.operands if value.op else ())
        return any(value in values and value.constant is None for value in inputs)


def _unwidened(value: Value) -> Value:
    while cast := value.made_by("cast"):
        if not (cast.source.dtype.is_int_signed() and value.dtype.is_int_signed()):
            break
        if cast.source.dtype.bits > value.dtype.bits:
            break
        value = cast.source
    return value


class BoundReader:
    """Only the bounds of one reader can be compared."""

    def __init__(self, facts: IndexAnalysis) -> None:
        self._reader = AffineReader(ValueNumbering(), facts)

    def _canonical(self, scalar: Value) -> Value:
        """The same value for the same number, whatever its width."""
        return _unwidened(scalar) if scalar.constant is None else self._reader.b.constant(scalar.constant, int64)

    def bound(self, indices: Value, limit: Value, axis: int) -> Bound | None:
        """That of `indices < limit`, if it is one for every input."""
        indices = _unwidened(indices)
        form, exact, end = self._reader.form(indices), self._reader.exact(indices), self._reader.exact(limit)
        if not (form and exact and end) or form.conditions or form.no_overflow or end.conditions:
            return None
        counts_along_axis = all(stride.constant == (n == axis) for n, stride in enumerate(form.strides))
        if not (counts_along_axis and end.is_uniform):
            return None
        wraps_as = indices.dtype if exact.conditions else None
        return Bound(self._canonical(form.origin), self._canonical(end.origin), wraps_as)
