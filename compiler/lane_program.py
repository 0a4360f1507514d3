"""What lowering ends in, and what printing, the simulator and the cost model start from."""

from __future__ import annotations

from dataclasses import dataclass

from .ir import Function
from .layout.registers import Team


@dataclass(frozen=True)
class LaneProgram:
    """Lane IR that is ready to run: buffers placed, barriers in."""

    function: Function
    team: Team  # all partitions together
    shared_bytes: int
