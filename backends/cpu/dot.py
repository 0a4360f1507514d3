"""Matrix products: a block of the result stays in registers while a strip of each operand streams past."""

from __future__ import annotations

from collections.abc import Iterator

from ...compiler.ir import Op, Value
from ...compiler.llvm.writer import Typed
from .elements import Elements
from .extents import Extents
from .indexing import At
from .scratch import Buffer
from .writer import i64

_UNROLL = 4  # steps along the shared axis in one trip of the innermost loop
_MOST_ROWS = 12


def _even_blocks(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """(start, stop, height) for at most two heights that differ by one, so that no block is left very short."""
    blocks = -(-size // most)
    height, taller = divmod(size, blocks)
    if taller:
        yield 0, taller * (height + 1), height + 1
    yield taller * (height + 1), size, height


class Product:
    def __init__(self, elements: Elements, op: Op, extents: Extents, result: Buffer) -> None:
        self.elements, self.w, self.op, self.result = elements, elements.w, op, result
        a, b, _ = op.operands
        # The left operand is read a scalar at a time, so any order of its axes serves.
        view = a.made_by("permute")
        self.a = elements.buffers[view.operands[0]].permuted(view.attrs["order"]) if view else elements.buffers[a]
        self.b = elements.buffers[b]
        self.extents = extents

    def _stop(self, stop: int, extent: Value | None) -> Typed | int:
        if extent is None:
            return stop
        return self.w.least(i64(stop), self.w.convert("sext", self.elements.scalars[extent], "i64"))

    def emit(self) -> None:
        w, (*batch, rows, columns) = self.w, self.result.shape
        registers, lanes = w.processor.vector_registers, w.processor.vector_bytes // self.result.dtype.itemsize
        widest = min(columns, lanes * registers // 8)
        whole = columns - columns % widest

        def tallest(width: int) -> int:
            # Besides the accumulators, a row of the right operand and an element of the left need registers.
            return min(_MOST_ROWS, (registers - 1) // -(-width // lanes) - 1)

        prefetch = self.elements.prefetcher.for_dot(self.op, whole // widest * -(-rows // tallest(widest)))
        with w.each_index(tuple(batch)) as index:
            for start, stop, width in ((0, whole, widest), (whole, columns, columns - whole)):
                for first, last, height in _even_blocks(rows, tallest(width)) if width else ():
                    # Rows go outside: a few rows of the left operand stay in the cache whatever their pitch.
                    with w.count(first, self._stop(last, self.extents.rows), height) as row:
                        with w.count(start, self._stop(stop, self.extents.columns), width) as column:
                            prefetch()
                            self._block(index, [w.add(row, n) for n in range(height)], column, width)

    def _block(self, batch: tuple[Typed, ...], rows: list[Typed], column: Typed, width: int) -> None:
        w, depth, axis = self.w, self.a.shape[-1], len(batch) + 1
        places = [At((*batch, row, column), axis, width) for row in rows]
        sums = [w.variable(self.elements.of(self.op.operands[2], at)) for at in places]
        unroll = max(count for count in range(1, _UNROLL + 1) if depth % count == 0)
        with w.count(0, self._stop(depth, self.extents.depth), unroll) as first:
            totals = [w.get(variable) for variable in sums]
            for k in (w.add(first, n) for n in range(unroll)):
                right = self.b.read(w, At((*batch, k, column), axis, width))
                for n, row in enumerate(rows):
                    totals[n] = self._multiply_add(
                        w.splat(self.a.read(w, At((*batch, row, k))), width), right, totals[n]
                    )
            for variable, total in zip(sums, totals):
                w.set(variable, total)
        for at, variable in zip(places, sums):
            self.result.write(w, at, w.get(variable))

    def _multiply_add(self, left: Typed, right: Typed, total: Typed) -> Typed:
        if self.result.dtype.is_floating():
            return self.w.intrinsic("fmuladd", left, right, total)
        return self.w.binary("add", total, self.w.binary("mul", left, right))
