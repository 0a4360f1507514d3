"""Matrix products: a block of the result stays in registers while a strip of each operand streams past.

Each element adds its products in the order of the shared axis. Whatever lies beyond the extents (extents.py) is left as
it was found in scratch.

The result may lie over the accumulator, since a block is read before it is written, but over neither operand. The loops
round each extent up to a block, which is harmless: the operands are whole tiles, and hold zeros beyond the depth.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from ....compiler.ir import Op, Value
from ....compiler.llvm.writer import Typed
from ..analysis.extents import Extents
from ..analysis.indexing import At
from ..memory.lookahead import Lookahead
from .elements import Elements
from .scratch import Buffer, dense_strides
from .writer import FALSE, VectorWriter, i64

_UNROLL = 4  # steps along the shared axis in one iteration of the innermost loop
_MOST_ROWS = 16


def _even_blocks(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """(start, stop, height) for at most two heights that differ by one, so that no block is left very short."""
    blocks = -(-size // most)
    height, taller = divmod(size, blocks)
    if taller:
        yield 0, taller * (height + 1), height + 1
    yield taller * (height + 1), size, height


def _lanes(w: VectorWriter, tile: Value) -> int:
    return w.processor.vector_bytes // tile.dtype.itemsize


def _widest(w: VectorWriter, tile: Value) -> int:
    """The columns in a block."""
    return min(tile.shape[-1], _lanes(w, tile) * w.processor.vector_registers // 8)


def _tallest(w: VectorWriter, tile: Value, width: int) -> int:
    # Besides the accumulators, a row of the right operand and an element of the left need registers.
    return min(_MOST_ROWS, (w.processor.vector_registers - 1) // -(-width // _lanes(w, tile)) - 1)


def packed(w: VectorWriter, keep: Op, base: Typed) -> Buffer:
    """A kept operand, laid out in the order in which it is read."""
    shape, dtype = keep.result.shape, keep.result.dtype
    strip = _widest(w, keep.result)
    if keep.attrs["side"] == 0 or shape[-1] == strip or shape[-1] % strip:
        return Buffer(0, dtype, shape, dense_strides(shape), base)
    return Buffer(0, dtype, shape, dense_strides((*shape[:-1], strip)), base, strip)


class Product:
    def __init__(self, elements: Elements, op: Op, extents: Extents, result: Buffer) -> None:
        self.elements, self.w, self.op, self.result = elements, elements.w, op, result
        a, b, _ = op.operands
        # The left operand is read a scalar at a time, so any order of its axes serves.
        view = a.made_by("permute")
        self.a = elements.buffers[view.operands[0]].permuted(view.attrs["order"]) if view else elements.buffers[a]
        self.b = elements.buffers[b]
        self.extents, (*batch, rows, columns), depth = extents, result.shape, self.a.shape[-1]
        self.widest = _widest(self.w, op.result)
        self.unroll = max(count for count in range(1, _UNROLL + 1) if depth % count == 0)
        blocks = columns // self.widest * -(-rows // _tallest(self.w, op.result, self.widest))
        iterations = math.prod(batch) * blocks * depth // self.unroll
        self.lookahead = Lookahead(elements, op, extents.destination, blocks, iterations)

    def _stop(self, stop: int, extent: Value | None) -> Typed | int:
        if extent is None:
            return stop
        return self.w.least(i64(stop), self.w.convert("sext", self.elements.scalars[extent], "i64"))

    def emit(self) -> None:
        w, (*batch, rows, columns) = self.w, self.result.shape
        whole = columns - columns % self.widest
        with w.each_index(tuple(batch)) as index:
            for start, stop, width in ((0, whole, self.widest), (whole, columns, columns - whole)):
                for first, last, height in _even_blocks(rows, _tallest(w, self.op.result, width)) if width else ():
                    # Rows go outside: a few rows of the left operand stay in the cache whatever their pitch.
                    with w.count(first, self._stop(last, self.extents.rows), height) as row:
                        self._across(index, [w.add(row, n) for n in range(height)], start, stop, width)

    def _across(self, batch: tuple[Typed, ...], rows: list[Typed], start: int, stop: int, width: int) -> None:
        w, end = self.w, self._stop(stop, self.extents.columns)
        may_halve = self.extents.columns and width == 4 * _lanes(w, self.op.result)
        with w.count(start, end, width) as column:
            self.lookahead.in_block()
            block = partial(self._block, batch, rows, column)
            is_edge = w.test("sge", w.add(column, width // 2), end) if may_halve else FALSE
            w.branch(is_edge, partial(block, width // 2), partial(block, width))

    def _block(self, batch: tuple[Typed, ...], rows: list[Typed], column: Typed, width: int) -> None:
        w, depth, axis, unroll = self.w, self.a.shape[-1], len(batch) + 1, self.unroll
        places = [At((*batch, row, column), axis, width) for row in rows]
        sums = [w.variable(self.elements.of(self.op.operands[2], at)) for at in places]
        with w.count(0, self._stop(depth, self.extents.depth), unroll) as first:
            self.lookahead.in_iteration()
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
