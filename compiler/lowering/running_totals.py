"""Loops that keep a running sum, maximum or minimum of a reduction in each trip.

As long as nothing in the loop reads such a total, each thread can keep its own share of it, and the threads combine
their shares once, after the loop. That takes the shuffles and the barrier out of every trip.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function, Op, Value
from ..layout.bits import axis_bits
from ..layout.hardware import Hardware
from .reductions import Reductions, Values, is_symmetric


class RunningTotals(Reductions):
    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function, hardware)
        self.deferred: set[Op] = set()

    def _only_user(self, value: Value) -> Op | None:
        return self.users[value][0] if len(self.users[value]) == 1 else None

    def _reduction_into(self, loop: Op, carried: Value, final: Value) -> Op | None:
        """For `total = total + sum(x)`, or an online softmax's `total * exp2(d) + sum(x)`: the reduction."""
        update = self._only_user(carried)
        decays = update is not None and update.name == "mul" and any(v.made_by("exp2") for v in update.operands)
        if update and decays and not update.attrs:
            update = self._only_user(update.result)
        if update is None or update is not final.op or self._only_user(final) is not loop:
            return None
        if update.name not in (("add",) if decays else ("add", "max", "min")) or update.result.dtype.bits < 32:
            return None
        for term in update.operands:
            if (op := term.made_by("reduce")) and op in loop.regions[0].ops and self._only_user(term):
                combine = op.regions[0].ops[0] if is_symmetric(op.regions[0]) else None
                return op if combine and (combine.name, combine.attrs) == (update.name, update.attrs) else None
        return None

    def _share_of(self, total: Value, reduction: Op) -> Value:
        """A sum goes to one of the threads that will combine their shares."""
        if reduction.regions[0].ops[0].name != "add":
            return total
        layout = reduction.operands[0].layout
        along = axis_bits(layout.shape, reduction.attrs["axis"])
        others = sum(1 << position for position, bit in enumerate(layout.threads) if bit in along)
        nothing = self.constant(-0.0 if total.dtype.is_floating() else 0, total.type)
        return self.select(self.eq(self.and_(self.thread(), others), 0), total, nothing)

    def lower_for(self, op: Op, trips: Value, *initial: Value) -> Sequence[Value]:
        (body,), starts = op.regions, list(initial)
        pairs = enumerate(zip(body.args[1:], body.yields) if self.function.allows("reduction-sinking") else ())
        totals = {n: reduction for n, pair in pairs if (reduction := self._reduction_into(op, *pair))}
        for n, reduction in totals.items():
            self.deferred.add(reduction)
            starts[n] = self._share_of(starts[n], reduction)
        results = list(self.copy(op, [trips, *starts]))
        for n, reduction in totals.items():
            shares = self.take(results[n], range(results[n].type.numel))
            (results[n],) = self.reduce_threads(reduction, [shares])
        return results

    def lower_reduce(self, op: Op, *operands: Value) -> Values:
        if op not in self.deferred:
            return super().lower_reduce(op, *operands)
        (shares,) = self.reduce_registers(op.regions[0], list(operands), op.operands[0].layout, op.attrs["axis"])
        return [self.shaped_like(shares, op.result)]
