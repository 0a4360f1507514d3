"""What a `dot` prefetches while it works: its next operands, and the memory that its result will go to.

The addresses are guesses, and no result depends on them: a prefetch never faults.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ....compiler.ir import Op
from ....compiler.llvm.writer import Typed
from ..analysis.extents import Destination
from ..analysis.streams import itemsize
from ..codegen.elements import Elements
from ..codegen.writer import ZERO, i64
from ..host import CACHE_LINE

_LONGEST_ROW = 4 << 10  # bytes, after which the processor has caught on
_MOST_LINES = 4  # of each operand, in one iteration of the innermost loop


class Lookahead:
    def __init__(
        self, elements: Elements, dot: Op, destination: Destination | None, blocks: int, iterations: int
    ) -> None:
        """The dot has about so many `blocks`, whose loops run so many `iterations` in all."""
        w, prefetcher = elements.w, elements.prefetcher
        self.elements, self.w, self.prefetcher = elements, w, prefetcher
        self.dot, self.destination, self.blocks = dot, destination, blocks
        self._block = w.variable(ZERO)
        # A load that did not run, because its tile was in an operand cache, will probably not run next time either.
        loads = elements.plan.loads_before.get(dot, ())
        self._has_run = {load: w.test("ne", w.get(prefetcher.track(load).wanted), 0) for load in loads}
        for load in loads:
            w.set(prefetcher.track(load).wanted, ZERO)
        self._slots = [
            (
                w.variable(w.convert("ptrtoint", slot.base, "i64")),
                min(-(-slot.size // iterations), _MOST_LINES * CACHE_LINE),
            )
            for operand in dot.operands
            if (slot := elements.next_slots.get(operand))
        ]

    def in_iteration(self) -> None:
        w = self.w
        for cursor, share in self._slots:
            for offset in range(0, share, CACHE_LINE):
                w.prefetch(w.get(cursor), offset)
            w.set(cursor, w.binary("add", w.get(cursor), share))

    def _fetch_rows(self, turn: Typed, at_once: int, rows: int, span: int, start: Callable[[Typed], Typed]) -> None:
        w, first = self.w, self.w.mul(turn, at_once)
        with w.count(first, w.least(w.add(first, at_once), i64(rows))) as row:
            for offset in (*range(0, min(span, _LONGEST_ROW), CACHE_LINE), span - 1):
                # Rows of a matrix often fall in the same few sets of the first level.
                w.prefetch(start(row), offset, level=2)

    def _fetch_operand(self, load: Op, block: Typed) -> None:
        w, (rows, columns), jump = self.w, load.result.shape, self.w.get(self.prefetcher.track(load).jump)

        def start(row: Typed) -> Typed:
            return w.binary("add", self.prefetcher.address(load, (row, ZERO)), jump)

        self._fetch_rows(block, -(-rows // self.blocks), rows, columns * itemsize(load), start)

    def _fetch_result(self, destination: Destination, block: Typed) -> None:
        w, (rows, columns), iteration = self.w, self.dot.result.shape, self.prefetcher.iteration
        origin, pitch = self.elements.scalars[destination.origin], self.elements.scalars[destination.pitch]
        element = destination.origin.dtype.element_ty

        def start(row: Typed) -> Typed:
            return w.convert("ptrtoint", w.advance(origin, w.type(element), w.binary("mul", row, pitch)), "i64")

        turn = w.add(w.mul(iteration or ZERO, self.blocks), block)
        at_once = -(-rows // (self.blocks * (2 if iteration else 1)))  # a loop may well run only two iterations
        self._fetch_rows(turn, at_once, rows, columns * element.itemsize, start)

    def in_block(self) -> None:
        w, block = self.w, self.w.get(self._block)
        w.set(self._block, w.add(block, 1))
        for load, has_run in self._has_run.items():
            w.branch(has_run, partial(self._fetch_operand, load, block))
        if self.destination:
            self._fetch_result(self.destination, block)
