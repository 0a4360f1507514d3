"""A thread's registers as LLVM scalars, and how they are packed into vectors and words."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Options, Value
from ..ir.types import Type, int32, integer
from .arithmetic import ArithmeticWriter
from .writer import Typed, vector_of

Registers = list[Typed]


def chunks(registers: Registers, count: int) -> list[Registers]:
    """`count` equal shares."""
    size = len(registers) // count
    return [registers[start : start + size] for start in range(0, len(registers), size)]


def pairs_of(registers: Registers) -> list[Registers]:
    """For instructions that take two at a time. A register on its own is paired with itself."""
    return [registers * 2] if len(registers) == 1 else chunks(registers, len(registers) // 2)


class RegisterWriter(ArithmeticWriter):
    global_pointer = "ptr addrspace(1)"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.variables: list[str] = []

    def int32(self, value: int) -> Typed:
        return self.constant(value, int32)

    def variable(self, type: str) -> Typed:
        name = self.fresh()
        self.variables.append(f"  {name} = alloca {type}")
        return Typed("ptr", name)

    def vector(self, registers: Sequence[Typed]) -> Typed:
        if len(registers) == 1:
            return registers[0]
        result = Typed(vector_of(registers[0].type, len(registers)), "poison")
        for n, register in enumerate(registers):
            result = self.pure(result.type, f"insertelement {result}, {register}, i32 {n}")
        return result

    def elements(self, vector: Typed, element: str, count: int) -> Registers:
        """The registers of type `element` that a value's bits make up."""
        if count == 1:
            return [self.convert("bitcast", vector, element)]
        vector = self.convert("bitcast", vector, vector_of(element, count))
        return [self.pure(element, f"extractelement {vector}, i32 {n}") for n in range(count)]

    def fields(self, aggregate: Typed, types: Sequence[str]) -> Registers:
        if len(types) == 1:
            return [aggregate]
        return [self.effect(type, f"extractvalue {aggregate}, {n}") for n, type in enumerate(types)]

    @staticmethod
    def aggregate(types: Sequence[str]) -> str:
        return "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"

    def repacked(self, registers: Registers, source: Type, to: Type) -> Registers:
        if source.is_ptr():
            registers = [self.convert("ptrtoint", register, "i64") for register in registers]
        element = "i64" if to.is_ptr() else self.type(to)
        if source.bits >= to.bits:
            parts = [
                part for register in registers for part in self.elements(register, element, source.bits // to.bits)
            ]
        else:
            groups = chunks(registers, len(registers) * source.bits // to.bits)
            parts = [self.convert("bitcast", self.vector(group), element) for group in groups]
        return [self.convert("inttoptr", part, self.global_pointer) for part in parts] if to.is_ptr() else parts

    def word_type(self, dtype: Type, count: int) -> Type:
        """The type in which `count` registers travel together: whole 32-bit words where they fill them."""
        return dtype if dtype.bits >= 32 or dtype.bits == 1 else integer(min(32, dtype.bits * count))

    # Narrow registers cross from block to block packed, or each would take a whole register.
    def packed(self, values: Sequence[Value], registers: Sequence[Registers]) -> Registers:
        pairs = ((v.dtype, self.word_type(v.dtype, v.type.numel), own) for v, own in zip(values, registers))
        return [word for dtype, to, own in pairs for word in (own if dtype == to else self.repacked(own, dtype, to))]

    def unpacked(self, values: Sequence[Value], words: Registers) -> list[Registers]:
        supply, found = iter(words), []
        for value in values:
            word = self.word_type(value.dtype, value.type.numel)
            own = [next(supply) for _ in range(value.type.numel * value.dtype.bits // word.bits)]
            found.append(own if word == value.dtype else self.repacked(own, word, value.dtype))
        return found
