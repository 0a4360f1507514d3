"""Accesses to a row that may start and end anywhere (see passes/ragged_rows.py).

Vectors that lie wholly inside the row move as vectors. At most two do not, the one that wraps around and the one that
the row ends in; only the subgroups that hold those go on to move them element by element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import Op, Value
from ..ir.types import int64, integer
from ..layout.bits import log2, span
from .memory import GlobalMemory

_WORD = 4  # bytes


class Rows(GlobalMemory):
    def _move(self, op: Op, pointers: Value, masks: Value, values: Value) -> Value:
        attrs = {name: value for name, value in self.access_attributes(op).items() if name != "aligned"}
        results = self.emit(f"global.{op.name[4:]}", pointers, masks, values, **attrs).results
        return results[0] if results else values

    def _pieces(self, op: Op, heads: Value, masks: Value, values: Value, sizes: Sequence[int]) -> Value:
        """Move each vector in pieces of these sizes."""
        width, count, parts, indices, start = sum(sizes), heads.type.numel, [], [], 0
        for size in sizes:
            own = [vector * width + start + n for vector in range(count) for n in range(size)]
            parts.append(self._move(op, self.offset(heads, start), masks, self.take(values, own)))
            indices, start = indices + own, start + size
        return self.take(parts, sorted(range(len(indices)), key=indices.__getitem__))

    def _whole_vectors(self, op: Op, values: Value, origin: Value, count: Value, shift: Value) -> Value:
        layout, width, itemsize = op.operands[0].layout, op.attrs["width"], values.dtype.itemsize
        starts, own = span(layout.registers[log2(width) :]), self.sub(self.thread_image(layout.threads), shift)
        # Only a thread's first vector can wrap; the others are constant distances from one pointer.
        wrapped, last = self.and_(own, layout.shape[0] - 1), self.sub(count, width)
        heads, masks = [self.offset(origin, wrapped)], [self.le(wrapped, last)]
        if len(starts) > 1:
            heads.append(self.offset(self.offset(origin, own), self.literal(starts[1:])))
            masks.append(self.le(self.literal(starts[1:]), self.sub(last, own)))
        pointers, inside = self.concatenate(heads), self.concatenate(masks)
        if op.name == "row.store":
            inside = self.and_(inside, self.is_original(layout))
        packed = max(1, _WORD // itemsize)
        options = {width * itemsize: [width], _WORD: [packed] * (width // packed)}
        options[itemsize] = [1, *[2] * (width // 2 - 1), 1] if packed == 2 else [1] * width
        offset = self.sub(self.bitcast(origin, int64), self.cast(self.mul(shift, itemsize), int64))

        def by_alignment(alignments: Sequence[int]) -> list[Value]:
            def move() -> list[Value]:
                return [self._pieces(op, pointers, inside, values, options[alignments[0]] if width > 1 else [1])]

            if len(alignments) == 1:
                return move()
            fits = self.eq(self.and_(offset, alignments[0] - 1), 0)
            return self.branch(fits, move, lambda: by_alignment(alignments[1:]))

        alignments = sorted((size for size in options if size <= width * itemsize), reverse=True)
        return by_alignment(alignments[: 1 if op.attrs["aligned"] else None])[0]

    def _edge(
        self, op: Op, values: Value, other: Value, where: Sequence[Value], place: Value, cut: Value, first: bool
    ) -> Value:
        """Move the vector that `place` is in, if it is `cut` there. It is a thread's first, or any."""
        (origin, count, shift), layout, width = where, op.operands[0].layout, op.attrs["width"]
        starts = span(layout.registers[log2(width) :])[: 1 if first else None]
        start, own = self.and_(place, -width), self.thread_image(layout.threads)
        apart = self.xor(start, own)

        def vector(registers: Value, n: int) -> Value:
            return self._as_words(self.take(registers, range(n * width, (n + 1) * width)))

        def move() -> list[Value]:
            holds = [self.eq(apart, begin) for begin in starts]
            chosen = vector(other, 0)
            for n in range(1, len(starts)):
                chosen = self.select(holds[n], vector(other, n), chosen)
            index = self.and_(self.add(self.sub(start, shift), self.literal(range(width))), layout.shape[0] - 1)
            live = self.and_(self.lt(index, count), self.eq(self.and_(apart, sum(layout.threads)), 0))
            if op.name == "row.store":
                live = self.and_(live, self.is_original(layout))
            moved = self._as_words(
                self._move(op, self.offset(origin, index), live, self.op("repack", chosen, to=values.dtype))
            )
            merged = [self.select(holds[n], moved, vector(values, n)) for n in range(len(starts))]
            patched = self.op("repack", self.concatenate(merged), to=values.dtype)
            done, total = patched.type.numel, values.type.numel
            return [self.take([patched, values], [*range(done), *range(2 * done, done + total)])]

        near = self.and_(cut, self.eq(self.and_(apart, sum(layout.subgroups)), 0))
        return self._in_some_subgroups(near, move, values)

    def _in_some_subgroups(self, condition: Value, action: Callable[[], list[Value]], otherwise: Value) -> Value:
        if condition.constant is False:
            return otherwise
        regions = [self.region([], action), self.region([], lambda: [otherwise])]
        return self.emit("if", condition, regions=regions, divergent=True).result

    def _as_words(self, registers: Value) -> Value:
        bits = min(8 * _WORD, registers.type.numel * registers.dtype.bits)
        return self.op("repack", registers, to=integer(bits))

    def lower_row_load(self, op: Op, given: Value, *where: Value) -> Value:
        (_, count, shift), size, width = where, op.operands[0].shape[0], op.attrs["width"]
        self.owner = "if"
        values, end = self._whole_vectors(op, given, *where), self.and_(self.add(count, shift), size - 1)

        def cuts(place: Value) -> Value:
            return self.ne(self.and_(place, width - 1), 0)

        values = self._edge(op, values, given, where, shift, cuts(shift), first=True)
        return self._edge(op, values, given, where, end, self.and_(cuts(end), self.lt(count, size)), first=False)

    def lower_row_store(self, op: Op, *operands: Value) -> None:
        self.lower_row_load(op, *operands)
