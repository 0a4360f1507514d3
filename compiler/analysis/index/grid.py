"""How many programs a kernel can have before its own arithmetic on their numbers wraps.

`program_id(0) * 1024 + arange(0, 1024)` is negative from program 2**21 on, and `%` and `//` break their runs on
negative numbers. So a kernel is compiled for the grids that keep such values small, and a launch with a larger one gets
a second binary that assumes nothing.
"""

from __future__ import annotations

from ...ir import Function, Value
from ...ir.types import int32
from ..sources import SHAPE_CHANGES

_ROOM = 1 << 30  # half of an int32's range; the other half is for what is added
_STEEPEST = 1 << 15  # a larger factor is a hash's, or leaves too few programs to be worth assuming


def most_programs(function: Function) -> int:
    """Along each axis. Any answer is right, since the launch tests it: a good one proves much and is seldom passed."""
    slopes: dict[Value, int] = {}  # by how much a value can grow from one program to the next
    steepest = 1
    for op in function.body.walk():
        known = [slopes[value] for value in op.operands if value in slopes]
        if op.name in ("program_id", "num_programs"):
            slopes[op.result] = 1
        elif known and (op.definition.elementwise or op.name in SHAPE_CHANGES) and op.result.dtype is int32:
            slope, constants = max(known), [abs(v.constant) for v in op.operands if v.constant is not None]
            if op.name in ("add", "sub"):
                slope = sum(known)
            elif op.name in ("mul", "shl"):
                slope *= 0 if not constants else constants[0] if op.name == "mul" else 1 << min(constants[0], 32)
            if 0 < slope <= _STEEPEST:
                slopes[op.result], steepest = slope, max(steepest, slope)
    return _ROOM // steepest
