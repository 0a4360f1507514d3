"""Gives wide accesses to kernels whose rows start anywhere, or end anywhere, as with 12345 columns.

Where a kernel only computes element by element and reduces, it cannot tell where in a tile an element sits. So all its
tiles are rotated by the misalignment of one row: place p holds element (p - shift) mod size, and every vector but the
one that wraps around starts at an aligned address.

    kernel clear(%row: pointer<fp32> {divisor=4}) {stage='prepared'}:
      %index = arange size=256
      %start = broadcast %row, shape=(256,)
      %pointers = offset %start, %index
      %limit: int32[256] = constant value=250
      %live = lt %index, %limit
      %zeros: fp32[256] = constant value=0.0
      store %pointers, %live, %zeros

becomes, once simplified,

    kernel clear(%row: pointer<fp32> {divisor=4}) {stage='prepared'}:
      %bytes = bitcast %row, to=int64
      %itemsize: int64 = constant value=4
      %elements = quot %bytes, %itemsize
      %low = cast %elements, to=int32
      %three: int32 = constant value=3
      %shift = and %low, %three
      %zeros: fp32[256] = constant value=0.0
      %count: int32 = constant value=250
      row.store %zeros, %row, %count, %shift, aligned=True
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.index import AffineReader, IndexAnalysis
from ..analysis.index.addresses import Terms, ValueNumbering, misalignment
from ..analysis.sources import sources
from ..ir import Effect, Function, Op, Rewriter, Value, compiler_pass
from ..ir.effects import ACCESSES, CONTROL_FLOW
from ..ir.types import int32, int64
from ..layout.accesses import describe_access
from ..layout.registers import Team
from ..layout.shared import WIDEST_ACCESS
from .loads.unit_axes import drop_unit_axes
from .simplify import simplify

_FEWEST_PER_THREAD = 4  # elements; with fewer there is no vector to gain
_MOST_ROWS = 24  # each takes hundreds of instructions for its ends, and a quarter of a second to compile
_ORDERLESS = (*ACCESSES, *CONTROL_FLOW, "constant", "arange", "broadcast", "reduce", "anywhere", "hint", "assert")


class _Row(NamedTuple):
    """A contiguous load or store."""

    origin: Value
    length: Value  # the number of its live elements
    holds: Value  # false only if the mask's indices wrap


def _row(reader: AffineReader, op: Op) -> _Row | None:
    if op.name not in ("load", "store") or len(op.pointer.shape) != 1 or op.attrs.get("volatile"):
        return None
    pointer, mask, values = op.operands
    if values.dtype.bits > 32 or op.name == "load" and reader.facts[values].axes[0].constancy < values.shape[0]:
        return None
    form, box = reader.form(pointer), reader.box(mask)
    if not form or not box or form.strides[0].constant != 1:
        return None
    conditions = [*form.conditions, *box.conditions]
    if not reader.are_likely(conditions):
        return None
    return _Row(form.origin, reader.b.select(box.alive, box.counts[0], 0), reader.all_of(conditions))


def _is_pure(op: Op) -> bool:
    return op.effect is Effect.NONE and not op.regions and len(op.results) == 1


class _Realigner(Rewriter):
    def __init__(self, function: Function, rows: dict[Op, _Row], shifts: dict[Op, Terms]) -> None:
        super().__init__(function)
        self.rows, self.shifts = rows, shifts
        self.free: set[Value] = set()  # index arithmetic, which is rebuilt where it is used
        self.first: Op | None = None  # before which the shift is computed
        self.terms = Terms()
        self.shift: Value | None = None

    def rotate_by(self, terms: Terms, vector: int) -> bool:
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
        scalars = [term for term in terms if term]
        ahead = sources(scalars, lambda op: _is_pure(op) and op.result not in visible)
        visible.update(op.result for op in ahead)
        if visible.issuperset([*scalars, *(value for op in ahead for value in op.operands)]):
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
                own = self[term] if term else self.constant(1)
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
        row, aligned = self.rows[op], self.shifts[op] == self.terms

        def as_a_row() -> Sequence[Value]:
            operands = *self.mapped([op.operands[2], row.origin, row.length]), self.shift or self.constant(0)
            return self.emit(f"row.{op.name}", *operands, aligned=aligned, **op.attrs).results

        def as_written() -> Sequence[Value]:
            return self.emit(op.name, *self.mapped(op.operands), **op.attrs, rare=True).results

        return self.branch(self[row.holds], as_a_row, as_written)


@compiler_pass
def widen_ragged_rows(function: Function, team: Team) -> Function:
    """Returns its argument where there is nothing to do. It is not for dots, whose passes know only plain accesses."""
    if not function.allows("row-alignment") or not function.allows("vectorisation"):
        return function
    if (flat := drop_unit_axes(function)) is not function:
        widened = widen_ragged_rows(flat := simplify(flat), team)
        return function if widened is flat else widened
    facts = IndexAnalysis(function, lazily=True)
    reader, rows, narrow = AffineReader(ValueNumbering(), facts), dict[Op, _Row](), list[Op]()
    for op in function.body.walk():
        if (row := _row(reader, op)) and op.pointer.type.numel >= _FEWEST_PER_THREAD * team.size:
            rows[op], access = row, describe_access(op, facts)
            narrow += [op] if access.widest * access.itemsize < WIDEST_ACCESS else []
    if len(narrow) > _MOST_ROWS:
        text = f"rows are not aligned for wide accesses, since the kernel has more than {_MOST_ROWS} that would need it"
        function.remark("access", text, narrow[_MOST_ROWS].location)
    if not 0 < len(narrow) <= _MOST_ROWS:
        return function
    vector = WIDEST_ACCESS // min(op.pointer.dtype.element_ty.itemsize for op in rows)
    shifts = {op: misalignment(row.origin, vector, WIDEST_ACCESS, facts) for op, row in rows.items()}
    # A misaligned store costs more than a misaligned load, so a store sets the shift if there is one.
    anchor = next((op for op in rows if op.name == "store"), narrow[0])
    realigner = _Realigner(function, rows, shifts)
    if not (shifts[anchor] and realigner.rotate_by(shifts[anchor], vector)):
        realigner.rows = {op: rows[op] for op in narrow if not shifts[op] or op.name == "load" and not shifts[anchor]}
    return realigner.run() if realigner.rows else function
