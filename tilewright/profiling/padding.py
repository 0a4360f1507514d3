"""Tells the real elements of each tile from its padding, so that arithmetic on the padding is not counted as work.

What a masked load leaves out is padding, and so is all that is computed from it alone. The answer is a mask, which is
built as IR beside the tile. A tile that comes from no load, such as a constant, has no mask and no say.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from ..compiler.ir import Builder, Op, Value
from ..compiler.ir.effects import ACCESSES
from ..compiler.ir.microscaling import packing
from ..compiler.ir.types import int1, int32, int64

DOTS = ("dot", "dot_scaled")


class RealElements:
    """`masks` is keyed by the values of the kernel, and holds values of the function that `builder` is building."""

    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self.masks: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        return self.masks.get(value) or self.b.constant(True, int1.with_shape(value.shape))

    def sum(self, tile: Value, axis: int) -> Value:
        b = self.b
        tile = b.cast(tile, int32) if tile.dtype is int1 else tile
        combiner = b.region([tile.dtype] * 2, lambda earlier, later: [b.add(earlier, later)])
        return b.emit("reduce", tile, regions=[combiner], axis=axis % len(tile.shape)).result

    def total(self, tile: Value) -> Value:
        """The sum of a tile of counts, or the number of a mask's true elements, as an int64."""
        if tile.constant is not None:
            return self.b.constant(tile.constant * tile.type.numel, int64)
        if spread := tile.made_by("broadcast"):
            return self.b.mul(self.total(spread.source), tile.type.numel // spread.source.type.numel)
        while tile.shape:
            tile = self.sum(tile, -1)
        return self.b.cast(tile, int64)

    def _count_along(self, mask: Value, axis: int) -> Value:
        if mask.constant is None:
            return self.sum(mask, axis)
        rest = tuple(size for n, size in enumerate(mask.shape) if n != axis % len(mask.shape))
        return self.b.constant(mask.constant * mask.shape[axis], int32.with_shape(rest))

    def _any(self, mask: Value, axis: int) -> Value:
        return self.b.ne(self._count_along(mask, axis), 0)

    def _operand_of(self, dot: Op, number: int) -> Value:
        """The mask of A or of B, with an element for each of the numbers that are packed into one."""
        mask, b = self.of(dot.operands[number]), self.b
        if dot.name == "dot" or (together := packing(dot.attrs["formats"][number])) == 1:
            return mask
        end = dot.attrs["packed_axes"][number] % len(mask.shape) + 1
        before, after = mask.shape[:end], mask.shape[end:]
        repeated = b.broadcast(b.reshape(mask, (*before, 1, *after)), (*before, together, *after))
        return b.reshape(repeated, (*before[:-1], before[-1] * together, *after))

    def products(self, dot: Op) -> Value:
        """For each step along K, how many of a dot's products have two real factors."""
        rows, columns = self._count_along(self._operand_of(dot, 0), -2), self._count_along(self._operand_of(dot, 1), -1)
        return self.b.mul(self.b.cast(rows, int64), self.b.cast(columns, int64))

    def _of_product(self, dot: Op) -> Value:
        b, shape = self.b, dot.result.shape
        rows = b.reshape(self._any(self._operand_of(dot, 0), -1), (*shape[:-1], 1))
        columns = b.reshape(self._any(self._operand_of(dot, 1), -2), (*shape[:-2], 1, shape[-1]))
        product = b.and_(b.broadcast(rows, shape), b.broadcast(columns, shape))
        return b.or_(product, self.masks[dot.c]) if dot.c in self.masks else product

    def _combined(self, operands: Iterable[Value], result: Value) -> Value | None:
        """Whole tiles add up, as the taps of a stencil do. A row or a column that is broadcast only restricts."""
        alike = [value for value in operands if value in self.masks and value.shape == result.shape]
        whole = dict.fromkeys(self.masks[value] for value in alike if not value.made_by("broadcast"))
        spread = dict.fromkeys(self.masks[value] for value in alike if value.made_by("broadcast"))
        parts = [*([reduce(self.b.or_, whole)] if whole else []), *spread]
        return reduce(self.b.and_, parts) if parts else None

    def follow(self, op: Op, mask: Value | None = None) -> None:
        """Give the results of an operation their masks. For an access, `mask` is its own."""
        for result in op.results:
            if result.shape and not result.dtype.is_ptr():
                if found := mask if op.name in ACCESSES else self._of_result(op, result):
                    self.masks[result] = found

    def _of_result(self, op: Op, result: Value) -> Value | None:
        if op.name in DOTS:
            return self._of_product(op)
        inputs = [value for inner in op.walk() for value in inner.operands[inner.name == "select" :]]
        inputs += [value for region in op.regions for value in region.yields]
        if op.name in ("gather", "histogram") or not any(value in self.masks for value in inputs):
            return None
        if op.name == "reduce":
            return self._any(self.of(op.source), op.attrs["axis"])
        if op.name in ("broadcast", "reshape", "permute", "butterfly", "join"):
            return self.b.op(op.name, *map(self.of, op.operands), **op.attrs)
        if op.name == "split":
            return self.b.emit("split", self.of(op.source)).results[op.results.index(result)]
        return self._combined(inputs, result)
