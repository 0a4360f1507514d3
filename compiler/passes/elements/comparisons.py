"""Writes logic on the comparisons of two floats with as few comparisons as will do.

    a > b  or  isnan(a) > isnan(b)  or  a == b  or  isnan(a) and isnan(b)      →      a >= b  or  isnan(a)

Sorts, argmax and max pooling give NaN a place in that way. Two floats stand in one of six relations, so any such logic
is a truth table of six bits, and the shortest chain of comparisons for each table is found by a search. A GPU's
comparison can `and` or `or` its result with a flag, so a chain takes one instruction for each link. One other flag,
such as a tie-break on indices, may take part. It assumes nothing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from ...analysis.index import IndexAnalysis
from ...analysis.sources import sources
from ...ir import Function, Op, Rewriter, Value, compiler_pass
from ...ir.elementwise import COMPARISONS
from ...ir.types import int1

_RELATIONS = ((0, 1), (0, 0), (1, 0), (math.nan, 0), (0, math.nan), (math.nan, math.nan))  # an example of each
_ALWAYS = (1 << len(_RELATIONS)) - 1
_LARGEST = 24  # operations in one piece of logic, which keeps compile time linear
_LOGIC: dict[str, Callable[..., int]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "ne": operator.xor,
    "eq": lambda x, y: _ALWAYS ^ x ^ y,
    "lt": lambda x, y: y & ~x,
    "le": lambda x, y: _ALWAYS ^ x & ~y,
    "cast": lambda x: x,
}


class _Link(NamedTuple):
    """A comparison, and how it joins the chain before it."""

    name: str
    left: int  # 0 or 1, for the pair's first or second float
    right: int
    is_negated: bool = False
    joint: str = "or"

    @property
    def table(self) -> int:
        holds = getattr(operator, self.name)
        found = (holds(pair[self.left], pair[self.right]) != self.is_negated for pair in _RELATIONS)
        return sum(bit << place for place, bit in enumerate(found))


@cache
def _shortest_chains() -> dict[int, tuple[_Link, ...]]:
    """By truth table, the shortest first."""
    tests = [(name, *sides) for name in ("lt", "le", "eq") for sides in ((0, 1), (1, 0))] + [("ne", 0, 0), ("ne", 1, 1)]
    links = [_Link(*test, negated, joint) for negated in (False, True) for test in tests for joint in ("or", "and")]
    chains: dict[int, tuple[_Link, ...]] = {0: ()}
    tables, reached = [link.table for link in links], [0]
    for table in reached:
        for link, own in zip(links, tables):
            if (longer := _LOGIC[link.joint](table, own)) not in chains:
                chains[longer] = (*chains[table], link)
                reached.append(longer)
    return chains


def _is_logic(op: Op) -> bool:
    """Bools are ordered as the integers 0 and 1."""
    if op.name == "cast":
        return op.source.dtype is int1 and op.result.dtype.is_int()
    are_widened = op.name in COMPARISONS and all((cast := x.made_by("cast")) and _is_logic(cast) for x in op.operands)
    return op.name in _LOGIC and (are_widened or op.left.dtype is int1)


def _compares_floats(op: Op | None) -> bool:
    return op is not None and op.name in COMPARISONS and op.left.dtype.is_floating()


class _Minimiser(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.facts = IndexAnalysis(function)
        self.inputs: dict[Value, tuple[list[Value], list[Value]]] = {}  # the floats and the flag of each piece of logic

    def _known(self, flag: Value) -> int | None:
        low, high = self.facts[flag].interval
        return low * _ALWAYS if low == high else None

    def _inputs_of(self, flag: Value) -> tuple[list[Value], list[Value]]:
        if flag in self.inputs:
            return self.inputs[flag]
        if flag.op and _compares_floats(flag.op):
            return flag.op.operands, []
        return [], [flag] if self._known(flag) is None else []

    def _table(self, logic: Sequence[Op], pair: list[Value], other: int) -> int:
        """Of the last operation, where the other flag has the table `other`."""
        tables: dict[Value, int] = {}

        def table_of(flag: Value) -> int:
            if flag in tables:
                return tables[flag]
            if flag.op and _compares_floats(flag.op):
                return _Link(flag.op.name, pair.index(flag.op.left), pair.index(flag.op.right)).table
            return other if (known := self._known(flag)) is None else known

        for op in logic:
            tables[op.result] = _LOGIC[op.name](*map(table_of, op.operands))
        return tables[logic[-1].result]

    def _built(self, chain: Sequence[_Link], pair: list[Value]) -> Value:
        flag = self.constant(False, int1.with_shape(pair[0].shape))
        for link in chain:
            test = self.op(link.name, self[pair[link.left]], self[pair[link.right]])
            flag = self.op(link.joint, flag, self.logical_not(test) if link.is_negated else test)
        return flag

    def visit(self, op: Op) -> Sequence[Value]:
        if not _is_logic(op):
            return self.copy(op)
        sides = zip(*map(self._inputs_of, op.operands))
        pair, flags = (list(dict.fromkeys(value for values in side for value in values)) for side in sides)
        if not pair or len(pair) > 2 or len(flags) > 1 or pair[0].type != pair[-1].type:
            return self.copy(op)
        logic = [*sources(op.operands, lambda maker: maker.results[0] in self.inputs), op]
        if len(logic) <= _LARGEST:
            self.inputs[op.result] = pair, flags
        uses = sum(_compares_floats(value.op) for each in logic for value in each.operands)
        if len(pair) < 2 or op.result.dtype is not int1 or uses < 3:
            return self.copy(op)
        chains, without, with_flag = _shortest_chains(), *(self._table(logic, pair, other) for other in (0, _ALWAYS))
        if without & ~with_flag:  # a tie-break only ever adds cases
            return self.copy(op)
        # It is `with_flag and (flag or decided)`, so `decided` may be anything where `with_flag` is false.
        decided = next(chain for table, chain in chains.items() if table & with_flag == without)
        decided = decided if without != with_flag else ()
        if len(chains[with_flag]) + len(decided) >= uses:
            return self.copy(op)
        result = self._built(chains[with_flag], pair)
        if without == with_flag:
            return [result]
        return [self.and_(result, self.or_(self._built(decided, pair), self.cast(self[flags[0]], int1)))]


@compiler_pass
def minimise_comparisons(function: Function) -> Function:
    """Takes simplified IR. Returns its argument where there is nothing to do; otherwise simplify afterwards."""
    nan_tests = {op.result for op in function.body.walk() if _compares_floats(op) and op.left is op.right}
    has_both = any(op.name == "and" and nan_tests.issuperset(op.operands) for op in function.body.walk())
    return _Minimiser(function).run() if has_both and function.allows("comparison-chains") else function
