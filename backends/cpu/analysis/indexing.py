"""Positions in a tile, and how they pass through the operations that only change a tile's shape."""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.ir import Op
from ....compiler.ir.types import Shape
from ....compiler.llvm.writer import Typed
from ..codegen.writer import ZERO


@dataclass(frozen=True, slots=True)
class At:
    """`width` consecutive elements along `axis`, starting at `index`; or, with neither, one scalar."""

    index: tuple[Typed, ...] = ()
    axis: int | None = None
    width: int | None = None

    @property
    def first(self) -> At:
        return At(self.index)

    def moved(self, axis: int, position: Typed) -> At:
        return At((*self.index[:axis], position, *self.index[axis + 1 :]), self.axis, self.width)


def row_axis(shape: Shape) -> int:
    """The axis that vectors run along: the last that has more than one element."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def is_view(op: Op) -> bool:
    """Whether each axis of the operand is an axis of the result, so that no index arithmetic is needed."""
    if op.name != "reshape":
        return op.name in ("broadcast", "permute")
    old, new = op.operands[0].shape, op.result.shape
    return [size for size in old if size > 1] == [size for size in new if size > 1]


def result_axes(view: Op) -> list[int | None]:
    """For each axis of a view's operand, the axis of the result that walks it. None for one of size 1."""
    shape = view.operands[0].shape
    if view.name == "reshape":
        pairs = dict(zip(_long_axes(shape), _long_axes(view.result.shape)))
    else:
        pairs = {
            axis: view.attrs["order"].index(axis) if view.name == "permute" else axis for axis in _long_axes(shape)
        }
    return [pairs.get(axis) for axis in range(len(shape))]


def through(view: Op, at: At) -> At:
    """Where a view's operand is read. It is a scalar if the view repeats it along the vector."""
    axes = result_axes(view)
    index = tuple(ZERO if axis is None else at.index[axis] for axis in axes)
    return At(index, axes.index(at.axis), at.width) if at.axis is not None and at.axis in axes else At(index)
