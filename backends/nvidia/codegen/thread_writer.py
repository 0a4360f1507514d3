"""Lane IR as LLVM for NVPTX: a thread's numbers, shuffles, barriers, `print` and `assert`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.ir import CompilationError, Op
from ....compiler.ir.rules import Rules
from ....compiler.layout.bits import log2
from ....compiler.llvm.printing import assertion_call, printf_call
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import WARP

if TYPE_CHECKING:
    from .writer import NvidiaWriter

RULES = Rules()

_MOST_PRINTED = 32  # arguments of printf, three of which number the program


@RULES.on("thread_id")
def write_thread_id(w: NvidiaWriter, op: Op) -> Registers:
    return w.special_register("tid.x")


@RULES.on("subgroup_id")
def write_subgroup_id(w: NvidiaWriter, op: Op) -> Registers:
    # ptxas knows that a shuffle from lane 0 gives every lane the same value.
    return [_shuffle(w, "idx", w.binary("lshr", write_thread_id(w, op)[0], log2(WARP)), w.int32(0))]


@RULES.on("program_id")
def write_program_id(w: NvidiaWriter, op: Op) -> Registers:
    return w.special_register(f"ctaid.{'xyz'[op.attrs['axis']]}")


@RULES.on("num_programs")
def write_num_programs(w: NvidiaWriter, op: Op) -> Registers:
    return w.special_register(f"nctaid.{'xyz'[op.attrs['axis']]}")


@RULES.on("clock")
def write_clock(w: NvidiaWriter, op: Op) -> Registers:
    return [w.assembly("i64", "mov.u64 $0, %globaltimer;", "=l")]


def _shuffle(w: NvidiaWriter, mode: str, value: Typed, lane: Typed) -> Typed:
    return w.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", w.int32(-1), value, lane, w.int32(WARP - 1))


@RULES.on("shuffle")
def write_shuffle(w: NvidiaWriter, op: Op, values: Registers, lane: Registers) -> Registers:
    return [_shuffle(w, "idx", value, lane[0]) for value in values]


@RULES.on("shuffle_xor")
def write_shuffle_xor(w: NvidiaWriter, op: Op, values: Registers) -> Registers:
    return [_shuffle(w, "bfly", value, w.int32(op.attrs["mask"])) for value in values]


@RULES.on("nv.vote")
def write_nv_vote(w: NvidiaWriter, op: Op, flag: Registers) -> Registers:
    return [w.call("i1", "llvm.nvvm.vote.any.sync", w.int32(-1), flag[0])]


@RULES.on("pinned")
def write_pinned(w: NvidiaWriter, op: Op, value: Registers) -> Registers:
    return w.ptx("", updated=value)


@RULES.on("barrier")
def write_barrier(w: NvidiaWriter, op: Op) -> None:
    w.ptx(w.barrier)


@RULES.on("subgroup_barrier")
def write_subgroup_barrier(w: NvidiaWriter, op: Op) -> None:
    w.ptx("bar.warp.sync -1;")


@RULES.on("print_lanes")
def write_print_lanes(w: NvidiaWriter, op: Op, masks: Registers, *columns: Registers) -> None:
    form, arguments = printf_call(w, op, columns, long="ll")
    if len(arguments) + 3 > _MOST_PRINTED:
        room = _MOST_PRINTED - 3 - op.attrs["rank"]
        raise CompilationError(f"CUDA can print at most {room} such values at once: split this call", op.location)
    text = w.convert("addrspacecast", w.string(form, address_space=1), "ptr")
    program = [w.special_register(f"ctaid.{axis}")[0] for axis in "xyz"]
    record = f"{{{', '.join(['i32'] * 3 + [registers[0].type for registers in arguments])}}}"
    buffer = w.variable(record)

    def show(row: Sequence[Typed]) -> None:
        for n, value in enumerate([*program, *row]):
            w.line(f"store {value}, {w.effect('ptr', f'getelementptr {record}, {buffer}, i32 0, i32 {n}')}")
        w.call("i32", "vprintf", text, buffer)

    for mask, *row in zip(masks, *arguments):
        w.only_when(mask, show, row)


@RULES.on("assert")
def write_assert(w: NvidiaWriter, op: Op, holds: Registers) -> None:
    def fail() -> None:
        w.call("void", "__assertfail", *assertion_call(w, op, "ptr"), Typed("i64", "1"))  # a character's size

    w.either(w.all_of(holds), list, fail)
