"""Overlaps memory with arithmetic, by asking ahead for what the next trip of a loop, or the next program, will touch.

It guesses that an access will move as far again as it last did, which works however the kernel spells its pointers.
A wrong guess costs only bandwidth.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ...compiler.ir import Block, Op, Value
from ...compiler.llvm.writer import Typed
from .host import CACHE_LINE
from .indexing import At, row_axis
from .plan import Plan
from .writer import FALSE, ZERO, Variable, VectorWriter, i32, i64

HISTORY = Typed("ptr", "%history")  # words that a thread keeps from one program to the next, zero at first
# The processor itself keeps ahead of shorter rows, and longer ones would push one another out of the cache.
_ROW_BYTES = range(1 << 10, (1 << 16) + 1)
_LOOP_OVERHEAD = 3  # in the units of a loop's cost


@dataclass(frozen=True)
class _Stream:
    last: Variable  # the address of the first element
    jump: Variable
    cursor: Variable  # the next address to ask for, or 0


@dataclass
class _Scope:
    """A block that is being written."""

    first_trip: Typed
    rows: list[Op]  # the accesses that the block's loops prefetch for
    costs: dict[str, tuple[int, int]] = field(default_factory=dict)  # of each such loop, with its tile's size


def _itemsize(access: Op) -> int:
    return access.operands[2].dtype.itemsize


class Prefetcher:
    def __init__(self, w: VectorWriter, plan: Plan, element: Callable[[Value, At], Typed]) -> None:
        self.w, self.plan, self.element = w, plan, element
        self.words = 0
        self._streams: dict[Op, _Stream] = {}
        self._noted: set[Op] = set()
        self._scopes: list[_Scope] = []

    def _word(self) -> Variable:
        self.words += 1
        return Variable(self.w.advance(HISTORY, "i64", self.words - 1).name, "i64")

    def enter(self, block: Block, first_trip: Typed = FALSE) -> None:
        """A row that is reduced is read, worked on and written in separate loops, which leaves memory idle in turn."""
        varying = set(block.args if self._scopes else ())
        for op in block.ops:
            if op.name == "program_id" or not varying.isdisjoint(op.operands):
                varying.update(op.results)
        sizes = {op.operands[0].type.numel for op in block.ops if op.name in ("reduce", "scan")}
        rows = [op for op in block.ops if self._is_long_row(op) and op.operands[0] in varying]
        rows = [op for op in rows if op.operands[0].type.numel in sizes]
        for op in (*rows, *(load for op in block.ops for load in self.plan.loads_before.get(op, ()))):
            self._streams[op] = _Stream(self._word(), self._word(), self._word())
        self._scopes.append(_Scope(first_trip, rows))

    def leave(self) -> None:
        """Shares out the prefetching among the block's loops, in proportion to their arithmetic."""
        costs = self._scopes.pop().costs
        for name, (cost, size) in costs.items():
            total = sum(other for other, same in costs.values() if same == size)
            self.w.declarations[name] = f"{name} = private constant i64 {-(-256 * cost // total)}"

    def _is_long_row(self, op: Op) -> bool:
        if op.name not in ("load", "store") or not (shape := op.operands[0].shape):
            return False
        step = self.plan.steps.along(op.operands[0], row_axis(shape))
        one_row = op.operands[0].type.numel == max(shape)
        return one_row and step is not None and step.amount == 1 and max(shape) * _itemsize(op) in _ROW_BYTES

    def _address(self, access: Op, index: tuple[Typed, ...]) -> Typed:
        return self.w.convert("ptrtoint", self.element(access.operands[0], At(index)), "i64")

    def note(self, access: Op) -> None:
        """An access is about to run."""
        if access in self._streams and access not in self._noted:
            self._noted.add(access)
            w, stream = self.w, self._streams[access]
            first = self._address(access, (ZERO,) * len(access.operands[0].shape))
            jump = w.select(self._scopes[-1].first_trip, w.get(stream.jump), w.binary("sub", first, w.get(stream.last)))
            w.set(stream.last, first)
            w.set(stream.jump, jump)
            w.set(stream.cursor, w.binary("add", first, jump))

    def stop(self, access: Op, condition: Typed) -> None:
        """Ask for nothing until the access next runs."""
        if access in self._streams:
            cursor = self._streams[access].cursor
            self.w.set(cursor, self.w.select(condition, ZERO, self.w.get(cursor)))

    def _fetch(self, address: Typed, offset: Typed | int) -> None:
        pointer = self.w.convert("inttoptr", self.w.binary("add", address, offset), "ptr")
        self.w.call("void", "llvm.prefetch.p0", pointer, i32(0), i32(3), i32(1))  # to read, into every level, as data

    def for_loop(self, size: int, cost: int) -> Callable[[int], None]:
        """What a loop over `size` elements calls in each trip, with the number that the trip covers."""
        w, scope = self.w, self._scopes[-1]
        rows, name = [op for op in scope.rows if op.operands[0].type.numel == size], w.fresh("@share")
        if rows:
            scope.costs[name] = cost + _LOOP_OVERHEAD, size

        def fetch(width: int) -> None:
            for op in rows:
                cursor, span = self._streams[op].cursor, width * _itemsize(op)
                address = w.get(cursor)
                advance = w.binary("lshr", w.add(w.mul(w.load("i64", Typed("ptr", name)), span), 255), 8)
                advance = w.select(w.test("eq", address, 0), ZERO, advance)
                for offset in range(0, span, CACHE_LINE):
                    w.branch(w.test("sgt", advance, offset), lambda a=address, n=offset: self._fetch(a, n))  # type: ignore[misc]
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
                at_once, span = -(-rows // blocks), columns * _itemsize(load)
                stop = w.least(w.mul(w.add(number, 1), at_once), i64(rows))
                with w.count(w.mul(number, at_once), stop) as row:
                    address = w.binary("add", self._address(load, (row, ZERO)), w.get(self._streams[load].jump))
                    for offset in (*range(0, span, CACHE_LINE), span - 1):
                        self._fetch(address, offset)

        return fetch
