"""Lets a loop whose addresses have the form `(start + arange) % size` load whole vectors.

Those indices run on only where `start` is not negative, since a remainder takes the dividend's sign. That is rarely
provable when `start` comes from a grouped order of programs, and nearly always so. The loop is therefore built twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ..analysis.axes import AxisAnalysis
from ..ir import Function, Op, Rewriter, Value
from .pipeline import dots_fed_by


class _Versioner(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.axes, self.users = AxisAnalysis(function), function.body.users()
        self.order = {op: n for n, op in enumerate(function.body.walk())}

    def _sources(self, values: Sequence[Value]) -> list[Op]:
        """The index arithmetic on tiles that these come from, in order."""
        found, work = set(), list(values)
        while work:
            op = (value := work.pop()).op
            if op and op not in found and value.shape:
                if op.definition.elementwise or op.name in ("broadcast", "reshape", "hint"):
                    found.add(op)
                    work += op.operands
        return sorted(found, key=self.order.__getitem__)

    def _doubtful_start(self, op: Op) -> Value | None:
        """The tile of one scalar whose sign alone keeps a remainder from being contiguous."""
        total = op.operands[0].made_by("add") if op.name == "rem" else None
        if not total or self.axes[total.result].non_negative or self.axes[op.operands[1]].common_divisor == 1:
            return None
        for start, steps in (total.operands, total.operands[::-1]):
            spread = start.made_by("broadcast")
            if spread and not spread.operands[0].shape and self.axes[steps].non_negative:
                return start
        return None

    def visit(self, op: Op) -> Sequence[Value]:
        loads = [inner for inner in op.regions[0].ops if dots_fed_by(inner, self.users)] if op.name == "for" else []
        before = [s for s in self._sources([load.operands[0] for load in loads]) if self.order[s] < self.order[op]]
        starts = [*filter(None, map(self._doubtful_start, before))]
        if not starts or not self._widens(loads):
            return self.copy(op)
        text = "the loop is built twice: with wide loads, and with narrow ones in case an index before `%` is negative"
        self.function.remark("access", text, op.location)
        scalars = {start: self[start.op.operands[0]] for start in starts if start.op}

        def usual() -> Sequence[Value]:
            outer = self.mapping
            self.mapping = outer | {tile: self.broadcast(self.max(s, 0), tile.shape) for tile, s in scalars.items()}
            self.copy_ops([source for source in before if source.result not in scalars])
            results, self.mapping = self.copy(op), outer
            return results

        def rare() -> Sequence[Value]:
            regions, attrs = [self.copy_region(op.regions[0])], {**op.attrs, "num_stages": 1}
            return self.emit("for", *self.mapped(op.operands), regions=regions, **attrs).results

        return self.branch(reduce(self.and_, (self.le(0, scalar) for scalar in scalars.values())), usual, rare)

    def _widens(self, loads: Sequence[Op]) -> bool:
        return any(all(axis.contiguity == 1 for axis in self.axes[load.operands[0]].axes) for load in loads)


def version_wrapped_indices(function: Function) -> Function:
    return _Versioner(function).run()
