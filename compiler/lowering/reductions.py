"""Reductions and scans, one bit of the axis at a time, wherever that bit lives.

They assume that a combiner is associative, as the language asks. Partners combine in one order, so that all threads get
the same bits and branch alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from ..analysis.running_totals import is_symmetric
from ..cost.tiles import scatters
from ..ir import Block, Op, Value
from ..ir.core import require
from ..ir.rules import Rules
from ..ir.types import int1, int32
from ..layout.bits import axis_bits, powers_below, span
from ..layout.registers import Layout
from .conversions import converted, exchanged

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()

Values = list[Value]  # one vector of registers for each tile being combined
_MOST_PARTIALS_PER_THREAD = 4  # with more subgroups than this, lanes share the work of combining them


def combined(ctx: Lowering, combiner: Block, earlier: Values, later: Values) -> Values:
    values, shape = dict(zip(combiner.args, (*earlier, *later))), earlier[0].shape
    for op in combiner.ops:
        if op.name == "constant":
            values[op.result] = ctx.constant(op.result.constant, op.result.type.with_shape(shape))
        else:
            values[op.result] = ctx.op(op.name, *(values[value] for value in op.operands), **op.attrs)
    return [values[value] for value in combiner.yields]


def _picked(ctx: Lowering, values: Values, indices: Sequence[int]) -> Values:
    return [ctx.take(value, indices) for value in values]


def _chosen(ctx: Lowering, condition: Value, chosen: Values, other: Values) -> Values:
    return [ctx.select(condition, *pair) for pair in zip(chosen, other)]


def _halves(ctx: Lowering, values: Values, position: int) -> list[Values]:
    """The registers without, and with, a bit of the register's number."""
    count = values[0].type.numel
    return [_picked(ctx, values, [n for n in range(count) if n >> position & 1 == half]) for half in (0, 1)]


def with_partner(ctx: Lowering, combiner: Block, own: Values, other: Values, is_later: Value) -> Values:
    """Both partners combine in the same order, so that both get the very same result."""
    if is_symmetric(combiner):
        return combined(ctx, combiner, own, other)
    return combined(ctx, combiner, _chosen(ctx, is_later, other, own), _chosen(ctx, is_later, own, other))


def reduce_lanes(ctx: Lowering, combiner: Block, values: Values, positions: Sequence[int]) -> Values:
    """The usual `Lowering.reduce_lanes`: a butterfly, with a shuffle for each bit."""
    for position in positions:
        other = [ctx.shuffled("shuffle_xor", value, mask=1 << position) for value in values]
        values = with_partner(ctx, combiner, values, other, ctx.has_bit(position))
    return values


def _parts(ctx: Lowering, values: Values, positions: Sequence[int]) -> list[Values]:
    """The registers, by these bits of their numbers."""
    steps = span(1 << position for position in positions)
    firsts = [n for n in range(values[0].type.numel) if not n & steps[-1]]
    return [_picked(ctx, values, [first + step for first in firsts]) for step in steps]


def _in_chains(ctx: Lowering, combiner: Block, parts: Sequence[Values], chains: int) -> Values:
    combine = partial(combined, ctx, combiner)
    return reduce(combine, [reduce(combine, parts[n::chains]) for n in range(min(chains, len(parts)))])


def _in_threes(ctx: Lowering, combiner: Block, parts: Sequence[Values]) -> Values:
    """In a binary tree, only every other pair would find a third."""
    while len(parts) > 1:
        parts = [*parts[3:], reduce(partial(combined, ctx, combiner), parts[:3])]
    return parts[0]


def reduce_registers(
    ctx: Lowering, combiner: Block, values: Values, layout: Layout, axis: int, chains: int = 0
) -> Values:
    """In a tree; or, if any order will do, in so many `chains` for each result."""
    bits = axis_bits(layout.shape, axis)
    positions = [n for n, bit in enumerate(layout.registers) if bit in bits]
    if is_symmetric(combiner) and ctx.takes_three(combiner.ops[0]):
        return _in_threes(ctx, combiner, _parts(ctx, values, positions))
    if is_symmetric(combiner) and chains:
        return _in_chains(ctx, combiner, _parts(ctx, values, positions), chains)
    for position in reversed(positions):
        values = combined(ctx, combiner, *_halves(ctx, values, position))
    return values


def _scatter(ctx: Lowering, combiner: Block, values: Values, held: Layout, position: int) -> tuple[Values, Layout]:
    """One step of a butterfly, in which each partner finishes only half of the results, and so sends only half."""
    is_later, (low, high) = ctx.has_bit(position), _halves(ctx, values, len(held.registers) - 1)
    kept, sent = _chosen(ctx, is_later, high, low), _chosen(ctx, is_later, low, high)
    received = [ctx.shuffled("shuffle_xor", value, mask=1 << position) for value in sent]
    lanes = (*held.lanes[:position], held.registers[-1], *held.lanes[position + 1 :])
    return with_partner(ctx, combiner, kept, received, is_later), Layout(held.shape, lanes, held.subgroups)


def _converted_together(ctx: Lowering, values: Values, source: Layout, target: Layout) -> Values:
    """Tiles of words cross as one, stacked along a new first axis, and so behind one barrier."""
    if len(values) == 1 or any(value.dtype.bits != 32 for value in values):
        return [converted(ctx, value, source, target) for value in values]
    layers = 1 << (len(values) - 1).bit_length()
    words = ctx.concatenate([ctx.bitcast(values[n % len(values)], int32) for n in range(layers)])
    shape = (layers, *source.shape)
    stack = converted(ctx, words, source.reshaped(shape), target.reshaped(shape))
    parts = (ctx.take(stack, range(n * target.count, (n + 1) * target.count)) for n in range(layers))
    return [ctx.bitcast(part, value.dtype) for part, value in zip(parts, values)]


@RULES.on("reduce")
def lower_reduce(ctx: Lowering, op: Op, *operands: Value) -> Values:
    own = reduce_registers(ctx, op.combiner, list(operands), op.source.layout, op.attrs["axis"], ctx.chains_for(op))
    if op in ctx.deferred:
        return [ctx.shaped_like(own[0], op.result)]
    return reduce_threads(ctx, op, own)


def reduce_threads(ctx: Lowering, op: Op, values: Values) -> Values:
    """The rest of a reduction, once each thread has combined its own registers."""
    combiner, layout, axis = op.combiner, op.source.layout, op.attrs["axis"]
    held = rest = layout.without(axis)
    positions, across = layout.along(axis)
    if scatters(layout, axis, ctx.hardware.chip) and ctx.function.allows("reduce-scatter"):
        while positions and held.registers:
            values, held = _scatter(ctx, combiner, values, held, positions.pop(0))
    values = ctx.reduce_lanes(combiner, values, positions)
    if not across and held != rest:
        values = [converted(ctx, value, held, rest) for value in values]
    elif across:
        # The subgroups' partial results form a last axis, which a conversion brings into every subgroup.
        partials = 1 << len(across)
        source, target = (side.renamed((*rest.shape, partials), lambda bit: bit * partials) for side in (held, rest))
        owners = (1 << across.index(n) if n in across else bit for n, bit in enumerate(target.subgroups))
        source = Layout(target.shape, source.lanes, tuple(owners))
        if partials > _MOST_PARTIALS_PER_THREAD:
            spare = iter(axis_bits(target.shape, -1))
            target = Layout(target.shape, tuple(bit or next(spare, 0) for bit in target.lanes), target.subgroups)
        gathered = _converted_together(ctx, values, source, target)
        values = ctx.reduce_lanes(combiner, reduce_registers(ctx, combiner, gathered, target, -1), target.along(-1)[0])
    return [ctx.shaped_like(value, result) for value, result in zip(values, op.results)]


def vote(ctx: Lowering, flag: Value) -> Value:
    """The usual `Lowering.vote`, by shuffles."""
    for step in powers_below(ctx.team.subgroup_size):
        flag = ctx.or_(flag, ctx.op("take", ctx.shuffled("shuffle_xor", flag, mask=step), indices=0))
    return flag


@RULES.on("anywhere")
def lower_anywhere(ctx: Lowering, op: Op, flags: Value) -> Value:
    steered = (inner for branch in ctx.users[op.result] for inner in branch.walk())
    require(all(inner.name != "convert" for inner in steered), op, "threads that branch apart cannot share a tile")
    return ctx.vote(reduce(ctx.or_, (ctx.op("take", flags, indices=n) for n in range(flags.type.numel))))


@RULES.on("scan")
def lower_scan(ctx: Lowering, op: Op, *operands: Value) -> Values:
    """After each bit, `prefix` is the scan within blocks of that size, and `totals` has each block's total."""
    combiner, layout, reverse = op.combiner, op.source.layout, op.attrs["reverse"]
    prefix = totals = list(operands)
    kept = list(layout.registers)  # the register bits that still tell totals apart
    carry: Values | None = None  # what the blocks of earlier threads add, where `has_carry`
    has_carry = ctx.constant(False, int1)

    def for_each_register(values: Values, bits: Sequence[int], indices: Sequence[int]) -> Values:
        place, mask = {index: n for n, index in enumerate(span(bits))}, sum(bits)
        return _picked(ctx, values, [place[index & mask] for index in indices])

    def with_carry() -> Values:
        if carry is None:
            return prefix
        carried = combined(ctx, combiner, for_each_register(carry, kept, list(layout.register_of)), prefix)
        return _chosen(ctx, has_carry, carried, prefix)

    for bit in axis_bits(layout.shape, op.attrs["axis"]):
        if bit in kept:
            prefix, carry, has_carry = with_carry(), None, ctx.constant(False, int1)
            earlier, later = _halves(ctx, totals, kept.index(bit))[:: -1 if reverse else 1]
            kept.remove(bit)
            behind = [index for index in layout.register_of if bool(index & bit) != reverse]
            updated = combined(
                ctx, combiner, for_each_register(earlier, kept, behind), _picked(ctx, prefix, layout.find(behind))
            )
            place = {index: layout.count + n for n, index in enumerate(behind)}
            merged = [place.get(index, register) for index, register in layout.register_of.items()]
            prefix = [ctx.take(pair, merged) for pair in zip(prefix, updated)]
            totals = combined(ctx, combiner, earlier, later)
            continue
        position = layout.threads.index(bit)
        other = [_from_partner(ctx, value, layout, position) for value in totals]
        is_later = ctx.xor(ctx.has_bit(position), reverse)
        if carry is not None:
            other_and_carry = _chosen(ctx, has_carry, combined(ctx, combiner, other, carry), other)
        carry = other if carry is None else _chosen(ctx, is_later, other_and_carry, carry)
        has_carry, totals = ctx.or_(has_carry, is_later), with_partner(ctx, combiner, totals, other, is_later)
    return with_carry()


def _from_partner(ctx: Lowering, values: Value, layout: Layout, position: int) -> Value:
    """The registers of the thread whose number differs in one bit."""
    count = values.type.numel
    threads = [count << n for n in range(len(layout.threads))]
    own = ctx.team.layout((count * ctx.team.size,), threads, threads[len(layout.lanes) :])
    return exchanged(ctx, values, own, threads[position])
