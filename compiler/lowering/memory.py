"""Accesses to global memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..ir import Op, Value
from ..ir.planned import SCHEDULE_ATTRIBUTES
from ..ir.rules import Rules
from ..layout.bits import axis_bits, log2, span
from .conversions import from_originals

if TYPE_CHECKING:
    from .context import Lowering

RULES = Rules()


def access_vectors(ctx: Lowering, op: Op, width: int | None = None) -> tuple[list[int], list[int]]:
    """The index at which each of an access's vectors starts, and that of every element, vector by vector."""
    layout, width = ctx.layout_of(op.pointer), width or op.attrs.get("width", 1)
    within = axis_bits(layout.shape, op.attrs["axis"])[: log2(width)] if width > 1 else ()
    across = [bit for bit in layout.registers if bit not in within]
    return span(across), span([*within, *across])


def access_attributes(ctx: Lowering, op: Op) -> dict[str, Any]:
    kept = {name: value for name, value in op.attrs.items() if name not in ("axis", "width", *SCHEDULE_ATTRIBUTES)}
    return {**kept, "footprint": ctx.ownership.footprint(op)}


def access(
    ctx: Lowering, name: str, op: Op, pointers: Value, masks: Value, *values: Value, width: int | None = None
) -> Value | None:
    """The usual `Lowering.access`: one lane operation for all of the vectors."""
    layout, (starts, indices) = ctx.layout_of(op.pointer), access_vectors(ctx, op, width)
    heads = [ctx.take(registers, layout.find(starts)) for registers in (pointers, masks)]
    ordered = [ctx.take(registers, layout.find(indices)) for registers in values]
    results = ctx.emit(name, *heads, *ordered, **access_attributes(ctx, op)).results
    return ctx.in_index_order(results[0], indices) if results else None


def loaded(ctx: Lowering, op: Op, pointers: Value, masks: Value, other: Value) -> Value:
    values = ctx.access("global.load", op, pointers, masks, other)
    assert values
    return values


@RULES.on("load")
def lower_load(ctx: Lowering, op: Op, pointers: Value, masks: Value, other: Value) -> Value:
    values = loaded(ctx, op, pointers, masks, other)
    if op.attrs.get("volatile"):
        # Copies could otherwise read at different times, and then branch different ways.
        values = from_originals(ctx, values, ctx.layout_of(op.result))
    return ctx.shaped_like(values, op.result)


@RULES.on("prefetch")
def lower_prefetch(ctx: Lowering, op: Op, pointers: Value, masks: Value) -> None:
    heads = ctx.layout_of(op.pointer).find(access_vectors(ctx, op)[0])
    ctx.emit("global.prefetch", ctx.take(pointers, heads), ctx.take(masks, heads))


def _once(ctx: Lowering, op: Op, masks: Value) -> Value:
    return ctx.and_(masks, ctx.is_original(ctx.layout_of(op.pointer)))


@RULES.on("store")
def lower_store(ctx: Lowering, op: Op, pointers: Value, masks: Value, values: Value) -> None:
    ctx.access("global.store", op, pointers, _once(ctx, op, masks), values)


@RULES.on("atomic", "atomic_cas")
def lower_atomic(ctx: Lowering, op: Op, pointers: Value, masks: Value, *values: Value) -> Value:
    width = min(op.attrs.get("width", 1), ctx.atomic_width(op))
    old = ctx.access("global.atomic", op, pointers, _once(ctx, op, masks), *values, width=width)
    assert old
    if ctx.users[op.result]:
        old = from_originals(ctx, old, ctx.layout_of(op.result))
    return ctx.shaped_like(old, op.result)


@RULES.on("clock")
def lower_clock(ctx: Lowering, op: Op) -> Value:
    """Threads that read different times could branch different ways."""
    return ctx.shaped_like(from_originals(ctx, ctx.op("clock"), ctx.layout_of(op.result)), op.result)
