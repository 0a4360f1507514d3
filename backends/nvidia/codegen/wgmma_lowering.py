"""Lane IR for dots by wgmma, which read shared memory themselves and run asynchronously."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Op, Value
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import log2
from ....compiler.layout.mma import TiledMma
from ....compiler.layout.shared import SharedLayout
from ....compiler.lowering import conversions, dots, reductions
from ....compiler.lowering.dots import chunks_of, fragments, from_fragments, in_chunks
from ..matrix.atoms import uses_wgmma
from ..matrix.descriptors import address_field, derive_descriptor
from ..targets import WARPGROUP

if TYPE_CHECKING:
    from .lowering import NvidiaLowering

RULES = Rules()


@RULES.on("convert")
def lower_convert(ctx: NvidiaLowering, op: Op, values: Value) -> Value:
    result = conversions.lower_convert(ctx, op, values)
    if ctx.has_wgmma and isinstance(op.result.layout, SharedLayout):
        ctx.emit("nv.proxy_fence")
    return result


@RULES.on("reduce")
def lower_reduce(ctx: NvidiaLowering, op: Op, *operands: Value) -> list[Value]:
    """ptxas cannot see that a butterfly leaves all lanes with one number. After a branch on it, a wgmma's descriptors
    would no longer stay in uniform registers. It does see that a shuffle from lane 0 gives one."""

    def uniform(value: Value) -> Value:
        return ctx.op("take", ctx.shuffled("shuffle", value, ctx.constant(0)), indices=0)

    results = reductions.lower_reduce(ctx, op, *operands)
    may_steer = ctx.has_wgmma and op not in ctx.deferred and not op.results[0].shape
    return [uniform(value) if may_steer and value.dtype.is_int() else value for value in results]


def _wgmma_operand(ctx: NvidiaLowering, op: Op, operand: str) -> tuple[Callable[[int], Value], int | None, bool]:
    """What an instruction that starts at an index takes; its descriptor's high word; whether it is transposed."""
    old, mma = op.operands["ab".index(operand)], op.attrs["mma"]
    if not isinstance(old.layout, SharedLayout):
        ctx.emit("nv.computed", ctx[old])
        return lambda start: fragments(ctx, mma, operand, ctx[old], [start]), None, False
    descriptor = derive_descriptor(old.layout, mma.atom, operand)
    assert descriptor
    word = ctx.add(address_field(ctx, ctx[old]), descriptor.bits & 0xFFFFFFFF)
    for position, bit in enumerate(mma.subgroup_bits(operand), log2(WARPGROUP)):
        # Going by the subgroup's number rather than the thread's lets ptxas keep descriptors in uniform registers.
        chosen = ctx.bit_of(ctx.op("subgroup_id"), position)
        word = ctx.add(word, ctx.mul(chosen, descriptor.start(bit)))
    return lambda start: ctx.add(word, descriptor.start(start)), descriptor.bits >> 32, descriptor.transposed


@RULES.on("dot")
def lower_dot(ctx: NvidiaLowering, op: Op, a: Value, b: Value, c: Value, *scales: Value) -> Value:
    if not uses_wgmma(op):
        return dots.lower_dot(ctx, op, a, b, c, *scales)
    mma: TiledMma = op.attrs["mma"]
    (in_a, a_high, a_transposed), (in_b, b_high, b_transposed) = (_wgmma_operand(ctx, op, name) for name in "ab")
    reads = tuple(ctx.buffers[old] for old in op.operands[:2] if old in ctx.buffers)
    attrs = {"atom": mma.atom, "a_high": a_high, "b_high": b_high, "transposed": (a_transposed, b_transposed)}

    def start(c: Value, depths: range) -> Value:
        totals = [fragments(ctx, mma, "c", c, [start]) for *_, start in mma.instructions(0)]
        kept = [] if c.constant == 0 else totals
        kept[:] = ctx.emit("nv.wgmma_fence", *kept, passes_through=len(kept), reads=reads).results
        for k in depths:
            accumulate = k > depths[0] or c.constant != 0
            for n, (a_start, b_start, _) in enumerate(mma.instructions(k)):
                operands = in_a(a_start), in_b(b_start), totals[n]
                totals[n] = ctx.op("nv.wgmma", *operands, accumulate=accumulate, reads=reads, **attrs)
        ctx.emit("nv.wgmma_commit")
        return from_fragments(ctx, mma, ctx.concatenate(totals))

    def run(c: Value, depths: range) -> Value:
        return ctx.op("nv.wgmma_wait", start(c, depths), passes_through=1, pending=0, reads=reads)

    if not op.attrs.get("asynchronous") or len(chunks_of(op)) > 1:
        return in_chunks(ctx, op, c, run)
    ctx.being_read += reads
    return start(c, *chunks_of(op))


@RULES.on("dot.wait")
def lower_dot_wait(ctx: NvidiaLowering, op: Op, *operands: Value) -> Sequence[Value]:
    reads, ctx.being_read = ctx.being_read, ctx.being_read if op.attrs["pending"] else ()
    attrs = {"passes_through": len(operands), "pending": op.attrs["pending"]}
    return ctx.emit("nv.wgmma_wait", *operands, reads=reads, **attrs).results
