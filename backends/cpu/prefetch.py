"""Overlaps memory with arithmetic, by asking ahead for what the next trip of a loop, or the next program, will touch.

It guesses that an access will move as far again as it last did, which works however the kernel spells its pointers.
A wrong guess costs only bandwidth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ...compiler.ir import Block, Op, Value
from ...compiler.llvm.writer import Typed
from .host import CACHE_LINE
from .indexing import At
from .plan import Plan
from .streams import itemsize
from .writer import FALSE, TRUE, ZERO, Variable, VectorWriter, i32, i64

HISTORY = Typed("ptr", "%history")  # words that a thread keeps from one program to the next, zero at first
_LOOP_OVERHEAD = 3  # in the units of a loop's cost
_SHARE_BITS = 8  # after the binary point
_FARTHEST_ROW = 1 << 18  # bytes


@dataclass(frozen=True)
class _History:
    last: Variable  # the address of the access's first element
    jump: Variable
    cursor: Variable  # for a row: the next address to ask for, or 0


class Prefetcher:
    def __init__(self, w: VectorWriter, plan: Plan, element: Callable[[Value, At], Typed]) -> None:
        self.w, self.plan, self.element = w, plan, element
        self.words = 0
        self._histories: dict[Op, _History] = {}
        self._noted: set[Op] = set()
        self._first_trips: list[Typed] = []  # of the loops around the code that is being written
        self._rows: list[Op] = []
        self._rows_depth = 0
        self._costs: dict[str, tuple[int, int]] = {}  # of each loop that prefetches the rows, with its tile's size

    def _history(self, access: Op) -> _History:
        def word() -> Variable:
            self.words += 1
            return Variable(self.w.at_entry(f"getelementptr i64, {HISTORY}, i64 {self.words - 1}").name, "i64")

        if access not in self._histories:
            self._histories[access] = _History(word(), word(), word())
        return self._histories[access]

    @contextmanager
    def inside(self, block: Block, first_trip: Typed) -> Iterator[None]:
        self._first_trips.append(first_trip)
        if rows := self.plan.streams.rows.get(block):
            self._rows, self._rows_depth, self._costs = rows, len(self._first_trips), {}
        yield
        self._first_trips.pop()
        if rows:
            self._rows = []
            # Now that all the loops are known, each takes a share in proportion to its arithmetic.
            for name, (cost, size) in self._costs.items():
                total = sum(other for other, same in self._costs.values() if same == size)
                self.w.declarations[name] = f"{name} = private constant i64 {-(-(cost << _SHARE_BITS) // total)}"

    def _address(self, access: Op, index: tuple[Typed, ...]) -> Typed:
        return self.w.convert("ptrtoint", self.element(access.operands[0], At(index)), "i64")

    def note(self, access: Op) -> None:
        """An access is about to run."""
        w, is_row = self.w, access in self._rows
        feeds_dot = any(access in loads for loads in self.plan.loads_before.values())
        if access in self._noted or not (is_row or feeds_dot or access in self.plan.streams.strips):
            return
        self._noted.add(access)
        history, first = self._history(access), self._address(access, (ZERO,) * len(access.operands[0].shape))

        def record() -> None:
            jump = w.binary("sub", first, w.get(history.last))
            if feeds_dot:  # the leap back to the start of a loop says nothing about its next trip
                jump = w.select(self._first_trips[-1], w.get(history.jump), jump)
            w.set(history.last, first)
            w.set(history.jump, jump)
            w.set(history.cursor, w.select(w.test("ule", jump, _FARTHEST_ROW), w.binary("add", first, jump), ZERO))

        loops = [first_trip for first_trip in self._first_trips[self._rows_depth :] if first_trip != FALSE]
        w.branch(w.all_of(loops) if is_row else TRUE, record)

    def stop(self, access: Op, condition: Typed) -> None:
        """Ask for no more of a row until the next begins."""
        if access in self._rows:
            cursor = self._history(access).cursor
            self.w.set(cursor, self.w.select(condition, ZERO, self.w.get(cursor)))

    def _fetch(self, address: Typed, offset: int) -> None:
        pointer = self.w.convert("inttoptr", self.w.binary("add", address, offset), "ptr")
        self.w.call("void", "llvm.prefetch.p0", pointer, i32(0), i32(3), i32(1))  # to read, into every level, as data

    def for_strip(self, access: Op, pointer: Typed, width: int) -> None:
        """`width` consecutive elements are about to be accessed."""
        if access in self.plan.streams.strips:
            address = self.w.binary(
                "add", self.w.convert("ptrtoint", pointer, "i64"), self.w.get(self._history(access).jump)
            )
            for offset in range(0, width * itemsize(access), CACHE_LINE):
                self._fetch(address, offset)

    def for_loop(self, size: int, cost: int) -> Callable[[int], None]:
        """What a loop over `size` elements calls in each trip, with the number that the trip covers."""
        w, rows, name = self.w, [op for op in self._rows if op.operands[0].type.numel == size], self.w.fresh("@share")
        if rows:
            self._costs[name] = cost + _LOOP_OVERHEAD, size

        def fetch(width: int) -> None:
            for op in rows:
                cursor, span = self._history(op).cursor, width * itemsize(op)
                share, address = w.mul(w.load("i64", Typed("ptr", name)), span), w.get(cursor)
                advance = w.binary("lshr", w.add(share, (1 << _SHARE_BITS) - 1), _SHARE_BITS)
                advance = w.select(w.test("eq", address, 0), ZERO, advance)
                for offset in range(0, span, CACHE_LINE):
                    w.branch(w.test("sgt", advance, offset), partial(self._fetch, address, offset))
                w.set(cursor, w.binary("add", address, advance))

        return fetch

    def for_dot(self, dot: Op, blocks: int) -> Callable[[], None]:
        """What a product calls before each of its `blocks` blocks."""
        w, turn = self.w, self.w.variable(ZERO)

        def fetch() -> None:
            number = w.get(turn)
            w.set(turn, w.add(number, 1))
            for load in self.plan.loads_before.get(dot, ()):
                rows, columns = load.result.shape
                at_once, span = -(-rows // blocks), columns * itemsize(load)
                with w.count(w.mul(number, at_once), w.least(w.mul(w.add(number, 1), at_once), i64(rows))) as row:
                    address = w.binary("add", self._address(load, (row, ZERO)), w.get(self._history(load).jump))
                    for offset in (*range(0, span, CACHE_LINE), span - 1):
                        self._fetch(address, offset)

        return fetch
