"""Lane IR as LLVM for AMDGPU: a thread's numbers and barriers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir.rules import Rules
from ....compiler.llvm.registers import Registers
from .waits import wait

if TYPE_CHECKING:
    from .writer import AmdWriter

RULES = Rules()

LDS_ONLY = "!0"  # the metadata node that narrows a fence to LDS
_NANOSECONDS_PER_TICK = 10  # the real-time counter runs at 100 MHz, whatever the speed of the shader clock


@RULES.on("thread_id")
def write_thread_id(w: AmdWriter, op: Op) -> Registers:
    return [w.amdgcn("i32", "workitem.id.x")]


@RULES.on("subgroup_id")
def write_subgroup_id(w: AmdWriter, op: Op) -> Registers:
    wave = w.binary("udiv", write_thread_id(w, op)[0], w.team.subgroup_size)
    return [w.amdgcn("i32", "readfirstlane.i32", wave)]


@RULES.on("program_id")
def write_program_id(w: AmdWriter, op: Op) -> Registers:
    return [w.program_id(op.attrs["axis"])]


@RULES.on("num_programs")
def write_num_programs(w: AmdWriter, op: Op) -> Registers:
    """The hidden arguments, which the runtime fills in, start with the grid."""
    hidden = w.amdgcn("ptr addrspace(4)", "implicitarg.ptr")
    field = w.pure(hidden.type, f"getelementptr inbounds i32, {hidden}, i32 {op.attrs['axis']}")
    return [w.pure("i32", f"load i32, {field}, align 4")]


@RULES.on("clock")
def write_clock(w: AmdWriter, op: Op) -> Registers:
    return [w.binary("mul", w.call("i64", "llvm.readsteadycounter"), _NANOSECONDS_PER_TICK)]


def _barrier(w: AmdWriter, scope: str, name: str, lds_only: bool) -> None:
    note = f", !mmra {LDS_ONLY}" * lds_only
    w.line(f'fence syncscope("{scope}") release{note}')
    w.amdgcn("void", name)
    w.line(f'fence syncscope("{scope}") acquire{note}')


@RULES.on("barrier")
def write_barrier(w: AmdWriter, op: Op) -> None:
    if op in w.lds_only and w.loads_directly:  # a workgroup's fence would wait for every direct load: see waits.py
        wait(w, lds_accesses=0)
        _barrier(w, "wavefront", "s.barrier", True)
    else:
        _barrier(w, "workgroup", "s.barrier", op in w.lds_only)


@RULES.on("subgroup_barrier")
def write_subgroup_barrier(w: AmdWriter, op: Op) -> None:
    _barrier(w, "wavefront", "wave.barrier", True)
