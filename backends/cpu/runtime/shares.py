"""Deals out the programs of a launch.

Each thread has a share of its own, the same in every launch and the same as PyTorch would give it, so that it finds its
part of the data still in its cache. It claims pieces of that share in order, and then helps with the others. In a short
launch of like programs that would cost more than it evens out, so there each thread just runs its own share.

It assumes nothing of how many threads turn up. Fixed shares are cut by the size of the team that really runs, and
claimed ones are taken by an atomic addition, so each program runs once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ....compiler.ir import Function
from ....compiler.llvm.writer import Typed
from ..analysis.workload import WORTH_SHARING
from ..codegen.writer import FALSE, TRUE, ZERO, i64
from .job import SHARE_BYTES, Job, signals, spins

_SHORT_LAUNCH = 1 << 25  # in the units of workload.py


class Shares:
    def __init__(self, job: Job, function: Function, work: int) -> None:
        self.job, self.w, self.work, ops = job, job.w, work, list(function.body.walk())
        self.is_even = not any(op.is_loop for op in ops)
        # Programs that may wait for earlier ones all come from one share, so they always find those running or done.
        self.in_order = any(signals(inner) for op in ops if op.name == "while" for inner in op.walk())
        self.singly = any(map(spins, ops))

    def _bounds(self, number: Typed, count: Typed) -> list[Typed]:
        w, total = self.w, self.job.get("total")
        each, over = w.binary("udiv", total, count), w.binary("urem", total, count)
        return [w.add(w.mul(n, each), w.least(n, over)) for n in (number, w.add(number, 1))]

    def deal(self, threads: Typed, knows_team: Typed) -> None:
        """`knows_team` says whether each thread will know how many there really are."""
        w, job = self.w, self.job
        is_short = w.test("slt", job.get("total"), _SHORT_LAUNCH // self.work if self.is_even else 0)
        is_fixed = w.all_of([knows_team, w.binary("or", is_short, w.test("eq", threads, 1))])
        count = i64(1) if self.in_order else w.select(is_fixed, ZERO, threads)
        job.set("share_count", count)
        shares = w.effect("ptr", f"alloca i8, {w.mul(count, SHARE_BYTES)}, align {SHARE_BYTES}")
        job.set("shares", w.convert("ptrtoint", shares, "i64"))
        with w.count(0, count) as number:
            for bound, address in zip(self._bounds(number, count), job.share(number)):
                w.store(bound, address)

    def _piece(self, left: Typed, team: Typed) -> Typed:
        """Large pieces at first keep a thread in one part of memory; small ones at the end even out the finish."""
        w = self.w
        if self.singly:
            return i64(1)
        parts = w.mul(team, 2) if self.in_order else i64(4)
        return w.intrinsic("smax", w.binary("udiv", left, parts), i64(-(-WORTH_SHARING // self.work)))

    @contextmanager
    def pieces(self, thread: Typed, team: Typed) -> Iterator[list[Typed]]:
        """A loop over the ranges of programs that a thread is to run. Some may be empty."""
        w, job, count = self.w, self.job, self.job.get("share_count")
        turn, piece = w.variable(ZERO), [w.variable(ZERO), w.variable(ZERO)]

        def take(bounds: Sequence[Typed], is_last: Typed) -> None:
            for variable, bound in zip(piece, bounds):
                w.set(variable, bound)
            w.set(turn, w.add(w.get(turn), w.convert("zext", is_last, "i64")))

        def claim() -> None:
            number = w.binary("urem", w.add(thread, w.get(turn)), count)
            (cursor, end), left = job.share(number), job.unclaimed(number)

            def claim_some() -> None:
                size = self._piece(left, team)
                first = w.effect("i64", f"atomicrmw add {cursor}, {size} monotonic")
                take([first, w.least(w.add(first, size), w.load("i64", end))], is_last=FALSE)

            w.branch(w.test("sgt", left, 0), claim_some, lambda: take([ZERO, ZERO], is_last=TRUE))

        with w.repeat(lambda: w.test("slt", w.get(turn), w.intrinsic("smax", count, i64(1)))):
            w.branch(w.test("eq", count, 0), lambda: take(self._bounds(thread, team), is_last=TRUE), claim)
            yield [w.get(end) for end in piece]
