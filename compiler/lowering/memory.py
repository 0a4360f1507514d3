"""Accesses to global memory."""

from __future__ import annotations

from typing import Any

from ..analysis.ownership import OwnershipAnalysis
from ..ir import Function, Op, Value
from ..ir.planned import ASYNC_COPY_ATTRIBUTES
from ..layout.bits import axis_bits, log2, span
from ..layout.hardware import Hardware
from .running_totals import RunningTotals


class GlobalMemory(RunningTotals):
    def __init__(self, function: Function, hardware: Hardware) -> None:
        super().__init__(function, hardware)
        self.ownership = OwnershipAnalysis(function)

    def vectors(self, op: Op, width: int | None = None) -> tuple[list[int], list[int]]:
        """The index at which each of an access's vectors starts, and that of every element, vector by vector."""
        layout, width = self.layout_of(op.operands[0]), width or op.attrs.get("width", 1)
        within = axis_bits(layout.shape, op.attrs["axis"])[: log2(width)] if width > 1 else ()
        across = [bit for bit in layout.registers if bit not in within]
        return span(across), span([*within, *across])

    def access_attributes(self, op: Op) -> dict[str, Any]:
        kept = {
            name: value for name, value in op.attrs.items() if name not in ("axis", "width", *ASYNC_COPY_ATTRIBUTES)
        }
        return {**kept, "footprint": self.ownership.footprint(op)}

    def access(
        self, name: str, op: Op, pointers: Value, masks: Value, *values: Value, width: int | None = None
    ) -> Value | None:
        """Emit an access vector by vector, and return what it gives in the layout's order."""
        layout, (starts, indices) = self.layout_of(op.operands[0]), self.vectors(op, width)
        heads = [self.take(registers, layout.find(starts)) for registers in (pointers, masks)]
        ordered = [self.take(registers, layout.find(indices)) for registers in values]
        results = self.emit(name, *heads, *ordered, **self.access_attributes(op)).results
        return self.in_index_order(results[0], indices) if results else None

    def loaded(self, op: Op, pointers: Value, masks: Value, other: Value) -> Value:
        values = self.access("global.load", op, pointers, masks, other)
        assert values
        return values

    def lower_load(self, op: Op, pointers: Value, masks: Value, other: Value) -> Value:
        values = self.loaded(op, pointers, masks, other)
        if op.attrs.get("volatile"):
            # Copies could otherwise read at different times, and then branch different ways.
            values = self.from_originals(values, self.layout_of(op.result))
        return self.shaped_like(values, op.result)

    def _once(self, op: Op, masks: Value) -> Value:
        return self.and_(masks, self.is_original(self.layout_of(op.operands[0])))

    def lower_store(self, op: Op, pointers: Value, masks: Value, values: Value) -> None:
        self.access("global.store", op, pointers, self._once(op, masks), values)

    def atomic_width(self, op: Op) -> int:
        """How many elements one atomic instruction can update."""
        return 1

    def lower_atomic(self, op: Op, pointers: Value, masks: Value, *values: Value) -> Value:
        width = min(op.attrs.get("width", 1), self.atomic_width(op))
        old = self.access("global.atomic", op, pointers, self._once(op, masks), *values, width=width)
        assert old
        if self.users[op.result]:
            old = self.from_originals(old, self.layout_of(op.result))
        return self.shaped_like(old, op.result)

    lower_atomic_cas = lower_atomic
