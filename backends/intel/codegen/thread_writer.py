"""Lane IR as LLVM for SPIR-V: a thread's numbers, shuffles, barriers, `print` and `assert`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import CompilationError, Op
from ....compiler.ir.rules import Rules
from ....compiler.llvm.printing import assertion_call, printf_call
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import SUBGROUP
from .spirv import overloaded

if TYPE_CHECKING:
    from .writer import XeWriter

RULES = Rules()

# From the SPIR-V specification: "Scope <id>" and "Memory Semantics <id>".
SCOPES = {"system": 0, "device": 1, "program": 2, "subgroup": 3}
ORDERS = {"relaxed": 0, "acquire": 0x2, "release": 0x4, "acq_rel": 0x8}
LOCAL_MEMORY, GLOBAL_MEMORY = 0x100, 0x200
_CONSTANT_MEMORY, _GENERIC = 2, "ptr addrspace(4)"


def _position(w: XeWriter, name: str, axis: int) -> Registers:
    return [w.convert("trunc", w.builtin("i64", f"__spirv_BuiltIn{name}", w.int32(axis), pure=True), "i32")]


@RULES.on("subgroup_id")
def write_subgroup_id(w: XeWriter, op: Op) -> Registers:
    return [w.builtin("i32", "get_sub_group_id", pure=True)]


def _lane(w: XeWriter) -> Typed:
    return w.builtin("i32", "get_sub_group_local_id", pure=True)


@RULES.on("thread_id")
def write_thread_id(w: XeWriter, op: Op) -> Registers:
    # OpenCL does not promise which local ids make up a sub-group, so the thread's number is built from its parts.
    return [w.binary("or", w.binary("mul", write_subgroup_id(w, op)[0], SUBGROUP), _lane(w))]


@RULES.on("program_id")
def write_program_id(w: XeWriter, op: Op) -> Registers:
    return _position(w, "WorkgroupId", op.attrs["axis"])


@RULES.on("num_programs")
def write_num_programs(w: XeWriter, op: Op) -> Registers:
    return _position(w, "NumWorkgroups", op.attrs["axis"])


def _shuffle(w: XeWriter, kind: str, values: Registers, operand: Typed) -> Registers:
    name, scope = f"__spirv_GroupNonUniform{kind}", w.int32(SCOPES["subgroup"])
    return [w.builtin("i32", name, scope, value, operand, codes="iij") for value in values]


@RULES.on("shuffle")
def write_shuffle(w: XeWriter, op: Op, values: Registers, lane: Registers) -> Registers:
    return _shuffle(w, "Shuffle", values, lane[0])


@RULES.on("shuffle_xor")
def write_shuffle_xor(w: XeWriter, op: Op, values: Registers) -> Registers:
    return _shuffle(w, "ShuffleXor", values, w.int32(op.attrs["mask"]))


def _barrier(w: XeWriter, scope: str, memory: int) -> None:
    arguments = SCOPES[scope], SCOPES[scope], ORDERS["acq_rel"] | memory
    w.builtin("void", "__spirv_ControlBarrier", *map(w.int32, arguments))


@RULES.on("barrier")
def write_barrier(w: XeWriter, op: Op) -> None:
    _barrier(w, "program", LOCAL_MEMORY | GLOBAL_MEMORY)


@RULES.on("subgroup_barrier")
def write_subgroup_barrier(w: XeWriter, op: Op) -> None:
    _barrier(w, "subgroup", LOCAL_MEMORY)


@RULES.on("print_lanes")
def write_print_lanes(w: XeWriter, op: Op, masks: Registers, *columns: Registers) -> None:
    form, arguments = printf_call(w, op, columns, long="l")
    text, program = w.string(form, _CONSTANT_MEMORY), [_position(w, "WorkgroupId", n)[0] for n in range(3)]
    symbol = overloaded("__spirv_ocl_printf", ["PU3AS2Kc", "z"])
    w.declarations.setdefault(symbol, f"declare spir_func i32 @{symbol}({text.type}, ...)")
    for mask, *row in zip(masks, *arguments):
        call = f"call spir_func i32 ({text.type}, ...) @{symbol}({', '.join(map(str, [text, *program, *row]))})"
        w.only_when(mask, w.effect, "i32", call)


@RULES.on("assert")
def write_assert(w: XeWriter, op: Op, holds: Registers) -> None:
    """Calls what SYCL's own `assert` does, which the driver supplies."""

    def fail() -> None:
        site, kinds = assertion_call(w, op, _GENERIC), ("GlobalInvocationId", "LocalInvocationId")
        ids = [w.convert("zext", _position(w, kind, axis)[0], "i64") for kind in kinds for axis in range(3)]
        w.external("void", "__devicelib_assert_fail", *site, *ids)

    w.either(w.all_of(holds), list, fail)


@RULES.on("inline_asm")
def write_inline_asm(w: XeWriter, op: Op, *operands: Registers) -> None:
    raise CompilationError("SPIR-V has no inline assembly: write this with tl operations instead", op.location)
