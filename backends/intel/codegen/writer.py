"""Lane IR as LLVM for SPIR-V: the context, its table and its hooks.

What is written here is all that LLVM's SPIR-V writer sees, so it keeps to what that takes: integers of 1, 8, 16, 32 and
64 bits, and vectors of 2, 4, 8 or 16 numbers. SPIR-V's pointers are typed and LLVM has to guess their types, so an
address is an i64 until the instruction that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from ....compiler.ir import Op, Options, Value
from ....compiler.ir import types as t
from ....compiler.ir.types import DType, Type
from ....compiler.lane_program import LaneProgram
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import SUBGROUP
from . import atomic_writer, matrix_writer, thread_writer
from .spirv import code_of, overloaded

_OPENCL_FUNCTIONS = {"min": "fmin", "max": "fmax", "rint": "rint", "exp2": "exp2", "log2": "log2", "rsqrt": "rsqrt"}


def converts_natively(source: DType, to: DType, toward_zero: bool) -> bool:
    return t.float16 in (source, to) and not toward_zero


class XeWriter(LaneWriter):
    rules = {**LaneWriter.rules, **thread_writer.RULES, **matrix_writer.RULES}

    global_pointer = "i64"
    shared_alignment = 64

    def __init__(self, code: LaneProgram, options: Options) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team = code.team
        self.fragments = matrix_writer.carried_fragments(code.function)

    def builtin(
        self, returns: str, name: str, *args: Typed, codes: Sequence[str] | None = None, pure: bool = False
    ) -> Typed:
        """`codes` spell the arguments' types, where those are not the signed numbers that they seem."""
        symbol = overloaded(name, [code_of(arg.type) for arg in args] if codes is None else codes)
        return self.external(returns, symbol, *args, pure=pure)

    def external(self, returns: str, symbol: str, *args: Typed, pure: bool = False) -> Typed:
        types = ", ".join(arg.type for arg in args)
        self.declarations.setdefault(symbol, f"declare spir_func {returns} @{symbol}({types}) convergent")
        return self.call(returns, symbol, *args, pure=pure, flags="spir_func ")

    def pointer(self, address: Typed) -> Typed:
        # A fresh one for each access, which gives each its own type.
        return self.effect("ptr addrspace(1)", f"inttoptr {address} to ptr addrspace(1)")

    # Hooks.

    masked_atomic = atomic_writer.masked_atomic
    shared_add = atomic_writer.shared_add

    def header(self, parameters: Sequence[Typed]) -> str:
        listed = ", ".join(map(str, parameters))
        return (
            f"define spir_kernel void @{self.symbol}({listed}) !reqd_work_group_size !0 !intel_reqd_sub_group_size !1"
        )

    def footer(self) -> list[str]:
        return [f"!0 = !{{i32 {self.team.size}, i32 1, i32 1}}", f"!1 = !{{i32 {SUBGROUP}}}"]

    def packed(self, values: Sequence[Value], registers: Sequence[Registers]) -> Registers:
        """An accumulator crosses from block to block in the vectors that DPAS takes. Given its registers one by one,
        Intel's compiler keeps some of them apart, and copies them in and out in every iteration."""
        words: Registers = []
        for value, own in zip(values, registers):
            groups = self.fragments.get(value.type, ())
            words += [self.vector([own[n] for n in group]) for group in groups] or super().packed([value], [own])
        return words

    def unpacked(self, values: Sequence[Value], words: Registers) -> list[Registers]:
        found = []
        for value in values:
            dtype, numel = value.dtype, value.type.numel
            if groups := self.fragments.get(value.type):
                count = len(groups)
                parts = (self.elements(word, self.type(dtype), numel // count) for word in words[:count])
                places = dict(zip(chain(*groups), chain(*parts)))
                found.append([places[n] for n in range(numel)])
            else:
                count = numel * dtype.bits // self.word_type(dtype, numel).bits
                found += super().unpacked([value], words[:count])
            words = words[count:]
        return found

    def constant(self, value: object, scalar: Type, width: int | None = None) -> Typed:
        return super().constant(value, t.uint64 if scalar.is_ptr() else scalar, width)

    def load_vector(self, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
        return super().load_vector(self.pointer(pointer) if pointer.type == "i64" else pointer, dtype, count, volatile)

    def store_vector(self, pointer: Typed, registers: Registers, dtype: Type) -> None:
        super().store_vector(self.pointer(pointer) if pointer.type == "i64" else pointer, registers, dtype)

    def elementwise(self, op: Op, operands: Sequence[Typed], width: int | None = None) -> Typed:
        if op.name == "offset":
            index = self.cast(operands[1], op.operand("offset").dtype, t.int64)
            return self.binary("add", operands[0], self.binary("mul", index, op.result.dtype.element_ty.itemsize))
        return super().elementwise(op, operands, width)

    def float_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name in _OPENCL_FUNCTIONS:
            return self.builtin(operands[0].type, f"__spirv_ocl_{_OPENCL_FUNCTIONS[op.name]}", *operands, pure=True)
        return super().float_operation(op, operands, width)

    def integer_operation(self, op: Op, operands: Sequence[Typed], width: int | None) -> Typed:
        if op.name == "mulhi":  # there is no i128
            codes = [code_of(operands[0].type, unsigned=True)] * 2
            return self.builtin(operands[0].type, "__spirv_ocl_u_mul_hi", *operands, codes=codes, pure=True)
        return super().integer_operation(op, operands, width)
