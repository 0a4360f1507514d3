"""Dots that read their operands from shared memory as they go, 16 bytes of K at a time.

This is for back ends whose code generators leave a read where it is written. All of a subgroup's A and B, read ahead of
the first instruction, would not fit in its registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from ..ir import Op, Value
from ..ir.rules import Rules, offer_as_methods
from ..layout.bits import powers_below, span
from ..layout.mma import TiledMma
from ..layout.shared import WIDEST_ACCESS, SharedLayout
from . import dots
from .context import Lowering
from .shared import read_shared

RULES = Rules()


def _reader(ctx: Lowering, op: Op, operand: str, step_bits: int) -> Callable[[Sequence[int]], Value]:
    """Gives the fragments that start at some indices, which agree in `step_bits`. Each step is read once."""
    old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
    if not isinstance(old.layout, SharedLayout):
        return lambda starts: dots.fragments(ctx, mma, operand, ctx[old], starts)
    bits, within = [bit for bit in mma.read_order(operand) if bit & ~step_bits], span(mma.fragment_bits(operand))
    place = {index: n for n, index in enumerate(span(sorted(bits)))}

    @cache
    def step(first: int) -> Value:
        return read_shared(ctx, ctx.shared_tile(old), mma.layout(operand), bits, first)

    def from_step(starts: Sequence[int]) -> Value:
        first = starts[0] & step_bits
        return ctx.take(step(first), (place[start ^ first ^ index] for start in starts for index in within))

    return from_step


@RULES.on("dot")
def lower_dot(ctx: Lowering, op: Op, a: Value, b: Value, c: Value, *scales: Value) -> Value:
    mma: TiledMma | None = op.attrs["mma"]
    if mma is None:
        return dots.lower_dot(ctx, op, a, b, c)
    (_, width, depth), in_atom = mma.workgroup_tile, (*mma.fragment_bits("a"), *mma.layout("a").lanes)
    per_a, per_b = mma.atom.packing
    k_bits = [bit * per_a for bit in powers_below(depth // per_a) if bit not in in_atom]
    step_bits = sum(bit for bit in k_bits if bit * op.a.dtype.itemsize >= WIDEST_ACCESS * per_a)
    read_a, read_b = _reader(ctx, op, "a", step_bits // per_a), _reader(ctx, op, "b", step_bits // per_b * width)
    total = dots.fragments(ctx, mma, "c", c, [start for *_, start in mma.instructions(0)])
    for k in span(k_bits):
        in_a, in_b, _ = zip(*mma.instructions(k))
        if k == k & step_bits:
            ctx.between_steps()
        b, a = read_b(in_b), read_a(in_a)
        total = ctx.multiply(mma.atom, a, b, total, *dots.scale_fragments(ctx, mma, scales, k))
    ctx.between_steps()
    return dots.from_fragments(ctx, mma, total)


class StepwiseDots(Lowering):
    """The common lowering with this rule for dots."""

    rules = {**Lowering.rules, **RULES}


offer_as_methods(StepwiseDots, "lower_", RULES)
