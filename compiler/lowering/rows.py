"""Accesses to a row that may start and end anywhere (see passes/ragged_rows.py).

Vectors that lie wholly inside the row move as vectors. Those at its two ends move an element to a lane, and only in the
subgroups that hold them. No byte outside the row is touched.

It assumes that the origin is aligned to its element, that the count is from 0 to the tile's size, and that the shift is
less than a vector.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..ir import Op, Value
from ..ir.rules import Rules
from ..ir.types import int32, int64, integer, uint32, uint64
from ..layout.bits import log2, powers_below, span
from ..layout.registers import REGISTER_BYTES, Layout
from ..layout.shared import WIDEST_ACCESS
from .memory import access_attributes

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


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


def _subgroup(ctx: Lowering) -> Value:
    return ctx.sub(ctx.op("subgroup_id"), ctx.first_subgroup)


def _move(ctx: Lowering, row: _Row, pointers: Value, masks: Value, values: Value) -> Value:
    attrs = {name: value for name, value in access_attributes(ctx, row.op).items() if name != "aligned"}
    if row.stores:
        ctx.emit("global.store", pointers, ctx.and_(masks, ctx.is_original(row.layout)), values, **attrs)
        return values
    return ctx.op("global.load", pointers, masks, values, **attrs)


def _vectors(ctx: Lowering, row: _Row, back: Value | int, length: int) -> tuple[Value, Value]:
    """For each vector, a pointer `back` elements before it, and whether `length` elements from there are live."""
    own, last = ctx.sub(ctx.thread_image(row.layout.threads), row.shift), ctx.sub(row.count, length)
    near = ctx.sub(ctx.and_(ctx.add(own, ctx.literal(row.near_starts)), row.layout.shape[0] - 1), back)
    heads, masks = [ctx.offset(row.origin, near)], [ctx.and_(ctx.le(0, near), ctx.le(near, last))]
    # The other vectors cannot wrap, so they are constant distances from one pointer.
    if rest := row.starts[len(row.near_starts) :]:
        own = ctx.sub(own, back)
        heads.append(ctx.offset(ctx.offset(row.origin, own), ctx.literal(rest)))
        masks.append(ctx.le(ctx.literal(rest), ctx.sub(last, own)))
    return ctx.concatenate(heads), ctx.concatenate(masks)


def _one_by_one(ctx: Lowering, row: _Row) -> Value:
    heads, masks = _vectors(ctx, row, 0, row.width)
    vector_of = [n // row.width for n in range(row.layout.count)]
    pointers = ctx.offset(ctx.take(heads, vector_of), ctx.literal(n % row.width for n in range(len(vector_of))))
    return _move(ctx, row, pointers, ctx.take(masks, vector_of), row.given)


def _realigned(ctx: Lowering, row: _Row, skew: Value) -> Value:
    """Loads the two aligned vectors that each vector straddles, and shifts them by `skew` bytes."""
    dtype, count = row.given.dtype, len(row.starts)
    heads, masks = _vectors(ctx, row, ctx.shr(skew, log2(dtype.itemsize)), 2 * row.width)
    halves = [_move(ctx, row, ctx.offset(heads, step), masks, row.given) for step in (0, row.width)]
    words, size = [ctx.op("repack", half, to=uint32) for half in halves], row.width * dtype.itemsize // REGISTER_BYTES
    columns = [ctx.take(half, range(n, count * size, size)) for half in words for n in range(size)]
    for step in reversed(powers_below(size)):
        far = ctx.ne(ctx.and_(skew, step * REGISTER_BYTES), 0)
        columns = [ctx.select(far, columns[n + step], columns[n]) for n in range(size + step)]
    if dtype.itemsize < REGISTER_BYTES:
        bits, wide = (
            ctx.cast(ctx.mul(ctx.and_(skew, REGISTER_BYTES - 1), 8), uint64),
            [ctx.cast(c, uint64) for c in columns],
        )
        columns = [
            ctx.cast(ctx.shr(ctx.or_(ctx.shl(high, 32), low), bits), uint32) for low, high in zip(wide, wide[1:])
        ]
    ordered = ctx.take(columns, (n % size * count + n // size for n in range(count * size)))
    return ctx.op("repack", ordered, to=dtype)


def _pinned(ctx: Lowering, row: _Row) -> _Row:
    return replace(row, origin=ctx.op("pinned", row.origin), shift=ctx.op("pinned", row.shift))


def _edge(ctx: Lowering, row: _Row, values: Value, place: Value, needed: Value, among_first: bool) -> Value:
    """Move the vector that `place` is in."""
    layout, width, dtype = row.layout, row.width, values.dtype
    starts, word = row.near_starts if among_first else row.starts, integer(min(8 * REGISTER_BYTES, width * dtype.bits))

    def move() -> list[Value]:
        start = ctx.and_(ctx.op("pinned", place), layout.shape[0] - width)
        pieces = (ctx.take(values, range(n, n + width)) for n in range(0, layout.count, width))
        vectors = [ctx.op("repack", piece, to=word) for piece in pieces]
        own = ctx.and_(ctx.op("pinned", ctx.op("thread_id")), ctx.team.subgroup_size - 1)
        index = ctx.and_(ctx.add(ctx.sub(start, row.shift), own), layout.shape[0] - 1)
        live = ctx.take(ctx.and_(ctx.lt(index, row.count), ctx.lt(own, width)), [0])
        pointer = ctx.take(ctx.offset(row.origin, index), [0])
        if row.stores:
            _move(ctx, row, pointer, live, _spread(ctx, row, vectors[: len(starts)], start, own))
            return [values]
        element = _move(ctx, row, pointer, live, ctx.take(row.given, [0]))
        gathered = [ctx.shuffled("shuffle", element, ctx.constant(n)) for n in range(width)]
        moved = ctx.op("repack", ctx.concatenate(gathered), to=word)
        apart = ctx.xor(start, ctx.thread_image(layout.threads))
        vectors[: len(starts)] = [ctx.select(ctx.eq(apart, at), moved, old) for at, old in zip(starts, vectors)]
        return [ctx.op("repack", ctx.concatenate(vectors), to=dtype)]

    if needed.constant is False:
        return values
    here = ctx.and_(needed, ctx.eq(_gathered_bits(ctx, place, layout.subgroups), _subgroup(ctx)))
    regions = [ctx.region([], move), ctx.region([], lambda: [values])]
    return ctx.emit("if", here, regions=regions, divergent=True).result


def _gathered_bits(ctx: Lowering, place: Value, bits: Sequence[int]) -> Value:
    """The number of the lane, or of the subgroup, that holds a place. Along one axis their bits are adjacent."""
    assert list(bits) == [bits[0] << n for n in range(len(bits))]
    return ctx.and_(ctx.shr(place, log2(bits[0])), (1 << len(bits)) - 1) if bits else ctx.constant(0)


def _spread(ctx: Lowering, row: _Row, vectors: Sequence[Value], start: Value, lane: Value) -> Value:
    """Element n of the vector at `start`, in lane n."""
    chosen, owner = vectors[0], _gathered_bits(ctx, start, row.layout.lanes)
    for at, vector in zip(row.starts[1:], vectors[1:]):
        chosen = ctx.select(ctx.eq(ctx.and_(start, sum(row.layout.registers)), at), vector, chosen)
    elements = ctx.op("repack", ctx.shuffled("shuffle", chosen, owner), to=row.given.dtype)
    for step in reversed(powers_below(row.width)):
        halves = ctx.take(elements, range(step, 2 * step)), ctx.take(elements, range(step))
        elements = ctx.select(ctx.ne(ctx.and_(lane, step), 0), *halves)
    return elements


@RULES.on("row.indices")
def lower_row_indices(ctx: Lowering, op: Op, shift: Value) -> Value:
    layout = op.result.layout
    own = ctx.sub(ctx.thread_image(layout.threads), shift)
    may_wrap = ctx.literal(op.attrs["size"] - 1 if place < WIDEST_ACCESS else -1 for place in layout.register_of)
    return ctx.and_(ctx.add(own, ctx.literal(layout.register_of)), may_wrap)


@RULES.on("row.load", "row.store")
def lower_row_access(ctx: Lowering, op: Op, *operands: Value) -> list[Value]:
    row, ctx.owner = _Row(op, operands[0], ctx.op("pinned", operands[1]), *operands[2:]), "if"
    width, itemsize, end = row.width, row.given.dtype.itemsize, ctx.add(row.count, row.shift)
    straddles = not op.attrs["aligned"] and not row.stores and width * itemsize >= REGISTER_BYTES
    address = ctx.sub(ctx.cast(ctx.bitcast(row.origin, int64), int32), ctx.mul(row.shift, itemsize))
    skew = ctx.constant(0) if op.attrs["aligned"] else ctx.and_(address, width * itemsize - 1)
    (values,) = ctx.branch(
        ctx.eq(skew, 0),
        lambda: [_move(ctx, row, *_vectors(ctx, row, 0, width), row.given)],
        lambda: [_realigned(ctx, _pinned(ctx, row), skew) if straddles else _one_by_one(ctx, _pinned(ctx, row))],
    )
    skewed = ctx.and_(ctx.ne(skew, 0), straddles)

    def cuts(place: Value) -> Value:
        return ctx.ne(ctx.and_(place, width - 1), 0)

    values = _edge(ctx, row, values, row.shift, ctx.or_(cuts(row.shift), skewed), among_first=True)
    values = _edge(
        ctx, row, values, end, ctx.and_(cuts(end), ctx.lt(row.count, row.layout.shape[0])), among_first=False
    )
    # A straddling load reaches further, so the vectors next to the ends may have been left out too.
    values = _edge(ctx, row, values, ctx.add(row.shift, width), skewed, among_first=True)
    values = _edge(ctx, row, values, ctx.sub(end, width), skewed, among_first=False)
    return [] if row.stores else [values]
