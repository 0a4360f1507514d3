"""What the vendor-free planning and lowering need to know of a GPU. A back end overrides what differs."""

from __future__ import annotations

from ..ir import Op
from ..ir.types import Shape
from .mma import MmaAtom, TiledMma
from .registers import Team
from .shared import CopyAtom, SharedLayout, swizzled


class Hardware:
    # Instructions between shared memory and registers, besides plain vector loads and stores.
    shared_loads: tuple[CopyAtom, ...] = ()
    shared_stores: tuple[CopyAtom, ...] = ()

    def __init__(self, team: Team) -> None:
        self.team = team

    def mma_atom(self, dot: Op) -> MmaAtom | None:
        """The instruction for a dot, or None to do it by FMA."""
        return None

    def shared_layout(self, shape: Shape, itemsize: int, axis: int) -> SharedLayout:
        """How a dot's operand that is contiguous along `axis` lies in shared memory."""
        return swizzled(shape, itemsize, axis)

    def reads_in_place(self, mma: TiledMma, operand: str, layout: SharedLayout) -> bool:
        """Whether a dot can take its operand "a" or "b" from shared memory in this layout. It must say yes to
        `shared_layout` along K."""
        return True
