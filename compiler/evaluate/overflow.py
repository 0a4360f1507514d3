"""Follows 32-bit arithmetic that has wrapped around, for as long as it is on its way to an address.

Only sums and products are followed. A hash is brought into range by `%`, `&`, `>>` or a clamp, where the trail ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir import Function, Op, Value
from ..ir.effects import ACCESSES, CONTROL_FLOW, carried_groups
from ..ir.numbers import Array
from ..ir.types import int32, uint32

_ARITHMETIC = ("add", "sub", "mul", "shl")
_MOVES = ("broadcast", "reshape", "permute", "select", "join", "offset")


def _is_followed(op: Op) -> bool:
    if op.name in ("cast", "bitcast"):
        source, to = op.operands[0].dtype, op.result.dtype
        return source.is_ptr() and to.is_ptr() or source.is_int() and to.is_int() and to.bits == 64
    return op.name in _MOVES or op.name in _ARITHMETIC and op.result.dtype.bits >= 32


def address_arithmetic(function: Function) -> set[Op]:
    """The operations whose results, by sums and products alone, become the address of an access."""
    flows: dict[Value, list[Value]] = {}
    work, seen, found = list[Value](), set[Value](), set[Op]()
    for op in function.body.walk():
        if op.name in ACCESSES:
            work.append(op.operands[0])
        elif op.name in CONTROL_FLOW:
            for sources, targets in carried_groups(op):
                flows |= dict.fromkeys(targets, sources)
    while work:
        if (value := work.pop()) in seen:
            continue
        seen.add(value)
        if value.op and _is_followed(value.op):
            found.add(value.op)
            work += value.op.operands[1:] if value.op.name == "select" else value.op.operands
        elif hint := value.made_by("hint"):
            work += hint.operands
        else:
            work += flows.get(value, ())
    return found


@dataclass(frozen=True)
class Overflow:
    held: Array
    exact: Array  # what 64-bit arithmetic would have given
    origin: Op  # where it first wrapped


class OverflowTrail:
    """Keyed by the identity of arrays, so that an overflow rides through loops and branches with its value."""

    def __init__(self) -> None:
        self._overflows: dict[int, Overflow] = {}

    def of(self, array: Array) -> Overflow | None:
        return self._overflows.get(id(array))

    def evaluate(self, op: Op, operands: Sequence[Array]) -> Array:
        assert op.definition.evaluate
        result = op.definition.evaluate(op, *operands)
        earlier = [found for array in operands if (found := self.of(array))] if self._overflows else []
        # An unsigned sum wraps by design: that is how a negative number is added.
        may_wrap = op.name in {int32: _ARITHMETIC, uint32: ("mul", "shl")}.get(op.result.dtype, ())
        if not (earlier or may_wrap):
            return result
        wide = [found.exact if (found := self.of(array)) else array for array in operands]
        if op.name in _ARITHMETIC:
            wide = [array.astype("u8" if result.dtype == "u8" else "i8") for array in wide]
        exact = op.definition.evaluate(op, *wide)
        if (exact != result).any():
            self._overflows[id(result)] = Overflow(result, exact, earlier[0].origin if earlier else op)
        return result
