"""Turns `rows % M` and `where(rows < M, rows, 0)` in the address of a dot's operand into the mask `rows < M`.

People wrap indices to save a mask in the loop, and mask the store instead. Whatever the wrapped rows compute is then
thrown away, so they need not be loaded at all, and the tile at the matrix's edge is as regular as any other.

It assumes nothing: every store that the rows reach must be masked by the very same comparison, along the same axis.

With the broadcasts left out, and rows that are not negative:

    %wrapped = rem %rows, %M
    %sources = offset %a, %wrapped
    %tile = load %sources, %all, %zeros
    %product = dot %tile, %b, %c, precision='ieee'
    %inside = lt %rows, %M
    store %targets, %inside, %product

becomes

    %inside = lt %rows, %M
    %sources = offset %a, %rows
    %tile = load %sources, %inside, %zeros
    %product = dot %tile, %b, %c, precision='ieee'
    store %targets, %inside, %product
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..analysis.along import Along, AxisLost, conjuncts, extends, operands_along, reach_of
from ..analysis.index import IndexAnalysis
from ..analysis.index.bounds import Bound, BoundReader
from ..analysis.sources import inputs_first
from ..ir import Function, Op, Rewriter, Value, compiler_pass
from ..schedule.operands import dots_fed_by


def _wrapping(op: Op) -> tuple[Value, Value] | None:
    """The indices and the limit of an operation that leaves the indices alone, from 0 up to that limit."""
    if op.name == "rem":
        return op.left, op.right
    test = op.condition.made_by("lt") if op.name == "select" else None
    return (test.left, test.right) if test and test.left is op.operand("chosen") else None


class _Unwrapper(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users, self.facts = function.body.users(), IndexAnalysis(function, lazily=True)
        self.reader = BoundReader(self.facts)

    def _bounds_of(self, mask: Along) -> Iterator[Bound]:
        """Those outside which a mask is false."""
        for value, axis in conjuncts(mask):
            test = value.made_by("lt")
            if test and (bound := self.reader.bound(test.left, test.right, axis)):
                yield bound

    def _what_matters(self, tile: Along) -> set[Bound]:
        reach = reach_of(tile, self.users)
        each = [set(self._bounds_of(mask)) for mask in reach.masks]
        # A bound that changes between iterations says nothing about a tile that an earlier one handed on.
        varying = {value for op in reach.passed if op.name == "for" for value in op.body.defined()}
        return {bound for bound in set.intersection(*each) if not bound.depends_on(varying)} if each else set()

    def visit(self, op: Op) -> Sequence[Value]:
        for axis in range(len(op.result.shape)) if dots_fed_by(op, self.users) else ():
            with suppress(AxisLost):
                if unwrapped := self._unwrapped(op, axis):
                    return unwrapped
        return self.copy(op)

    def _unwrapped(self, load: Op, axis: int) -> Sequence[Value]:
        """The load without its wraps along an axis; or nothing, if it has none that can go."""
        pointer, shape = load.pointer, load.result.shape
        cone = [tile for tile in inputs_first([(pointer, axis)], operands_along) if extends(*tile)]
        lines = [(value, own) for value, own in cone if value.type.numel == value.shape[own]]
        wraps = {tile: found for tile in lines if tile[0].op and (found := _wrapping(tile[0].op))}
        bounds = self._what_matters((load.result, axis)) if wraps else set()
        wraps = {tile: found for tile, found in wraps.items() if self.reader.bound(*found, tile[1]) in bounds}
        if not wraps:
            return ()
        _, mask, other = self.mapped(load.operands)
        line = tuple(size if n == axis else 1 for n, size in enumerate(shape))
        built: dict[Along, Value] = {}
        for tile in cone:
            op = tile[0].op
            assert op
            if tile in wraps:
                indices, limit = self.mapped(wraps[tile])
                mask = self.and_(mask, self.broadcast(self.reshape(self.lt(indices, limit), line), shape))
                stays = op.name == "rem" and not self.facts[op.left].non_negative
                built[tile] = self.op("rem", indices, limit, masked=True) if stays else indices
            else:
                operands = [built.get(source) or self[source[0]] for source in operands_along(tile)]
                built[tile] = self.op(op.name, *operands, **op.attrs)
        return self.copy(load, [built[pointer, axis], mask, other])


@compiler_pass
def unwrap_indices(function: Function) -> Function:
    """A remainder whose dividend may be negative has to stay. It is marked `masked`, for signs.py."""
    return _Unwrapper(function).run() if function.allows("modulo-elimination") else function
