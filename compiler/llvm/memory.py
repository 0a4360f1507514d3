"""Accesses to global and shared memory in LLVM's plain form. A back end overrides those that suit it badly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir import Op, Options
from ..ir.types import Type
from .branches import BranchWriter
from .registers import Registers, chunks
from .writer import Typed

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def failure_order(order: str) -> str:
    """That of a compare-and-swap which finds another value, and so only reads."""
    return "acquire" if order in ("acquire", "acq_rel") else "relaxed"


class MemoryWriter(BranchWriter):
    shared_pointer = "ptr addrspace(3)"
    shared_alignment = 1024  # at least `Hardware.tile_alignment`
    launch_sizes_shared = False  # whether shared memory's size comes from the launch, and not from the binary
    sync_scopes: dict[str, str] = {}  # LLVM's names for "program", "device" and "system", where it has one

    def __init__(self, options: Options, shared_bytes: int) -> None:
        super().__init__(options)
        self.shared_bytes = shared_bytes

    def declare_shared(self) -> str:
        if self.launch_sizes_shared:
            return f"@shared = external addrspace(3) global [0 x i8], align {self.shared_alignment}"
        return f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align {self.shared_alignment}"

    def load_vector(self, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
        word = self.word_type(dtype, count)
        words = count * dtype.bits // word.bits
        type = self.type(word, words if words > 1 else None)
        loaded = self.effect(type, f"load {'volatile ' * volatile}{type}, {pointer}, align {count * dtype.itemsize}")
        return self.repacked(self.elements(loaded, self.type(word), words), word, dtype)

    def store_vector(self, pointer: Typed, registers: Registers, dtype: Type) -> None:
        words = self.repacked(registers, dtype, self.word_type(dtype, len(registers)))
        self.line(f"store {self.vector(words)}, {pointer}, align {len(registers) * dtype.itemsize}")

    def masked_load(self, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
        dtype, count = op.result.dtype, len(other)
        word = self.word_type(dtype, count)

        def load() -> Registers:
            return self.repacked(self.load_vector(pointer, dtype, count, op.attrs.get("volatile", False)), dtype, word)

        return self.repacked(self.when(mask, load, self.repacked(other, dtype, word)), word, dtype)

    def masked_store(self, op: Op, pointer: Typed, mask: Typed, values: Registers) -> None:
        self.when(mask, lambda: self.store_vector(pointer, values, op.operands[2].dtype))

    def atomic_notes(self, op: Op) -> str:
        """Metadata for an `atomicrmw`, each item after a comma."""
        return ""

    def _ordering(self, scope: str, order: str) -> str:
        named = f'syncscope("{self.sync_scopes[scope]}") ' if scope in self.sync_scopes else ""
        return named + _ORDERINGS[order]

    def masked_atomic(self, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
        dtype, kind, order = op.result.dtype, op.attrs.get("kind", "cas"), op.attrs["order"]
        (value,), ordering = values[-1], self._ordering(op.attrs["scope"], order)

        def compare_and_swap() -> Registers:
            swap = f"cmpxchg {pointer}, {values[0][0]}, {value} {ordering} {_ORDERINGS[failure_order(order)]}"
            types = [value.type, "i1"]
            return self.fields(self.effect(self.aggregate(types), swap), types)[:1]

        def update() -> Registers:
            name = "fadd" if dtype.is_floating() else "u" * (kind in ("min", "max") and dtype.is_int_unsigned()) + kind
            operand = self.convert("bitcast", value, {"fp16": "half", "bf16": "bfloat"}.get(dtype.name, value.type))
            old = self.effect(operand.type, f"atomicrmw {name} {pointer}, {operand} {ordering}{self.atomic_notes(op)}")
            return [self.convert("bitcast", old, value.type)]

        return self.when(mask, compare_and_swap if kind == "cas" else update, [self.constant(0, dtype)])

    def _per_vector(
        self, access: Callable[..., Any], op: Op, pointers: Registers, masks: Registers, *values: Registers
    ) -> Registers:
        shares = zip(pointers, masks, *(chunks(registers, len(pointers)) for registers in values))
        return [register for share in shares for register in access(op, *share) or ()]

    def write_global_load(self, op: Op, *operands: Registers) -> Registers:
        return self._per_vector(self.masked_load, op, *operands)

    def write_global_store(self, op: Op, *operands: Registers) -> None:
        self._per_vector(self.masked_store, op, *operands)

    def write_global_atomic(self, op: Op, *operands: Registers) -> Registers:
        return self._per_vector(self.masked_atomic, op, *operands)

    def shared_pointers(self, op: Op, addresses: Registers) -> Registers:
        self.declarations.setdefault("shared", self.declare_shared())
        type, pointers = self.shared_pointer, []
        for address, offset in zip(addresses, op.attrs.get("offsets") or [0] * len(addresses)):
            pointer = self.pure(type, f"getelementptr inbounds i8, {type} @shared, {address}")
            pointers.append(
                self.pure(type, f"getelementptr inbounds i8, {pointer}, i32 {offset}") if offset else pointer
            )
        return pointers

    def write_shared_base(self, op: Op) -> Registers:
        return [self.int32(op.attrs["buffer"].offset)]

    def write_shared_load(self, op: Op, addresses: Registers) -> Registers:
        count, pointers = op.result.type.numel // len(addresses), self.shared_pointers(op, addresses)
        return [register for pointer in pointers for register in self.load_vector(pointer, op.result.dtype, count)]

    def write_shared_store(self, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
        def store() -> None:
            for pointer, share in zip(self.shared_pointers(op, addresses), chunks(values, len(addresses))):
                self.store_vector(pointer, share, op.operands[1].dtype)

        self.when(mask[0], store)

    def shared_add(self, pointer: Typed, value: Typed) -> None:
        self.line(f"atomicrmw add {pointer}, {value} {self._ordering('program', 'relaxed')}")

    def write_shared_add(self, op: Op, addresses: Registers, values: Registers, masks: Registers) -> None:
        for pointer, value, mask in zip(self.shared_pointers(op, addresses), values, masks):
            self.only_when(mask, self.shared_add, pointer, value)
