"""Builds twice a loop whose addresses have the form `(start + arange) % size`, so that it loads whole vectors when
`start` is not negative (see signs.py).

    rows = (start + arange) % size          if 0 <= start:
    for …: dot(load(p + rows), …)     →         for …: dot(load(p + hint(start + arange) % size), …)
                                            else:
                                                for …, num_stages=1: dot(load(p + rows), …)

It walks back from the loads only to find the remainders, and to build their addresses a second time. Every fact comes
from the index analysis, and where the test fails the loop runs as it was written.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.index import AffineReader, IndexAnalysis
from ..analysis.sources import is_index_arithmetic, sources
from ..ir import Builder, Function, Op, Rewriter, Value, compiler_pass
from ..schedule.operands import dots_fed_by
from .signs import assuming_sign, sign_test


class _Versioner(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.facts, self.users = IndexAnalysis(function, lazily=True), function.body.users()

    def visit(self, op: Op) -> Sequence[Value]:
        loads = [inner for inner in op.regions[0].ops if dots_fed_by(inner, self.users)] if op.name == "for" else []
        if not self._widens(loads):
            return self.copy(op)
        inside, scratch = set(op.walk()), Builder()
        scratch.location, reader = op.location, AffineReader(scratch, self.facts)
        before = [s for s in sources((load.operands[0] for load in loads), is_index_arithmetic) if s not in inside]
        # Runs can end at a divisor that nothing is known to divide, whatever the sign.
        wrapping = [s for s in before if s.name == "rem" and self.facts[s.operands[1]].common_divisor > 1]
        tests = {source: test for source in wrapping if (test := sign_test(source, reader))}
        if not tests:
            return self.copy(op)
        text = "the loop is built twice: with wide loads, and with narrow ones in case an index before `%` is negative"
        self.function.remark("access", text, op.location)
        all_pass = reader.all_of(list(tests.values()))
        self.copy_ops(scratch.block.ops)

        def usual() -> Sequence[Value]:
            with self.own_mapping():
                for source in before:
                    self.location, operands = source.location, self.mapped(source.operands)
                    built = assuming_sign(self, source, operands) if source in tests else self.copy(source)[0]
                    self.mapping[source.result] = built
                self.location = op.location
                return self.copy(op)

        def rare() -> Sequence[Value]:
            regions, attrs = [self.copy_region(op.regions[0])], {**op.attrs, "num_stages": 1}
            return self.emit("for", *self.mapped(op.operands), regions=regions, **attrs).results

        return self.branch(self[all_pass], usual, rare)

    def _widens(self, loads: Sequence[Op]) -> bool:
        return any(all(axis.contiguity == 1 for axis in self.facts[load.operands[0]].axes) for load in loads)


@compiler_pass
def version_wrapped_indices(function: Function) -> Function:
    return _Versioner(function).run() if function.allows("sign-versioning") else function
