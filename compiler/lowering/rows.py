"""Accesses to a row that may start and end anywhere (see passes/ragged_rows.py).

Vectors that lie wholly inside the row move as vectors. Those at its two ends move an element to a lane, and only in the
subgroups that hold them. No byte outside the row is touched.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import Op, Value
from ..ir.types import int32, int64, integer, uint32, uint64
from ..layout.bits import log2, powers_below, span
from ..layout.registers import Layout
from ..layout.shared import WIDEST_ACCESS
from .memory import GlobalMemory

_WORD = 4  # bytes


@dataclass(frozen=True)
class _Row:
    op: Op
    given: Value  # the values to store, or a load's `other`
    origin: Value
    count: Value
    shift: Value

    @property
    def layout(self) -> Layout:
        return self.op.operands[0].layout

    @property
    def width(self) -> int:
        return self.op.attrs["width"]

    @property
    def starts(self) -> list[int]:
        return span(self.layout.registers[log2(self.width) :])

    @property
    def near_starts(self) -> list[int]:
        """Those that can be within a vector of where the row begins."""
        return [start for start in self.starts if start < 2 * WIDEST_ACCESS]

    @property
    def stores(self) -> bool:
        return self.op.name == "row.store"


class Rows(GlobalMemory):
    @property
    def subgroup(self) -> Value:
        return self.sub(self.op("subgroup_id"), self.first_subgroup)

    def _move(self, row: _Row, pointers: Value, masks: Value, values: Value) -> Value:
        attrs = {name: value for name, value in self.access_attributes(row.op).items() if name != "aligned"}
        if row.stores:
            self.emit("global.store", pointers, self.and_(masks, self.is_original(row.layout)), values, **attrs)
            return values
        return self.op("global.load", pointers, masks, values, **attrs)

    def _vectors(self, row: _Row, back: Value | int, length: int) -> tuple[Value, Value]:
        """For each vector, a pointer `back` elements before it, and whether `length` elements from there are live."""
        own, last = self.sub(self.thread_image(row.layout.threads), row.shift), self.sub(row.count, length)
        near = self.sub(self.and_(self.add(own, self.literal(row.near_starts)), row.layout.shape[0] - 1), back)
        heads, masks = [self.offset(row.origin, near)], [self.and_(self.le(0, near), self.le(near, last))]
        # The other vectors cannot wrap, so they are constant distances from one pointer.
        if rest := row.starts[len(row.near_starts) :]:
            own = self.sub(own, back)
            heads.append(self.offset(self.offset(row.origin, own), self.literal(rest)))
            masks.append(self.le(self.literal(rest), self.sub(last, own)))
        return self.concatenate(heads), self.concatenate(masks)

    def _one_by_one(self, row: _Row) -> Value:
        heads, masks = self._vectors(row, 0, row.width)
        vector_of = [n // row.width for n in range(row.layout.count)]
        pointers = self.offset(self.take(heads, vector_of), self.literal(n % row.width for n in range(len(vector_of))))
        return self._move(row, pointers, self.take(masks, vector_of), row.given)

    def _realigned(self, row: _Row, skew: Value) -> Value:
        """Loads the two aligned vectors that each vector straddles, and shifts them by `skew` bytes."""
        dtype, count = row.given.dtype, len(row.starts)
        heads, masks = self._vectors(row, self.shr(skew, log2(dtype.itemsize)), 2 * row.width)
        halves = [self._move(row, self.offset(heads, step), masks, row.given) for step in (0, row.width)]
        words, size = [self.op("repack", half, to=uint32) for half in halves], row.width * dtype.itemsize // _WORD
        columns = [self.take(half, range(n, count * size, size)) for half in words for n in range(size)]
        for step in reversed(powers_below(size)):
            far = self.ne(self.and_(skew, step * _WORD), 0)
            columns = [self.select(far, columns[n + step], columns[n]) for n in range(size + step)]
        if dtype.itemsize < _WORD:
            bits, wide = (
                self.cast(self.mul(self.and_(skew, _WORD - 1), 8), uint64),
                [self.cast(c, uint64) for c in columns],
            )
            columns = [
                self.cast(self.shr(self.or_(self.shl(high, 32), low), bits), uint32)
                for low, high in zip(wide, wide[1:])
            ]
        ordered = self.take(columns, (n % size * count + n // size for n in range(count * size)))
        return self.op("repack", ordered, to=dtype)

    def _pinned(self, row: _Row) -> _Row:
        return replace(row, origin=self.op("pinned", row.origin), shift=self.op("pinned", row.shift))

    def _edge(self, row: _Row, values: Value, place: Value, needed: Value, among_first: bool) -> Value:
        """Move the vector that `place` is in."""
        layout, width, dtype = row.layout, row.width, values.dtype
        starts, word = row.near_starts if among_first else row.starts, integer(min(8 * _WORD, width * dtype.bits))

        def move() -> list[Value]:
            start = self.and_(self.op("pinned", place), layout.shape[0] - width)
            pieces = (self.take(values, range(n, n + width)) for n in range(0, layout.count, width))
            vectors = [self.op("repack", piece, to=word) for piece in pieces]
            own = self.and_(self.op("pinned", self.op("thread_id")), self.team.subgroup_size - 1)
            index = self.and_(self.add(self.sub(start, row.shift), own), layout.shape[0] - 1)
            live = self.take(self.and_(self.lt(index, row.count), self.lt(own, width)), [0])
            pointer = self.take(self.offset(row.origin, index), [0])
            if row.stores:
                self._move(row, pointer, live, self._spread(row, vectors[: len(starts)], start, own))
                return [values]
            element = self._move(row, pointer, live, self.take(row.given, [0]))
            gathered = [self.shuffled("shuffle", element, self.constant(n)) for n in range(width)]
            moved = self.op("repack", self.concatenate(gathered), to=word)
            apart = self.xor(start, self.thread_image(layout.threads))
            vectors[: len(starts)] = [self.select(self.eq(apart, at), moved, old) for at, old in zip(starts, vectors)]
            return [self.op("repack", self.concatenate(vectors), to=dtype)]

        if needed.constant is False:
            return values
        here = self.and_(needed, self.eq(self._gathered_bits(place, layout.subgroups), self.subgroup))
        regions = [self.region([], move), self.region([], lambda: [values])]
        return self.emit("if", here, regions=regions, divergent=True).result

    def _gathered_bits(self, place: Value, bits: Sequence[int]) -> Value:
        """The number of the lane, or of the subgroup, that holds a place. Along one axis their bits are adjacent."""
        assert list(bits) == [bits[0] << n for n in range(len(bits))]
        return self.and_(self.shr(place, log2(bits[0])), (1 << len(bits)) - 1) if bits else self.constant(0)

    def _spread(self, row: _Row, vectors: Sequence[Value], start: Value, lane: Value) -> Value:
        """Element n of the vector at `start`, in lane n."""
        chosen, owner = vectors[0], self._gathered_bits(start, row.layout.lanes)
        for at, vector in zip(row.starts[1:], vectors[1:]):
            chosen = self.select(self.eq(self.and_(start, sum(row.layout.registers)), at), vector, chosen)
        elements = self.op("repack", self.shuffled("shuffle", chosen, owner), to=row.given.dtype)
        for step in reversed(powers_below(row.width)):
            halves = self.take(elements, range(step, 2 * step)), self.take(elements, range(step))
            elements = self.select(self.ne(self.and_(lane, step), 0), *halves)
        return elements

    def lower_row_indices(self, op: Op, shift: Value) -> Value:
        layout = op.result.layout
        own = self.sub(self.thread_image(layout.threads), shift)
        may_wrap = self.literal(op.attrs["size"] - 1 if place < WIDEST_ACCESS else -1 for place in layout.register_of)
        return self.and_(self.add(own, self.literal(layout.register_of)), may_wrap)

    def lower_row_load(self, op: Op, *operands: Value) -> Value:
        row, self.owner = _Row(op, operands[0], self.op("pinned", operands[1]), *operands[2:]), "if"
        width, itemsize, end = row.width, row.given.dtype.itemsize, self.add(row.count, row.shift)
        straddles = not op.attrs["aligned"] and not row.stores and width * itemsize >= _WORD
        address = self.sub(self.cast(self.bitcast(row.origin, int64), int32), self.mul(row.shift, itemsize))
        skew = self.constant(0) if op.attrs["aligned"] else self.and_(address, width * itemsize - 1)
        (values,) = self.branch(
            self.eq(skew, 0),
            lambda: [self._move(row, *self._vectors(row, 0, width), row.given)],
            lambda: [self._realigned(self._pinned(row), skew) if straddles else self._one_by_one(self._pinned(row))],
        )
        skewed = self.and_(self.ne(skew, 0), straddles)

        def cuts(place: Value) -> Value:
            return self.ne(self.and_(place, width - 1), 0)

        values = self._edge(row, values, row.shift, self.or_(cuts(row.shift), skewed), among_first=True)
        values = self._edge(
            row, values, end, self.and_(cuts(end), self.lt(row.count, row.layout.shape[0])), among_first=False
        )
        # A straddling load reaches further, so the vectors next to the ends may have been left out too.
        values = self._edge(row, values, self.add(row.shift, width), skewed, among_first=True)
        return self._edge(row, values, self.sub(end, width), skewed, among_first=False)

    def lower_row_store(self, op: Op, *operands: Value) -> None:
        self.lower_row_load(op, *operands)
