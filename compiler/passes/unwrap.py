"""Turns `rows % M` and `where(rows < M, rows, 0)` in the address of a dot's operand into the mask `rows < M`.

People wrap indices to save a mask in the loop, and mask the store instead. Whatever the wrapped rows compute is then
thrown away, so they need not be loaded at all, and the tile at the matrix's edge is as regular as any other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..analysis.along import Along, AxisLost, extends, operands_along, reach_of
from ..analysis.axes import AxisAnalysis
from ..analysis.sources import SHAPE_CHANGES, inputs_first
from ..ir import Function, Op, Rewriter, Value
from .pipeline import dots_fed_by

Bound = tuple[Value, Value | int]  # (start, limit), for `start + arange < limit`


def _plain(value: Value) -> Value:
    """Without the changes of shape and the widening that leave its numbers as they are."""
    while op := value.made_by("cast", *SHAPE_CHANGES):
        source = op.operands[0]
        if op.name == "cast" and not (source.dtype.is_int_signed() and value.dtype.bits > source.dtype.bits):
            break
        value = source
    return value


def _bound(indices: Value, limit: Value) -> Bound | None:
    total, number = _plain(indices).made_by("add"), _plain(limit)
    is_line = indices.type.numel == max(indices.shape) and indices.dtype.is_int_signed() and indices.dtype.bits >= 32
    if not total or not is_line or number.shape and number.constant is None:
        return None
    for start, steps in (total.operands, total.operands[::-1]):
        if not _plain(start).shape and _plain(steps).made_by("arange") and _plain(steps).type.numel > 1:
            return _plain(start), number if number.constant is None else number.constant
    return None


def _bounds_of(mask: Along) -> Iterator[Bound]:
    """Those outside which a mask is false."""

    def parts(tile: Along) -> list[Along]:
        return operands_along(tile) if tile[0].made_by("and", *SHAPE_CHANGES) else []

    for value, axis in inputs_first([mask], parts):
        if extends(value, axis) and (test := value.made_by("lt")) and (bound := _bound(*test.operands)):
            yield bound


def _wrapping(op: Op) -> Sequence[Value] | None:
    """The indices and the limit of an operation that leaves the indices alone, from 0 up to that limit."""
    if op.name == "rem":
        return op.operands
    test = op.operands[0].made_by("lt") if op.name == "select" else None
    return test.operands if test and test.operands[0] is op.operands[1] else None


class _Unwrapper(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users, self.axes = function.body.users(), AxisAnalysis(function)

    def _what_matters(self, tile: Along) -> set[Bound]:
        reach = reach_of(tile, self.users)
        each = [set(_bounds_of(mask)) for mask in reach.masks]
        # A bound that changes from trip to trip says nothing about a tile that an earlier trip handed on.
        varying = {value for op in reach.passed if op.name == "for" for value in op.regions[0].defined()}
        return {bound for bound in set.intersection(*each) if varying.isdisjoint(bound)} if each else set()

    def visit(self, op: Op) -> Sequence[Value]:
        for axis in range(len(op.result.shape)) if dots_fed_by(op, self.users) else ():
            with suppress(AxisLost):
                if unwrapped := self._unwrapped(op, axis):
                    return unwrapped
        return self.copy(op)

    def _unwrapped(self, load: Op, axis: int) -> Sequence[Value]:
        """The load without its wraps along an axis; or nothing, if it has none that can go."""
        pointer, shape = load.operands[0], load.result.shape
        cone = [tile for tile in inputs_first([(pointer, axis)], operands_along) if extends(*tile)]
        wraps = {value: found for value, _ in cone if value.op and (found := _wrapping(value.op))}
        bounds = self._what_matters((load.result, axis)) if wraps else set()
        wraps = {value: found for value, found in wraps.items() if _bound(*found) in bounds}
        if not wraps:
            return ()
        _, mask, other = self.mapped(load.operands)
        line = tuple(size if n == axis else 1 for n, size in enumerate(shape))
        built: dict[Along, Value] = {}
        for tile in cone:
            op = tile[0].op
            assert op
            if op.result in wraps:
                indices, limit = self.mapped(wraps[op.result])
                mask = self.and_(mask, self.broadcast(self.reshape(self.lt(indices, limit), line), shape))
                stays = op.name == "rem" and not self.axes[op.operands[0]].non_negative
                built[tile] = self.op("rem", indices, limit, masked=True) if stays else indices
            else:
                operands = [built.get(source) or self[source[0]] for source in operands_along(tile)]
                built[tile] = self.op(op.name, *operands, **op.attrs)
        return self.copy(load, [built[pointer, axis], mask, other])


def unwrap_indices(function: Function) -> Function:
    """A remainder whose dividend may be negative has to stay. It is marked `masked`, for signs.py."""
    return _Unwrapper(function).run() if function.allows("modulo-elimination") else function
