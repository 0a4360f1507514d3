"""Merges loads that each take one field of the same small records, so that a record moves in one instruction.

    even = load(p + 2 * i)                  pairs = load((p + 2 * i)[:, None] + arange(2))
    odd = load(p + 2 * i + 1)       →       even, odd = split(pairs)

Complex numbers, interleaved rotary embeddings, pooling windows and unrolled sums over a short axis are read so. The
loads must have one mask, with nothing between them that writes, and every field must be read: so the merged load
touches the very bytes that they did. Like the index analysis, it assumes that no live offset has overflowed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ...analysis.index import IndexAnalysis
from ...analysis.index.addresses import terms_of
from ...ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ...layout.shared import WIDEST_ACCESS


class _Field(NamedTuple):
    record: tuple[Op, ...]  # its loads, by address
    place: int


def _neighbours(block: Block) -> Iterator[dict[int, Op]]:
    """Loads that differ only by a constant in their addresses, by that number of bytes."""
    families: defaultdict[Hashable, dict[int, Op]] = defaultdict(dict)
    for op in block.ops:
        for region in op.regions:
            yield from _neighbours(region)
        if op.effect is Effect.WRITE or op.is_loop or op.attrs.get("volatile"):
            yield from families.values()
            families.clear()
        elif op.name == "load" and op.result.type.numel > 1 and op.operands[2].constant is not None:
            terms = terms_of(op.pointer)
            start = terms.pop(None, 0)
            families[frozenset(terms.items()), *op.operands[1:], *op.attrs.items()].setdefault(start, op)
    yield from families.values()


def _records(family: dict[int, Op], facts: IndexAnalysis) -> Iterator[tuple[Op, ...]]:
    left = dict(family)
    for start, first in sorted(family.items()):
        itemsize, size = first.result.dtype.itemsize, min(WIDEST_ACCESS, facts[first.pointer].common_divisor)
        while size > itemsize and not all(start + step in left for step in range(0, size, itemsize)):
            size //= 2
        if size > itemsize:
            yield tuple(left.pop(start + step) for step in range(0, size, itemsize))


class _Merger(Rewriter):
    def __init__(self, function: Function, fields: dict[Op, _Field]) -> None:
        super().__init__(function)
        self.fields = fields
        self.loaded: dict[Op, Value] = {}

    def _apart(self, records: Value, shape: tuple[int, ...]) -> list[Value]:
        """Each field, from a tile whose last axis counts them."""
        if (count := records.type.numel // (first := records.dtype.with_shape(shape)).numel) == 1:
            return [self.reshape(records, first.shape)]
        halves = self.emit("split", self.reshape(records, (*shape, count // 2, 2))).results
        return [field for pair in zip(*(self._apart(half, shape) for half in halves)) for field in pair]

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.fields:
            return self.copy(op)
        if op not in self.loaded:  # it is the first of its record to run
            (record, place), shape = self.fields[op], op.result.shape
            pointer, mask, other = self.mapped(op.operands)
            itemsize, whole = op.result.dtype.itemsize, (*shape, len(record))
            starts = self.op(
                "hint", self.offset(pointer, -place), fact="divisibility", values=(len(record) * itemsize,) * len(shape)
            )
            starts, mask, other = (self.broadcast(self.reshape(v, (*shape, 1)), whole) for v in (starts, mask, other))
            records = self.op("load", self.offset(starts, self.indices(whole, len(shape))), mask, other, **op.attrs)
            self.loaded |= zip(record, self._apart(records, shape))
        return [self.loaded[op]]


@compiler_pass
def merge_interleaved_loads(function: Function) -> Function:
    """Takes simplified IR without dots, whose passes want each operand's load as it is. Returns its argument where
    there is nothing to do; otherwise simplify afterwards."""
    is_allowed = function.allows("interleaved-loads") and function.allows("vectorisation")
    families = [family for family in _neighbours(function.body) if len(family) > 1] if is_allowed else []
    families = [
        each for each in families if any(start + op.result.dtype.itemsize in each for start, op in each.items())
    ]
    if not families:
        return function
    facts = IndexAnalysis(function, trusts_contiguity_hints=False)
    records = [record for family in families for record in _records(family, facts)]
    fields = {load: _Field(record, place) for record in records for place, load in enumerate(record)}
    return _Merger(function, fields).run() if fields else function
