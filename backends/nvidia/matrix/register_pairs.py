"""Computes 16-bit floats in the pairs in which a matrix instruction takes them.

Two neighbours in a vector share a register and an instruction. Where the user wants other neighbours, as the dot of a
transposed tile does, each register would have to be put together again. So the selection moves in front of the work:

    take(mul(a, b), order)   →   mul(take(a, order), take(b, order))

It assumes nothing, since each element goes through the same operations wherever it sits.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Function, Op, Rewriter, Value, compiler_pass

_LONGEST_CHAIN = 12


class _Pairer(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.users = function.body.users()
        self.block_of = {op: block for block in function.body.blocks() for op in block.ops}
        self.orders = {op: order for op in self.block_of if (order := self._better_order(op))}

    def _better_order(self, op: Op) -> tuple[int, ...]:
        """That in which its users take the elements, if they take them all and break its own pairs up."""
        if not (op.definition.elementwise and op.result.dtype.is_floating() and op.result.dtype.bits == 16):
            return ()
        takes = self.users[op.result]
        if not all(take.name == "take" and len(take.operands) == 1 and take.result.shape for take in takes):
            return ()
        order = tuple(dict.fromkeys(index for take in takes for index in take.attrs["indices"]))
        keeps_pairs = all(low % 2 == 0 and high == low + 1 for low, high in zip(order[::2], order[1::2]))
        return order if len(order) == op.result.type.numel and not keeps_pairs else ()

    def _in_order(self, op: Op, order: Sequence[int], depth: int = 0) -> Value:
        def operand(value: Value) -> Value:
            maker = value.op if self.users[value] == [op] and depth < _LONGEST_CHAIN else None
            if maker and maker.definition.elementwise and self.block_of[maker] is self.block_of[op]:
                return self._in_order(maker, order, depth + 1)
            return self.op("take", self[value], indices=order)

        operands = list(map(operand, op.operands))
        self.location = op.location
        return self.op(op.name, *operands, **op.attrs)

    def visit(self, op: Op) -> Sequence[Value]:
        if not (order := self.orders.get(op)):
            return self.copy(op)
        back = tuple(sorted(range(len(order)), key=order.__getitem__))
        return [self.op("take", self._in_order(op, order), indices=back)]


@compiler_pass
def pair_as_used(lanes: Function) -> Function:
    pairer = _Pairer(lanes)
    return pairer.run() if pairer.orders else lanes
