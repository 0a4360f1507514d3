"""Shuffles and reductions by the instructions that move registers between lanes directly.

It assumes that all lanes of a wave are active, as they are in lane IR, and that a reduction may combine in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import Block, Value
from ....compiler.lowering import conversions
from ....compiler.lowering.reductions import combined, with_partner
from ..targets import CDNA4

if TYPE_CHECKING:
    from .lowering import AmdLowering

# Controls of DPP, from the ISA manuals' "Data Parallel Primitives". A row is 16 lanes.
_ROW_ROTATE, _ROW_MIRROR, _HALF_ROW_MIRROR, _BROADCAST_15, _BROADCAST_31 = 0x120, 0x140, 0x141, 0x142, 0x143
_ROW_XOR = 0x160  # RDNA only
_XOR_CONTROLS = {mask: sum((lane ^ mask) << 2 * lane for lane in range(4)) for mask in (1, 2, 3)}
_XOR_CONTROLS |= {7: _HALF_ROW_MIRROR, 8: _ROW_ROTATE + 8, 15: _ROW_MIRROR}
_ROW, _HALF = 16, 32  # lanes


def shuffled(ctx: AmdLowering, name: str, values: Value, *operands: Value, **attrs: int) -> Value:
    if name == "shuffle_xor":
        return _from_xor(ctx, values, attrs["mask"])
    if name == "shuffle":
        return _from_lane(ctx, values, *operands)
    return conversions.shuffled(ctx, name, values, *operands, **attrs)


def _from_lane(ctx: AmdLowering, values: Value, lane: Value) -> Value:
    if not ctx.target.is_rdna or ctx.team.subgroup_size == _HALF:
        return ctx.shuffled("amd.bpermute", values, ctx.shl(lane, 2))
    # RDNA's bpermute reaches only the lanes of its own half.
    crosses = ctx.and_(ctx.xor(lane, ctx.thread()), _HALF)
    near, halves = ctx.shl(ctx.xor(lane, crosses), 2), (ctx.shuffled("amd.permlane64", values), values)
    return ctx.select(ctx.ne(crosses, 0), *(ctx.shuffled("amd.bpermute", half, near) for half in halves))


def _swapped(ctx: AmdLowering, values: Value, distance: int) -> list[Value]:
    """What the first, and what the second, of each two lanes this far apart holds."""
    return [ctx.shuffled("amd.permlane_swap", values, distance=distance, result=n) for n in (0, 1)]


def _from_xor(ctx: AmdLowering, values: Value, mask: int) -> Value:
    if mask == 0:
        return values
    if mask < _ROW and (ctx.target.is_rdna or mask in _XOR_CONTROLS):
        return ctx.shuffled("amd.dpp", values, control=_XOR_CONTROLS.get(mask, _ROW_XOR + mask))
    if mask < _ROW:
        mirror = 15 if mask & 8 else 7
        return _from_xor(ctx, _from_xor(ctx, values, mirror), mask ^ mirror)
    distance = _HALF if mask & _HALF else _ROW
    if ctx.target.is_rdna:
        moved = ctx.shuffled("amd.permlane64" if distance == _HALF else "amd.permlanex16", values)
    elif ctx.target.family is CDNA4:
        moved = ctx.select(ctx.ne(ctx.and_(ctx.thread(), distance), 0), *_swapped(ctx, values, distance))
    elif distance == _ROW:
        return ctx.shuffled("amd.swizzle", values, control=mask << 10 | _HALF - 1)
    else:
        return _from_lane(ctx, values, ctx.and_(ctx.xor(ctx.thread(), mask), 2 * _HALF - 1))
    return _from_xor(ctx, moved, mask ^ distance)


def reduce_lanes(ctx: AmdLowering, combiner: Block, values: list[Value], positions: Sequence[int]) -> list[Value]:
    def moved(name: str, **attrs: int) -> list[Value]:
        return [ctx.shuffled(name, value, **attrs) for value in values]

    if not ctx.target.is_rdna and len(positions) == 6:
        # Rows pass their totals on, until the last lane has the wave's.
        values = ctx.reduce_lanes(combiner, values, positions[:4])
        for control in (_BROADCAST_15, _BROADCAST_31):
            values = combined(ctx, combiner, moved("amd.dpp", control=control), values)
        return moved("amd.readlane", lane=2 * _HALF - 1)
    agreeing = 0  # the bits of a lane's number that no longer make a difference
    for position in positions:
        distance = 1 << position
        if distance >= _ROW and ctx.target.family is CDNA4:
            first, second = zip(*(_swapped(ctx, value, distance) for value in values))
            values = combined(ctx, combiner, list(first), list(second))
        else:
            mask = distance | agreeing if distance | agreeing in _XOR_CONTROLS else distance
            values = with_partner(ctx, combiner, values, moved("shuffle_xor", mask=mask), ctx.has_bit(position))
        agreeing |= distance
    return values
