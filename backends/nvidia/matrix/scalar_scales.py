"""Loads a loop's scalar scales as tiles of one element, so that they reach it in a ring's slot with the dot's operands.

    for ...:                                       for ...:
        scale = load(p + i)                →           scale: fp32[1] = load(p + i)
        total += dot * broadcast(scale)                total += dot * broadcast(reshape(scale))

Fetching one an iteration ahead into a register does not work. ptxas sees that all lanes have the same number, and moves
it to a uniform register at once, so the warp waits for memory before it starts its dot.

It assumes nothing, since the same element is loaded under the same mask.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....compiler.analysis.sources import inputs_first
from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.types import float32
from .atoms import uses_wgmma

_MATRIX = (1, 1)


def _on_its_way_to_tiles(load: Op, users: Mapping[Value, Sequence[Op]]) -> list[Value]:
    """A scalar that is loaded and those computed from it, if they are used for nothing but floats that fill tiles."""
    if load.name != "load" or load.result.type is not float32 or load.attrs.get("volatile"):
        return []
    scalars = inputs_first([load.result], lambda value: [op.result for op in users[value] if op.definition.elementwise])
    uses = (op for value in scalars for op in users[value])
    only_scales = all(
        (op.name == "broadcast" or op.definition.elementwise) and op.result.dtype is float32 for op in uses
    )
    return scalars if only_scales else []


class _Widener(Rewriter):
    def __init__(self, function: Function, scalars: set[Value]) -> None:
        super().__init__(function)
        self.scalars = scalars

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.scalars.isdisjoint(op.results):
            operands = self.mapped(op.operands)
            if op.name != "load":
                return self.copy(op, [self.broadcast(value, _MATRIX) for value in operands])
            # The reshaping is what reads the slot, which is then free as soon as the dot has ended.
            (vector,) = self.copy(op, [self.broadcast(value, (1,)) for value in operands])
            return [self.reshape(vector, _MATRIX)]
        if op.name == "broadcast" and op.source in self.scalars:
            return self.copy(op, [self.reshape(self[op.source], (1,) * len(op.result.shape))])
        return self.copy(op)


@compiler_pass
def load_scalars_as_tiles(function: Function) -> Function:
    """For loops with one dot, by wgmma. Returns its argument where there is nothing to do."""
    loops = [op for op in function.body.walk() if op.name == "for"] if function.allows("auxiliary-loads") else []
    loops = [loop for loop in loops if [uses_wgmma(op) for op in loop.body.ops if op.name == "dot"] == [True]]
    users = function.body.users() if loops else {}
    scalars = {value for loop in loops for op in loop.body.ops for value in _on_its_way_to_tiles(op, users)}
    return _Widener(function, scalars).run() if scalars else function
