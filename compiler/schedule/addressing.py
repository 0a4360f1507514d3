"""The part of a loop that its loads' addresses come from. Passes that look some iterations ahead run a copy of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir import Block, Op, Value
from ..passes.dead_code import needed_for


@dataclass(frozen=True)
class Addressing:
    body: Block
    ops: list[Op]  # those of the body that the addresses need, in order
    carried: list[int]  # which of the loop's carried values these need: the state

    @staticmethod
    def of(loop: Op, values: Iterable[Value]) -> Addressing:
        (body,), needed = loop.regions, needed_for(Block(ops=[loop]), list(values))
        carried = [n for n, arg in enumerate(body.args[1:]) if arg in needed]
        return Addressing(body, [op for op in body.ops if op in needed], carried)

    def state_in(self, carried: Sequence[Value]) -> list[Value]:
        """The state, out of a value for everything that the loop carries."""
        return [carried[n] for n in self.carried]

    def at_iteration(self, index: Value, state: Sequence[Value]) -> dict[Value, Value]:
        """What the body's arguments stand for."""
        return {self.body.args[0]: index} | dict(zip(self.state_in(self.body.args[1:]), state))

    @property
    def next_state(self) -> list[Value]:
        return self.state_in(self.body.yields)
