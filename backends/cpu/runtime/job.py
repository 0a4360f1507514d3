"""The record that the threads of one launch share, and what a running program may ask of it.

It lies on the launching thread's stack, so a launch returns only when every thread, helpers included, has left it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....compiler.ir import Op
from ....compiler.llvm.writer import Typed
from ..codegen.writer import FALSE, NULL, ZERO, Variable, VectorWriter, i64
from . import system
from .threads import OPENMP_NAMES

JOB = Typed("ptr", "%job")
WORK = Typed("ptr", "@work")  # work(job, thread, threads) runs programs until none is left
TEAM = Typed("ptr", "@team")  # team(job) does so as one of the launch's threads
HELP = Typed("ptr", "@help")  # help(job) does so as a thread that was started for a waiting program
SHARE_BYTES = 128  # processors fetch cache lines in pairs

# Each field is 64 bits, and the kernel's arguments follow them.
_FIELDS = (
    "total",
    "threads",
    "joined",  # how many threads have taken a number, where OpenMP gives none
    "shares",  # their address: see shares.py
    "share_count",  # 0 if each thread just runs its own
    "x",
    "y",
    "z",
    "launcher",  # the Python thread that is waiting for this launch
    "failed",
    "starved",  # a thread got no memory
    "helpers",  # how many threads that were started for the sake of waiting programs are still at work
)
_ITERATIONS_BETWEEN_NAPS = 1024
_NAPS_BEFORE_HELP = 64


def signals(op: Op) -> bool:
    return op.name in ("atomic", "atomic_cas") or op.name == "load" and bool(op.attrs.get("volatile"))


def spins(op: Op) -> bool:
    """Whether a loop does nothing but watch memory, and so is presumably waiting for another program."""
    if op.name != "while" or any(inner.name in ("store", "dot", "for") for inner in op.walk()):
        return False
    return any(map(signals, op.walk()))


class Job:
    def __init__(self, w: VectorWriter, address: Typed = JOB) -> None:
        self.w, self.address = w, address

    @staticmethod
    def words(arguments: int) -> int:
        return len(_FIELDS) + arguments

    def field(self, name: str | int) -> Typed:
        """The address of a field, or of an argument by its number."""
        return self.w.advance(
            self.address, "i64", _FIELDS.index(name) if isinstance(name, str) else len(_FIELDS) + name
        )

    def get(self, name: str) -> Typed:
        return self.w.effect("i64", f"load atomic i64, {self.field(name)} monotonic, align 8")

    def set(self, name: str, value: Typed) -> None:
        self.w.line(f"store atomic {value}, {self.field(name)} monotonic, align 8")

    def share(self, number: Typed) -> tuple[Typed, Typed]:
        """The addresses of two numbers: the first program in a share that no thread has claimed, and its end."""
        w = self.w
        cursor = w.advance(w.convert("inttoptr", self.get("shares"), "ptr"), "i8", w.mul(number, SHARE_BYTES))
        return cursor, w.advance(cursor, "i64", 1)

    def unclaimed(self, share: Typed) -> Typed:
        w, (cursor, end) = self.w, self.share(share)
        return w.binary("sub", w.load("i64", end), w.effect("i64", f"load atomic i64, {cursor} monotonic, align 8"))

    def openmp(self, name: str) -> Typed:
        """One of the functions in threads.py, or null."""
        table = system.loaders_table(self.w, "tilewright_openmp")
        return self.w.load("ptr", self.w.advance(table, "ptr", OPENMP_NAMES.index(name)))

    def ask_openmp(self, name: str, otherwise: Callable[[], Typed]) -> Typed:
        w, function = self.w, self.openmp(name)

        def ask() -> Typed:
            return w.convert("zext", w.effect("i32", f"call i32 {function.name}()"), "i64")

        return w.choose(w.test("ne", function, NULL), "i64", ask, otherwise)

    def count(self, name: str, change: int) -> Typed:
        """Changes a field, and gives what it was."""
        return self.w.effect("i64", f"atomicrmw add {self.field(name)}, i64 {change} acq_rel")

    def report(self, site: int, values: Sequence[Typed]) -> None:
        """Hands values to reports.py, one in each 64-bit word."""
        w = self.w
        words = w.on_stack(f"[{len(values)} x i64]")
        for n, value in enumerate(values):
            w.store(w.convert("zext", value, "i8") if value.type == "i1" else value, w.advance(words, "i64", n))
        w.call("void", "tilewright_report", self.get("launcher"), i64(site), words)

    def fail(self, site: int, program: Sequence[Typed]) -> None:
        """Ends this program, and keeps more from starting."""
        self.report(site, program)
        self.set("failed", i64(1))
        self.w.leave()

    def wait(self, iterations: Variable) -> None:
        """Ends an iteration of a loop that waits for another program. It gives up the processor now and then. If the
        wait goes on, the other program may not have started, for want of a thread: so it starts one more."""
        w = self.w
        made = w.add(w.get(iterations), 1)
        w.set(iterations, made)

        def nap() -> None:
            w.branch(w.test("ne", self.get("failed"), 0), w.leave)
            patience_spent = w.test("eq", w.binary("urem", made, _ITERATIONS_BETWEEN_NAPS * _NAPS_BEFORE_HELP), 0)
            system.nap(w, is_long=patience_spent)
            w.branch(w.all_of([patience_spent, w.test("sgt", self.unclaimed(ZERO), 0)]), start_helper)

        def start_helper() -> None:
            thread = w.on_stack("i64")
            self.count("helpers", 1)
            w.branch(
                system.start_thread(w, thread, HELP, self.address),
                lambda: system.detach(w, thread),
                lambda: self.count("helpers", -1),
            )

        w.branch(w.test("eq", w.binary("urem", made, _ITERATIONS_BETWEEN_NAPS), 0), nap)

    def await_helpers(self) -> None:
        with self.w.repeat(lambda: self.w.test("ne", self.count("helpers", 0), 0)):
            system.nap(self.w, is_long=FALSE)
