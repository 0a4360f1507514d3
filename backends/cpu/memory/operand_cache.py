"""The packed-operand cache: a thread keeps dots' operands during a launch, so that later programs find them ready.

Each `keep` (reuse.py) has an operand cache: a hash table, and a ring of slots that each hold a key and a tile. Slots
are filled in order, so the tiles that a loop went through lie one after another, and the next is found without the
table.

Filling a ring that nobody reads would only flush the processor's caches. So an *idle* cache passes every tile through
its first slot, and merely notes hashes until one comes again. A cache goes idle when its ring has been filled without a
hit, and starts a launch as it ended the last.

A hit compares the whole key, bit for bit, so hashes and stale entries can only cost time.

Arguments may overlap in any way. So a cache that a write can precede notes the range of addresses that its tiles came
from, and a write into that range empties it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....compiler.ir import Function, Op
from ....compiler.ir.types import int8
from ....compiler.llvm.writer import Typed
from ..codegen.address_ranges import Interval, address_range, hull
from ..codegen.dot import packed
from ..codegen.elements import Elements
from ..codegen.scratch import Buffer
from ..codegen.writer import FALSE, ZERO, i64
from ..host import CACHE_LINE
from ..transforms.reuse import writes_before

ARENA = Typed("ptr", "%arena")  # the memory for a thread's operand caches
ARENA_BYTES = 40 << 20  # room for both operands of a 2048³ product. Only what is used is ever touched.
HINTS = Typed("ptr", "%hints")  # a byte for each operand cache that outlives the launch: whether it paid
_TABLE_BITS = 12
_TABLE_BYTES = 8 << _TABLE_BITS
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)  # 2^64 over the golden ratio


class OperandCache:
    def __init__(self, elements: Elements, keep: Op, number: int, count: int, watches: bool) -> None:
        self.elements, self.w, self.keep, self.number, self.watches = elements, elements.w, keep, number, watches
        room = ARENA_BYTES // count // CACHE_LINE * CACHE_LINE
        self.start = number * room
        self.key_bytes = -(-8 * len(keep.operands) // CACHE_LINE) * CACHE_LINE
        self.slot_bytes = self.key_bytes + packed(self.w, keep, ARENA).size
        self.capacity = (room - _TABLE_BYTES) // self.slot_bytes
        word = elements.history.word
        self.misses = word()
        self.keeping = word()  # 0 while it is idle
        self.paid = word()  # whether a tile has been found since the first slot was filled
        self.filled = word()  # how many slots hold a tile
        self.vacant = word()  # the slot to fill next
        self.current = word()
        self.low, self.high = word(), word()  # the addresses that the tiles came from, if it `watches` them

    def _slot(self, number: Typed) -> Typed:
        w = self.w
        return w.advance(ARENA, "i8", w.add(w.mul(number, self.slot_bytes), self.start + _TABLE_BYTES))

    def _holds(self, number: Typed, key: Sequence[Typed]) -> Typed:
        w = self.w

        def matches() -> Typed:
            stored = [w.load("i64", w.advance(self._slot(number), "i64", n)) for n in range(len(key))]
            return w.all_of(w.test("eq", *pair) for pair in zip(stored, key))

        # The table is never cleared, so the number may be anything.
        return w.choose(w.test("ult", number, w.get(self.filled)), "i1", matches, lambda: FALSE)

    def _word(self, scalar: Typed) -> Typed:
        w = self.w
        if scalar.type == "ptr":
            return w.convert("ptrtoint", scalar, "i64")
        bits = w.convert("bitcast", scalar, {"float": "i32", "double": "i64"}.get(scalar.type, scalar.type))
        return w.convert("zext", bits, "i64")

    def _hash(self, key: Sequence[Typed]) -> Typed:
        w, total = self.w, ZERO
        for word in key:
            total = w.binary("mul", w.binary("xor", w.binary("xor", total, w.binary("lshr", total, 32)), word), _MIXER)
        return total

    def _hint(self) -> Typed:
        return self.w.advance(HINTS, "i8", self.number)

    def _set_hint(self, paid: int) -> None:
        self.w.line(f"store atomic i8 {paid}, {self._hint()} monotonic, align 1")

    def _begin(self) -> None:
        w = self.w
        hint = w.effect("i8", f"load atomic i8, {self._hint()} monotonic, align 1")
        w.set(self.keeping, w.convert("zext", hint, "i64"))
        self._set_hint(0)

    def _empty(self) -> None:
        for word in (self.filled, self.vacant, self.low, self.high):
            self.w.set(word, ZERO)

    def _admit(self, key: Sequence[Typed], hash: Typed, entry: Typed) -> Typed:
        """The slot for a tile that was not found."""
        w = self.w
        w.branch(w.test("eq", w.get(self.misses), 0), self._begin)
        w.set(self.misses, w.add(w.get(self.misses), 1))
        stamp = w.binary("add", hash, w.get(self.misses))

        def go_idle() -> None:
            self._empty()
            w.set(self.keeping, ZERO)

        def wake() -> None:
            w.set(self.keeping, i64(1))
            self._set_hint(1)

        def start_again() -> None:
            w.set(self.vacant, ZERO)
            w.branch(w.test("eq", w.get(self.paid), 0), go_idle)
            w.set(self.paid, ZERO)

        def note() -> None:
            age = w.binary("sub", stamp, w.load("i64", entry))  # of the last tile with this hash, in misses
            w.branch(w.test("ult", w.binary("add", age, -1), self.capacity), wake)
            w.store(stamp, entry)

        def insert() -> Typed:
            number = w.get(self.vacant)
            for n, word in enumerate(key):
                w.store(word, w.advance(self._slot(number), "i64", n))
            w.store(number, entry)
            w.set(self.vacant, w.add(number, 1))
            w.set(self.filled, w.intrinsic("smax", w.get(self.filled), w.add(number, 1)))
            if self.watches:
                self._watch()
            return number

        w.branch(w.test("eq", w.get(self.vacant), self.capacity), start_again)
        w.branch(self._is_idle(), note)
        return w.choose(self._is_idle(), "i64", lambda: ZERO, insert)

    def _watch(self) -> None:
        w = self.w
        for load in (op for op in self.keep.walk() if op.name == "load"):
            own = address_range(self.elements, load.operands[0])
            both = hull(w, *own, w.get(self.low), w.get(self.high))
            is_first = w.test("eq", w.get(self.high), 0)
            w.set(self.low, w.select(is_first, own.low, both.low))
            w.set(self.high, both.high)

    def forget_if_overwritten(self, written: Interval) -> None:
        w = self.w
        w.branch(w.negate(written.is_apart_from(w, Interval(w.get(self.low), w.get(self.high)))), self._empty)

    def _tile(self, number: Typed) -> Buffer:
        return packed(self.w, self.keep, self.w.advance(self._slot(number), "i8", self.key_bytes))

    def _is_idle(self) -> Typed:
        return self.w.test("eq", self.w.get(self.keeping), 0)

    def fetch(self, make: Callable[[Buffer], None]) -> Buffer:
        """The tile for the present key. `make` writes it, if it is not in the operand cache."""
        w, key = self.w, [self._word(self.elements.scalars[value]) for value in self.keep.operands]
        guess = w.add(w.get(self.current), 1)
        w.set(self.current, guess)

        def look_up() -> None:
            hash = self._hash(key)
            entry = w.advance(w.advance(ARENA, "i8", self.start), "i64", w.binary("lshr", hash, 64 - _TABLE_BITS))
            number = w.load("i64", entry)

            def hit() -> None:
                w.set(self.current, number)
                w.set(self.paid, i64(1))
                self._set_hint(1)

            def miss() -> None:
                admitted = self._admit(key, hash, entry)
                w.set(self.current, admitted)
                make(self._tile(admitted))

            w.branch(self._holds(number, key), hit, miss)

        w.branch(self._holds(guess, key), lambda: w.set(self.paid, i64(1)), look_up)
        current = w.get(self.current)
        following = self._slot(w.add(current, w.get(self.keeping)))
        self.elements.next_slots[self.keep.result] = Buffer(0, int8, (self.slot_bytes,), (1,), following)
        return self._tile(current)


class OperandCaches:
    """Those of one kernel."""

    def __init__(self, elements: Elements, function: Function) -> None:
        keeps = [op for op in function.body.walk() if op.name == "keep"]
        self.elements = elements
        self._threats = {keep: writes_before(function, keep) for keep in keeps}
        self.of = {op: OperandCache(elements, op, n, len(keeps), bool(self._threats[op])) for n, op in enumerate(keeps)}

    def before_write(self, write: Op) -> None:
        """Arguments may overlap, and a program must then see what it wrote itself."""
        for keep, threats in self._threats.items():
            if write in threats:
                self.of[keep].forget_if_overwritten(address_range(self.elements, write.operands[0]))
