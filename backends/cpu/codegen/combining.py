"""Reductions, scans and histograms.

A reduction may combine its elements in any order, as the language allows. A scan keeps their order, and regroups them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ....compiler.ir import Block, Op, Value
from ....compiler.ir.types import int64
from ....compiler.llvm.writer import Typed
from ..analysis.combiners import identity_of, plain_combiner
from ..analysis.indexing import At, row_axis
from ..analysis.trimming import Bound
from .elements import Elements
from .scratch import Buffer
from .sweep import Sweep, fill
from .writer import ZERO, VectorWriter, i32, i64, width_of


def _halved(w: VectorWriter, combiner: Block, vectors: Sequence[Typed]) -> list[Typed]:
    half = width_of(vectors[0]) // 2
    return w.apply(combiner, [w.shuffle(v, v, range(start, start + half)) for start in (0, half) for v in vectors])


def reduce(
    elements: Elements, op: Op, also: Sequence[tuple[Buffer, Value]], results: Sequence[Buffer], trim: Bound | None
) -> list[Typed]:
    """The same nest fills the buffers in `also`. Results go to `results` if they are tiles; scalars are returned."""
    w, (combiner,), axis, shape = elements.w, op.regions, op.attrs["axis"], op.operands[0].shape
    identity = identity_of(op)
    across_rows = axis != row_axis(shape)
    values = [*(value for _, value in also), *op.operands]
    sweep = Sweep(elements, shape, values, unroll=across_rows or identity is not None, reduces=True, trim=trim)

    def operands(at: At) -> list[Typed]:
        for buffer, value in also:
            buffer.write(w, at, elements.of(value, at))
        return [elements.of(value, at) for value in op.operands]

    def without_axis(index: tuple[Typed, ...]) -> tuple[Typed, ...]:
        return index[:axis] + index[axis + 1 :]

    def into_results(at: At) -> None:
        new, place = operands(at), At(without_axis(at.index), sweep.axis - (axis < sweep.axis), at.width)
        combined = w.apply(combiner, [*(buffer.read(w, place) for buffer in results), *new])
        for buffer, first, later in zip(results, new, combined):
            buffer.write(w, place, w.select(w.test("eq", at.index[axis], 0), first, later))

    if across_rows:
        sweep.everywhere(into_results)
        return []
    scalars = [w.variable(Typed(w.type(value.dtype), "undef")) for value in op.results if not results]
    with sweep.rows() as row:
        totals = _reduce_row(sweep, row, op, identity, operands)
        for buffer, total in zip(results, totals):
            buffer.write(w, At(without_axis(row.index)), total)
        for variable, total in zip(scalars, totals):
            w.set(variable, total)
    return [w.get(variable) for variable in scalars]


def _reduce_row(sweep: Sweep, row: At, op: Op, identity: Any, operands: Callable[[At], list[Typed]]) -> list[Typed]:
    """Each width of vector has its own accumulators. With no identity, the first vector of a width starts them."""
    w, (combiner,) = sweep.w, op.regions
    if identity != identity and w.processor.is_x86:
        return [_extreme_of_row(sweep, row, op, operands)]
    start = identity if identity is not None else 0
    accumulators = {
        width: [w.variable(w.constant(start, value.dtype, width)) for value in op.operands] for width in sweep.widths()
    }
    latest = w.variable(w.constant(0, op.operands[0].dtype, sweep.narrow))

    def accumulate(at: At) -> None:
        new, own = operands(at), accumulators[at.width or 1]
        combined = w.apply(combiner, [*map(w.get, own), *new])
        if at.width == sweep.narrow:
            w.set(latest, new[0])
        for variable, first, later in zip(own, new, combined):
            if identity is None:
                opening = 0 if at.width == sweep.wide else sweep.size - sweep.size % sweep.wide
                later = w.select(w.test("eq", at.index[sweep.axis], opening), first, later)
            w.set(variable, later)

    sweep.along(row, accumulate)
    totals = [w.get(variable) for variable in accumulators[sweep.wide]]
    while width_of(totals[0]) > 1:
        totals = _halved(w, combiner, totals)
        if narrower := accumulators.get(width_of(totals[0])):
            totals = w.apply(combiner, [*totals, *map(w.get, narrower)])
    totals = [w.lane(total) for total in totals]
    if sweep.trim and plain_combiner(op) == "add":
        return [_with_skipped(sweep, op, totals[0], w.lane(w.get(latest), sweep.narrow - 1))]
    return totals


def _with_skipped(sweep: Sweep, op: Op, total: Typed, each: Typed) -> Typed:
    """A sum with the end of its row, which a trimmed loop left out. That is nearly always zeros."""
    w, dtype, skipped = sweep.w, op.result.dtype, sweep.skipped()
    prefix = "f" * dtype.is_floating()

    def corrected() -> Typed:
        w.keep_branch()  # so that the usual sum does not wait for this
        return w.binary(f"{prefix}add", total, w.binary(f"{prefix}mul", each, w.cast(skipped, int64, dtype)))

    is_nonzero = w.compare("fcmp une" if prefix else "icmp ne", each, w.constant(0, dtype))
    return w.choose(w.all_of([w.test("sgt", skipped, 0), is_nonzero]), total.type, corrected, lambda: total)


def _extreme_of_row(sweep: Sweep, row: At, op: Op, operands: Callable[[At], list[Typed]]) -> Typed:
    """The max or min of floats on x86, whose instructions give their second operand if either is a NaN. Starting from
    the infinities passes over NaNs for nothing; the opposite extreme then tells a row that held nothing else."""
    w, dtype = sweep.w, op.result.dtype
    sides = [("fcmp ogt", -math.inf), ("fcmp olt", math.inf)][:: 1 if op.regions[0].yields[0].made_by("max") else -1]
    extremes = [{width: w.variable(w.constant(start, dtype, width)) for width in sweep.widths()} for _, start in sides]

    def better(comparison: str, new: Typed, old: Typed) -> Typed:
        return w.select(w.compare(comparison, new, old, width=width_of(new)), new, old)

    def accumulate(at: At) -> None:
        (new,) = operands(at)
        for (comparison, _), by_width in zip(sides, extremes):
            variable = by_width[at.width or 1]
            w.set(variable, better(comparison, new, w.get(variable)))

    def finished(side: int) -> tuple[Typed, Typed]:
        (comparison, start), by_width = sides[side], extremes[side]
        total = w.get(by_width[sweep.wide])
        while (half := width_of(total) // 2) > 0:
            total = better(comparison, *(w.shuffle(total, total, range(first, first + half)) for first in (0, half)))
            total = better(comparison, total, w.get(by_width[half])) if half in by_width else total
        return w.lane(total), w.compare("fcmp oeq", w.lane(total), w.constant(start, dtype))

    sweep.along(row, accumulate)
    extreme, suspect = finished(0)
    nan = w.constant(math.nan, dtype)
    return w.choose(suspect, extreme.type, lambda: w.select(finished(1)[1], nan, extreme), lambda: extreme)


def scan(elements: Elements, op: Op, results: Sequence[Buffer]) -> None:
    """Copies the operands into `results`, and combines them there."""
    w, (combiner,), axis, shape = elements.w, op.regions, op.attrs["axis"], op.operands[0].shape
    size, reverse = shape[axis], op.attrs["reverse"]
    fill(elements, list(zip(results, op.operands)))
    if size == 1:
        return

    def place(count: Typed, width: int = 1) -> Typed:
        """Where the `width` elements that follow the first `count` lie."""
        return w.binary("sub", i64(size - width), count) if reverse else count

    def read(at: At) -> list[Typed]:
        return [buffer.read(w, at) for buffer in results]

    def write(at: At, values: Sequence[Typed]) -> None:
        for buffer, value in zip(results, values):
            buffer.write(w, at, value)

    flattened = (*shape[:axis], 1, *shape[axis + 1 :])
    if axis != row_axis(shape):
        with w.count(1, size) as count:
            before, here = place(w.add(count, -1)), place(count)
            Sweep(elements, flattened, ()).everywhere(
                lambda at: write(
                    at.moved(axis, here), w.apply(combiner, read(at.moved(axis, before)) + read(at.moved(axis, here)))
                )
            )
        return
    width = math.gcd(size, w.lanes)
    with w.each_index(flattened) as index:
        carries = [w.variable(w.constant(0, value.dtype, width)) for value in op.operands]
        with w.count(0, size, width) as count:
            at = At(index, axis, width).moved(axis, place(count, width))
            own = _scan_vector(w, combiner, read(at), reverse)
            continued = w.apply(combiner, [*map(w.get, carries), *own])
            values = [w.select(w.test("eq", count, ZERO), *pair) for pair in zip(own, continued)]
            write(at, values)
            for carry, value in zip(carries, values):
                w.set(carry, w.shuffle(value, value, [0 if reverse else width - 1] * width))


def _scan_vector(w: VectorWriter, combiner: Block, vectors: list[Typed], reverse: bool) -> list[Typed]:
    width = width_of(vectors[0])
    for distance in (1 << power for power in range(width.bit_length() - 1)):
        sources = [lane + distance if reverse else lane - distance for lane in range(width)]
        earlier = [w.shuffle(vector, vector, [source % width for source in sources]) for vector in vectors]
        picks = [lane + width * (0 <= source < width) for lane, source in enumerate(sources)]
        vectors = [w.shuffle(old, new, picks) for old, new in zip(vectors, w.apply(combiner, [*earlier, *vectors]))]
    return vectors


def histogram(elements: Elements, op: Op, counts: Buffer) -> None:
    w, (values,) = elements.w, op.operands
    Sweep(elements, counts.shape, ()).everywhere(lambda at: counts.write(w, at, w.constant(0, counts.dtype, at.width)))
    with w.each_index(values.shape) as index:
        value = elements.of(values, At(index))
        bin = At((w.convert("zext", value, "i64"),))
        w.branch(
            w.test("ult", value, op.attrs["bins"]),
            lambda: counts.write(w, bin, w.binary("add", counts.read(w, bin), i32(1))),
        )
