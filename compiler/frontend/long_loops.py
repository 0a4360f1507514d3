"""Counts in 64 bits the iterations of a range that may have more than an int32 holds.

    %count: int32 = …                           %wide = cast (cast %count, to=uint32), to=int64
    for %count                          →       for %wide
      region(%index: int32):                      region(%long: int64):
                                                    %index = cast %long, to=int32

`range(-5, 2**31 - 1)` has int32 bounds, and its count wraps to a negative number, which would run nothing. The loop's
variable is a sum and a product of the index, so it comes out right although the index wraps.
"""

from __future__ import annotations

from collections.abc import Collection

from ..analysis.index import IndexAnalysis
from ..ir import Block, Builder, Function, Op, Value
from ..ir.types import int32, int64, uint32


def _widen(loop: Op, block: Block) -> None:
    b = Builder()
    b.location, place = loop.location, block.ops.index(loop)
    loop.operands[0] = b.cast(b.cast(loop.iterations, uint32), int64)
    block.ops[place:place] = b.block.ops
    index, loop.body.args[0] = loop.body.args[0], Value(int64)
    index.op = Op("cast", loop.body.args[:1], {"to": int32}, location=loop.location)
    index.op.results = [index]
    loop.body.ops.insert(0, index.op)


def widen_long_loops(function: Function, loops: Collection[Op]) -> None:
    """In place. `loops` are those whose int32 count is negative only if it has wrapped."""
    blocks = function.body.blocks() if loops else []
    narrow = {op: block for block in blocks for op in block.ops if op in loops}
    while narrow:
        facts = IndexAnalysis(function)  # those inside a loop rest on its count, so they change when that does
        if not (doubtful := [loop for loop in narrow if not facts[loop.iterations].non_negative]):
            return
        for loop in doubtful:
            _widen(loop, narrow.pop(loop))
