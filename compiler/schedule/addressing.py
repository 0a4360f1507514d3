"""The slice of a loop that its loads' addresses come from. Whatever looks some iterations ahead runs a copy of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir import Block, Effect, Op, Rewriter, Value
from ..passes.dead_code import needed_for

LOADS = ("load", "row.load")


class Addressing(NamedTuple):
    loop: Op
    test: list[Op]  # those of a `while` loop's test
    ops: list[Op]  # those of the body that the addresses need, in order
    carried: list[int]  # which of the loop's carried values these need: the state

    @staticmethod
    def of(loop: Op, values: Iterable[Value]) -> Addressing:
        body, needed = loop.regions[-1], needed_for(Block(ops=[loop]), [*values, loop])
        test = [op for region in loop.regions[:-1] for op in region.ops if op in needed]
        carried = [n for n, arg in enumerate(carried_arguments(loop, body)) if arg in needed]
        return Addressing(loop, test, [op for op in body.ops if op in needed], carried)

    @property
    def all_ops(self) -> list[Op]:
        return [inner for op in (*self.test, *self.ops) for inner in op.walk()]

    @property
    def is_pure(self) -> bool:
        """Whether it only computes, and so can be repeated anywhere."""
        return all(op.effect is Effect.NONE and not op.regions and op.name != "dot" for op in (*self.test, *self.ops))

    def state_in(self, carried: Sequence[Value]) -> list[Value]:
        """The state, out of a value for everything that the loop carries."""
        return [carried[n] for n in self.carried]

    def at_iteration(self, index: Value | None, state: Sequence[Value]) -> dict[Value, Value]:
        """What the regions' arguments stand for. Only a `for` has an index."""
        meaning = {self.loop.regions[0].args[0]: index} if index else {}
        for region in self.loop.regions:
            meaning.update(zip(self.state_in(carried_arguments(self.loop, region)), state))
        return meaning


def address_of(load: Op) -> list[Value]:
    """Where a load reads, and what it is cut to: pointers and a mask, or a row's origin and its count."""
    return load.operands[1:3] if load.name == "row.load" else load.operands[:2]


def masked(b: Rewriter, access: Op, condition: Value) -> list[Value]:
    """The new operands of an access that is to touch nothing unless a scalar holds."""
    operands = b.mapped(access.operands)
    if access.name == "row.load":
        operands[2] = b.select(condition, operands[2], 0)
    else:
        operands[1] = b.and_(operands[1], condition)
    return operands


def carried_arguments(loop: Op, region: Block) -> list[Value]:
    return region.args[loop.name == "for" :]


def loops_in(block: Block) -> list[Op]:
    """The kernel's own, and so not the one in which a persistent grid runs its programs."""
    return [op for op in block.walk() if op.is_loop and not op.attrs.get("over_programs")]


def inner_loops(loop: Op) -> list[Op]:
    """But for those that only keep a copy's code small."""
    return [op for op in loops_in(loop.body) if not op.attrs.get("rolled")]
