"""Writes a kernel's calls to the operating system: for memory, for threads, for the time, and to wait.

Linux and macOS have POSIX's functions. Windows has its own, which follow them here one for one.
"""

from __future__ import annotations

from ....compiler.llvm.writer import Typed
from ..codegen.writer import NULL, ZERO, VectorWriter, i32, i64
from ..host import Processor

_POSIX = "aligned_alloc free madvise pthread_create pthread_detach pthread_join usleep clock_gettime".split()
_WINDOWS = "_aligned_malloc _aligned_free CreateThread CloseHandle WaitForSingleObject SwitchToThread Sleep".split()
_WINDOWS += ["GetTickCount64"]

_NAP_MICROSECONDS = 50
_MADV_HUGEPAGE = 14  # on Linux
_INFINITE = -1  # a timeout on Windows


def system_functions(processor: Processor) -> list[str]:
    return _WINDOWS if processor.is_windows else _POSIX


def allocate(w: VectorWriter, size: int, alignment: int) -> Typed:
    """Null if there is no memory."""
    assert size % alignment == 0, "macOS refuses any other size"
    if w.processor.is_windows:
        return w.call("ptr", "_aligned_malloc", i64(size), i64(alignment))
    return w.call("ptr", "aligned_alloc", i64(alignment), i64(size))


def release(w: VectorWriter, memory: Typed) -> None:
    w.call("void", "_aligned_free" if w.processor.is_windows else "free", memory)


def prefer_huge_pages(w: VectorWriter, memory: Typed, size: int) -> None:
    if "linux" in w.processor.triple:
        w.branch(w.test("ne", memory, NULL), lambda: w.call("i32", "madvise", memory, i64(size), i32(_MADV_HUGEPAGE)))


def start_thread(w: VectorWriter, handle: Typed, function: Typed, argument: Typed) -> Typed:
    """Whether it started. If so, the 64 bits at `handle` are for `join` or `detach`."""
    if not w.processor.is_windows:
        return w.test("eq", w.call("i32", "pthread_create", handle, NULL, function, argument), 0)
    thread = w.call("i64", "CreateThread", NULL, ZERO, function, argument, i32(0), NULL)
    w.store(thread, handle)
    return w.test("ne", thread, 0)


def join(w: VectorWriter, handle: Typed) -> None:
    if w.processor.is_windows:
        w.call("i32", "WaitForSingleObject", w.load("i64", handle), i32(_INFINITE))
        detach(w, handle)
    else:
        w.call("i32", "pthread_join", w.load("i64", handle), NULL)


def detach(w: VectorWriter, handle: Typed) -> None:
    w.call("i32", "CloseHandle" if w.processor.is_windows else "pthread_detach", w.load("i64", handle))


def nap(w: VectorWriter, is_long: Typed) -> None:
    """Gives up the processor. Windows sleeps for up to 16 ms at the least, so it only yields unless `is_long`."""
    if w.processor.is_windows:
        w.branch(is_long, lambda: w.call("void", "Sleep", i32(1)), lambda: w.call("i32", "SwitchToThread"))
    else:
        w.call("i32", "usleep", i32(_NAP_MICROSECONDS))


def nanoseconds(w: VectorWriter) -> Typed:
    """A clock that never goes back. On Windows it moves in steps of up to 16 ms."""
    if w.processor.is_windows:
        return w.binary("mul", w.call("i64", "GetTickCount64"), 10**6)
    time = w.on_stack("[2 x i64]")
    w.call("i32", "clock_gettime", i32(1 if "linux" in w.processor.triple else 6), time)  # CLOCK_MONOTONIC
    fraction = w.load("i64", w.effect("ptr", f"getelementptr i64, {time}, i64 1"))
    return w.binary("add", w.binary("mul", w.load("i64", time), 10**9), fraction)


def loaders_table(w: VectorWriter, name: str) -> Typed:
    """The address of a table of pointers that loader.py supplies."""
    w.declarations[name] = f"@{name} = external global ptr"
    if not w.processor.is_windows:
        return Typed("ptr", f"@{name}")
    # For Windows, LLVM takes all data to be within 2 GiB of the code. A pointer that it cannot fold reaches further.
    w.declarations[f"{name}.far"] = f"@{name}.far = internal externally_initialized global ptr @{name}"
    return w.load("ptr", Typed("ptr", f"@{name}.far"))
