"""The tensor maps through which TMA moves tiles.

A map here describes no tensor, only the shape of a box and the pitch of its rows. It has four dimensions: the box's
columns and rows, whose extents are the box's own sizes, and two that step by 16 and by 2**34 bytes. The hardware adds
up addresses modulo 2**64, so those two reach any aligned address from any base. To move only the first r of R rows, a
copy starts at row R - r, which puts the rest out of bounds, and takes R - r pitches off the address; columns likewise.
So masks with any bounds, batch offsets and pointers read from memory all share one map, which is encoded once for
each pitch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ....compiler.ir import Value

if TYPE_CHECKING:
    from ....compiler.analysis.index import IndexAnalysis

MAP_BYTES = 128
ALIGNMENT = 16  # bytes, of every address and stride
LOW_BITS, HIGH_BITS = 4, 34  # where the two address coordinates start
LARGEST_PITCH = (1 << 40) - ALIGNMENT  # bytes (CUDA driver API, cuTensorMapEncodeTiled)
LONGEST_SIDE = 256  # of a box, in elements

# How to compute a pitch from the arguments at launch: a number, ["argument", n], [operator, left, right], or
# ["wrap", formula, bits] for a result that may not fit its type.
Formula = Any
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "shr": ">>"}
_DEEPEST_FORMULA = 16  # it is a tree, which can double with each level, and every launch evaluates it


@dataclass(frozen=True)
class TensorMap:
    itemsize: int
    columns: int
    rows: int
    swizzle: int  # bytes in a row of shared memory; 16 is no swizzle
    pitch: Formula  # in elements

    @property
    def box(self) -> tuple[int, ...]:
        return self.columns, self.rows, 1, 1

    @property
    def extents(self) -> tuple[int, ...]:
        return self.columns, self.rows, 1 << HIGH_BITS - LOW_BITS, 1 << 64 - HIGH_BITS

    def strides(self, pitch: int) -> tuple[int, ...]:
        """In bytes, for all dimensions but the first. The kernel tests its pitch, and leaves the map unused if that is
        one that no map can hold."""
        return (
            pitch * self.itemsize if 0 <= pitch * self.itemsize <= LARGEST_PITCH else ALIGNMENT,
            1 << LOW_BITS,
            1 << HIGH_BITS,
        )


def formula_for(value: Value, arguments: Sequence[Value], facts: IndexAnalysis, depth: int = 0) -> Formula | None:
    """None if the value is not known at launch."""
    if value in arguments:
        return ("argument", arguments.index(value))
    op = value.op
    if op is None or op.name == "constant" or depth > _DEEPEST_FORMULA or not value.dtype.is_int_signed():
        return value.constant
    widens = op.name == "cast" and op.operands[0].dtype.is_int() and op.operands[0].dtype.bits < value.dtype.bits
    if widens or op.name == "hint":
        return formula_for(op.operands[0], arguments, facts, depth + 1)
    if op.name not in OPERATORS or op.name in ("shl", "shr") and op.operands[1].constant not in range(64):
        return None
    left = formula_for(op.operands[0], arguments, facts, depth + 1)
    right = None if left is None else formula_for(op.operands[1], arguments, facts, depth + 1)
    if right is None:
        return None
    may_wrap = facts[value].interval.low == value.dtype.get_int_min_value()
    return ("wrap", (op.name, left, right), value.dtype.bits) if may_wrap else (op.name, left, right)


def pitch_source(formula: Formula, arguments: Sequence[str] = ()) -> str:
    """A Python expression in the arguments, whose names are a0, a1, ... unless they are given."""
    if isinstance(formula, int):
        return str(formula)
    if formula[0] == "argument":
        return arguments[formula[1]] if arguments else f"a{int(formula[1])}"
    if formula[0] == "wrap":
        half = 1 << int(formula[2]) - 1
        return f"(({pitch_source(formula[1], arguments)} + {half}) % {2 * half} - {half})"
    return f"({pitch_source(formula[1], arguments)} {OPERATORS[formula[0]]} {pitch_source(formula[2], arguments)})"
