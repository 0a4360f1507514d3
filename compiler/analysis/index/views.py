"""Says which axis becomes which, in the operations that only change how a tile is looked at."""

from __future__ import annotations

from ...ir import Op, Value
from ...ir.types import Shape
from ..sources import SHAPE_CHANGES


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def is_view(op: Op) -> bool:
    """Whether it changes a shape without splitting or merging axes, so that no index arithmetic is needed."""
    if op.name != "reshape":
        return op.name in SHAPE_CHANGES
    return [size for size in op.source.shape if size > 1] == [size for size in op.result.shape if size > 1]


def result_axes(view: Op) -> list[int | None]:
    """For each axis of a view's operand, the axis of the result that walks it. None for one of size 1."""
    shape = view.source.shape
    own = _long_axes(shape)
    if view.name == "reshape":
        walkers = _long_axes(view.result.shape)
    else:
        walkers = [view.attrs["order"].index(axis) for axis in own] if view.name == "permute" else own
    pairs = dict(zip(own, walkers))
    return [pairs.get(axis) for axis in range(len(shape))]


def source_axis(view: Op, axis: int | None) -> int | None:
    """The axis of a view's operand that an axis of its result walks. None if the operand is the same all along it."""
    axes = result_axes(view)
    return axes.index(axis) if axis is not None and axis in axes else None


def untransposed(tile: Value) -> tuple[Value, tuple[int, ...]]:
    """What a tile is a transposition of, or else itself; and for each of its axes, which that is there."""
    order = tuple(range(len(tile.shape)))
    while view := tile.made_by("permute"):
        tile, order = view.source, tuple(view.attrs["order"][axis] for axis in order)
    return tile, order
