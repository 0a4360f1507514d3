"""Follows one axis of a tile: back to what the tile is made from, and on to the stores that it reaches.

This follows positions, in tiles of any type, and says nothing of the numbers at them. It finds the masks and indices
that a pass then asks the index analysis about. So it assumes nothing: an operation that might move an element to
another position along the axis loses it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..ir import Op, Value
from ..ir.effects import carried_groups
from .index.views import is_view, result_axes, source_axis
from .sources import inputs_first, is_index_arithmetic

Along = tuple[Value, int]  # a tile, and one of its axes


class AxisLost(Exception):
    """An operation mixes the positions along the axis, or is not one that can be followed."""


def extends(value: Value, axis: int) -> bool:
    return bool(value.shape) and value.shape[axis] > 1


def operands_along(tile: Along) -> list[Along]:
    """What a tile of index arithmetic is made from, each with the axis that becomes this one. Nothing, if the tile
    does not extend along the axis."""
    value, axis = tile
    if not extends(value, axis):
        return []
    op = value.op
    if op is None or not is_index_arithmetic(op):
        raise AxisLost
    if op.name not in ("reshape", "permute"):
        return [(operand, axis) for operand in op.operands]
    if not is_view(op) or (inner := source_axis(op, axis)) is None:
        raise AxisLost
    return [(op.source, inner)]


def conjuncts(mask: Along) -> list[Along]:
    """A mask and the masks that it is the `and` or a view of, as far as they extend along the axis; it comes last. At
    a position where any is false, so is the mask."""

    def parts(tile: Along) -> list[Along]:
        op = tile[0].op
        return operands_along(tile) if op and (op.name == "and" or is_view(op)) else []

    return [tile for tile in inputs_first([mask], parts) if extends(*tile)]


def _results_along(op: Op, value: Value, axis: int) -> Iterator[Along]:
    rank = len(value.shape)
    if op.definition.elementwise:
        yield op.result, axis
    elif is_view(op) and (outer := result_axes(op)[axis]) is not None:
        yield op.result, outer
    elif op.name == "reduce" and op.attrs["axis"] != axis:
        yield from ((result, axis - (op.attrs["axis"] < axis)) for result in op.results)
    elif op.name == "dot" and value in op.operands[3:]:  # a scale has a row for each of C's rows, or of its columns
        if axis == rank - 1 or op.operands[3] is op.operands[4]:
            raise AxisLost
        yield op.result, axis + (axis == rank - 2 and value is op.operands[4])
    elif op.name == "dot" and (value, axis) not in ((op.operands[0], rank - 1), (op.operands[1], rank - 2)):
        yield op.result, axis
    elif op.name in ("for", "if"):
        yield from ((new, axis) for incoming, targets in carried_groups(op) if value in incoming for new in targets)
    else:
        raise AxisLost


class Reach(NamedTuple):
    """Where a tile ends up. A position along its axis matters only if one of `masks` is true there."""

    masks: list[Along]  # of the stores and atomics that it reaches
    passed: set[Op]  # everything on the way, with the loops that carry it


def reach_of(tile: Along, users: Mapping[Value, Sequence[Op]]) -> Reach:
    reach, seen, work = Reach([], set()), {tile}, [tile]
    while work:
        value, axis = work.pop()
        for op in users[value]:
            reach.passed.add(op)
            only_writes = op.name == "store" or op.name == "atomic" and not users[op.result]
            if only_writes and value not in op.operands[:2]:
                reach.masks.append((op.operands[1], axis))
                continue
            fresh = [along for along in _results_along(op, value, axis) if along not in seen]
            seen.update(fresh)
            work += fresh
    return reach
