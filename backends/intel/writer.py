"""Lane IR as LLVM for SPIR-V: the common operations.

What is written here is all that LLVM's SPIR-V writer sees, so it keeps to what that takes: integers of 1, 8, 16, 32 and
64 bits, and vectors of 2, 4, 8 or 16 numbers. SPIR-V's pointers are typed and LLVM has to guess their types, so an
address is an i64 until the instruction that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from ...compiler.evaluate.simulator import LaneProgram
from ...compiler.ir import CompilationError, Op, Options
from ...compiler.ir import types as t
from ...compiler.ir.types import DType, Type
from ...compiler.llvm.lanes import LaneWriter, Registers
from ...compiler.llvm.writer import Typed
from .spirv import code_of, overloaded
from .targets import SUBGROUP

# From the SPIR-V specification: "Scope <id>" and "Memory Semantics <id>".
_SCOPES = {"system": 0, "device": 1, "program": 2, "subgroup": 3}
_ORDERS = {"relaxed": 0, "acquire": 0x2, "release": 0x4, "acq_rel": 0x8}
_LOCAL_MEMORY, _GLOBAL_MEMORY = 0x100, 0x200
_ATOMICS = {"add": "IAdd", "and": "And", "or": "Or", "xor": "Xor", "xchg": "Exchange", "min": "SMin", "max": "SMax"}
_OPENCL_FUNCTIONS = {"min": "fmin", "max": "fmax", "rint": "rint", "exp2": "exp2", "log2": "log2", "rsqrt": "rsqrt"}
_CONSTANT_MEMORY, _GENERIC = 2, "ptr addrspace(4)"


def converts_natively(source: DType, to: DType, toward_zero: bool) -> bool:
    return t.float16 in (source, to) and not toward_zero


class CommonWriter(LaneWriter):
    global_pointer = "i64"

    def __init__(self, code: LaneProgram, options: Options) -> None:
        super().__init__(code.function, options, code.shared_bytes)
        self.team, self.users = code.team, code.function.body.users()
        self.factors: dict[Typed, Sequence[Typed]] = {}  # of the products that may be fused into their one sum

    def header(self, parameters: Sequence[Typed]) -> str:
        listed = ", ".join(map(str, parameters))
        return (
            f"define spir_kernel void @{self.symbol}({listed}) !reqd_work_group_size !0 !intel_reqd_sub_group_size !1"
        )

    def footer(self) -> list[str]:
        return [f"!0 = !{{i32 {self.team.size}, i32 1, i32 1}}", f"!1 = !{{i32 {SUBGROUP}}}"]

    def declare_shared(self) -> str:
        return f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align 64"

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
        """SPIR-V allows contraction for a whole kernel or not at all, so it is off, and sums are fused here."""
        type, fusible = operands[0].type, self.options.enable_fp_fusion and not op.attrs.get("exact")
        if op.name in _OPENCL_FUNCTIONS:
            return self.builtin(type, f"__spirv_ocl_{_OPENCL_FUNCTIONS[op.name]}", *operands, pure=True)
        if op.name not in ("add", "sub", "mul"):
            return super().float_operation(op, operands, width)
        for side, (value, register) in enumerate(zip(op.operands, operands) if fusible and op.name != "mul" else ()):
            product = value.made_by("mul")
            if product and not product.attrs.get("exact") and len(self.users[value]) == 1 and register in self.factors:
                terms = [*self.factors[register], operands[1 - side]]
                if op.name == "sub":
                    terms[0 if side else 2] = self.pure(type, f"fneg {terms[0 if side else 2]}")
                return self.intrinsic("fma", *terms)
        result = self.binary(f"f{op.name}", *operands)
        if op.name == "mul":
            self.factors[result] = operands
        return result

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
        name, scope = f"__spirv_GroupNonUniform{kind}", self.int32(_SCOPES["subgroup"])
        return [self.builtin("i32", name, scope, value, operand, codes="iij") for value in values]

    def write_shuffle(self, op: Op, values: Registers, lane: Registers) -> Registers:
        return self._shuffle("Shuffle", values, lane[0])

    def write_shuffle_xor(self, op: Op, values: Registers) -> Registers:
        return self._shuffle("ShuffleXor", values, self.int32(op.attrs["mask"]))

    def _barrier(self, scope: str, memory: int) -> None:
        arguments = _SCOPES[scope], _SCOPES[scope], _ORDERS["acq_rel"] | memory
        self.builtin("void", "__spirv_ControlBarrier", *map(self.int32, arguments))

    def write_barrier(self, op: Op) -> None:
        self._barrier("program", _LOCAL_MEMORY | _GLOBAL_MEMORY)

    def write_subgroup_barrier(self, op: Op) -> None:
        self._barrier("subgroup", _LOCAL_MEMORY)

    def _atomic(self, name: str, pointer: Typed, scope: str, order: str, *values: Typed) -> Typed:
        """A CompareExchange takes the new value, and then the expected one."""
        local, code = pointer.type == self.shared_pointer, code_of(values[0].type)
        orders = [order] + ["acquire" if order in ("acquire", "acq_rel") else "relaxed"] * (len(values) - 1)
        semantics = [_ORDERS[order] and _ORDERS[order] | _LOCAL_MEMORY | _GLOBAL_MEMORY for order in orders]
        settings = [self.int32(number) for number in (_SCOPES[scope], *semantics)]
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

        return element(self._loop([self.int32(0), Typed("i1", "true")], lambda carried: carried[1], attempt)[0])

    def write_shared_add(self, op: Op, addresses: Registers, values: Registers, masks: Registers) -> None:
        for pointer, value, mask in zip(self.shared_pointers(op, addresses), values, masks):
            self.when(mask, lambda: self._atomic("IAdd", pointer, "program", "relaxed", value) and [])  # noqa: B023

    def write_print_lanes(self, op: Op, masks: Registers, *columns: Registers) -> None:
        rank, program = op.attrs["rank"], [self._position("WorkgroupId", axis)[0] for axis in range(3)]
        formats, arguments = [], [*columns[:rank]]
        for value, registers in zip(op.operands[1 + rank :], columns[rank:]):
            dtype = value.dtype
            if op.attrs["hex"] or dtype.is_ptr():
                formats.append(f"0x%0{2 * dtype.itemsize}lx")
                bits = self.repacked(registers, dtype, t.integer(dtype.bits))
                arguments.append([self.convert("zext", register, "i64") for register in bits])
            else:
                formats.append("%f" if dtype.is_floating() else "%ld" if dtype.is_int_signed() else "%lu")
                arguments.append(
                    [self.cast(r, dtype, t.float64 if dtype.is_floating() else t.int64) for r in registers]
                )
        head = f"pid (%d, %d, %d) idx ({', '.join(['%d'] * rank)})"
        text = self.string(" ".join([head, op.attrs["prefix"].replace("%", "%%"), *formats]) + "\n", _CONSTANT_MEMORY)
        symbol = overloaded("__spirv_ocl_printf", ["PU3AS2Kc", "z"])
        self.declarations.setdefault(symbol, f"declare spir_func i32 @{symbol}({text.type}, ...)")
        for mask, *row in zip(masks, *arguments):
            call = f"call spir_func i32 ({text.type}, ...) @{symbol}({', '.join(map(str, [text, *program, *row]))})"
            self.when(mask, lambda: self.effect("i32", call) and [])  # noqa: B023

    def write_assert(self, op: Op, holds: Registers) -> None:
        """Calls what SYCL's own `assert` does, which the driver supplies."""
        where = op.location.user if op.location else None
        all_hold = reduce(partial(self.binary, "and"), dict.fromkeys(holds))

        def fail() -> None:
            texts = (op.attrs["message"], where.file if where else "", where.function if where else "")
            message, file, function = (self.convert("addrspacecast", self.string(x, 1), _GENERIC) for x in texts)
            kinds = ("GlobalInvocationId", "LocalInvocationId")
            ids = [self.convert("zext", self._position(kind, axis)[0], "i64") for kind in kinds for axis in range(3)]
            self.external(
                "void", "__devicelib_assert_fail", message, file, self.int32(where.line if where else 0), function, *ids
            )

        self.either(all_hold, list, fail)

    def write_inline_asm(self, op: Op, *operands: Registers) -> None:
        raise CompilationError("SPIR-V has no inline assembly: write this with tl operations instead", op.location)
