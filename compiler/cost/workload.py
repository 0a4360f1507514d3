"""The bytes that one program moves: in one pass, or in all its loops as a polynomial in the kernel's arguments.

A launch evaluates that to shape its grid. Every shape gives right results, so the estimate may be as wrong as it likes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..analysis.sources import inputs_first
from ..ir import Block, Function, Op, Value
from ..ir.effects import ACCESSES

_Polynomial = dict[tuple[int, ...], float]  # from the places of the arguments that are multiplied, to a factor
Workload = Sequence[Sequence[int]]  # its terms, each a factor and then places of arguments
_MOST_TERMS, _HIGHEST_DEGREE = 4, 3
_UNCHANGED = ("cast", "hint", "bounded")


def bytes_accessed(access: Op) -> int:
    data = access.operands[-1]
    return data.type.numel * data.dtype.itemsize


def bytes_moved(block: Block) -> int:
    """To and from global memory, by one pass through it with no element masked off."""
    total = 0
    for op in block.ops:
        if op.name in ACCESSES:
            total += bytes_accessed(op)
        total += max(map(bytes_moved, op.regions), default=0)
    return total


def _sum(left: _Polynomial, right: _Polynomial, sign: int = 1) -> _Polynomial:
    return {places: left.get(places, 0) + sign * right.get(places, 0) for places in {**left, **right}}


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    terms: _Polynomial = defaultdict(float)
    for own, factor in left.items():
        for others, other_factor in right.items():
            terms[tuple(sorted(own + others))] += factor * other_factor
    return terms


def _step(value: Value, known: dict[Value, _Polynomial | None]) -> _Polynomial | None:
    op = value.op
    if isinstance(value.constant, int):
        return {(): value.constant}
    if op is None or op.regions or not value.dtype.is_int():
        return None
    operands = [known[operand] for operand in op.operands]
    if op.name in _UNCHANGED:
        return operands[0]
    if op.name in ("max", "select"):  # as in the count of a `range`, which is 0 if it is not positive
        choices = operands[op.name == "select" :]
        return None if None in choices else max(choices, key=lambda terms: max(map(len, terms or ()), default=0))
    if len(operands) != 2 or operands[0] is None or operands[1] is None:
        return None
    if op.name in ("add", "sub"):
        return _sum(operands[0], operands[1], 1 if op.name == "add" else -1)
    if op.name == "mul":
        return _product(operands[0], operands[1])
    amount = op.operands[1].constant
    if op.name == "quot" and amount:
        return _product(operands[0], {(): 1 / amount})
    if op.name in ("shl", "shr") and amount in range(64):
        return _product(operands[0], {(): 2 ** (amount if op.name == "shl" else -amount)})
    return None


def _estimate(count: Value, arguments: Sequence[Value]) -> _Polynomial | None:
    known: dict[Value, _Polynomial | None] = {}
    for value in inputs_first([count], lambda value: value.op.operands if value.op and not value.op.regions else ()):
        is_argument = value in arguments and value.dtype.is_int()
        terms: _Polynomial | None = {(arguments.index(value),): 1.0} if is_argument else _step(value, known)
        known[value] = terms if terms and _is_small(terms) else None
    return known[count]


def _is_small(terms: _Polynomial) -> bool:
    fits = all(len(places) <= _HIGHEST_DEGREE and abs(factor) < 2**62 for places, factor in terms.items())
    return fits and len(terms) <= _MOST_TERMS


def _loaded(block: Block, arguments: Sequence[Value], in_loop: bool) -> _Polynomial:
    total: _Polynomial = {}
    for op in block.ops:
        if op.name in ("load", "row.load") and in_loop:
            total = _sum(total, {(): op.result.type.numel * op.result.dtype.itemsize})
        elif op.name == "for" and (trips := _estimate(op.operands[0], arguments)):
            total = _sum(total, _product(trips, _loaded(op.body, arguments, in_loop=True)))
    return total


def workload(function: Function) -> Workload:
    """Loops whose trip counts do not follow from the arguments count as empty, and so do branches."""
    terms = _loaded(function.body, function.body.args, in_loop=False)
    return [[round(factor), *places] for places, factor in terms.items() if round(factor)] if _is_small(terms) else []


def workload_source(terms: Workload, arguments: Sequence[str]) -> str:
    """An expression for Python or C. The terms may come from a file, so nothing of them but numbers reaches it."""
    products = (" * ".join([str(int(factor)), *(arguments[place] for place in places)]) for factor, *places in terms)
    return f"({' + '.join(products) or 0})"


def bytes_loaded(terms: Workload, arguments: Sequence[Any]) -> int:
    return sum(factor * math.prod(arguments[place] for place in places) for factor, *places in terms)
