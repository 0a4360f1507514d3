"""Accesses to global and shared memory in LLVM's plain form.

The functions that share a name with one of `LaneWriter`'s hooks are what that hook usually does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..ir import Op
from ..ir.rules import Rules
from ..ir.types import Type
from .registers import Registers, chunks
from .writer import Typed, vector_of

if TYPE_CHECKING:
    from .lanes import LaneWriter

RULES = Rules()

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def failure_order(order: str) -> str:
    """That of a compare-and-swap which finds another value, and so only reads."""
    return "acquire" if order in ("acquire", "acq_rel") else "relaxed"


def load_vector(w: LaneWriter, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
    word = w.word_type(dtype, count)
    words = count * dtype.bits // word.bits
    type = w.type(word, words if words > 1 else None)
    loaded = w.effect(type, f"load {'volatile ' * volatile}{type}, {pointer}, align {count * dtype.itemsize}")
    return w.repacked(w.elements(loaded, w.type(word), words), word, dtype)


def store_vector(w: LaneWriter, pointer: Typed, registers: Registers, dtype: Type) -> None:
    words = w.repacked(registers, dtype, w.word_type(dtype, len(registers)))
    w.line(f"store {w.vector(words)}, {pointer}, align {len(registers) * dtype.itemsize}")


def masked_load(w: LaneWriter, op: Op, pointer: Typed, mask: Typed, other: Registers) -> Registers:
    dtype, count = op.result.dtype, len(other)
    word = w.word_type(dtype, count)

    def load() -> Registers:
        return w.repacked(w.load_vector(pointer, dtype, count, op.attrs.get("volatile", False)), dtype, word)

    return w.repacked(w.when(mask, load, w.repacked(other, dtype, word)), word, dtype)


def masked_store(w: LaneWriter, op: Op, pointer: Typed, mask: Typed, values: Registers) -> None:
    w.when(mask, lambda: w.store_vector(pointer, values, op.value.dtype))


def _ordering(w: LaneWriter, scope: str, order: str) -> str:
    named = f'syncscope("{w.sync_scopes[scope]}") ' if scope in w.sync_scopes else ""
    return named + _ORDERINGS[order]


def masked_atomic(w: LaneWriter, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
    """Only an addition of floats can have several elements: see `Lowering.atomic_width`."""
    dtype, kind, order = op.result.dtype, op.attrs.get("kind", "cas"), op.attrs["order"]
    value, count, ordering = w.vector(values[-1]), len(values[-1]), _ordering(w, op.attrs["scope"], order)

    def compare_and_swap() -> Registers:
        swap = f"cmpxchg {pointer}, {values[0][0]}, {value} {ordering} {_ORDERINGS[failure_order(order)]}"
        types = [value.type, "i1"]
        return w.fields(w.effect(w.aggregate(types), swap), types)[:1]

    def update() -> Registers:
        name = "fadd" if dtype.is_floating() else "u" * (kind in ("min", "max") and dtype.is_int_unsigned()) + kind
        element = {"fp16": "half", "bf16": "bfloat"}.get(dtype.name, w.type(dtype))
        operand = w.convert("bitcast", value, vector_of(element, count if count > 1 else None))
        old = w.effect(operand.type, f"atomicrmw {name} {pointer}, {operand} {ordering}{w.atomic_notes(op)}")
        return w.elements(old, w.type(dtype), count)

    def load() -> Registers:
        return [w.effect(value.type, f"load atomic {value.type}, {pointer} {ordering}, align {dtype.itemsize}")]

    def store() -> Registers:
        w.line(f"store atomic {value}, {pointer} {ordering}, align {dtype.itemsize}")
        return [value]

    access = {"cas": compare_and_swap, "load": load, "store": store}.get(kind, update)
    return w.when(mask, access, [w.constant(0, dtype)] * count)


def _per_vector(
    w: LaneWriter, access: Callable[..., Any], op: Op, pointers: Registers, masks: Registers, *values: Registers
) -> Registers:
    shares = zip(pointers, masks, *(chunks(registers, len(pointers)) for registers in values))
    return [register for share in shares for register in access(op, *share) or ()]


@RULES.on("global.load")
def write_global_load(w: LaneWriter, op: Op, *operands: Registers) -> Registers:
    return _per_vector(w, w.masked_load, op, *operands)


@RULES.on("global.store")
def write_global_store(w: LaneWriter, op: Op, *operands: Registers) -> None:
    _per_vector(w, w.masked_store, op, *operands)


@RULES.on("global.atomic")
def write_global_atomic(w: LaneWriter, op: Op, *operands: Registers) -> Registers:
    return _per_vector(w, w.masked_atomic, op, *operands)


@RULES.on("shared.base")
def write_shared_base(w: LaneWriter, op: Op) -> Registers:
    return [w.int32(op.attrs["buffer"].offset)]


@RULES.on("shared.load")
def write_shared_load(w: LaneWriter, op: Op, addresses: Registers) -> Registers:
    count, pointers = op.result.type.numel // len(addresses), w.shared_pointers(op, addresses)
    return [register for pointer in pointers for register in w.load_vector(pointer, op.result.dtype, count)]


@RULES.on("shared.store")
def write_shared_store(w: LaneWriter, op: Op, addresses: Registers, values: Registers, mask: Registers) -> None:
    def store() -> None:
        for pointer, share in zip(w.shared_pointers(op, addresses), chunks(values, len(addresses))):
            w.store_vector(pointer, share, op.value.dtype)

    w.when(mask[0], store)


def shared_add(w: LaneWriter, pointer: Typed, value: Typed) -> None:
    w.line(f"atomicrmw add {pointer}, {value} {_ordering(w, 'program', 'relaxed')}")


@RULES.on("shared.add")
def write_shared_add(w: LaneWriter, op: Op, addresses: Registers, values: Registers, masks: Registers) -> None:
    for pointer, value, mask in zip(w.shared_pointers(op, addresses), values, masks):
        w.only_when(mask, w.shared_add, pointer, value)
