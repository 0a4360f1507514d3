"""Recognises the combiners that are one plain operation, such as a sum's.

A combiner counts only if it yields one operation on both of its arguments. The identities are exact for every input:
-0.0 keeps a sum's sign, and a NaN loses any `min` or `max`.
"""

from __future__ import annotations

import math
from typing import Any

from ....compiler.ir import Op


def plain_combiner(reduction: Op) -> str | None:
    """The name of that operation."""
    (combiner,) = reduction.regions
    op = combiner.yields[0].op
    return op.name if len(combiner.yields) == 1 and op and set(op.operands) == set(combiner.args) else None


def identity_of(reduction: Op) -> Any:
    """The number that such a combiner leaves any other alone with, or None."""
    name, dtype = plain_combiner(reduction), reduction.results[0].dtype
    if name and dtype.is_floating():
        return {"add": -0.0, "mul": 1.0, "min": math.nan, "max": math.nan}.get(name)
    if not name or not dtype.is_int():
        return None
    extremes = {"min": dtype.get_int_max_value(), "max": dtype.get_int_min_value()}
    return {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1, **extremes}.get(name)
