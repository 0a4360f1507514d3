"""Gives wide accesses to kernels whose rows start anywhere, or end anywhere, as with 12345 columns.

Where a kernel only computes element by element and reduces, it cannot tell where in a tile an element sits. So all its
tiles are rotated by the misalignment of one row: place p holds element (p - shift) mod size, and every vector but the
one that wraps around starts at an aligned address.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..analysis.affine import AffineReader
from ..analysis.axes import AxisAnalysis
from ..analysis.sources import sources, terms_of
from ..ir import Block, Builder, Effect, Function, Op, Rewriter, Value
from ..ir.effects import ACCESSES, CONTROL_FLOW
from ..ir.types import int32, int64
from ..layout.accesses import describe_access
from ..layout.registers import Team
from ..layout.shared import WIDEST_ACCESS

_FEWEST_PER_THREAD = 4  # elements; with fewer there is no vector to gain
_ORDERLESS = (*ACCESSES, *CONTROL_FLOW, "constant", "arange", "broadcast", "reduce", "hint", "assert")


def _row(b: Builder, op: Op, axes: AxisAnalysis) -> tuple[Value, Value] | None:
    """The origin of a contiguous load or store, and how many elements it has."""
    if op.name not in ("load", "store") or len(op.operands[0].shape) != 1 or op.attrs.get("volatile"):
        return None
    reader = AffineReader(b, lambda value: axes[value].non_negative)
    if op.name == "load" and axes[op.operands[2]].axes[0].constancy < op.operands[2].shape[0]:
        return None
    form, box = reader.form(op.operands[0]), reader.box(op.operands[1])
    if not form or not box or form.conditions or box.conditions or form.strides[0].constant != 1:
        return None
    return (form.origin, b.select(box.alive, box.counts[0], 0)) if op.operands[2].dtype.bits <= 32 else None


def _loose_terms(address: Value, axes: AxisAnalysis) -> Counter[Value]:
    """The terms of an address that may not be multiples of a vector."""

    def addends(value: Value) -> list[Value] | None:
        if axes[value].common_divisor >= WIDEST_ACCESS:
            return []
        op = value.made_by("offset", "add") or (value.made_by("cast") if value.dtype is int64 else None)
        return None if op is None or op.name == "cast" and not op.operands[0].dtype.is_int_signed() else op.operands

    return terms_of(address, addends)


def _is_pure(op: Op) -> bool:
    return op.effect is Effect.NONE and not op.regions and len(op.results) == 1


def _same_terms(first: Counter[Value], second: Counter[Value]) -> bool:
    """By what they compute: each address was read on its own, so equal terms may be different values."""
    known: dict[object, Value] = {}
    twin: dict[Value, Value] = {}
    for op in sources([*first, *second], _is_pure):
        key = (op.name, repr(op.attrs), *(twin.get(value, value) for value in op.operands))
        twin[op.result] = known.setdefault(key, op.result)
    balance = Counter[Value]()
    for terms, sign in ((first, 1), (second, -1)):
        for term, count in terms.items():
            balance[twin.get(term, term)] += sign * count
    return not any(balance.values())


class _Rotator(Rewriter):
    def __init__(self, function: Function, axes: AxisAnalysis, rows: dict[Op, Counter[Value]]) -> None:
        super().__init__(function)
        self.axes, self.rows = axes, rows
        self.free: set[Value] = set()  # index arithmetic, which is rebuilt where it is used
        self.first: Op | None = None  # before which the shift is computed
        self.terms = Counter[Value]()
        self.shift: Value | None = None

    def rotate_by(self, terms: Counter[Value], vector: int) -> bool:
        """Whether the tiles may be rotated by the sum of these terms, which must be known before any tile is used."""
        tiled = [op for op in self.function.body.walk() if any(v.shape for v in (*op.operands, *op.results))]
        if len({value.shape for op in tiled for value in (*op.operands, *op.results)} - {()}) > 1:
            return False
        free: set[Value] = set()
        for op in tiled:
            if not (op.definition.elementwise or op.name in _ORDERLESS):
                return False
            if op.effect is Effect.NONE and not op.regions and free.issuperset(v for v in op.operands if v.shape):
                free.add(op.result)
        fixed = {op for op in tiled if not free.intersection(op.results)}
        block, visible = self.function.body, set(self.function.body.args)
        while True:
            holders = [op for op in block.ops if fixed.intersection(op.walk())]
            visible.update(value for op in block.ops[: block.ops.index(holders[0])] for value in op.results)
            inner = [region for region in holders[0].regions if fixed.intersection(region.walk())]
            if len(holders) > 1 or holders[0] in fixed or len(inner) > 1:
                break
            block = inner[0]
            visible.update(block.args)
        ahead = sources(terms, lambda op: _is_pure(op) and op.result not in visible)
        visible.update(op.result for op in ahead)
        if visible.issuperset([*terms, *(value for op in ahead for value in op.operands)]):
            self.free, self.first, self.terms, self.vector = free, holders[0], terms, vector
        return self.first is not None

    def __getitem__(self, value: Value) -> Value:
        """Builds free tiles here, and pure scalars too if this is ahead of their place."""
        built: dict[Value, Value] = {}
        for op in sources(
            [value], lambda op: _is_pure(op) and (op.result in self.free or op.result not in self.mapping)
        ):
            operands = [built.get(operand) or self.mapping[operand] for operand in op.operands]
            if op.name == "arange" and self.shift:
                built[op.result] = self.op("row.indices", self.shift, **op.attrs)
            elif op.name == "hint" and op.result.shape:
                built[op.result] = operands[0]
            else:
                built[op.result] = self.op(op.name, *operands, **op.attrs)
        return built.get(value) or self.mapping[value]

    def visit(self, op: Op) -> Sequence[Value]:
        if op is self.first:
            total = self.constant(0)
            for term, count in self.terms.items():
                own = self[term]
                if own.dtype.is_ptr():
                    own = self.quot(self.bitcast(own, int64), own.dtype.element_ty.itemsize)
                total = self.add(total, self.mul(self.cast(own, int32), count % self.vector))
            self.shift = self.and_(total, self.vector - 1)
        if self.free.intersection(op.results):
            return op.results
        if op.name == "hint" and op.result.shape and self.shift:
            return self.mapped(op.operands)
        if op not in self.rows:
            return self.copy(op)
        row = _row(Builder(), op, self.axes)
        assert row
        aligned = _same_terms(self.rows[op], self.terms)
        where = [*self.mapped(row), self.shift or self.constant(0)]
        return self.emit(f"row.{op.name}", self[op.operands[2]], *where, aligned=aligned, **op.attrs).results


def widen_ragged_rows(function: Function, team: Team) -> Function:
    """Returns its argument where there is nothing to do. It is not for dots, whose passes know only plain accesses."""
    axes, rows, narrow = AxisAnalysis(function), {}, []
    for op in function.body.walk():
        if (row := _row(Builder(Block()), op, axes)) and op.operands[0].type.numel >= _FEWEST_PER_THREAD * team.size:
            rows[op] = _loose_terms(row[0], axes)
            access = describe_access(op, axes)
            narrow += [op] if access.widest * access.itemsize < WIDEST_ACCESS else []
    if not narrow or not function.allows("row-alignment") or not function.allows("vectorisation"):
        return function
    # A misaligned store costs more than a misaligned load, so a store sets the shift if there is one.
    anchor = next((op for op in rows if op.name == "store"), narrow[0])
    rotator = _Rotator(function, axes, rows)
    vector = WIDEST_ACCESS // min(op.operands[2].dtype.itemsize for op in rows)
    if not (rows[anchor] and rotator.rotate_by(rows[anchor], vector)):
        rotator.rows = {op: rows[op] for op in narrow if not rows[op] or op.name == "load" and not rows[anchor]}
    return rotator.run() if rotator.rows else function
