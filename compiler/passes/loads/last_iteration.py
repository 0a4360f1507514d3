"""Peels the last iteration off a loop over a row whose length is no multiple of a vector.

    for start in range(0, 50257, 2048):                 for start in range(0, 49152, 2048):
        load(row + start + i, start + i < 50257)   →        load(row + start + i)
                                                        load(row + 49152 + i, 49152 + i < 50257)

A mask that may change inside a vector keeps a load narrow, or else out of a software pipeline. Only the last iteration
needs it: any other is followed by one that starts a whole step further on, and still within the range.

It assumes the bounds that the front end gives a loop's variable. The body is doubled, so it is only for an innermost
loop without dots in which every access is then as wide as its addresses allow.
"""

from __future__ import annotations

from ...analysis.index import IndexAnalysis
from ...analysis.index.iterations import holds_until_the_last
from ...analysis.sources import SHAPE_CHANGES, sources
from ...ir import Function, Op, compiler_pass
from ...ir.remarks import Cause, Reason
from ...layout.accesses import describe_access, why_narrow
from ...schedule.addressing import inner_loops
from ..peeling import Peeler


def _tests_to_drop(loop: Op, facts: IndexAnalysis) -> list[Op]:
    accesses = [op for op in loop.body.ops if op.name in ("load", "store") and op.pointer.shape]
    reasons = {op: why_narrow(op, describe_access(op, facts), facts) for op in accesses}
    causes = {op: why.cause for op, why in reasons.items() if isinstance(why, Reason)}
    if Cause.UNALIGNED_ROWS in causes.values():  # ragged_rows.py gives each iteration ragged ends
        return []
    ragged = [op.mask for op, cause in causes.items() if cause is Cause.RAGGED_MASK]
    parts = sources(ragged, lambda op: op.name in ("lt", "and", *SHAPE_CHANGES))
    return [op for op in parts if op.name == "lt" and holds_until_the_last(op, loop, facts)]


@compiler_pass
def peel_last_iterations(function: Function) -> Function:
    """Takes simplified IR without dots. Returns its argument where there is nothing to do; otherwise simplify
    afterwards."""
    loops = [op for op in function.body.walk() if op.name == "for" and function.allows("last-iteration")]
    loops = [loop for loop in loops if not inner_loops(loop)]
    if not any(op.name == "bounded" for loop in loops for op in loop.body.ops):
        return function
    facts = IndexAnalysis(function)
    tests = {loop: _tests_to_drop(loop, facts) for loop in loops}
    return Peeler(function, lambda peeler, loop: peeler.last_peeled(loop, tests.get(loop, ()))).changed()
