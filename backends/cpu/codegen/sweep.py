"""The loop nest that visits a tile: rows outside, vectors inside.

Where a loop touches memory, each stretch of a row takes one of three paths. On the *whole* path every mask is true and
every address consecutive, so it has no masks and wide vectors. On the *dead* path every mask is false, so it touches
no memory. The *general* path takes the rest, such as the one vector in which a mask ends.

The paths assume only what runs.py has measured for the stretch. An element is visited twice only by a store that is
known to be apart from all its loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ....compiler.analysis.index.views import is_view
from ....compiler.ir import Op, Value
from ....compiler.ir.types import Shape, int1
from ....compiler.llvm.writer import Typed
from ..analysis.indexing import At, row_axis, through
from ..analysis.plan import own_cost
from ..analysis.streams import itemsize
from ..analysis.trimming import Bound, is_only
from ..host import CACHE_LINE
from .elements import Elements
from .runs import Runs
from .scratch import Buffer
from .writer import FALSE, TRUE, ZERO, i64

Body = Callable[[At], None]
_SHORT_ROW = 16  # vectors. Where such a row is merely copied, it takes one path from end to end.
_ALIGNED_ITERATIONS = 8  # the fewest that make up for one more
_COPY = 4  # the cost of a load and a conversion


class Sweep:
    def __init__(
        self,
        elements: Elements,
        shape: Shape,
        values: Sequence[Value],
        store: Op | None = None,
        unroll: bool = True,
        reduces: bool = False,
        non_temporal: Typed = FALSE,
        trim: Bound | None = None,
    ) -> None:
        """A nest that reads `values`, and may carry out `store`. With `trim`, it leaves out the end of each row."""
        self.elements, self.w, self.steps = elements, elements.w, elements.plan.steps
        self.shape, self.axis, self.trim = shape, row_axis(shape), trim
        self.size, self.first_column = shape[self.axis], (*shape[: self.axis], 1, *shape[self.axis + 1 :])
        self.ops = elements.cone([*values, *(store.operands[:2] if store else ())])
        self.loads = [op for op in self.ops if op.name == "load"]
        accesses = [*self.loads, *([store] if store else ())]
        self._accesses, self._store, self._non_temporal = accesses, store, non_temporal
        # A trimmed loop leaves the three paths before these turn false.
        self._true = [op.result for op in self.ops if trim and is_only(op.results[0], trim)]
        self._masks = {op.operands[1]: self._steady_parts(op.operands[1]) for op in accesses}
        steps = {op: self.steps.along(op.operands[0], self.axis) for op in accesses}
        self._amounts = {op: step.amount for op, step in steps.items() if step and step.amount in (0, 1)}
        limited = any(step and step.limited and op in self._amounts for op, step in steps.items())
        self._has_paths = limited or any(self._masks.values())
        self._cost = sum(own_cost(op) for op in self.ops if op.results[0] not in self.steps.indices)
        self._only_copies = self._cost <= _COPY and not store and not reduces
        self._choose_widths(unroll)
        self.may_repeat = FALSE  # a store may set it: whether it does no harm to visit an element twice

    def _choose_widths(self, unroll: bool) -> None:
        length, cost = self.elements.length(self.size), self._cost
        part = length if isinstance(length, int) else self.elements.merge.size  # which divides the length
        self.narrow = min(self.w.lanes, 1 << part.bit_length() - 1)
        self._odd = part % self.narrow  # elements after the last whole vector
        # Several vectors at once give independent chains of instructions, until they run out of registers.
        gathers = len(self._amounts) < len(self._accesses) or any(op.name == "gather" for op in self.ops)
        registers = self.w.processor.vector_registers
        most = 1 if gathers or not unroll else 4 if cost <= 2 * registers else 2 if cost <= 6 * registers else 1
        self.wide = math.gcd(self.narrow * most, part - self._odd)
        self._end = length - self._odd if isinstance(length, int) else length  # of the part that takes the paths
        if self.trim:
            self._end = self.w.binary("and", self._at_most(self.trim.count), -self.wide)

    def _at_most(self, count: Value) -> Typed:
        return self.w.least(
            i64(self.elements.length(self.size)), self.w.convert("sext", self.elements.scalars[count], "i64")
        )

    def live(self) -> Typed:
        """How many elements at the start of a row matter."""
        return self._at_most(self.trim.end) if self.trim else i64(self.elements.length(self.size))

    def _trimmed_size(self) -> Typed:
        """The whole vectors that hold a row's live elements and, but for a store, one element more if there is one."""
        w, length = self.w, i64(self.elements.length(self.size))
        beyond = w.add(self.live(), self.narrow - bool(self._store))
        return w.least(w.binary("and", beyond, -self.narrow), length)

    def skipped(self) -> Typed:
        return self.w.binary("sub", i64(self.size), self._trimmed_size())

    def widths(self) -> list[int]:
        """Those that the body may be asked for, widest first."""
        used = {self.wide, self.narrow if self._has_paths or self.trim else self.wide, 1 if self._odd else self.wide}
        return sorted(used, reverse=True)

    def _steady_parts(self, mask: Value) -> list[Value]:
        """The conjuncts of a mask that keep their value for stretches of a row."""
        if mask.constant is not None or mask not in self.steps.indices or mask in self._true:
            return []
        if not self.elements.plan.function.allows("mask-elision"):
            return []
        if both := mask.made_by("and"):
            return [part for operand in both.operands for part in self._steady_parts(operand)]
        return [mask] if self.steps.along(mask, self.axis) else []

    @contextmanager
    def rows(self) -> Iterator[At]:
        """Gives the start of each row, having computed what is the same all along it."""
        for op in self._accesses:
            self.elements.prefetcher.note(op)
        with self.w.each_index(self.first_column) as index:
            row = At(index, self.axis, 1)
            for op in self.ops:
                if is_view(op) and (inner := through(op, row)).axis is None:
                    self.elements.of(op.operands[0], inner)
            yield row

    def everywhere(self, body: Body) -> None:
        with self.rows() as row:
            self.along(row, body)

    def along(self, row: At, body: Body) -> None:
        if not self._has_paths:
            self._whole(row, body, 0, self._end)
        elif isinstance(self._end, int) and self._end <= (
            _SHORT_ROW * self.w.lanes if self._only_copies else self.wide
        ):
            self._short_row(row, body)
        else:
            self._long_row(row, body)
        if self.trim:
            self._loop(row, body, self._end, self._trimmed_size(), self.narrow)
        elif self._odd:
            self._loop(row, body, self._end, self.size, 1)

    def _loop(self, row: At, body: Body, start: int | Typed, stop: int | Typed, width: int) -> None:
        with self.w.count(start, stop, width) as position:
            body(At(row.moved(self.axis, position).index, self.axis, width))

    def _whole(self, row: At, body: Body, start: int | Typed, stop: int | Typed) -> None:
        w, origin = self.w, row.moved(self.axis, i64(start)).first
        starts = {op: self.elements.of(op.operands[0], origin) for op in self._amounts}
        non_temporal = self._non_temporal if self._store and self._amounts.get(self._store) else FALSE
        if self._store and non_temporal != FALSE:
            misalignment = w.binary("and", w.convert("ptrtoint", starts[self._store], "i64"), CACHE_LINE - 1)
            non_temporal = w.all_of([non_temporal, w.test("eq", misalignment, 0), self._is_even(start, stop)])
            self.elements.prefetcher.stop(self._store, non_temporal)
        prefetch = self.elements.prefetcher.for_loop(math.prod(self.shape), self._cost)

        def unmasked(at: At) -> None:
            prefetch(self.wide)
            w.known[self._store, at, "non_temporal"] = non_temporal
            for parts in (self._true, *self._masks.values()):
                w.known.update({(part, at): w.constant(True, int1, at.width) for part in parts})
            for op, amount in self._amounts.items():
                moved = w.mul(w.binary("sub nsw", at.index[self.axis], i64(start)), amount)
                w.known[op, at] = w.advance(starts[op], w.type(op.operands[2].dtype), moved)
                ahead = partial(self.elements.prefetcher.for_strip, op, w.known[op, at], self.wide)
                w.branch(w.negate(non_temporal) if op is self._store else TRUE, ahead)
            body(at)

        plain = partial(self._loop, row, unmasked, start, stop, self.wide)
        if self._store and self._may_overlap() != FALSE:
            self._overlapping(row, unmasked, i64(start), i64(stop), starts[self._store], plain)
        else:
            plain()

    def _may_overlap(self) -> Typed:
        """Whether the iterations on the whole path may start anywhere, and overlap one another."""
        if not self._store or self._amounts.get(self._store) != 1:
            return FALSE
        # The rows of other kernels come from scratch, which is aligned as they are, and end with their masks.
        is_merged = not isinstance(self.elements.length(self.size), int)
        return self.may_repeat if is_merged else FALSE

    def _is_even(self, start: int | Typed, stop: int | Typed) -> Typed:
        w = self.w
        return w.test("eq", w.binary("and", w.binary("sub", i64(stop), i64(start)), self.wide - 1), 0)

    def _overlapping(
        self, row: At, body: Body, start: Typed, stop: Typed, target: Typed, plain: Callable[[], None]
    ) -> None:
        """The first and the last iteration may overlap their neighbours. So a stretch can have any length, and all the
        other iterations store aligned vectors: one that straddles two cache lines costs as much as two."""
        assert self._store
        w = self.w
        past_boundary = w.binary("udiv", w.convert("ptrtoint", target, "i64"), itemsize(self._store))
        past_boundary = w.binary("and", past_boundary, self.narrow - 1)
        is_long = w.test("sge", w.binary("sub", stop, start), _ALIGNED_ITERATIONS * self.wide)
        shift = w.select(w.all_of([self.may_repeat, is_long]), past_boundary, ZERO)

        def clamped() -> None:
            with w.count(w.binary("sub", start, shift), stop, self.wide) as position:
                within = w.intrinsic("smax", w.least(position, w.add(stop, -self.wide)), start)
                body(At(row.moved(self.axis, within).index, self.axis, self.wide))

        w.branch(w.all_of([self._is_even(start, stop), w.test("eq", shift, 0)]), plain, clamped)

    def _dead(self, row: At, body: Body, start: int | Typed, stop: int | Typed) -> None:
        def masked_off(at: At) -> None:
            self.w.known.update({(mask, at): self.w.constant(False, int1, at.width) for mask in self._masks})
            body(at)

        self._loop(row, masked_off, start, stop, self.wide)

    def _stretches(self, at: At, most: Typed) -> tuple[Typed, Typed, Typed, Typed]:
        """How far the masks keep their values, how far the addresses stay consecutive as well, whether all masks are
        true, and whether all are false."""
        w, runs = self.w, Runs(self.elements)
        steady = runs.length([part for parts in self._masks.values() for part in parts], at, most)
        consecutive = runs.length([op.operands[0] for op in self._amounts], at, steady)
        live = [w.all_of(self.elements.of(part, at.first) for part in parts) for parts in self._masks.values()]
        return steady, consecutive, w.all_of(live), FALSE if TRUE in live or not live else w.all_of(map(w.negate, live))

    def _short_row(self, row: At, body: Body) -> None:
        w, end = self.w, self._end
        steady, consecutive, whole, dead = self._stretches(row, i64(end))
        w.branch(
            w.all_of([whole, w.test("sge", consecutive, end)]),
            lambda: self._whole(row, body, 0, end),
            lambda: w.branch(
                dead if dead == FALSE else w.all_of([dead, w.test("sge", steady, end)]),
                lambda: self._dead(row, body, 0, end),
                lambda: self._loop(row, body, 0, end, self.narrow),
            ),
        )

    def _long_row(self, row: At, body: Body) -> None:
        """Stretches end at multiples of the wide vector, but for whole ones whose iterations may overlap."""
        w, cursor = self.w, self.w.variable(ZERO)

        def rounded(number: Typed) -> Typed:
            return w.binary("and", number, -self.wide)

        def stretch(loop: Callable[[Typed, Typed], None], start: Typed, stop: Typed) -> Callable[[], None]:
            def run() -> None:
                loop(start, stop)
                w.set(cursor, stop)

            return run

        with w.repeat(lambda: w.test("slt", w.get(cursor), self._end)):
            start = w.get(cursor)
            left = w.binary("sub nsw", i64(self._end), start)
            steady, consecutive, whole, dead = self._stretches(row.moved(self.axis, start), left)
            # Addresses that were consecutive for a little may soon be so again; otherwise wait for a mask to change.
            brief = w.all_of([whole, w.test("sgt", consecutive, 0)])
            rest = w.select(brief, i64(self.wide), w.intrinsic("smax", steady, i64(self.wide)))
            exact = w.select(self._may_overlap(), consecutive, rounded(consecutive))
            general = partial(self._loop, row, body, width=self.narrow)
            w.branch(
                w.all_of([whole, w.test("sge", consecutive, self.wide)]),
                stretch(partial(self._whole, row, body), start, w.add(start, exact)),
                lambda: w.branch(
                    dead if dead == FALSE else w.all_of([dead, w.test("sge", steady, self.wide)]),
                    stretch(partial(self._dead, row, body), start, w.add(start, rounded(steady))),
                    stretch(general, rounded(start), rounded(w.add(start, rest))),
                ),
            )


def fill(elements: Elements, targets: Sequence[tuple[Buffer, Value]], trim: Bound | None = None) -> None:
    """Write tiles of one shape into buffers, in one nest."""

    def body(at: At) -> None:
        for buffer, value in targets:
            buffer.write(elements.w, at, elements.of(value, at))

    if targets[0][0].shape:
        Sweep(elements, targets[0][0].shape, [value for _, value in targets], trim=trim).everywhere(body)
    else:
        body(At())


def copy(elements: Elements, target: Buffer, source: Buffer) -> None:
    if target != source:
        Sweep(elements, target.shape, ()).everywhere(
            lambda at: target.write(elements.w, at, source.read(elements.w, at))
        )
