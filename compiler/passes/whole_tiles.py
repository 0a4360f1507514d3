"""Skips the masking of a dot's result on the trips of a loop where the mask is true throughout."""

from __future__ import annotations

from ..analysis.affine import AffineReader
from ..analysis.axes import AxisAnalysis
from ..ir import Block, Builder, Function, Op

_SMALLEST = 4096  # elements; on fewer, the branch costs what it saves


def skip_true_masks(function: Function) -> Function:
    """Works in place. In attention only the last trip or two have anything to mask."""
    axes = AxisAnalysis(function)

    def guard(block: Block, select: Op) -> None:
        b = Builder(block)
        b.location = select.location
        whole = AffineReader(b, lambda value: axes[value].non_negative).everywhere(select.operands[0])
        if whole is None or whole.constant is not None:
            b.append(select)
            return
        arms = [Block(yields=[select.operands[1]]), b.region([], lambda: [b.op("select", *select.operands)])]
        branch = b.emit("if", whole, regions=arms)
        branch.results, select.result.op = select.results, branch

    for loop in [op for op in function.body.walk() if op.name == "for"]:
        (body,) = loop.regions
        shapes = {op.result.shape for op in body.ops if op.name == "dot" and op.result.type.numel >= _SMALLEST}
        ops, body.ops = body.ops, []
        for op in ops:
            if op.name == "select" and op.result.shape in shapes and op.result.dtype.is_floating():
                guard(body, op)
            else:
                body.ops.append(op)
    return function
