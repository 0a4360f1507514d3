"""Writes what each thread of a launch does: it gets its memory, and runs programs until none is left.

Scratch, the arena and the history are the thread's own, so programs share nothing but the kernel's tensors and the job.
"""

from __future__ import annotations

from contextlib import ExitStack

from ....compiler.llvm.writer import Typed
from ..codegen.program import ProgramWriter
from ..codegen.writer import NULL, TRUE, ZERO, i64
from ..host import CACHE_LINE
from ..memory.arenas import borrow_arena, hints, return_arena
from . import system
from .job import HELP, JOB, TEAM, WORK
from .order import choose_order, each_program
from .shares import Shares

_STACK_SCRATCH = 16 << 10  # bytes; more comes from the heap
_THREAD, _THREADS = Typed("i64", "%thread"), Typed("i64", "%threads")


def _run_programs(program: ProgramWriter, name: str, work: int, scratch: Typed, arena: Typed) -> None:
    w, job, function, caches = program.w, program.job, program.function, len(program.operand_caches.of)
    memory = scratch, program.elements.history.allocate(), arena, hints(w, _THREAD, caches) if caches else NULL
    arguments = [w.load(w.type(arg.dtype), job.field(n)) for n, arg in enumerate(function.body.args)]
    grid, order = [job.get(axis) for axis in "xyz"], choose_order(function, program.elements.merge)
    may_fail = any(op.name == "assert" for op in function.body.walk())
    with Shares(job, function, work).pieces(_THREAD, _THREADS) as (first, stop):
        with each_program(w, order, grid, first, stop) as (ids, together):
            place = [w.convert("trunc", number, "i32") for number in (*ids, *grid)]
            going = w.test("eq", job.get("failed"), 0) if may_fail else TRUE
            w.branch(
                going, lambda: w.call("void", name, *memory, JOB, *place, Typed("ptr", together.address), *arguments)
            )
    w.finish_stores()


def _write_work(program: ProgramWriter, name: str, work: int) -> None:
    w, size = program.w, program.scratch.size
    with w.function("internal void", WORK.name[1:], [JOB, _THREAD, _THREADS]), ExitStack() as afterwards:
        afterwards.callback(w.line, "ret void")
        arena, has_memory = NULL, []
        if size <= _STACK_SCRATCH:
            scratch = w.on_stack(f"[{size} x i8]", CACHE_LINE)
        else:
            scratch = system.allocate(w, size, CACHE_LINE)
            has_memory.append(w.test("ne", scratch, NULL))
            afterwards.callback(system.release, w, scratch)
        if program.operand_caches.of:
            arena = borrow_arena(w, _THREAD)
            has_memory.append(w.test("ne", arena, NULL))
            afterwards.callback(return_arena, w, _THREAD, arena)
        w.branch(
            w.all_of(has_memory),
            lambda: _run_programs(program, name, work, scratch, arena),
            lambda: program.job.set("starved", i64(1)),
        )


def write_worker(program: ProgramWriter, name: str, work: int) -> None:
    """`name` is that of the function which `program` wrote, and `work` is its estimate from workload.py."""
    w, job = program.w, program.job
    _write_work(program, name, work)
    with w.function("internal ptr", TEAM.name[1:], [JOB]):
        thread = job.ask_openmp("omp_get_thread_num", lambda: job.count("joined", 1))
        w.call("void", WORK.name[1:], JOB, thread, job.ask_openmp("omp_get_num_threads", lambda: job.get("threads")))
        w.line(f"ret {NULL}")
    with w.function("internal ptr", HELP.name[1:], [JOB]):
        w.call("void", WORK.name[1:], JOB, ZERO, i64(1))
        job.count("helpers", -1)
        w.line(f"ret {NULL}")
