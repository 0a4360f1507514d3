"""Turns a user's combining function into the straight-line region that `reduce` and `scan` take."""

from __future__ import annotations

from collections.abc import Sequence

from .core import Block, Function, Op, Value
from .errors import CompilationError
from .rewriter import Rewriter


class _Straightener(Rewriter):
    def __getitem__(self, value: Value) -> Value:
        if value not in self.mapping:
            if value.constant is None:
                raise CompilationError("a combining function may use only its arguments and constants", self.location)
            return self.constant(value.constant, value.type)
        return self.mapping[value]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "if":
            # Nothing in a combiner can trap, so both sides may run.
            then, otherwise = (self.inline(region, ()) for region in op.regions)
            return [self.select(self[op.operands[0]], *pair) for pair in zip(then, otherwise)]
        if not (op.definition.elementwise or op.name == "constant") or op.result.shape:
            message = f"a combining function may only compute on scalars and branch; `{op.name}` is not allowed in it"
            raise CompilationError(message, op.location)
        return self.copy(op)


def straighten(region: Block) -> Block:
    return _Straightener(Function("combiner", [], region)).run().body
