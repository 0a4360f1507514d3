"""Fetches a column of scales 16 bytes at a time, where a loop walks along their rows.

    for k: slot = scales[rows, k]    →    for k:
                                              if scales[rows, k] is in other 16 bytes than the last: held = load those
                                              slot = that element of held

Each row is in a cache line of its own, and so takes its own turn at the port that L1 shares with shared memory, which
the tensor cores all but fill. Four iterations then share those turns. The warp waits for these loads, so it is one that
has nothing else to fetch.

The mask must be the same in every iteration, and all pointers must move together. How far is worked out as it runs, so
a wrong guess at that costs only time. The bytes beside a live element may be outside the tensor, but share its page.
Reading them early is as legal as fetching ahead at all: the loop does not write them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.sources import SHAPE_CHANGES, increment_of, inputs_first, is_arithmetic, is_invariant
from ....compiler.ir import Block, Function, Op, Value
from ....compiler.ir import types as t
from ....compiler.ir.rules import Rules
from ....compiler.layout.accesses import describe_access
from ....compiler.layout.bits import log2
from ....compiler.layout.registers import REGISTER_BYTES
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.llvm.registers import Registers, chunks
from ..codegen.ptx import operand_list

if TYPE_CHECKING:
    from ..codegen.lowering import NvidiaLowering
    from ..codegen.writer import NvidiaWriter

RULES = Rules()

WORDS = WIDEST_ACCESS // REGISTER_BYTES  # elements that are loaded together
_MOST_POINTERS = 4  # of a thread; each takes six registers


class Walk(NamedTuple):
    """A copy whose pointers are those of a tile from before its loop, plus a scalar."""

    loop: Op
    distances: tuple[Value, ...]  # the terms of that scalar, in elements


def is_auxiliary_copy(op: Op) -> bool:
    return op.name == "ring.async_copy" and bool(op.attrs.get("auxiliary"))


def _speed(distance: Value, loop: Op, inside: set[Value]) -> float:
    """A guess at how far a scalar moves in an iteration. A divisor that is not known is a group's size, and no less
    than what it divides moves by."""

    def operands(value: Value) -> Sequence[Value]:
        return value.op.operands if value in inside and value.op and is_arithmetic(value.op) else ()

    speeds: dict[Value, float] = {}
    for value in inputs_first([distance], operands):
        op, known = value.op, [speeds[each] for each in operands(value)]
        if value not in inside or op and is_arithmetic(op) and not any(known):
            speeds[value] = 0
        elif op is None:
            speeds[value] = _step(value, loop, inside)
        elif op.name in ("cast", "bounded"):
            speeds[value] = known[0]
        elif op.name in ("add", "sub"):
            speeds[value] = sum(known)
        elif op.name == "mul" and (factor := op.left.constant or op.right.constant):
            speeds[value] = max(known) * abs(factor)
        elif op.name == "quot" and not known[1] and known[0] < math.inf:
            speeds[value] = known[0] / abs(op.right.constant or known[0])
        else:
            speeds[value] = math.inf
    return speeds[distance]


def _step(carried: Value, loop: Op, inside: set[Value]) -> float:
    if carried not in loop.body.args[1:]:
        return 1 if carried is loop.body.args[0] else math.inf
    increment = increment_of(carried, loop.body.yields[loop.body.args.index(carried) - 1])
    if not increment or increment[1] < 0 or not is_invariant(step := increment[0], inside):
        return math.inf
    while cast := step.made_by("cast"):
        step = cast.source
    return abs(step.constant) if step.constant is not None else 1 if step.made_by("quot") else math.inf


def _as_walk(copy: Op, loop: Op) -> Walk | None:
    inside, pointer, distances = loop.body.defined(), copy.pointer, list[Value]()
    while not is_invariant(pointer, inside):
        op = pointer.made_by("offset", *SHAPE_CHANGES)
        if op is None:
            return None
        if op.name == "offset" and not is_invariant(moved := op.operands[1], inside):
            spread = moved.made_by("broadcast")
            if (moved := spread.source if spread else moved).shape:
                return None
            distances.append(moved)
        pointer = op.operands[0]
    is_slow = sum(_speed(distance, loop, inside) for distance in distances) <= 1
    return Walk(loop, tuple(distances)) if distances and is_slow and is_invariant(copy.mask, inside) else None


def find_walks(function: Function, partition: Block) -> dict[Op, Walk]:
    """By the copy that each is."""
    loops = [op for op in partition.walk() if op.name == "for"] if function.allows("gather-batching") else []
    copies = [
        (op, loop) for loop in loops for op in loop.body.ops if is_auxiliary_copy(op) and op.pointer.type.numel > 1
    ]
    walks = {copy: walk for copy, loop in copies if copy.other.dtype.bits == 32 and (walk := _as_walk(copy, loop))}
    facts = IndexAnalysis(function) if walks else None
    return {copy: walk for copy, walk in walks.items() if facts and describe_access(copy, facts).contiguity == 1}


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
