"""Dots that read their operands from shared memory as they go, 16 bytes of K at a time.

This is for back ends whose code generators leave a read where it is written. All of a subgroup's A and B, read ahead of
the first instruction, would not fit in its registers.

It assumes that the matrix unit adds in full precision, so it takes no notice of `imprecise_terms`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from ..ir import Op, Value
from ..ir.rules import Rules, offer_as_methods
from ..layout.bits import log2, powers_below, span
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


def _panel_bits(ctx: Lowering, mma: TiledMma) -> int:
    """The bits of a column's index that tell which panel of a subgroup's B it is in. Panels are read one by one."""
    across = [bit for bit in mma.layout("c").registers if bit < mma.workgroup_tile[1]]
    across = [bit for bit in across if bit not in mma.fragment_bits("c")]
    most = ctx.hardware.panel_width
    return sum(across[log2(max(1, most // mma.mma_shape[1])) :]) if most and ctx.function.allows("late-loads") else 0


@RULES.on("dot")
def lower_dot(ctx: Lowering, op: Op, a: Value, b: Value, c: Value, *scales: Value) -> Value:
    mma: TiledMma | None = op.attrs["mma"]
    if mma is None:
        return dots.lower_dot(ctx, op, a, b, c)
    (_, width, depth), in_atom = mma.workgroup_tile, (*mma.fragment_bits("a"), *mma.layout("a").lanes)
    per_a, per_b = mma.atom.packing
    k_bits = [bit * per_a for bit in powers_below(depth // per_a) if bit not in in_atom]
    step_bits = sum(bit for bit in k_bits if bit * op.a.dtype.itemsize >= WIDEST_ACCESS * per_a)
    panel_bits = 0 if scales else _panel_bits(ctx, mma)
    read_a = _reader(ctx, op, "a", step_bits // per_a)
    read_b = _reader(ctx, op, "b", step_bits // per_b * width | panel_bits)
    in_c = [start for *_, start in mma.instructions(0)]
    panels: dict[int, list[int]] = {}  # the numbers of each one's instructions
    for number, start in enumerate(in_c):
        panels.setdefault(start & panel_bits, []).append(number)
    totals = [dots.fragments(ctx, mma, "c", c, [in_c[n] for n in numbers]) for numbers in panels.values()]
    for k in span(k_bits):
        if k == k & step_bits:
            ctx.between_steps()
        instructions = mma.instructions(k)
        for panel, numbers in enumerate(panels.values()):
            in_a, in_b, _ = zip(*(instructions[n] for n in numbers))
            b, a = read_b(in_b), read_a(in_a)
            totals[panel] = ctx.multiply(mma.atom, a, b, totals[panel], *dots.scale_fragments(ctx, mma, scales, k))
    ctx.between_steps()
    each = 1 << len(mma.fragment_bits("c"))
    order = [number * each + n for numbers in panels.values() for number in numbers for n in range(each)]
    return dots.from_fragments(ctx, mma, ctx.in_index_order(totals, order))


class StepwiseDots(Lowering):
    """The common lowering with this rule for dots."""

    rules = {**Lowering.rules, **RULES}


offer_as_methods(StepwiseDots, "lower_", RULES)
