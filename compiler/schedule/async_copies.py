"""Keeps the asynchronous copies that threads make into a ring both wide and small."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..analysis.along import Along, AxisLost, extends, operands_along
from ..analysis.index import AffineReader, IndexAnalysis
from ..analysis.index.addresses import modulo, terms_of
from ..analysis.sources import inputs_first, is_index_arithmetic, sources
from ..ir import Block, Builder, Function, Op, Value, compiler_pass
from ..ir.planned import has_room, slot_layout
from ..ir.types import Shape, int64
from ..layout.accesses import describe_access
from ..layout.shared import WIDEST_ACCESS
from ..passes.signs import assuming_sign, sign_test

_MOST_COPIES = 32  # that one thread has under way; more would spill, so they become a loop
_MOST_NARROW_COPIES = 8  # of those that it need not wait for: they gain nothing by number, and each holds an address


def has_async_copies(function: Function) -> bool:
    return any(op.name == "ring.async_copy" for op in function.body.walk())


class _AsyncCopies(Builder):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.facts = IndexAnalysis(function)

    def rewrite(self, block: Block, replace: Callable[[Op], None]) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for region in op.regions:
                self.rewrite(region, replace)
            self.block, self.location = block, op.location
            (replace if op.name == "ring.async_copy" else self.append)(op)

    def _is_aligned_if_its_base_is(self, pointer: Value) -> bool:
        """For a base that was made from an integer, as from a table of tensors. Nothing is known of one, but hardly
        any is misaligned."""
        if pointer.shape or not pointer.dtype.is_ptr():
            return False
        unknown = modulo(terms_of(pointer), WIDEST_ACCESS, self.facts)
        return bool(unknown) and all(term and term.op and term.dtype.is_ptr() for term in unknown)

    def by_sign(self, copy: Op) -> None:
        reader, tests, assumed = AffineReader(self, self.facts), [], dict[Value, Value]()
        unwraps = False
        for op in sources(copy.operands[:1], is_index_arithmetic):
            operands = [assumed.get(operand, operand) for operand in op.operands]
            if test := sign_test(op, reader):
                tests.append(test)
                unwraps |= op.attrs.get("masked", False)
                assumed[op.result] = assuming_sign(self, op, operands)
            elif op.name == "broadcast" and self._is_aligned_if_its_base_is(pointer := op.operands[0]):
                tests.append(self.eq(self.and_(self.bitcast(pointer, int64), WIDEST_ACCESS - 1), 0))
                aligned = self.op("hint", pointer, fact="divisibility", values=(WIDEST_ACCESS,))
                assumed[op.result] = self.broadcast(aligned, op.result.shape)
            elif operands != op.operands:
                assumed[op.result] = self.op(op.name, *operands, **op.attrs)
        pointer, *rest = copy.operands
        usual = Op(copy.name, [assumed.get(pointer, pointer), *rest], copy.attrs | {"at_once": True}, (), copy.location)
        if not unwraps and describe_access(usual, self.facts).widest <= describe_access(copy, self.facts).widest:
            self.append(copy)
            return

        def as_usual() -> None:
            self.append(usual)

        def as_written() -> None:
            self.emit(copy.name, *copy.operands, **usual.attrs, rare=True)

        self.branch(reader.all_of(tests), as_usual, as_written)

    def in_parts(self, copy: Op, threads: int, smallest_asynchronous: int) -> None:
        slot = copy.tile
        access = describe_access(copy, self.facts)
        narrow = smallest_asynchronous <= access.widest * access.itemsize < WIDEST_ACCESS or has_room(copy)
        each = 1 if copy.attrs.get("rare") else access.widest * (_MOST_NARROW_COPIES if narrow else _MOST_COPIES)
        shape = _part_shape(slot.shape, slot_layout(slot).inner_axis, threads * each)
        counts = [whole // part for whole, part in zip(slot.shape, shape)]

        def part(index: Value) -> None:
            operands, starts = copy.operands[:-1], []
            for axis, (size, count) in enumerate(zip(shape, counts)):
                starts.append(self.mul(self.rem(self.quot(index, math.prod(counts[axis + 1 :])), count), size))
                if count > 1:
                    operands = self._cut([(value, axis) for value in operands], starts[-1], size)
            view = self.op("ring.part", slot, *starts, shape=shape)
            self.append(Op(copy.name, [*operands, view], copy.attrs | {"at_once": True}, (), copy.location))

        with suppress(AxisLost):
            if shape != slot.shape:
                self.loop(self.constant(math.prod(counts)), [], part, rolled=True)
                return
        if shape != slot.shape:
            copy.attrs.pop("rare", None)  # it stays whole, and so needs as many threads as any other
        self.append(copy)

    def _cut(self, tiles: Sequence[Along], start: Value, count: int) -> list[Value]:
        """Rebuilds tiles for the `count` indices from `start` along an axis."""
        done: dict[Along, Value] = {}
        for value, axis in inputs_first(tiles, operands_along):
            operands = [done[operand] for operand in operands_along((value, axis))]
            maker = value.op if extends(value, axis) else None
            done[value, axis] = part_of(self, maker, operands, axis, start, count) if maker else value
        return [done[tile] for tile in tiles]


def part_of(b: Builder, op: Op, operands: Sequence[Value], axis: int, start: Value, count: int) -> Value:
    """Index arithmetic for the `count` indices from `start` along an axis, from those parts of its operands."""
    value = op.result
    shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])
    if op.name == "constant":
        return b.constant(value.constant, value.type.with_shape(shape))
    if op.name == "arange":
        return b.add(b.op("arange", size=count), start)
    attrs = op.attrs | {"shape": shape} if "shape" in op.attrs else dict(op.attrs)
    if op.name == "hint":  # a promise about the start of a run is not one about a place inside it
        attrs["values"] = tuple(min(n, count) if at == axis else n for at, n in enumerate(attrs["values"]))
    return b.op(op.name, *operands, **attrs)


def _part_shape(shape: Shape, inner_axis: int, most: int) -> Shape:
    """The largest part of at most `most` elements, with rows that are whole if they fit."""
    part = [1] * len(shape)
    for axis in dict.fromkeys([inner_axis % len(shape), *reversed(range(len(shape)))]):
        part[axis] = min(shape[axis], most // math.prod(part))
    return tuple(part)


@compiler_pass
def split_async_copies_by_sign(function: Function) -> None:
    """Branches on the sign of wrapped indices, and on the alignment of a pointer that was read from memory, where
    knowing it makes a copy wider. The other arm is `rare`.

        copy(p + (start + k) % n)   →   if 0 <= start: copy(p + hint(start + k) % n)
                                        else: copy(p + (start + k) % n, rare=True)
    """
    if function.allows("sign-versioning") and has_async_copies(function):
        copies = _AsyncCopies(function)
        copies.rewrite(function.body, copies.by_sign)


@compiler_pass
def shape_async_copies(function: Function, threads: int, smallest_asynchronous: int) -> Function:
    """Works in place. `threads` do each copy, and need not wait for copies of `smallest_asynchronous` bytes or more.
    A rare copy goes an element to a thread, and so costs the kernel neither registers nor much code.

        copy(pointers, slot)   →   for part in range(4): copy(that part's pointers, ring.part(slot, part))
    """
    if has_async_copies(function):
        copies = _AsyncCopies(function)
        copies.rewrite(function.body, lambda copy: copies.in_parts(copy, threads, smallest_asynchronous))
    return function
