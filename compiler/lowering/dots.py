"""Dots: a matrix instruction for each step along K, or a loop of FMAs.

It assumes that products may be added in any order, and that padding along K holds zeros on both sides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..ir import Op, Value
from ..ir.rules import Rules
from ..layout.bits import axis_bits, coordinate, log2, span
from ..layout.mma import SCALES, TiledMma
from ..layout.registers import Layout
from ..layout.shared import SharedLayout
from .shared import part_at, read_shared

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()

_FMAS_PER_ITERATION = 1024


def chunks_of(dot: Op) -> list[range]:
    """The depth at which each instruction starts, in chunks that the matrix unit may add up by itself."""
    depth, step = dot.attrs["mma"].workgroup_tile[2], dot.attrs["mma"].mma_shape[2]
    size = max(step, dot.attrs.get("imprecise_terms", depth) // step * step)
    return [range(first, min(first + size, depth), step) for first in range(0, depth, size)]


def dot_operand(ctx: Lowering, op: Op, operand: str) -> Value:
    """Operand "a" or "b" in the registers that the instruction wants."""
    old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
    if not isinstance(old.layout, SharedLayout):
        return ctx[old]
    return read_shared(ctx, ctx.shared_tile(old), mma.layout(operand), mma.read_order(operand))


def fragments(ctx: Lowering, mma: TiledMma, operand: str, values: Value, starts: Sequence[int]) -> Value:
    """The registers of the instructions that start at these indices, end to end."""
    within = span(mma.fragment_bits(operand))
    return ctx.take(values, mma.layout(operand).find(start ^ index for start in starts for index in within))


def scale_fragments(ctx: Lowering, mma: TiledMma, scales: Sequence[Value], k: int) -> list[Value]:
    """Those of the instructions at depth `k`, if the dot has scales."""
    starts = mma.scale_starts(k) if scales else ()
    return [fragments(ctx, mma, *each) for each in zip(SCALES, scales, starts)]


def from_fragments(ctx: Lowering, mma: TiledMma, values: Value) -> Value:
    within = span(mma.fragment_bits("c"))
    indices = [start ^ index for *_, start in mma.instructions(0) for index in within]
    place = {index: n for n, index in enumerate(indices)}
    return ctx.take(values, (place[index] for index in mma.layout("c").register_of))


@RULES.on("dot")
def lower_dot(ctx: Lowering, op: Op, a: Value, b: Value, c: Value, *scales: Value) -> Value:
    mma: TiledMma | None = op.attrs["mma"]
    if mma is None:
        return _by_fma(ctx, op, c)
    a, b = dot_operand(ctx, op, "a"), dot_operand(ctx, op, "b")

    def run(c: Value, depths: range) -> Value:
        total = fragments(ctx, mma, "c", c, [start for *_, start in mma.instructions(0)])
        for k in depths:
            in_a, in_b, _ = zip(*mma.instructions(k))
            operands = fragments(ctx, mma, "a", a, in_a), fragments(ctx, mma, "b", b, in_b)
            total = ctx.multiply(mma.atom, *operands, total, *scale_fragments(ctx, mma, scales, k))
        return from_fragments(ctx, mma, total)

    return in_chunks(ctx, op, c, run)


def in_chunks(ctx: Lowering, op: Op, c: Value, run: Callable[[Value, range], Value]) -> Value:
    """`run` adds some steps along K to an accumulator. The chunks' sums are added in full precision."""
    first, *rest = chunks_of(op)
    total = run(c, first)
    for depths in rest:
        total = ctx.add(total, run(ctx.constant(0, c.type), depths))
    return total


def _by_fma(ctx: Lowering, op: Op, c: Value) -> Value:
    layout, depth, rank = op.result.layout, op.a.shape[-1], len(op.result.shape)
    chunk = min(depth, max(1, _FMAS_PER_ITERATION // layout.count), 32)

    def read(side: int, step: Value) -> list[Value]:
        """For each k of a chunk, the element of A or B that each of C's registers needs."""
        tile, k_axis = ctx.shared_tile(op.operands[side]), rank - 1 - side
        shape, k_bits = tile.layout.shape, axis_bits(tile.layout.shape, k_axis)

        def place(index: int) -> int:
            steps = (coordinate(layout.shape, axis, index) * (axis != k_axis) for axis in range(rank))
            return sum(n * (axis_bits(shape, axis) or (0,))[0] for axis, n in enumerate(steps))

        own: Layout = layout.renamed(shape, place)
        rolled = k_bits[log2(chunk) :]
        bits = [bit for bit in own.registers if bit not in rolled]
        values = ctx.cast(read_shared(ctx, part_at(ctx, tile, step, rolled), own, bits), c.dtype)
        register = {index: n for n, index in enumerate(span(bits))}
        wanted = [place(index) for index in layout.register_of]
        return [ctx.take(values, (register[n ^ k] for n in wanted)) for k in span(k_bits)[:chunk]]

    def iteration(step: Value, total: Value) -> list[Value]:
        for a, b in zip(read(0, step), read(1, step)):
            total = ctx.op("fma", a, b, total) if c.dtype.is_floating() else ctx.add(ctx.mul(a, b), total)
        return [total]

    if chunk == depth:
        return iteration(ctx.constant(0), c)[0]
    ctx.owner = "for"
    return ctx.loop(ctx.constant(depth // chunk), [c], iteration)[0]
