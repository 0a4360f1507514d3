"""Atomics as SPIR-V instructions. It has none on fewer than 32 bits, so those are loops of compare-and-swap.

Such a loop assumes that the whole aligned word around an element may be read, and written back unchanged.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.llvm.memory import failure_order
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from .spirv import code_of
from .thread_writer import GLOBAL_MEMORY, LOCAL_MEMORY, ORDERS, SCOPES

if TYPE_CHECKING:
    from .writer import XeWriter

_ATOMICS = {"add": "IAdd", "and": "And", "or": "Or", "xor": "Xor", "xchg": "Exchange", "min": "SMin", "max": "SMax"}


def _atomic(w: XeWriter, name: str, pointer: Typed, scope: str, order: str, *values: Typed) -> Typed:
    """A CompareExchange takes the new value, and then the expected one."""
    local, code = pointer.type == w.shared_pointer, code_of(values[0].type)
    orders = [order] + [failure_order(order)] * (len(values) - 1)
    semantics = [ORDERS[order] and ORDERS[order] | LOCAL_MEMORY | GLOBAL_MEMORY for order in orders]
    settings = [w.int32(number) for number in (SCOPES[scope], *semantics)]
    codes = [f"PU3AS{3 if local else 1}{code}", *"i" * len(settings), *[code] * len(values)]
    return w.builtin(values[0].type, f"__spirv_Atomic{name}", pointer, *settings, *values, codes=codes)


def masked_atomic(w: XeWriter, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
    dtype, kind, operands = op.result.dtype, op.attrs.get("kind"), [value for (value,) in reversed(values)]
    if kind in ("load", "store"):  # a load's operand is 0
        kind = {"load": "or", "store": "xchg"}[kind]
    name = _ATOMICS[kind] if kind else "CompareExchange"
    name = "FAddEXT" if kind == "add" and dtype.is_floating() else name
    name = name.replace("SM", "UM") if dtype.is_int_unsigned() else name

    def update() -> Registers:
        if dtype.bits < 32:
            return [_narrow_atomic(w, op, pointer, *operands)]
        return [_atomic(w, name, w.pointer(pointer), op.attrs["scope"], op.attrs["order"], *operands)]

    return w.when(mask, update, [w.constant(0, dtype)])


def _updated(w: XeWriter, op: Op, old: Typed, value: Typed, expected: Typed | None = None) -> Typed:
    """What an atomic on a type narrower than 32 bits leaves in memory."""
    dtype, kind = op.result.dtype, op.attrs.get("kind")
    if kind in ("load", "store"):
        return old if kind == "load" else value
    if expected:
        return w.select(w.compare("icmp eq", old, expected), value, old)
    if kind in ("min", "max"):
        return w.intrinsic(f"{'s' if dtype.is_int_signed() else 'u'}{kind}", old, value)
    if kind == "xchg" or not dtype.is_floating():
        return value if kind == "xchg" else w.binary(str(kind), old, value)
    if dtype is t.float16:
        wide = (w.convert("fpext", w.convert("bitcast", x, "half"), "float") for x in (old, value))
        return w.convert("bitcast", w.convert("fptrunc", w.binary("fadd", *wide), "half"), "i16")
    wide = (w.convert("bitcast", w.binary("shl", w.convert("zext", x, "i32"), 16), "float") for x in (old, value))
    bits = w.convert("bitcast", w.binary("fadd", *wide), "i32")
    odd = w.binary("and", w.binary("lshr", bits, 16), 1)
    nearest = w.binary("lshr", w.binary("add", w.binary("add", bits, 0x7FFF), odd), 16)
    is_nan = w.compare("icmp ugt", w.binary("and", bits, 0x7FFFFFFF), w.int32(0x7F800000))
    return w.convert("trunc", w.select(is_nan, w.int32(0x7FFF), nearest), "i16")


def _narrow_atomic(w: XeWriter, op: Op, address: Typed, *operands: Typed) -> Typed:
    """Swaps the word that holds the element, until no other thread has changed it in between."""
    word, type = w.binary("and", address, -4), operands[0].type
    shift = w.binary("shl", w.binary("and", w.convert("trunc", address, "i32"), 3), 3)

    def element(bits: Typed) -> Typed:
        return w.convert("trunc", w.binary("lshr", bits, shift), type)

    def attempt(carried: Registers) -> Registers:
        guess, old = carried[0], element(carried[0])
        change = w.convert("zext", w.binary("xor", old, _updated(w, op, old, *operands)), "i32")
        new = w.binary("xor", guess, w.binary("shl", change, shift))
        seen = _atomic(w, "CompareExchange", w.pointer(word), op.attrs["scope"], op.attrs["order"], new, guess)
        return [seen, w.compare("icmp ne", seen, guess)]

    return element(w.repeat([w.int32(0), Typed("i1", "true")], lambda carried: carried[1], attempt)[0])


def shared_add(w: XeWriter, pointer: Typed, value: Typed) -> None:
    _atomic(w, "IAdd", pointer, "program", "relaxed", value)
