"""Lends each thread the memory for its operand caches. It stays mapped between launches, to save page faults.

Idle arenas wait in a table that all kernels share, by the thread's number. A thread takes its arena out with an atomic
exchange, so launches that run at once never share one, and a fork can leave no lock held.

Nothing is assumed of what an arena holds. Another kernel may have used it, and each launch starts with no slot filled.
"""

from __future__ import annotations

from ....compiler.llvm.writer import Typed
from ..codegen.writer import NULL, VectorWriter
from ..runtime import system
from ..runtime.loader import ARENAS
from .operand_cache import ARENA_BYTES

_HUGE_PAGE = 2 << 20  # bytes


def _exchange(w: VectorWriter, thread: Typed, arena: Typed) -> Typed:
    place = w.advance(system.loaders_table(w, "tilewright_arenas"), "ptr", w.binary("urem", thread, len(ARENAS)))
    return w.effect("ptr", f"atomicrmw xchg {place}, {arena} acq_rel")


def borrow_arena(w: VectorWriter, thread: Typed) -> Typed:
    """Null if there is no memory for one."""

    def allocate() -> Typed:
        arena = system.allocate(w, ARENA_BYTES, _HUGE_PAGE)
        system.prefer_huge_pages(w, arena, ARENA_BYTES)
        # Operand caches read words that nobody has written, and LLVM must not know it.
        return w.assembly("ptr", "", "=r,0,~{memory}", arena)

    idle = _exchange(w, thread, NULL)
    return w.choose(w.test("eq", idle, NULL), "ptr", allocate, lambda: idle)


def return_arena(w: VectorWriter, thread: Typed, arena: Typed) -> None:
    system.release(w, _exchange(w, thread, arena))


def hints(w: VectorWriter, thread: Typed, operand_caches: int) -> Typed:
    """This thread's bytes among those that a kernel keeps from one launch to the next."""
    w.declarations["hints"] = f"@hints = internal global [{len(ARENAS) * operand_caches} x i8] zeroinitializer"
    return w.advance(Typed("ptr", "@hints"), "i8", w.mul(w.binary("urem", thread, len(ARENAS)), operand_caches))
