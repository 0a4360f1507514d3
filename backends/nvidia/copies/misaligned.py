"""Copies a dot's operand in wide vectors although its rows start anywhere, as with a pitch of 50257 halves.

cp.async needs four aligned bytes, so such a tile would move an element at a time. Instead a thread loads the two
aligned vectors that its own 16 bytes lie in, and shifts them together:

    memory      | a0 a1 a2 a3 | b0 b1 b2 b3 |
    wanted               x  x   x  x               → a2 a3 b0 b1

A vector is loaded only if it holds a live element. The bytes beside that one may be outside the tensor, but share its
page, so reading them cannot fault, and they are dropped. The mask must be a bound on each axis, and the rows
contiguous by proof, not by a hint.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.cost.registers import registers_of
from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir import types as t
from ....compiler.ir.remarks import Cause, reason
from ....compiler.ir.rules import Rules
from ....compiler.layout.accesses import Access, describe_access
from ....compiler.layout.registers import REGISTER_BYTES
from ....compiler.layout.shared import WIDEST_ACCESS
from ....compiler.llvm.registers import Registers
from ....compiler.llvm.writer import Typed
from ....compiler.lowering.memory import access_vectors
from ....compiler.schedule.async_copies import has_async_copies
from ....compiler.schedule.operands import dots_fed_by, fills_with_zeros
from ..codegen.ptx import operand_list
from ..targets import NARROWEST_ASYNC_COPY, WARP

if TYPE_CHECKING:
    from ..codegen.lowering import NvidiaLowering
    from ..codegen.writer import NvidiaWriter

RULES = Rules()

_MOST_VECTORS = 8  # of one slot, for each thread; all are under way at once, twice over


def _is_misaligned(access: Access) -> bool:
    is_narrow = access.widest * access.itemsize < NARROWEST_ASYNC_COPY
    return is_narrow and access.contiguity * access.itemsize >= WIDEST_ACCESS


def shifting_registers(function: Function, warps: int) -> int:
    """Those that a thread would spend on a loop's misaligned operands: two vectors for each, an address and a room."""
    loops = [op for op in function.body.walk() if op.name == "for" and any(each.name == "dot" for each in op.body.ops)]
    if not loops or not function.allows("misaligned-vectors"):
        return 0
    facts, users = IndexAnalysis(function), function.body.users()
    operands = [op for loop in loops for op in loop.body.ops if dots_fed_by(op, users)]
    return 4 * registers_of((op.result for op in operands if _is_misaligned(describe_access(op, facts))), warps * WARP)


class _Widener(Builder):
    def __init__(self, function: Function, threads: int) -> None:
        super().__init__()
        self.function, self.facts, self.threads = function, IndexAnalysis(function), threads
        self.strict = self.facts.strict  # while the function is whole
        copies = {op.tile: op for op in function.body.walk() if op.name == "ring.async_copy" and "rare" not in op.attrs}
        self.misaligned_bytes: Counter[Op | None] = Counter()  # by the slot that they go to
        for tile, copy in copies.items():
            if _is_misaligned(describe_access(copy, self.facts)):
                self.misaligned_bytes[tile.op] += tile.type.numel * tile.dtype.itemsize

    def rewrite(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for region in op.regions:
                self.rewrite(region)
            self.block, self.location = block, op.location
            if op.name != "ring.async_copy" or not self._widened(op):
                self.append(op)

    def _widened(self, copy: Op) -> bool:
        access, reader = describe_access(copy, self.facts), AffineReader(self, self.facts)
        vectors = self.misaligned_bytes[copy.tile.op] / WIDEST_ACCESS / self.threads
        suits_threads = 1 / 2 <= vectors <= _MOST_VECTORS
        if copy.attrs.get("rare") or not (_is_misaligned(access) and suits_threads and fills_with_zeros(copy)):
            return False
        if self.strict[copy.pointer].axes[access.axis].contiguity * access.itemsize < WIDEST_ACCESS:
            return False
        if not (box := reader.box(copy.mask)) or not reader.are_likely(box.conditions):
            return False
        is_live = self.broadcast(box.alive, access.shape)
        for axis, count in enumerate(box.counts):
            if axis != access.axis:
                is_live = self.and_(is_live, self.lt(self.indices(access.shape, axis), count))
        room = self.select(is_live, self.sub(box.counts[access.axis], self.indices(access.shape, access.axis)), 0)
        attrs = copy.attrs | {"at_once": True} if box.conditions else copy.attrs

        def widely() -> None:
            self.emit(copy.name, *copy.operands[:3], room, copy.tile, **attrs)

        def as_written() -> None:
            self.emit(copy.name, *copy.operands, **attrs, rare=True)

        self.branch(reader.all_of(box.conditions), widely, as_written)
        text = "its rows may not be aligned, so each vector is assembled from aligned loads"
        self.function.remark("access", reason(Cause.UNALIGNED_ROWS, text), copy.location)
        return True


@compiler_pass
def widen_misaligned_copies(function: Function, threads: int) -> None:
    """In place. It gives such a copy its `room`."""
    if function.allows("misaligned-vectors") and function.allows("vectorisation") and has_async_copies(function):
        _Widener(function, threads).rewrite(function.body)


def loaded_misaligned(ctx: NvidiaLowering, copy: Op, pointers: Value, room: Value) -> Value:
    layout, (starts, indices) = copy.pointer.layout, access_vectors(ctx, copy)
    heads = [ctx.take(registers, layout.find(starts)) for registers in (pointers, room)]
    type = copy.other.dtype.with_shape((len(indices),))
    values = ctx.op("nv.load_misaligned", *heads, type=type, footprint=ctx.ownership.footprint(copy))
    return ctx.in_index_order(values, indices)


def _aligned_words(w: NvidiaWriter, address: Typed, is_needed: Typed, offset: int) -> Registers:
    count = WIDEST_ACCESS // REGISTER_BYTES
    # The line's other vectors are wanted next, whatever the pitch.
    text = f"@${count + 1} ld.global.L2::128B.v{count}.b32 {operand_list(0, count)}, [${count}+{offset}];"
    return w.ptx(text, address, is_needed, outputs=["i32"] * count)


def _shifted(w: NvidiaWriter, words: Sequence[Typed], skew: Typed, count: int) -> Registers:
    """The `count` words that start `skew` bytes in."""
    for step in (2, 1):
        is_set = w.compare("icmp ne", w.binary("and", skew, step * REGISTER_BYTES), w.int32(0))
        words = [w.select(is_set, later, own) for own, later in zip(words, words[step:])]
    bits = w.binary("shl", skew, 3)  # the funnel shift takes it modulo 32
    return [w.intrinsic("fshr", high, low, bits) for low, high in zip(words[:count], words[1:])]


@RULES.on("nv.load_misaligned")
def write_load_misaligned(w: NvidiaWriter, op: Op, pointers: Registers, rooms: Registers) -> Registers:
    dtype, found = op.result.dtype, list[Typed]()
    size = op.result.type.numel // len(pointers) * dtype.itemsize
    for pointer, room in zip(pointers, rooms):
        address = w.convert("ptrtoint", pointer, "i64")
        skew, aligned = w.binary("and", w.convert("trunc", address, "i32"), 15), w.binary("and", address, -16)
        live = w.binary("mul", w.intrinsic("smin", room, w.int32(size // dtype.itemsize)), dtype.itemsize)
        reaches_next = w.compare("icmp sgt", w.binary("add", skew, live), w.int32(WIDEST_ACCESS))
        words = _aligned_words(w, aligned, w.compare("icmp sgt", live, w.int32(0)), 0)
        words += _aligned_words(w, aligned, reaches_next, WIDEST_ACCESS)
        words = _shifted(w, words, skew, -(-size // REGISTER_BYTES))
        for n, word in enumerate(words):
            bits = w.binary("shl", w.intrinsic("smax", w.binary("sub", live, n * REGISTER_BYTES), w.int32(0)), 3)
            (dead,) = w.ptx("shl.b32 $0, 0xffffffff, $1;", bits, outputs=["i32"], pure=True)  # 0 from 32 bits on
            words[n] = w.binary("and", word, w.binary("xor", dead, -1))
        found += w.repacked(words, t.int32, dtype)[: size // dtype.itemsize]
    return found
