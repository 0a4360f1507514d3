"""Direct loads: CDNA copies from global memory to LDS without passing through registers.

Each lane says what it reads, but not where that goes: a wave's lanes always write consecutive pieces of LDS. So a slot
is laid out in the order of the lanes that fill it, and a swizzle is applied to the source instead. A lane then loads
another part of the row than its layout says, and its address and mask are worked out again for those columns.

It assumes that those follow from a column's index by arithmetic alone, which `_can_swizzle` tests.
"""

from __future__ import annotations

import math
from contextlib import suppress

from ....compiler.analysis.along import Along, AxisLost, extends, operands_along
from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.sources import inputs_first
from ....compiler.ir import Function, Op, compiler_pass
from ....compiler.layout.accesses import Access, describe_access
from ....compiler.layout.bits import axis_bits, log2
from ....compiler.layout.registers import Layout, Team
from ....compiler.schedule.operands import fills_with_zeros
from ..targets import AmdTarget

WIDE, NARROW = 16, 4  # the bytes that a lane can move. Before CDNA 4 it can move only 4
# Narrow instructions for one tile. Beside wide ones they are for scales. Where there are no others they are for the
# operands of short iterations, which end before memory answers; a longer one is better off loading into registers.
_MOST_NARROW, _MOST_NARROW_ALONE = 2, 8


def has_wide_loads(target: AmdTarget) -> bool:
    return "direct_to_lds" in target.capabilities


def _bytes_each(access: Access, team: Team, target: AmdTarget) -> int | None:
    total, widest = math.prod(access.shape) * access.itemsize, access.widest * access.itemsize
    if has_wide_loads(target) and widest >= WIDE and total >= WIDE * team.subgroup_size:
        return WIDE
    most = _MOST_NARROW if has_wide_loads(target) else _MOST_NARROW_ALONE
    is_small = NARROW * team.subgroup_size <= total <= most * NARROW * team.size
    return NARROW if is_small and access.itemsize <= NARROW <= widest else None


def column_arithmetic(copy: Op, axis: int) -> list[Along]:
    """The tiles that a copy's pointers and mask are made of, as far as they extend along the axis, inputs first."""
    return [tile for tile in inputs_first([(copy.pointer, axis), (copy.mask, axis)], operands_along) if extends(*tile)]


def _can_swizzle(copy: Op, axis: int) -> bool:
    with suppress(AxisLost):
        column_arithmetic(copy, axis)
        return True
    return False


def direct_layout(load: Op, facts: IndexAnalysis, team: Team, target: AmdTarget) -> Layout | None:
    """In which a load can be direct, if it can. Waves for which a small tile has no part repeat another's."""
    access = describe_access(load, facts)
    size, shape = _bytes_each(access, team, target), access.shape
    if size is None or len(shape) > 2 or not _can_swizzle(load, access.axis):
        return None
    if load.attrs.get("layout") not in (None, access.coalesced(team)):  # it is to be transposed in registers
        return None
    axes = dict.fromkeys([access.axis, *range(len(shape))])
    bits = [bit for axis in axes for bit in axis_bits(shape, axis)][log2(size // access.itemsize) :]
    return team.layout(shape, bits, bits[log2(team.subgroup_size) :])


@compiler_pass
def pin_direct_loads(function: Function, team: Team, target: AmdTarget) -> Function:
    """In place, before layouts are assigned. Gives each copy into a ring the layout that makes it direct.

        ring.async_copy %p, …   →   ring.async_copy %p, …, layout=<16 bytes a lane, and a wave's lanes side by side>

    Other copies are left to layout assignment.
    """
    facts = IndexAnalysis(function)
    for op in function.body.walk():
        if op.name == "ring.async_copy" and (layout := direct_layout(op, facts, team, target)):
            op.attrs["layout"] = layout
    return function


def lds_order(copy: Op) -> list[int] | None:
    """For a copy that has its layout: the bits of an element's index as they would count up in LDS with no swizzle,
    which is a lane's own vector, the lanes, and then the rest. None if the copy cannot be direct."""
    layout, axis, width = copy.pointer.layout, copy.attrs["axis"], copy.attrs["width"]
    if width * copy.other.dtype.itemsize not in (WIDE, NARROW) or 0 in layout.lanes or len(layout.shape) > 2:
        return None
    if not fills_with_zeros(copy) or not _can_swizzle(copy, axis):
        return None
    vector = axis_bits(layout.shape, axis)[: log2(width)]
    return [bit for bit in dict.fromkeys([*vector, *layout.threads, *layout.registers]) if bit]
