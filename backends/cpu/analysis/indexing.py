"""Positions in a tile, and how they pass through the operations that only change a tile's shape."""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.analysis.index.views import result_axes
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


def through(view: Op, at: At) -> At:
    """Where a view's operand is read. It is a scalar if the view repeats it along the vector."""
    axes = result_axes(view)
    index = tuple(ZERO if axis is None else at.index[axis] for axis in axes)
    return At(index, axes.index(at.axis), at.width) if at.axis is not None and at.axis in axes else At(index)
