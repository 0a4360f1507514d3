"""Overlaps memory with arithmetic, by asking ahead for what the next iteration or the next program will touch.

It guesses that an access will move as far again as it last did, which works however the kernel spells its pointers.
A wrong guess costs only bandwidth. What a `dot` asks for while it works is in lookahead.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ....compiler.ir import Block, Op, Value
from ....compiler.llvm.writer import Typed
from ..analysis.indexing import At
from ..analysis.plan import Plan
from ..analysis.streams import itemsize, tile_bytes
from ..codegen.history import History
from ..codegen.writer import TRUE, ZERO, Variable, VectorWriter, i64
from ..host import CACHE_LINE
from ..runtime.job import JOB

_LOOP_OVERHEAD = 3  # in the units of a loop's cost
_SHARE_BITS = 8  # after the binary point
_NEARBY = 1 << 18  # bytes. A longer jump is believed only when it comes twice.
_HOPS_AHEAD = 4
# Each loop takes up a row's cursor where the last left it, and LLVM's time doubles with every two links of that chain.
_MOST_LOOPS = 8
_FIRST_LEVEL_ROW = 1 << 13  # bytes. A longer one would push out the row that is being worked on.


@dataclass(frozen=True)
class Track:
    """What a thread remembers of an access."""

    last: Variable  # the address of its first element
    jump: Variable
    wanted: Variable  # all ones, or 0 if there is nothing to ask for
    cursor: Variable  # for a row: the next address to ask for, counted from the job's, which is harmless


class Prefetcher:
    def __init__(self, w: VectorWriter, plan: Plan, history: History, element: Callable[[Value, At], Typed]) -> None:
        self.w, self.plan, self.history, self.element = w, plan, history, element
        self._tracks: dict[Op, Track] = {}
        self._noted: set[Op] = set()
        self._iterations: list[Typed | None] = []  # for each region around the code that is being written
        self._rows: list[Op] = []
        self._rows_depth = 0
        self._costs: dict[str, tuple[int, int]] = {}  # of each loop that prefetches the rows, with its tile's size

    def track(self, access: Op) -> Track:
        if access not in self._tracks:
            self._tracks[access] = Track(*(self.history.word() for _ in range(4)))
        return self._tracks[access]

    @property
    def iteration(self) -> Typed | None:
        """The index of the `for` whose body is being written."""
        return self._iterations[-1]

    @contextmanager
    def inside(self, block: Block, iteration: Typed | None) -> Iterator[None]:
        self._iterations.append(iteration)
        if rows := self.plan.streams.rows.get(block):
            self._rows, self._rows_depth, self._costs = rows, len(self._iterations), {}
        yield
        self._iterations.pop()
        if rows:
            self._rows = []
            # Now that all the loops are known, each takes a share in proportion to its arithmetic.
            for name, (cost, size) in self._costs.items():
                total = sum(other for other, same in self._costs.values() if same == size)
                self.w.declarations[name] = f"{name} = private constant i64 {-(-(cost << _SHARE_BITS) // total)}"

    def address(self, access: Op, index: tuple[Typed, ...]) -> Typed:
        return self.w.convert("ptrtoint", self.element(access.operands[0], At(index)), "i64")

    def note(self, access: Op) -> None:
        """An access is about to run."""
        w, is_row, is_hop = self.w, access in self._rows, access in self.plan.streams.hops
        feeds_dot = any(access in loads for loads in self.plan.loads_before.values())
        if access in self._noted or not (is_row or is_hop or feeds_dot or access in self.plan.streams.strips):
            return
        self._noted.add(access)
        track, first = self.track(access), self.address(access, (ZERO,) * len(access.operands[0].shape))

        def record() -> None:
            jump, earlier = w.binary("sub", first, w.get(track.last)), w.get(track.jump)
            # the leap back to the start of a loop says nothing about its next iteration
            if feeds_dot and self.iteration:
                jump = w.select(w.test("eq", self.iteration, 0), earlier, jump)
            believed = TRUE if feeds_dot else w.binary("or", w.test("ule", jump, _NEARBY), w.test("eq", jump, earlier))
            following = w.binary("sub", w.binary("add", first, jump), w.convert("ptrtoint", JOB, "i64"))
            w.set(track.last, first)
            w.set(track.jump, jump)
            w.set(track.wanted, w.select(believed, i64(-1), ZERO))
            w.set(track.cursor, w.select(believed, following, ZERO))
            for offset in range(0, tile_bytes(access) + 1, CACHE_LINE) if is_hop else ():
                w.prefetch(w.binary("add", first, w.binary("mul", jump, _HOPS_AHEAD)), offset)

        first_iterations = [
            w.test("eq", iteration, 0) for iteration in self._iterations[self._rows_depth :] if iteration
        ]
        w.branch(w.all_of(first_iterations) if is_row else TRUE, record)

    def stop(self, access: Op, condition: Typed) -> None:
        """Ask for no more of a row until the next begins."""
        if access in self._rows:
            for word in (self.track(access).wanted, self.track(access).cursor):
                self.w.set(word, self.w.select(condition, ZERO, self.w.get(word)))

    def for_strip(self, access: Op, pointer: Typed, width: int) -> None:
        """`width` consecutive elements are about to be accessed."""
        if access in self.plan.streams.strips:
            w = self.w
            address = w.binary("add", w.convert("ptrtoint", pointer, "i64"), w.get(self.track(access).jump))
            for offset in range(0, width * itemsize(access), CACHE_LINE):
                w.prefetch(address, offset)

    def for_loop(self, size: int, cost: int) -> Callable[[int], None]:
        """What a loop over `size` elements calls in each iteration, with the number that the iteration covers."""
        w, rows, name = self.w, [op for op in self._rows if op.operands[0].type.numel == size], self.w.fresh("@share")
        if len(self._costs) == _MOST_LOOPS:
            rows = []
        if rows:
            self._costs[name] = cost + _LOOP_OVERHEAD, size

        def fetch(width: int) -> None:
            for op in rows:
                track, span = self.track(op), width * itemsize(op)
                share, cursor = w.mul(w.load("i64", Typed("ptr", name)), span), w.get(track.cursor)
                advance = w.binary("lshr", w.add(share, (1 << _SHARE_BITS) - 1), _SHARE_BITS)
                address = w.binary("add", cursor, w.convert("ptrtoint", JOB, "i64"))
                level = 1 if tile_bytes(op) <= _FIRST_LEVEL_ROW else 2
                for offset in range(0, span, CACHE_LINE):  # LLVM will know the share, and leave no branch
                    w.branch(w.test("sgt", advance, offset), partial(w.prefetch, address, offset, level))
                w.set(track.cursor, w.binary("add", cursor, w.binary("and", advance, w.get(track.wanted))))

        return fetch
