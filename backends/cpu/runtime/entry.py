"""Writes the function that Python calls to launch a kernel.

It has the form of a CPython builtin, because ctypes would cost more than the whole of a small launch.

It assumes that the launch has checked the arguments against the specialisation, and that the grid is not empty and has
fewer than 2^63 programs in all.
"""

from __future__ import annotations

from ....compiler.ir import Function, Value
from ....compiler.llvm.writer import Typed
from ..analysis.workload import WORTH_SHARING
from ..codegen.writer import NULL, TRUE, ZERO, VectorWriter, i32, i64
from ..host import CACHE_LINE
from . import system
from .job import JOB, TEAM, WORK, Job, spins
from .loader import ENTRY
from .shares import Shares

# What `__kmpc_fork_call` takes: a place in the source (ident_t in LLVM's kmp.h), and a function whose first two
# parameters point to the thread's numbers.
_KMP_PLACE = """@place.text = internal constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@place = internal global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 22, ptr @place.text}"""
_KMP_TEAM = Typed("ptr", "@team.kmp")


def _argument(w: VectorWriter, number: int, like: Value | None = None) -> Typed:
    boxed = w.load("ptr", w.advance(Typed("ptr", "%arguments"), "ptr", number))
    if like and like.dtype.is_floating():
        return w.convert("fptrunc", w.call("double", "PyFloat_AsDouble", boxed), w.type(like.dtype))
    bits = w.call("i64", "PyLong_AsUnsignedLongLongMask", boxed)
    return w.convert("inttoptr" if like.dtype.is_ptr() else "trunc", bits, w.type(like.dtype)) if like else bits


def _raise_if(w: VectorWriter, condition: Typed, returns: str, setter: str) -> None:
    def fail() -> None:
        w.call(returns, setter)
        w.leave(NULL)

    w.branch(condition, fail)


def _together(w: VectorWriter, job: Job, shares: Shares, threads: Typed) -> None:
    openmp = job.openmp("GOMP_parallel")
    job.set("threads", threads)
    shares.deal(threads, w.test("ne", openmp, NULL))

    def on_openmp_threads() -> None:
        if w.processor.is_windows:  # the team is of the size that PyTorch has set for this thread
            w.declarations["place"] = _KMP_PLACE
            call = f"{openmp.name}(ptr @place, {i32(1)}, {_KMP_TEAM}, {job.address})"
            return w.line(f"call void (ptr, i32, ptr, ...) {call}")
        # Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        w.line(f"call void {openmp.name}({TEAM}, {job.address}, {w.convert('trunc', threads, 'i32')}, {i32(0)})")

    def on_new_threads() -> None:
        handles, started = w.effect("ptr", f"alloca i64, {threads}"), w.variable(ZERO)
        with w.count(1, w.least(threads, job.get("total"))):
            handle = w.advance(handles, "i64", w.get(started))
            running = system.start_thread(w, handle, TEAM, job.address)
            w.set(started, w.add(w.get(started), w.convert("zext", running, "i64")))
        w.call("ptr", TEAM.name[1:], job.address)
        with w.count(0, w.get(started)) as number:
            system.join(w, w.advance(handles, "i64", number))

    w.branch(w.test("ne", openmp, NULL), on_openmp_threads, on_new_threads)


def write_entry(w: VectorWriter, function: Function, work: int) -> None:
    """launch(x, y, z, *arguments). Its `self` is the Python function that says how many threads to use."""
    args, ops = function.body.args, list(function.body.walk())
    team_size = Typed("ptr", "%team_size")
    if w.processor.is_windows:
        with w.function("internal void", _KMP_TEAM.name[1:], ["ptr %global", "ptr %bound", JOB]):
            w.call("ptr", TEAM.name[1:], JOB)
            w.line("ret void")
    with w.function("ptr", ENTRY, [team_size, "ptr %arguments", "i64 %count"]):
        miscounted = w.test("ne", Typed("i64", "%count"), 3 + len(args))
        _raise_if(w, miscounted, "i32", "PyErr_BadArgument")
        job = Job(w, w.on_stack(f"[{Job.words(len(args))} x i64]", CACHE_LINE))
        grid = [_argument(w, axis) for axis in range(3)]
        for n, arg in enumerate(args):
            w.store(_argument(w, 3 + n, arg), job.field(n))
        w.branch(w.test("ne", w.call("ptr", "PyErr_Occurred"), NULL), lambda: w.leave(NULL))
        total = w.mul(w.mul(grid[0], grid[1]), grid[2])
        reports = any(op.name in ("print", "assert") for op in ops)
        job.set("launcher", w.call("i64", "PyThread_get_thread_ident") if reports else ZERO)
        fields = {"total": total, "joined": ZERO, "failed": ZERO, "starved": ZERO, "helpers": ZERO}
        for name, value in (*fields.items(), *zip("xyz", grid)):
            job.set(name, value)
        shares = Shares(job, function, work)

        def alone() -> None:
            shares.deal(i64(1), TRUE)
            w.call("void", WORK.name[1:], job.address, ZERO, i64(1))

        def without_the_lock() -> None:
            boxed = w.call("ptr", "PyObject_CallNoArgs", team_size)
            w.branch(w.test("eq", boxed, NULL), lambda: w.leave(NULL))
            threads = w.call("i64", "PyLong_AsUnsignedLongLongMask", boxed)
            w.call("void", "Py_DecRef", boxed)
            state = w.call("ptr", "PyEval_SaveThread")
            if any(op.name == "print" for op in ops):
                alone()  # so that lines come out in the order of the programs
            else:
                w.branch(
                    w.all_of([w.test("sgt", threads, 1), w.test("sgt", total, 1)]),
                    lambda: _together(w, job, shares, threads),
                    alone,
                )
            if any(map(spins, ops)):
                job.await_helpers()
            w.call("void", "PyEval_RestoreThread", state)

        small = w.test("slt", total, -(-WORTH_SHARING // work))
        w.branch(small, alone, without_the_lock)
        _raise_if(w, w.test("ne", job.get("starved"), 0), "ptr", "PyErr_NoMemory")
        w.line(f"ret {w.call('ptr', 'Py_BuildValue', w.string(''))}")
