"""Lowers a loop with running totals: each thread keeps its share, and the shares are combined after the loop.

It assumes what analysis/running_totals.py has proven: nothing in the loop reads a total, and no decay exceeds 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..analysis.running_totals import running_totals
from ..ir import Op, Value
from ..ir.rules import Rules
from ..layout.bits import axis_bits
from .reductions import reduce_threads

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


def _share_of(ctx: Lowering, total: Value, reduction: Op) -> Value:
    """A sum goes to one of the threads that will combine their shares."""
    if reduction.combiner.ops[0].name != "add":
        return total
    layout = reduction.source.layout
    along = axis_bits(layout.shape, reduction.attrs["axis"])
    others = sum(1 << position for position, bit in enumerate(layout.threads) if bit in along)
    nothing = ctx.constant(-0.0 if total.dtype.is_floating() else 0, total.type)
    return ctx.select(ctx.eq(ctx.and_(ctx.thread(), others), 0), total, nothing)


@RULES.on("for")
def lower_for(ctx: Lowering, op: Op, iterations: Value, *initial: Value) -> Sequence[Value]:
    starts = list(initial)
    totals = running_totals(op, ctx.users) if ctx.function.allows("reduction-sinking") else {}
    for n, reduction in totals.items():
        ctx.deferred.add(reduction)
        starts[n] = _share_of(ctx, starts[n], reduction)
    results = list(ctx.copy(op, [iterations, *starts]))
    for n, reduction in totals.items():
        shares = ctx.take(results[n], range(results[n].type.numel))
        (results[n],) = reduce_threads(ctx, reduction, [shares])
    return results
