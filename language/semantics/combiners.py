"""Turns a traced combining function into the straight-line region that `reduce` and `scan` take."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.ir import Block, Function, Op, Rewriter, Value


class _Straightener(Rewriter):
    def __getitem__(self, value: Value) -> Value:
        return self.mapping[value] if value in self.mapping else self.constant(value.constant, value.type)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "if":
            # Nothing in a combiner can trap, so both sides may run.
            then, otherwise = (self.inline(region, ()) for region in op.regions)
            return [self.select(self[op.operands[0]], *pair) for pair in zip(then, otherwise)]
        return self.copy(op)


def can_straighten(region: Block) -> bool:
    """Whether it only branches and computes, on scalars that come from its arguments and from constants."""
    ops = list(region.walk())
    if not all(op.definition.elementwise or op.name in ("constant", "if") for op in ops):
        return False
    own = {*region.args, *(result for op in ops for result in op.results)}
    blocks = region.blocks()
    used = [*(value for op in ops for value in op.operands), *(value for block in blocks for value in block.yields)]
    return not any(value.shape for value in own) and all(value in own or value.constant is not None for value in used)


def straighten(region: Block) -> Block:
    """Each branch becomes a selection, and constants from outside are copied in."""
    return _Straightener(Function("combiner", [], region)).run().body
