"""Fetches a column of scales 16 bytes at a time, where a loop walks along their rows.

    for k: slot = scales[rows, k]    →    for k:
                                              if scales[rows, k] is in other 16 bytes than the last: held = load those
                                              slot = that element of held

Each row is in a cache line of its own, and so takes its own turn at the port that L1 shares with shared memory, which
the tensor cores all but fill. Four iterations then share those turns. The warp waits for these loads, so it is one that
has nothing else to fetch.

It assumes what walks.py has found: one mask for every iteration, and pointers that move together. How far is worked out
as it runs, so a wrong guess at that costs only time. The bytes beside a live element may be outside the tensor, but
share its page. Reading them early is as legal as fetching ahead at all: the loop does not write them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from ....compiler.ir import Block, Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import log2
from ....compiler.layout.registers import REGISTER_BYTES
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.llvm.registers import Registers, chunks
from ..codegen.ptx import operand_list
from .walks import Walk, find_walks

if TYPE_CHECKING:
    from ..codegen.lowering import NvidiaLowering
    from ..codegen.writer import NvidiaWriter

RULES = Rules()

WORDS = WIDEST_ACCESS // REGISTER_BYTES  # elements that are loaded together
_MOST_POINTERS = 4  # of a thread; each takes six registers


def plan_gathers(ctx: NvidiaLowering, partitions: Sequence[Block]) -> dict[Op, Gather]:
    """For the walks of auxiliary warps, by copy. It must be called before the partitions start."""
    walks = (each for partition in partitions for each in find_walks(ctx.function, partition).items())
    return {copy: Gather(ctx, copy, walk) for copy, walk in walks if copy.pointer.layout.count <= _MOST_POINTERS}


class Gather:
    """What a thread keeps from one iteration of a walk to the next."""

    def __init__(self, ctx: NvidiaLowering, copy: Op, walk: Walk) -> None:
        ctx.function.remark("access", f"each row is loaded for {WORDS} iterations at a time", copy.location)
        self.walk = walk
        self.place = [ctx.op("cell.new", ctx.constant(0)) for _ in range(t.int64.bits // t.int32.bits)]
        self.held = [
            ctx.op("cell.new", ctx.constant(0), varying=True) for _ in range(WORDS * copy.pointer.layout.count)
        ]

    @staticmethod
    def _get(ctx: NvidiaLowering, cells: Sequence[Value]) -> Value:
        return ctx.concatenate([ctx.op("cell.get", cell) for cell in cells])

    @staticmethod
    def _set(ctx: NvidiaLowering, cells: Sequence[Value], words: Value) -> None:
        for n, cell in enumerate(cells):
            ctx.emit("cell.set", cell, ctx.op("take", words, indices=n))

    def _moved(self, ctx: NvidiaLowering) -> Value:
        """The elements by which the pointers have advanced, or `WORDS` if no element can be among those held."""
        now = reduce(ctx.add, (ctx.cast(ctx[distance], t.int64) for distance in self.walk.distances))
        moved = ctx.sub(now, ctx.op("take", ctx.op("repack", self._get(ctx, self.place), to=t.int64), indices=0))
        self._set(ctx, self.place, ctx.op("repack", ctx.concatenate([now]), to=t.int32))
        is_near = ctx.and_(ctx.lt(0, ctx[self.walk.loop.body.args[0]]), ctx.lt(ctx.bitcast(moved, t.uint64), WORDS))
        return ctx.select(is_near, ctx.cast(moved, t.int32), WORDS)

    def load(self, ctx: NvidiaLowering, pointers: Value, masks: Value, other: Value) -> Value:
        place = ctx.and_(ctx.shr(ctx.cast(ctx.bitcast(pointers, t.int64), t.int32), log2(REGISTER_BYTES)), WORDS - 1)
        is_new = ctx.and_(masks, ctx.lt(place, self._moved(ctx)))
        held = ctx.op("nv.load_around", pointers, is_new, self._get(ctx, self.held))
        self._set(ctx, self.held, held)
        chosen, *rest = (ctx.take(held, range(n, held.type.numel, WORDS)) for n in range(WORDS))
        for n, words in enumerate(rest, 1):
            chosen = ctx.select(ctx.eq(place, n), words, chosen)
        return ctx.select(masks, ctx.bitcast(chosen, other.dtype), other)


@RULES.on("nv.load_around")
def write_load_around(w: NvidiaWriter, op: Op, pointers: Registers, masks: Registers, held: Registers) -> Registers:
    text, found = f"@${WORDS + 1} ld.global.v{WORDS}.b32 {operand_list(0, WORDS)}, [${WORDS}];", []
    for pointer, mask, words in zip(pointers, masks, chunks(held, len(pointers))):
        found += w.ptx(
            text, w.binary("and", w.convert("ptrtoint", pointer, "i64"), -WIDEST_ACCESS), mask, updated=words
        )
    return found
