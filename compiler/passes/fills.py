"""Keeps the threads' own copies into a ring both wide and small."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.affine import AffineReader
from ..analysis.axes import AxisAnalysis
from ..analysis.sources import inputs_first, is_index_arithmetic, sources
from ..ir import Block, Builder, Function, Op, Value
from ..ir.planned import slot_layout
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..layout.shared import WIDEST_ACCESS
from .signs import assuming_sign, sign_test

_MOST_COPIES = 32  # that one thread has under way; more would spill, so they become a loop
_Along = tuple[Value, int]  # a tile, and one of its axes


class _NotIndexArithmetic(Exception):
    pass


def _extends(value: Value, axis: int) -> bool:
    return bool(value.shape) and value.shape[axis] > 1


def _operands_along(tile: _Along) -> list[_Along]:
    """What a tile is made from, each with the axis that becomes this one."""
    value, axis = tile
    if not _extends(value, axis):
        return []
    op = value.op
    if op is None or not is_index_arithmetic(op):
        raise _NotIndexArithmetic
    if op.name == "reshape":
        (source,) = op.operands
        new, old = ([n for n, size in enumerate(side.shape) if size > 1] for side in (value, source))
        if [value.shape[n] for n in new] != [source.shape[n] for n in old]:
            raise _NotIndexArithmetic
        axis = old[new.index(axis)]
    elif op.name == "permute":
        axis = op.attrs["order"][axis]
    return [(operand, axis) for operand in op.operands]


class _Fills(Builder):
    def __init__(self, function: Function, hardware: Hardware, threads: int) -> None:
        super().__init__()
        self.axes, self.threads = AxisAnalysis(function), threads
        self.fewest_rows = hardware.bank_row // WIDEST_ACCESS  # after which a swizzle repeats

    def rewrite(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            for region in op.regions:
                self.rewrite(region)
            self.block, self.location = block, op.location
            if op.name == "ring.fill":
                self._by_sign(op)
            else:
                self.append(op)

    def _by_sign(self, fill: Op) -> None:
        """Branches on the sign of wrapped indices, where knowing it makes the copy wider."""
        reader, tests, assumed = AffineReader(self), [], dict[Value, Value]()
        for op in sources(fill.operands[:1], is_index_arithmetic):
            operands = [assumed.get(operand, operand) for operand in op.operands]
            if test := sign_test(op, reader, self.axes):
                tests.append(test)
                operands = [*assuming_sign(self, *operands)]
            if operands != op.operands:
                assumed[op.result] = self.op(op.name, *operands, **op.attrs)
        pointer, *rest = fill.operands
        hopeful = Op(fill.name, [assumed.get(pointer, pointer), *rest], fill.attrs, (), fill.location)
        if describe_access(hopeful, self.axes).widest > describe_access(fill, self.axes).widest:
            self.branch(reader.all_of(tests), lambda: self._in_parts(hopeful, True), lambda: self._in_parts(fill, True))
        else:
            self._in_parts(fill, False)

    def _in_parts(self, fill: Op, nested: bool) -> None:
        access, slot = describe_access(fill, self.axes), fill.operands[3]
        axis = 1 - slot_layout(slot).inner_axis
        copies = slot.type.numel // access.widest // self.threads
        rows = max(self.fewest_rows, slot.shape[axis] * _MOST_COPIES // max(1, copies)) if len(slot.shape) == 2 else 0
        attrs = {**fill.attrs, "at_once": True}

        def part(index: Value) -> None:
            start = self.mul(index, rows)
            operands = self._cut([(value, axis) for value in fill.operands[:3]], start, rows)
            self.emit(fill.name, *operands, self.op("ring.rows", slot, start, axis=axis, count=rows), **attrs)

        try:
            if 0 < rows < slot.shape[axis]:
                self.loop(self.constant(slot.shape[axis] // rows), [], part)
                return
        except _NotIndexArithmetic:
            pass
        self.emit(fill.name, *fill.operands, **(attrs if nested else fill.attrs))

    def _cut(self, tiles: Sequence[_Along], start: Value, count: int) -> list[Value]:
        """Rebuilds tiles for the `count` indices from `start` along an axis."""
        done: dict[_Along, Value] = {}
        for value, axis in inputs_first(tiles, _operands_along):
            op, shape = value.op, (*value.shape[:axis], count, *value.shape[axis + 1 :])
            if op is None or not _extends(value, axis):
                part = value
            elif op.name == "constant":
                part = self.constant(value.constant, value.type.with_shape(shape))
            elif op.name == "arange":
                part = self.add(self.op("arange", size=count), start)
            else:
                attrs = {**op.attrs, "shape": shape} if "shape" in op.attrs else op.attrs
                part = self.op(op.name, *(done[operand] for operand in _operands_along((value, axis))), **attrs)
            done[value, axis] = part
        return [done[tile] for tile in tiles]


def shape_fills(function: Function, hardware: Hardware, threads: int) -> Function:
    """Works in place. `threads` is how many do each fill."""
    _Fills(function, hardware, threads).rewrite(function.body)
    return function
