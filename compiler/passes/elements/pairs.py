"""Finds the exchanges of a sorting network that is written with sums, as Inductor's and Triton's own are.

    pairs = reshape(x, (n, 2, m))                               partner = butterfly(pairs, axis=1, mask=1)
    left = broadcast(sum(pairs * [1, 0], axis=1))        →      left = select([1, 0], pairs, partner)
    right = broadcast(sum(pairs * [0, 1], axis=1))              right = select([0, 1], pairs, partner)

One shuffle then does for two products and two reductions. The factors are worked out at compile time. It is only for
integers, since an infinite float times zero is not zero, and it assumes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.constants import known_integers
from ...ir import Function, Op, Rewriter, Value, compiler_pass
from ...ir.types import Type


class _Pick(NamedTuple):
    pairs: Value
    factor: Value  # 1 at one element of each pair, and 0 at the other
    axis: int
    casts: list[Type]  # that the element passes through


def _before_casts(value: Value, *others: str) -> tuple[Value, list[Type]]:
    """Looks through casts between integers, which keep a zero, and through the `others`."""
    casts: list[Type] = []
    while (op := value.made_by("cast", *others)) and op.source.dtype.is_int() and value.dtype.is_int():
        value, casts = op.source, [value.dtype, *casts]
    return value, casts


def _pick_in(broadcast: Op) -> _Pick | None:
    total, outer_casts = _before_casts(broadcast.source, "reshape")
    reduction, shape = total.made_by("reduce"), broadcast.result.shape
    if not reduction or len(reduction.operands) > 1 or reduction.source.shape != shape or not total.dtype.is_int():
        return None
    axis, combiner = reduction.attrs["axis"], reduction.combiner
    adder = combiner.yields[0].made_by("add")
    if shape[axis] != 2 or broadcast.source.shape != (*shape[:axis], 1, *shape[axis + 1 :]):
        return None
    terms, inner_casts = _before_casts(reduction.source)
    if not adder or set(adder.operands) != set(combiner.args) or not (product := terms.made_by("mul")):
        return None
    for pairs, factor in (product.operands, product.operands[::-1]):
        numbers = known_integers(factor) if factor.made_by("broadcast") else None
        if numbers is not None and np.isin(numbers, (0, 1)).all() and (numbers.sum(axis) == 1).all():
            return _Pick(pairs, factor, axis, inner_casts + outer_casts)
    return None


class _Exchanger(Rewriter):
    def __init__(self, function: Function, picks: dict[Op, _Pick]) -> None:
        super().__init__(function)
        self.picks = picks

    def visit(self, op: Op) -> Sequence[Value]:
        if not (pick := self.picks.get(op)):
            return self.copy(op)
        partner = self.op("butterfly", self[pick.pairs], axis=pick.axis, mask=1)
        picked = self.select(self.ne(self[pick.factor], 0), self[pick.pairs], partner)
        for dtype in pick.casts:
            picked = self.cast(picked, dtype)
        return [picked]


@compiler_pass
def exchange_pairs(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    broadcasts = (op for op in function.body.walk() if op.name == "broadcast" and 2 in op.result.shape)
    picks = {op: pick for op in broadcasts if (pick := _pick_in(op))} if function.allows("pair-exchange") else {}
    return _Exchanger(function, picks).run() if picks else function
