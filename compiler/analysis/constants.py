"""Works out at compile time the elements of integers that follow from no argument and no memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..ir import Op, Value
from ..ir.numbers import Array
from .sources import is_arithmetic, sources


def by_definition(op: Op, *operands: Array) -> Array | None:
    return op.definition.evaluate(op, *operands) if op.definition.evaluate else None


def known_integers(
    value: Value,
    through: Callable[[Op], object] = is_arithmetic,
    evaluate: Callable[..., Array | None] = by_definition,
) -> Array | None:
    """None unless it is computed from integers alone, by operations that `through` holds of and `evaluate` knows."""
    known: dict[Value, Array] = {}
    for op in sources([value], lambda op: through(op) and op.result.dtype.is_int()):
        if not all(operand in known for operand in op.operands):
            return None
        with np.errstate(all="ignore"):
            elements = evaluate(op, *(known[operand] for operand in op.operands))
        if elements is None:
            return None
        known[op.result] = elements
    return known.get(value)
