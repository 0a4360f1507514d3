"""Software pipelining: fetches the tiles of a loop's dots some iterations ahead, through a ring in shared memory.

A prologue starts the loads of the first iterations. In the steady state each iteration waits for its own tiles and
starts those of a later one. Loads past the end are masked off, so the epilogue only drains the ring.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..analysis.alias import AliasAnalysis, may_alias
from ..analysis.index import AffineReader, IndexAnalysis
from ..ir import Builder, Effect, Function, Op, Rewriter, Value
from ..ir.planned import Ring
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..layout.shared import SharedLayout
from ..passes.tile_dots import computed_from
from .addressing import Addressing

_SMALLEST_TILE = 256  # elements; less is not worth a slot


def dots_fed_by(load: Op, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The dots that a load's tile reaches as A or B, if it is one that a ring should hold."""
    if load.name != "load" or load.attrs.get("volatile") or len(load.result.shape) < 2:
        return []
    if load.result.type.numel < _SMALLEST_TILE:
        return []
    return [
        user for value, user in computed_from(load.result, users) if user.name == "dot" and value in user.operands[:2]
    ]


def ring_for(loads: Sequence[Op], stages: int, facts: IndexAnalysis, hardware: Hardware) -> Ring:
    def layout(load: Op) -> SharedLayout:
        access, form = describe_access(load, facts), AffineReader(Builder(), facts).form(load.operands[0])
        unit_axes = [axis for axis, stride in enumerate(form.strides if form else ()) if stride.constant == 1]
        axis = unit_axes[-1] if unit_axes and access.contiguity == 1 else access.axis
        return hardware.shared_layout(access.shape, access.itemsize, axis)

    return Ring(tuple(load.result.type for load in loads), tuple(map(layout, loads)), stages)


def orders_memory(op: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether other threads' writes may become visible here, so that no load may move above it."""
    acquires = op.attrs.get("order") in ("acquire", "acq_rel") and users[op.result]
    return bool(op.name == "barrier" or acquires or op.attrs.get("volatile"))


@dataclass(frozen=True)
class Plan:
    loads: list[Op]
    addressing: Addressing
    ring: Ring


class SoftwarePipeliner(Rewriter):
    most_stages: int | None = None

    def __init__(self, function: Function, hardware: Hardware, stages: int) -> None:
        super().__init__(function)
        self.hardware, self.stages = hardware, stages
        self.facts, self.roots, self.users = IndexAnalysis(function), AliasAnalysis(function), function.body.users()
        self.fetched: dict[Op, Value] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.fetched:
            return [self.fetched[op]]
        plan = self._plan(op) if op.name == "for" else None
        return self._pipelined(op, plan) if plan else self.copy(op)

    def _obstacle(self, loop: Op, load: Op) -> str | None:
        inside = list(loop.regions[0].walk())
        addressing = Addressing.of(loop, load.operands).ops
        if any(op.name == "dot" or op.effect is Effect.WRITE or op.name in ("for", "while") for op in addressing):
            return "its address depends on the loop's own work"
        if any(op.name == "if" and op.effect is not Effect.NONE or dots_fed_by(op, self.users) for op in addressing):
            return "its address depends on another tile, or on a load under a condition"
        written = frozenset().union(*map(self.roots.written_by, inside))
        if any(may_alias(self.roots[op.operands[0]], written) for op in (load, *addressing) if op.name == "load"):
            return "the loop also writes through the same argument"
        if any(orders_memory(op, self.users) for op in inside):
            return "the loop synchronises with other threads"
        return None

    def _plan(self, loop: Op) -> Plan | None:
        stages, loads = loop.attrs.get("num_stages", self.stages), []
        stages = min(stages, self.most_stages or stages)
        inner_loops = [op for op in loop.regions[0].ops if op.name == "for"]
        if stages < 2 or any(op.name == "dot" for inner in inner_loops for op in inner.walk()):
            return None
        for op in loop.regions[0].ops:
            if dots_fed_by(op, self.users):
                obstacle = self._obstacle(loop, op)
                loads += [] if obstacle else [op]
                text = f"not pipelined: {obstacle}" if obstacle else f"pipelined through {stages} stages"
                self.function.remark("pipeline", text, op.location)
        if not loads:
            return None
        addressing = Addressing.of(loop, (value for load in loads for value in load.operands))
        return Plan(loads, addressing, ring_for(loads, stages, self.facts, self.hardware))

    def _fetch(self, loop: Op, plan: Plan, handle: Value | None, index: Value, state: Sequence[Value]) -> list[Value]:
        """Start the loads of iteration `index`, masked off if there is none such. Returns the next one's state."""
        exists = self.lt(index, self[loop.operands[0]])

        def masked(load: Op) -> list[Value]:
            pointer, mask, other = self.mapped(load.operands)
            return [pointer, self.and_(mask, exists), other]

        with self.own_mapping():
            self.mapping |= plan.addressing.at_iteration(index, state)
            for op in plan.addressing.ops:
                self.location = op.location
                self.mapping.update(zip(op.results, self.copy(op, masked(op) if op.name == "load" else None)))
            self._start(plan, handle, [masked(load) for load in plan.loads])
            return self.mapped(plan.addressing.next_state)

    def _start(self, plan: Plan, handle: Value | None, operands: Sequence[Sequence[Value]]) -> None:
        assert handle
        for load, own, tile in zip(plan.loads, operands, self.emit("ring.acquire", handle, ring=plan.ring).results):
            self.location = load.location
            self.emit("ring.async_copy", *own, tile, **load.attrs)

    def _pipelined(self, loop: Op, plan: Plan) -> Sequence[Value]:
        (body,), ring, (iterations, *initial) = loop.regions, plan.ring, self.mapped(loop.operands)
        handle, ahead = self.op("ring.new", ring=ring), ring.stages - 1
        state = plan.addressing.state_in(initial)
        for index in range(ahead):
            state = self._fetch(loop, plan, handle, self.constant(index, iterations.type), state)
            self.emit("ring.commit", handle, ring=ring)

        def iteration(index: Value, *carried: Value) -> list[Value]:
            self.fetched.update(zip(plan.loads, self.emit("ring.wait", handle, ring=ring, pending=ahead - 1).results))
            following = self._fetch(loop, plan, handle, self.add(index, ahead), carried[len(initial) :])
            yields = self.inline(body, [index, *carried[: len(initial)]])
            # Committing last gives a copy that passes through registers the whole iteration to arrive.
            self.emit("ring.commit", handle, ring=ring)
            return [*yields, *following]

        results = self.loop(iterations, [*initial, *state], iteration)
        self.emit("ring.drain", handle, ring=ring)
        return results[: len(initial)]


def software_pipeline_loops(function: Function, hardware: Hardware, stages: int) -> Function:
    """The threads that compute also fetch. `stages` is for the loops that do not give their own."""
    return SoftwarePipeliner(function, hardware, stages).run() if function.allows("software-pipelining") else function
