"""Operations that stay inside a thread: arithmetic, changes of shape, and control flow."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from ..ir import Op, Value
from ..ir.rules import Rules
from ..layout.bits import image, moved_bits, powers_below
from ..layout.registers import Team

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


@RULES.on("constant")
def lower_constant(ctx: Lowering, op: Op) -> Value:
    return ctx.constant(op.attrs["value"], ctx.lane_type(op.result))


@RULES.on("arange")
def lower_arange(ctx: Lowering, op: Op) -> Value:
    return ctx.coordinates(op.result.layout, 0)


@RULES.on("hint")
def lower_hint(ctx: Lowering, op: Op, value: Value) -> Value:
    return value


@RULES.on("bounded")
def lower_bounded(ctx: Lowering, op: Op, value: Value, low: Value, high: Value) -> Value:
    return value


@RULES.on("reshape")
def lower_reshape(ctx: Lowering, op: Op, value: Value) -> Value:
    return ctx.shaped_like(value, op.result)


def _rearranged(ctx: Lowering, op: Op, value: Value, moved: dict[int, int]) -> Value:
    """The result's registers, given where each bit of the operand's index goes."""
    source = {now: was for was, now in moved.items()}
    bases = [source.get(bit, 0) for bit in powers_below(op.result.type.numel)]
    return ctx.take(value, op.source.layout.find(image(bases, n) for n in op.result.layout.register_of))


@RULES.on("broadcast")
def lower_broadcast(ctx: Lowering, op: Op, value: Value) -> Value:
    old, new = op.source.shape, op.result.shape
    if not old:
        return ctx.broadcast(value, (op.result.layout.count,))
    return _rearranged(ctx, op, value, moved_bits(old, new, range(len(new))))


@RULES.on("permute")
def lower_permute(ctx: Lowering, op: Op, value: Value) -> Value:
    if op.source in ctx.buffers:  # the result's layout reads the same memory another way
        ctx.buffers[op.result] = ctx.buffers[op.source]
        return value
    return _rearranged(ctx, op, value, moved_bits(op.source.shape, op.result.shape, op.attrs["order"]))


@RULES.on("join")
def lower_join(ctx: Lowering, op: Op, first: Value, second: Value) -> Value:
    count = first.type.numel
    return ctx.take([first, second], (n // 2 + n % 2 * count for n in range(2 * count)))


@RULES.on("split")
def lower_split(ctx: Lowering, op: Op, value: Value) -> list[Value]:
    halves = (ctx.take(value, range(half, value.type.numel, 2)) for half in (0, 1))
    return [ctx.shaped_like(half, result) for half, result in zip(halves, op.results)]


@RULES.on("inline_asm")
def lower_inline_asm(ctx: Lowering, op: Op, *operands: Value) -> list[Value]:
    layout = ctx.layout_of((op.operands or op.results)[0])
    count = max(layout.count, op.attrs["pack"])
    padded = [ctx.take(value, (n % layout.count for n in range(count))) for value in operands]
    types = tuple(result.dtype.with_shape((count,)) for result in op.results)
    results = ctx.emit(op.name, *padded, **dict(op.attrs, types=types)).results
    return [
        ctx.shaped_like(ctx.take(new, range(old.layout.count if old.shape else 1)), old)
        for new, old in zip(results, op.results)
    ]


@RULES.on("print")
def lower_print(ctx: Lowering, op: Op, *values: Value) -> None:
    layout = ctx.layout_of(op.operands[0]) if values else ctx.team.layout(())
    indices = [ctx.coordinates(layout, axis) for axis in range(len(layout.shape))]
    shown = reduce(ctx.and_, map(ctx.lt, indices, op.attrs.get("extent", ())), ctx.is_original(layout))
    columns = [ctx.broadcast(value, (layout.count,)) for value in (shown, *indices, *values)]
    ctx.emit("print_lanes", *columns, rank=len(indices), prefix=op.attrs["prefix"], hex=op.attrs["hex"])


@RULES.on("partitions")
def lower_partitions(ctx: Lowering, op: Op) -> None:
    whole, regions = ctx.team, []
    for region, subgroups in zip(op.regions, op.attrs["subgroups"]):
        ctx.team, ctx.owner = Team(whole.subgroup_size, subgroups), op.name
        regions.append(ctx.copy_region(region))
        ctx.first_subgroup += subgroups
    ctx.team, ctx.first_subgroup = whole, 0
    ctx.emit(op.name, regions=regions, **op.attrs)
