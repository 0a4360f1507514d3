"""Writes the code around a program: the loop in which a thread claims programs, and the function that Python calls.

That function has the form of a CPython builtin, because ctypes would cost more than the whole of a small launch.
"""

from __future__ import annotations

from ...compiler.ir import Block, Function, Op, Value
from ...compiler.llvm.writer import Typed
from .host import CACHE_LINE
from .job import HELP, JOB, WORK, Job, signals, spins
from .loader import ENTRY
from .writer import NULL, ZERO, VectorWriter, i32, i64

_STACK_SCRATCH = 16 << 10  # bytes; more comes from the heap
# Work is counted in elements, summed over operations. Below this, waking other threads costs more than it saves.
_WORTH_SHARING = 1 << 18
_SHORT_LAUNCH = 1 << 25
_WORK_PER_PROGRAM, _WORK_PER_ATOMIC = 256, 64


def _work(block: Block) -> int:
    """Roughly what one program does. A loop of unknown length is taken to be worth sharing."""

    def of(op: Op) -> int:
        if op.name in ("for", "while"):
            trips = op.operands[0].constant if op.name == "for" else None
            return _WORTH_SHARING if trips is None else max(trips, 0) * _work(op.regions[0])
        if op.name == "if":
            return sum(map(_work, op.regions))
        size = max((value.type.numel for value in (*op.operands, *op.results)), default=0)
        return size * (op.operands[0].shape[-1] if op.name == "dot" else _WORK_PER_ATOMIC if signals(op) else 1)

    return sum(map(of, block.ops))


def write_worker(w: VectorWriter, function: Function, program: str, scratch_bytes: int, history_words: int) -> None:
    """Programs are claimed in order, so one that waits for an earlier one always finds it running or done."""
    job, waits = Job(w), any(map(spins, function.body.walk()))
    with w.function("internal void", WORK.name[1:], [JOB]):
        if scratch_bytes <= _STACK_SCRATCH:
            scratch = w.on_stack(f"[{scratch_bytes} x i8]", CACHE_LINE)
        else:
            scratch = w.call("ptr", "aligned_alloc", i64(CACHE_LINE), i64(scratch_bytes))
            w.branch(w.test("eq", scratch, NULL), w.leave)
        history = w.on_stack(f"[{history_words} x i64]")
        w.line(f"store [{history_words} x i64] zeroinitializer, {history}")
        arguments = [w.load(w.type(arg.dtype), job.field(n)) for n, arg in enumerate(function.body.args)]
        total, grid = job.get("total"), [job.get(axis) for axis in "xyz"]
        sizes = [w.convert("trunc", size, "i32") for size in grid]
        threads, loops = job.get("threads"), any(op.name in ("for", "while") for op in function.body.walk())
        # A short launch of like programs is cut evenly, as PyTorch's are, so each core finds its part still cached.
        short = w.test("slt", total, 0 if loops else _SHORT_LAUNCH // (_work(function.body) + _WORK_PER_PROGRAM))
        least = w.select(short, w.add(w.binary("sdiv", w.add(total, -1), threads), 1), i64(1))
        share = w.mul(threads, 2)
        claimed = [w.variable(ZERO), w.variable(ZERO)]

        def claim() -> Typed:
            # Large shares at first keep a thread in one part of memory; small ones at the end even out the finish.
            left = w.binary("sub", total, job.get("next"))
            count = i64(1) if waits else w.intrinsic("smax", w.binary("sdiv", left, share), least)
            first = job.claim(count)
            w.set(claimed[0], first)
            w.set(claimed[1], w.least(w.add(first, count), total))
            return w.test("slt", first, total)

        with w.repeat(claim), w.count(w.get(claimed[0]), w.get(claimed[1])) as number:
            in_first_row = w.test("ult", number, grid[0])
            row = w.choose(in_first_row, "i64", lambda: ZERO, lambda: w.binary("udiv", number, grid[0]))
            z = w.choose(w.test("ult", row, grid[1]), "i64", lambda: ZERO, lambda: w.binary("udiv", row, grid[1]))
            ids = [w.binary("sub", number, w.mul(row, grid[0])), w.binary("sub", row, w.mul(z, grid[1])), z]
            ids = [w.convert("trunc", coordinate, "i32") for coordinate in ids]
            going = w.test("eq", job.get("failed"), 0)
            w.branch(going, lambda: w.call("void", program, scratch, history, JOB, *ids, *sizes, *arguments))
        w.finish_stores()
        if scratch_bytes > _STACK_SCRATCH:
            w.call("void", "free", scratch)
        w.line("ret void")
    with w.function("internal ptr", HELP.name[1:], [JOB]):
        w.call("void", WORK.name[1:], JOB)
        job.count_helpers(-1)
        w.line(f"ret {NULL}")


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


def _together(w: VectorWriter, job: Job, threads: Typed) -> None:
    job.set("threads", threads)
    openmp = w.load("ptr", Typed("ptr", "@tilewright_openmp"))

    def on_openmp_threads() -> None:
        # Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        w.line(f"call void {openmp.name}({WORK}, {job.address}, {w.convert('trunc', threads, 'i32')}, {i32(0)})")

    def on_new_threads() -> None:
        handles, started = w.effect("ptr", f"alloca i64, {threads}"), w.variable(ZERO)
        with w.count(1, w.least(threads, job.get("total"))):
            handle = w.advance(handles, "i64", w.get(started))
            running = w.test("eq", w.call("i32", "pthread_create", handle, NULL, WORK, job.address), 0)
            w.set(started, w.add(w.get(started), w.convert("zext", running, "i64")))
        w.call("void", WORK.name[1:], job.address)
        with w.count(0, w.get(started)) as number:
            w.call("i32", "pthread_join", w.load("i64", w.advance(handles, "i64", number)), NULL)

    w.branch(w.test("ne", openmp, NULL), on_openmp_threads, on_new_threads)


def write_entry(w: VectorWriter, function: Function) -> None:
    """launch(x, y, z, *arguments). Its `self` is the Python function that says how many threads to use."""
    args, ops = function.body.args, list(function.body.walk())
    team_size = Typed("ptr", "%team_size")
    w.declarations["tilewright_openmp"] = "@tilewright_openmp = external global ptr"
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
        fields = {"next": ZERO, "total": total, "threads": i64(1), "failed": ZERO, "helpers": ZERO}
        for name, value in (*fields.items(), *zip("xyz", grid)):
            job.set(name, value)

        def alone() -> None:
            w.call("void", WORK.name[1:], job.address)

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
                    lambda: _together(w, job, threads),
                    alone,
                )
            if any(map(spins, ops)):
                job.await_helpers()
            w.call("void", "PyEval_RestoreThread", state)

        small = w.test("slt", total, -(-_WORTH_SHARING // (_work(function.body) + _WORK_PER_PROGRAM)))
        w.branch(small, alone, without_the_lock)
        # A thread that gets no scratch claims nothing.
        _raise_if(w, w.test("slt", job.get("next"), total), "ptr", "PyErr_NoMemory")
        w.line(f"ret {w.call('ptr', 'Py_BuildValue', w.string(''))}")
