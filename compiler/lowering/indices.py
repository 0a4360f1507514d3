"""Index arithmetic, spared what the index analysis already knows of it.

A kernel over a flattened tensor takes each element's index apart with `//` and `%`, and compares the parts with the
tensor's edges. The neighbours that one thread holds mostly get the same answer, which LLVM cannot tell:

    %row: int32[8] = quot %index, %width     →     %all: uint32[8] = quot %unsigned_index, %unsigned_width
                                                   %row = take %all, indices=(0, 0, 0, 0, 0, 0, 0, 0)

The printer then writes whatever follows from `%row` once, and LLVM drops the seven quotients that nothing reads.

It assumes what the analysis proves without `tl.max_contiguous`. Scalars are left alone, since one may guard an
iteration that a software pipeline starts beyond its loop's end, where the bounds of the loop's variable do not hold.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..ir import Op, Value
from ..ir.elementwise import COMPARISONS
from ..ir.rules import Rules
from ..ir.types import int1, integer
from ..layout.bits import axis_bits, log2

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


def _equal_bits(ctx: Lowering, tile: Value) -> int:
    """The bits of an element's index that make no difference to its value."""
    runs = (axis.constancy for axis in ctx.ownership.facts.strict[tile].axes)
    return sum(bit for axis, run in enumerate(runs) for bit in axis_bits(tile.shape, axis)[: log2(run)])


@RULES.on("quot", "rem", "shr", "and", *sorted(COMPARISONS))
def lower_index_arithmetic(ctx: Lowering, op: Op, left: Value, right: Value) -> Value:
    dtype, layout = op.left.dtype, op.result.layout
    if not (op.result.shape and dtype.is_int() and dtype is not int1 and ctx.function.allows("index-folding")):
        return ctx.copy(op)[0]
    facts = ctx.ownership.facts.strict
    low, high = facts[op.result].interval
    if low == high:
        return ctx.constant(low, ctx.lane_type(op.result))
    if op.name in ("quot", "rem") and all(facts[value].non_negative for value in op.operands):
        unsigned = (ctx.bitcast(value, integer(dtype.bits, signed=False)) for value in (left, right))
        result = ctx.bitcast(ctx.op(op.name, *unsigned), dtype)
    else:
        (result,) = ctx.copy(op)
    equal = _equal_bits(ctx, op.result)
    if equal == _equal_bits(ctx, op.left) & _equal_bits(ctx, op.right):
        return result
    return ctx.take(result, layout.find(index & ~equal for index in layout.register_of))
