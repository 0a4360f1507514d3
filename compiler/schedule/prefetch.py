"""Software pipelining through registers: loads the tiles that a loop's dots need one iteration ahead.

This is for GPUs whose copies to shared memory pass through registers anyway. The registers are then the second stage,
and shared memory holds only the tiles that are in use.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function, Op, Value
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from .software_pipelining import Plan, SoftwarePipeliner


class _Prefetcher(SoftwarePipeliner):
    most_stages = 2

    def _start(self, plan: Plan, handle: Value | None, operands: Sequence[Sequence[Value]]) -> None:
        self.started = []
        for load, own in zip(plan.loads, operands):
            self.location = load.location
            self.started.append(self._in_memory_order(load, *self.copy(load, own)))

    def _in_memory_order(self, load: Op, tile: Value) -> Value:
        """Exchanges the contiguous axis with the last. Narrow elements cross from iteration to iteration packed along
        the last, and packing them anew would mean waiting for the load."""
        order, axis = list(range(len(tile.shape))), describe_access(load, self.facts).axis
        order[axis], order[-1] = order[-1], order[axis]
        return self.op("permute", tile, order=tuple(order))

    def _pipelined(self, loop: Op, plan: Plan) -> Sequence[Value]:
        (body,), (iterations, *initial) = loop.regions, self.mapped(loop.operands)
        state = self._fetch(loop, plan, None, self.constant(0, iterations.type), plan.addressing.state_in(initial))

        def iteration(index: Value, *carried: Value) -> list[Value]:
            tiles = carried[len(initial) + len(state) :]
            self.fetched.update(zip(plan.loads, map(self._in_memory_order, plan.loads, tiles)))
            following = self._fetch(loop, plan, None, self.add(index, 1), carried[len(initial) :])
            following += self.started
            return [*self.inline(body, [index, *carried[: len(initial)]]), *following]

        return self.loop(iterations, [*initial, *state, *self.started], iteration)[: len(initial)]


def prefetch_into_registers(function: Function, hardware: Hardware, stages: int) -> Function:
    """`stages` is for the loops that do not give their own. Any number above 1 means 2."""
    return _Prefetcher(function, hardware, stages).run() if function.allows("software-pipelining") else function
