"""Lane IR as LLVM for AMDGPU: a thread's numbers and barriers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....compiler.ir import Op
from ....compiler.ir.rules import Rules
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ..targets import RDNA3, RDNA4
from .instructions import buffer_resource
from .waits import wait

if TYPE_CHECKING:
    from .writer import AmdWriter

RULES = Rules()

LDS_ONLY = "!0"  # the metadata node that narrows a fence to LDS
_RDNA3_ANY_EXPORTS, _RDNA3_ANY_LOADS = 7, 63 << 10  # fields of s_waitcnt; between them is the count for LDS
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


def _wait_before_barrier(w: AmdWriter, lds_only: bool) -> None:
    """The fence asks for the same waits. But LLVM 22 deletes those of them that nothing needs on the way into a loop,
    before it has seen what the last iteration leaves under way, and the barrier then orders nothing.

    On CDNA a workgroup's waves share one cache, which keeps their accesses to global memory in order with no wait.
    """
    if w.target.family is RDNA4:
        for counter in ("dscnt",) if lds_only else ("dscnt", "loadcnt", "storecnt"):
            w.amdgcn("void", f"s.wait.{counter}", Typed("i16", "0"))
    elif w.target.family is RDNA3:
        w.amdgcn("void", "s.waitcnt", _RDNA3_ANY_EXPORTS | _RDNA3_ANY_LOADS * lds_only)
        if not lds_only:  # no intrinsic waits for stores, but after one to an empty buffer the fence's wait stays
            nowhere = buffer_resource(w, [Typed("ptr addrspace(1)", "null")], [Typed("i32", "0")])
            w.amdgcn("void", "raw.ptr.buffer.store.i32", 0, nowhere, 0, 0, 0)
    else:
        wait(w, lds_accesses=0)


@RULES.on("barrier")
def write_barrier(w: AmdWriter, op: Op) -> None:
    if op in w.lds_only and w.loads_directly:  # a workgroup's fence would wait for every direct load: see waits.py
        wait(w, lds_accesses=0)
        _barrier(w, "wavefront", "s.barrier", True)
        return
    if w.team.subgroups > 1:
        _wait_before_barrier(w, op in w.lds_only)
    _barrier(w, "workgroup", "s.barrier", op in w.lds_only)


@RULES.on("subgroup_barrier")
def write_subgroup_barrier(w: AmdWriter, op: Op) -> None:
    _barrier(w, "wavefront", "wave.barrier", True)
