"""Atomics as SPIR-V instructions. It has none on fewer than 32 bits, so those are loops of compare-and-swap."""

from __future__ import annotations

from ....compiler.ir import Op
from ....compiler.ir import types as t
from ....compiler.llvm.memory import failure_order
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from .spirv import code_of
from .writer import GLOBAL_MEMORY, LOCAL_MEMORY, ORDERS, SCOPES, CommonWriter

_ATOMICS = {"add": "IAdd", "and": "And", "or": "Or", "xor": "Xor", "xchg": "Exchange", "min": "SMin", "max": "SMax"}


class AtomicWriter(CommonWriter):
    def _atomic(self, name: str, pointer: Typed, scope: str, order: str, *values: Typed) -> Typed:
        """A CompareExchange takes the new value, and then the expected one."""
        local, code = pointer.type == self.shared_pointer, code_of(values[0].type)
        orders = [order] + [failure_order(order)] * (len(values) - 1)
        semantics = [ORDERS[order] and ORDERS[order] | LOCAL_MEMORY | GLOBAL_MEMORY for order in orders]
        settings = [self.int32(number) for number in (SCOPES[scope], *semantics)]
        codes = [f"PU3AS{3 if local else 1}{code}", *"i" * len(settings), *[code] * len(values)]
        return self.builtin(values[0].type, f"__spirv_Atomic{name}", pointer, *settings, *values, codes=codes)

    def masked_atomic(self, op: Op, pointer: Typed, mask: Typed, *values: Registers) -> Registers:
        dtype, kind, operands = op.result.dtype, op.attrs.get("kind"), [value for (value,) in reversed(values)]
        name = _ATOMICS[kind] if kind else "CompareExchange"
        name = "FAddEXT" if kind == "add" and dtype.is_floating() else name
        name = name.replace("SM", "UM") if dtype.is_int_unsigned() else name

        def update() -> Registers:
            if dtype.bits < 32:
                return [self._narrow_atomic(op, pointer, *operands)]
            return [self._atomic(name, self.pointer(pointer), op.attrs["scope"], op.attrs["order"], *operands)]

        return self.when(mask, update, [self.constant(0, dtype)])

    def _updated(self, op: Op, old: Typed, value: Typed, expected: Typed | None = None) -> Typed:
        """What an atomic on a type narrower than 32 bits leaves in memory."""
        dtype, kind = op.result.dtype, op.attrs.get("kind")
        if expected:
            return self.select(self.compare("icmp eq", old, expected), value, old)
        if kind in ("min", "max"):
            return self.intrinsic(f"{'s' if dtype.is_int_signed() else 'u'}{kind}", old, value)
        if kind == "xchg" or not dtype.is_floating():
            return value if kind == "xchg" else self.binary(str(kind), old, value)
        if dtype is t.float16:
            wide = (self.convert("fpext", self.convert("bitcast", x, "half"), "float") for x in (old, value))
            return self.convert("bitcast", self.convert("fptrunc", self.binary("fadd", *wide), "half"), "i16")
        wide = (
            self.convert("bitcast", self.binary("shl", self.convert("zext", x, "i32"), 16), "float")
            for x in (old, value)
        )
        bits = self.convert("bitcast", self.binary("fadd", *wide), "i32")
        odd = self.binary("and", self.binary("lshr", bits, 16), 1)
        nearest = self.binary("lshr", self.binary("add", self.binary("add", bits, 0x7FFF), odd), 16)
        is_nan = self.compare("icmp ugt", self.binary("and", bits, 0x7FFFFFFF), self.int32(0x7F800000))
        return self.convert("trunc", self.select(is_nan, self.int32(0x7FFF), nearest), "i16")

    def _narrow_atomic(self, op: Op, address: Typed, *operands: Typed) -> Typed:
        """Swaps the word that holds the element, until no other thread has changed it in between."""
        word, type = self.binary("and", address, -4), operands[0].type
        shift = self.binary("shl", self.binary("and", self.convert("trunc", address, "i32"), 3), 3)

        def element(bits: Typed) -> Typed:
            return self.convert("trunc", self.binary("lshr", bits, shift), type)

        def attempt(carried: Registers) -> Registers:
            guess, old = carried[0], element(carried[0])
            change = self.convert("zext", self.binary("xor", old, self._updated(op, old, *operands)), "i32")
            new = self.binary("xor", guess, self.binary("shl", change, shift))
            seen = self._atomic("CompareExchange", self.pointer(word), op.attrs["scope"], op.attrs["order"], new, guess)
            return [seen, self.compare("icmp ne", seen, guess)]

        return element(self.repeat([self.int32(0), Typed("i1", "true")], lambda carried: carried[1], attempt)[0])

    def shared_add(self, pointer: Typed, value: Typed) -> None:
        self._atomic("IAdd", pointer, "program", "relaxed", value)
