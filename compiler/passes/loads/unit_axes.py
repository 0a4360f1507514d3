"""Drops the axes of size 1 from a kernel whose tiles are all rows, as Inductor writes a reduction of one row a program.

    kernel total(%row: fp32[1, 256], %first: fp32[1, 1]):
      %spread = broadcast %first, shape=(1, 256)
      %sum = add %row, %spread

There the row becomes fp32[256] and `%first` a scalar, which is the form that ragged_rows.py reads. Every element keeps
its value and its place in the row, so it assumes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...analysis.sources import SHAPE_CHANGES
from ...ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ...ir.effects import ACCESSES, CONTROL_FLOW
from ...ir.types import Shape, Type

_UNDERSTOOD = (*ACCESSES, *CONTROL_FLOW, *SHAPE_CHANGES, "constant", "arange", "reduce", "scan", "anywhere", "assert")


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1)


def _flat(value: Value) -> Type:
    return value.dtype.with_shape(_long_axes(value.shape))


class _Flattener(Rewriter):
    def copy_region(self, block: Block) -> Block:
        return self.region(list(map(_flat, block.args)), lambda *args: self.inline(block, args))

    def visit(self, op: Op) -> Sequence[Value]:
        operands = self.mapped(op.operands)
        if op.name == "constant" or op.name == "arange" and op.result.type.numel == 1:
            return [self.constant(op.attrs.get("value", 0), _flat(op.result))]
        if op.name == "broadcast":
            return [self.broadcast(operands[0], _long_axes(op.result.shape))]
        if op.name in ("reshape", "permute") or op.name == "anywhere" and not operands[0].shape:
            return operands
        if op.name == "hint" and op.result.shape:
            values = tuple(value for value, size in zip(op.attrs["values"], op.result.shape) if size > 1)
            return [self.op("hint", *operands, **op.attrs | {"values": values})] if values else operands
        if op.name in ("reduce", "scan"):
            if op.source.shape[op.attrs["axis"]] == 1:
                return operands
            return self.emit(
                op.name, *operands, regions=[self.copy_region(op.combiner)], **op.attrs | {"axis": 0}
            ).results
        return self.copy(op)


@compiler_pass
def drop_unit_axes(function: Function) -> Function:
    """Returns its argument where there is nothing to do, or a tile has two long axes; otherwise simplify afterwards."""
    tiled = [op for op in function.body.walk() if any(value.shape for value in (*op.operands, *op.results))]
    shapes = {value.shape for op in tiled for value in op.results}
    are_rows = all(len(_long_axes(shape)) <= 1 for shape in shapes) and any(len(shape) > 1 for shape in shapes)
    is_understood = all(op.name in _UNDERSTOOD or op.definition.elementwise and op.name != "inline_asm" for op in tiled)
    return _Flattener(function).run() if are_rows and is_understood else function
