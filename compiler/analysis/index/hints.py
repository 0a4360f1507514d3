"""What `tl.multiple_of` says of a tile.

It speaks of the first element of each run that counts up by one, so `16, 17, 18, 19` is a multiple of 16. The analysis
often knows shorter runs than there are, as with `(start + arange) % size` where `start` may be negative. Applied to
those, the promise would be false. So it holds of every element only in a tile that has no way to count up.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import Op, Value
from ..sources import inputs_first
from .runs import ANY, Axis, Facts, lowest_bit

_END_RUNS = ("load", "atomic", "atomic_cas", "constant")  # of a tile from memory, only `max_contiguous` tells of runs
_SCALE = ("mul", "shl", "shr", "quot")


def is_hint(op: Op | None, *facts: str) -> bool:
    return op is not None and op.name == "hint" and op.attrs["fact"] in facts


def hints_on_runs(tile: Value) -> list[Op]:
    """The `multiple_of` and `max_contiguous` that made a tile, last first. They count together, in either order."""
    hints = []
    while (op := tile.op) and is_hint(op, "divisibility", "contiguity"):
        hints.append(op)
        tile = op.source
    return hints


def may_count_up(tile: Value, through_scaling: bool = False) -> bool:
    """Whether an `arange`, a promise of runs, or a tile that a loop carries is a term of it."""
    ends = _END_RUNS if through_scaling else _END_RUNS + _SCALE

    def terms(value: Value) -> list[Value]:
        op = value.op
        return [] if op is None or op.name in ends else [operand for operand in op.operands if operand.shape]

    makers = (value.op for value in inputs_first([tile], terms))
    return any(op is None or op.name == "arange" or op.regions or is_hint(op, "contiguity") for op in makers)


def with_promised_divisor(known: Facts, hints: Sequence[Op]) -> list[Axis]:
    """`known` is what holds of the tile that `hints` make, apart from their promises of divisibility."""
    tile, axes = hints[0].result, list(known.axes)
    promises = [hint.attrs["values"] for hint in hints if is_hint(hint, "divisibility")]
    promised = [max(map(lowest_bit, values)) for values in zip(*promises)]
    rising = [n for n, axis in enumerate(axes) if axis.contiguity > 1]
    if promised and len(rising) == 1:
        (n,) = rising
        # A known run that is shorter than its axis may start in the middle of a real one.
        most = ANY if axes[n].contiguity == tile.shape[n] else axes[n].contiguity * known.unit
        axes[n] = axes[n]._replace(divisor=max(axes[n].divisor, min(max(promised), most)))
    elif promised and not rising and (tile.type.numel == 1 or not may_count_up(tile)):
        axes = [axis._replace(divisor=max(axis.divisor, divisor)) for axis, divisor in zip(axes, promised)]
    return axes
