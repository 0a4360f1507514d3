"""Compares tiles without running them: whether a tile's addresses all differ, and whether two have the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from ...ir import Builder, Op, Value
from ...ir.types import Shape
from ..sources import inputs_first
from .affine import is_index_type
from .facts import IndexAnalysis

Terms = Counter[Value | None]  # scalars with their coefficients; None stands for the number 1


class ValueNumbering(Builder):
    """For scalars that are only compared, and never run: building one twice gives the same value."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Op] = {}

    def append(self, op: Op) -> Op:
        return self._known.setdefault((op.name, *op.operands, repr(op.attrs)), op)


def _addends(value: Value) -> list[tuple[Value, int]] | None:
    """What a scalar of an address is the sum of, each with its factor; None if it is no sum."""
    op = value.op
    if op is None or not is_index_type(value.dtype):
        return None
    if op.name in ("hint", "bounded") or op.name == "bitcast" and op.operands[0].dtype.is_ptr():
        return [(op.operands[0], 1)]
    if op.name == "cast" and is_index_type(op.operands[0].dtype) and op.operands[0].dtype.bits < value.dtype.bits:
        return [(op.operands[0], 1)]
    if op.name not in ("offset", "add", "sub", "mul", "shl"):
        return None
    left, right = op.operands
    if op.name == "offset":
        return [(left, 1), (right, value.dtype.element_ty.itemsize)]
    if op.name in ("add", "sub"):
        return [(left, 1), (right, 1 if op.name == "add" else -1)]
    if op.name == "shl":
        return [(left, 1 << right.constant)] if right.constant in range(value.dtype.bits) else None
    if left.constant is not None:
        left, right = right, left
    return None if right.constant is None else [(left, right.constant)]


def terms_of(address: Value) -> Terms:
    """A scalar as a linear combination of those that are no sums, in bytes if it is a pointer. It looks through
    widening, so it is only for an address, or a part of one."""
    order = inputs_first([address], lambda value: [addend for addend, _ in _addends(value) or ()])
    factors, terms = Counter({address: 1}), Terms()
    for value in reversed(order):
        if value.constant is not None:
            terms[None] += factors[value] * int(value.constant)
        elif (addends := _addends(value)) is None:
            terms[value] = factors[value]
        else:
            for addend, factor in addends:
                # Addresses have 64 bits, and a chain of products would otherwise make a number as long as itself.
                factors[addend] = (factors[addend] + factors[value] * factor + 2**63) % 2**64 - 2**63
    return Terms({term: factor for term, factor in terms.items() if factor})


def modulo(terms: Terms, period: int, facts: IndexAnalysis) -> Terms:
    """Without whatever is a multiple of `period`, which is a power of two."""
    steps = {term: max(1, period // (facts[term].common_divisor if term else 1)) for term in terms}
    return Terms({term: factor % steps[term] for term, factor in terms.items() if factor % steps[term]})


def misalignment(origin: Value, vector: int, aligned: int, facts: IndexAnalysis) -> Terms:
    """By how many elements a row starts past a multiple of `vector`. A pointer's term stands for its address in
    elements, and is left out if that is a multiple of `aligned` bytes."""
    itemsize, terms = origin.dtype.element_ty.itemsize, Terms()
    for term, factor in modulo(terms_of(origin), vector * itemsize, facts).items():
        if term and term.dtype.is_ptr() and facts[term].common_divisor >= aligned:
            continue
        if factor % itemsize and not (term and term.dtype.is_ptr()):  # a recast pointer, moved by parts of an element
            return Terms({origin: 1})
        terms[term] = 1 if term and term.dtype.is_ptr() else factor // itemsize
    is_recast = any(term and term.dtype.is_ptr() and term.dtype != origin.dtype for term in terms)
    return Terms({origin: 1}) if is_recast else terms


def span_if_distinct(strides: Sequence[int], shape: Shape) -> int | None:
    """How many elements a tile stretches over, if each axis steps past all those with shorter strides."""
    span = 1
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape) if size > 1):
        if stride < span:
            return None
        span += stride * (size - 1)
    return span
