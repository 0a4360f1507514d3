"""Lane IR as LLVM for SPIR-V: the common operations.

What is written here is all that LLVM's SPIR-V writer sees, so it keeps to what that takes: integers of 1, 8, 16, 32 and
64 bits, and vectors of 2, 4, 8 or 16 numbers. SPIR-V's pointers are typed and LLVM has to guess their types, so an
address is an i64 until the instruction that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.evaluate.simulator import LaneProgram
from ....compiler.ir import CompilationError, Op, Options
from ....compiler.ir import types as t
from ....compiler.ir.types import DType, Type
from ....compiler.llvm.lanes import LaneWriter
from ....compiler.llvm.printing import assertion_call, printf_call
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import SUBGROUP
from .spirv import code_of, overloaded

# From the SPIR-V specification: "Scope <id>" and "Memory Semantics <id>".
SCOPES = {"system": 0, "device": 1, "program": 2, "subgroup": 3}
ORDERS = {"relaxed": 0, "acquire": 0x2, "release": 0x4, "acq_rel": 0x8}
LOCAL_MEMORY, GLOBAL_MEMORY = 0x100, 0x200
_OPENCL_FUNCTIONS = {"min": "fmin", "max": "fmax", "rint": "rint", "exp2": "exp2", "log2": "log2", "rsqrt": "rsqrt"}
_CONSTANT_MEMORY, _GENERIC = 2, "ptr addrspace(4)"


def converts_natively(source: DType, to: DType, toward_zero: bool) -> bool:
    return t.float16 in (source, to) and not toward_zero


class CommonWriter(LaneWriter):
    global_pointer = "i64"
    shared_alignment = 64

    def __init__(self, code: LaneProgram, options: Options) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team = code.team

    def header(self, parameters: Sequence[Typed]) -> str:
        listed = ", ".join(map(str, parameters))
        return (
            f"define spir_kernel void @{self.symbol}({listed}) !reqd_work_group_size !0 !intel_reqd_sub_group_size !1"
        )

    def footer(self) -> list[str]:
        return [f"!0 = !{{i32 {self.team.size}, i32 1, i32 1}}", f"!1 = !{{i32 {SUBGROUP}}}"]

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

    def constant(self, value: object, scalar: Type, width: int | None = None) -> Typed:
        return super().constant(value, t.uint64 if scalar.is_ptr() else scalar, width)

    def pointer(self, address: Typed) -> Typed:
        # A fresh one for each access, which gives each its own type.
        return self.effect("ptr addrspace(1)", f"inttoptr {address} to ptr addrspace(1)")

    def load_vector(self, pointer: Typed, dtype: Type, count: int, volatile: bool = False) -> Registers:
        return super().load_vector(self.pointer(pointer) if pointer.type == "i64" else pointer, dtype, count, volatile)

    def store_vector(self, pointer: Typed, registers: Registers, dtype: Type) -> None:
        super().store_vector(self.pointer(pointer) if pointer.type == "i64" else pointer, registers, dtype)

    def elementwise(self, op: Op, operands: Sequence[Typed], width: int | None = None) -> Typed:
        if op.name == "offset":
            index = self.cast(operands[1], op.operands[1].dtype, t.int64)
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

    def _position(self, name: str, axis: int) -> Registers:
        return [
            self.convert("trunc", self.builtin("i64", f"__spirv_BuiltIn{name}", self.int32(axis), pure=True), "i32")
        ]

    def write_subgroup_id(self, op: Op) -> Registers:
        return [self.builtin("i32", "get_sub_group_id", pure=True)]

    def _lane(self) -> Typed:
        return self.builtin("i32", "get_sub_group_local_id", pure=True)

    def write_thread_id(self, op: Op) -> Registers:
        # OpenCL does not promise which local ids make up a sub-group, so the thread's number is built from its parts.
        return [self.binary("or", self.binary("mul", self.write_subgroup_id(op)[0], SUBGROUP), self._lane())]

    def write_program_id(self, op: Op) -> Registers:
        return self._position("WorkgroupId", op.attrs["axis"])

    def write_num_programs(self, op: Op) -> Registers:
        return self._position("NumWorkgroups", op.attrs["axis"])

    def _shuffle(self, kind: str, values: Registers, operand: Typed) -> Registers:
        name, scope = f"__spirv_GroupNonUniform{kind}", self.int32(SCOPES["subgroup"])
        return [self.builtin("i32", name, scope, value, operand, codes="iij") for value in values]

    def write_shuffle(self, op: Op, values: Registers, lane: Registers) -> Registers:
        return self._shuffle("Shuffle", values, lane[0])

    def write_shuffle_xor(self, op: Op, values: Registers) -> Registers:
        return self._shuffle("ShuffleXor", values, self.int32(op.attrs["mask"]))

    def _barrier(self, scope: str, memory: int) -> None:
        arguments = SCOPES[scope], SCOPES[scope], ORDERS["acq_rel"] | memory
        self.builtin("void", "__spirv_ControlBarrier", *map(self.int32, arguments))

    def write_barrier(self, op: Op) -> None:
        self._barrier("program", LOCAL_MEMORY | GLOBAL_MEMORY)

    def write_subgroup_barrier(self, op: Op) -> None:
        self._barrier("subgroup", LOCAL_MEMORY)

    def write_print_lanes(self, op: Op, masks: Registers, *columns: Registers) -> None:
        form, arguments = printf_call(self, op, columns, long="l")
        text, program = self.string(form, _CONSTANT_MEMORY), [self._position("WorkgroupId", n)[0] for n in range(3)]
        symbol = overloaded("__spirv_ocl_printf", ["PU3AS2Kc", "z"])
        self.declarations.setdefault(symbol, f"declare spir_func i32 @{symbol}({text.type}, ...)")
        for mask, *row in zip(masks, *arguments):
            call = f"call spir_func i32 ({text.type}, ...) @{symbol}({', '.join(map(str, [text, *program, *row]))})"
            self.only_when(mask, self.effect, "i32", call)

    def write_assert(self, op: Op, holds: Registers) -> None:
        """Calls what SYCL's own `assert` does, which the driver supplies."""

        def fail() -> None:
            site, kinds = assertion_call(self, op, _GENERIC), ("GlobalInvocationId", "LocalInvocationId")
            ids = [self.convert("zext", self._position(kind, axis)[0], "i64") for kind in kinds for axis in range(3)]
            self.external("void", "__devicelib_assert_fail", *site, *ids)

        self.either(self.all_of(holds), list, fail)

    def write_inline_asm(self, op: Op, *operands: Registers) -> None:
        raise CompilationError("SPIR-V has no inline assembly: write this with tl operations instead", op.location)
