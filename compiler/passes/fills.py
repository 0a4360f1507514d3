"""Keeps the threads' own copies into a ring both wide and small."""

from __future__ import annotations

from collections.abc import Callable

from ..analysis.affine import AffineReader
from ..analysis.axes import AxisAnalysis
from ..ir import Block, Builder, Effect, Function, Op, Value
from ..ir.planned import slot_layout
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..layout.shared import WIDEST_ACCESS

_MOST_COPIES = 32  # that one thread has under way; more would spill, so they become a loop


class _NotIndexArithmetic(Exception):
    pass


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
        """`x % n` is contiguous only if x is not negative, which often cannot be proved: so it is tested."""
        reader, tests, done = AffineReader(self), [], dict[Value, Value]()

        def assuming(value: Value) -> Value:
            op = value.op
            if value in done or not value.shape or op is None or op.effect is not Effect.NONE or op.regions:
                return done.get(value, value)
            operands = [assuming(operand) for operand in op.operands]
            form = (
                reader.form(op.operands[0]) if op.name == "rem" and not self.axes[op.operands[0]].non_negative else None
            )
            if form and not form.conditions and all(stride.constant in (0, 1) for stride in form.strides):
                tests.append(self.le(0, form.origin))
                operands[0] = self.op("hint", operands[0], fact="non_negative", values=(1,) * len(value.shape))
            done[value] = value if operands == op.operands else self.op(op.name, *operands, **op.attrs)
            return done[value]

        hopeful = Op(fill.name, [assuming(fill.operands[0]), *fill.operands[1:]], fill.attrs, (), fill.location)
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
            cut = self._cutter(start, rows)
            operands = [cut(value, axis) for value in fill.operands[:3]]
            self.emit(fill.name, *operands, self.op("ring.rows", slot, start, axis=axis, count=rows), **attrs)

        try:
            if 0 < rows < slot.shape[axis]:
                self.loop(self.constant(slot.shape[axis] // rows), [], part)
                return
        except _NotIndexArithmetic:
            pass
        self.emit(fill.name, *fill.operands, **(attrs if nested else fill.attrs))

    def _cutter(self, start: Value, count: int) -> Callable[[Value, int], Value]:
        """Rebuilds a tile for the `count` indices from `start` along an axis."""
        done: dict[tuple[Value, int], Value] = {}

        def cut(value: Value, axis: int) -> Value:
            if not value.shape or value.shape[axis] == 1:
                return value
            if (value, axis) not in done:
                done[value, axis] = rebuild(value, axis, (*value.shape[:axis], count, *value.shape[axis + 1 :]))
            return done[value, axis]

        def rebuild(value: Value, axis: int, shape: tuple[int, ...]) -> Value:
            op = value.op
            if op is None or not (op.definition.elementwise or op.name in _SHAPING):
                raise _NotIndexArithmetic
            if op.name == "constant":
                return self.constant(value.constant, value.type.with_shape(shape))
            if op.name == "arange":
                return self.add(self.op("arange", size=count), start)
            (source, *_), inner = op.operands, axis
            if op.name == "reshape":
                long_axes = [[n for n, size in enumerate(v.shape) if size > 1] for v in (value, source)]
                if [value.shape[n] for n in long_axes[0]] != [source.shape[n] for n in long_axes[1]]:
                    raise _NotIndexArithmetic
                inner = long_axes[1][long_axes[0].index(axis)]
            elif op.name == "permute":
                inner = op.attrs["order"][axis]
            attrs = {**op.attrs, "shape": shape} if "shape" in op.attrs else op.attrs
            return self.op(op.name, *(cut(operand, inner) for operand in op.operands), **attrs)

        return cut


_SHAPING = ("constant", "arange", "broadcast", "reshape", "permute", "hint")


def shape_fills(function: Function, hardware: Hardware, threads: int) -> Function:
    """Works in place. `threads` is how many do each fill."""
    _Fills(function, hardware, threads).rewrite(function.body)
    return function
