"""`if`, `for` and `while` as basic blocks, with registers flowing through them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ..ir import Block, Op
from ..ir.rules import Rules
from ..passes.dead_code import needed_for
from .registers import Registers
from .writer import Typed

if TYPE_CHECKING:
    from .lanes import LaneWriter

RULES = Rules()


def _end_alike(then: Block, otherwise: Block) -> bool:
    """Whether both arms end by adding products to a tile."""
    ends = [(first.op, second.op) for first, second in zip(then.yields, otherwise.yields) if first.shape]
    return any(a in then.ops and b in otherwise.ops and a.name == b.name == "fma" for a, b in ends if a and b)


@RULES.on("if")
def write_if(w: LaneWriter, op: Op, condition: Registers) -> list[Registers]:
    def arm(region: Block) -> Registers:
        yielded = w.packed(region.yields, w.write(region))
        if w.has_inline_assembly and region is op.regions[1] and _end_alike(*op.regions):
            w.assembly("void", "", "")  # or LLVM merges the ends, and selects among all of their operands
        return yielded

    then, otherwise = (partial(arm, region) for region in op.regions)
    return w.unpacked(op.results, w.either(condition[0], then, otherwise))


def _enter(w: LaneWriter, region: Block, words: Registers) -> list[Registers]:
    w.values.update(zip(region.args, w.unpacked(region.args, words)))
    return w.write(region)


@RULES.on("for")
def write_for(w: LaneWriter, op: Op, iterations: Registers, *initial: Registers) -> list[Registers]:
    (region,) = op.regions

    def body(carried: Registers) -> Registers:
        following = w.packed(region.yields, _enter(w, region, carried))
        return [w.binary("add nuw nsw", carried[0], 1), *following]

    start = [Typed(iterations[0].type, "0"), *w.packed(op.results, initial)]
    rolled = op.attrs.get("rolled", False)
    carried = w.repeat(start, lambda carried: w.compare("icmp slt", carried[0], iterations[0]), body, rolled)
    return w.unpacked(op.results, carried[1:])


def _has_a_stride(loop: Op) -> bool:
    """Whether its end depends on a counter with a constant step of over 1. An assembler may unroll such a loop as if
    neither the distance to the bound nor a few steps could overflow. Most of them have become a `for` by now."""
    steering = needed_for(Block(ops=[loop]), [loop])
    sums = (op for op in loop.walk() if op in steering and op.name in ("add", "sub") and op.result.dtype.is_int())
    return any(abs(step.constant or 0) > 1 for op in sums for step in op.operands)


@RULES.on("while")
def write_while(w: LaneWriter, op: Op, *initial: Registers) -> list[Registers]:
    test, body = op.regions
    carried = w.repeat(
        w.packed(op.results, initial),
        lambda carried: _enter(w, test, carried)[0][0],
        lambda carried: w.packed(body.yields, _enter(w, body, carried)),
        rolled=_has_a_stride(op),
    )
    return w.unpacked(op.results, carried)
