"""Writes a planned loop as a prologue, a steady state and an epilogue.

    for i in range(n):                 start the loads of iterations 0 to d - 1            (prologue)
        x = load(p + i)        →       for i in range(n):
        use(x)                             x = the tile of iteration i
                                           start the load of iteration i + d, masked by i + d < n
                                           use(x)
                                       let the copies that nobody waits for land           (epilogue)

A copy of the loop's addressing runs ahead with the loads. Expanding a loop again puts the loads of that copy, such as a
page table's, further ahead still, so a chain of dependent loads gets a stage for each link.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ..ir.types import int1, int64
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..passes.dead_code import remove_dead_code
from .addressing import index_ahead
from .plan import Plan, Planner

_LONGEST_CHAIN = 2  # of loads that wait in registers, each of which gives the next one's address
_ANY_DEPTH = 1 << 10


class _Expander(Rewriter):
    def __init__(self, function: Function, planner: Planner, plans: dict[Op, Plan]) -> None:
        super().__init__(function)
        self.planner, self.plans = planner, plans
        self.arrived: dict[Op, Value] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.arrived:
            return [self.arrived[op]]
        if op not in self.plans:
            return self.copy(op)
        return (self._prefetching if self.plans[op].prefetch_distance else self._expanded)(op, self.plans[op])

    def _copy_masked(self, ops: Sequence[Op], exists: Value) -> None:
        for op in ops:
            self.location = op.location
            operands = self._masked(op, exists) if op.name == "load" else None
            self.mapping.update(zip(op.results, self.copy(op, operands)))

    def _masked(self, load: Op, exists: Value) -> list[Value]:
        pointer, mask, other = self.mapped(load.operands)
        return [pointer, self.and_(mask, exists), other]

    def _start(self, plan: Plan, handle: Value | None, index: Value | None, state: Sequence[Value]) -> list[Value]:
        """Starts one iteration's loads, masked off if there is no such iteration. A `while` loop's state ends with
        whether all earlier iterations existed. Returns the next state, and then the tiles that wait in registers."""
        addressing, loop = plan.addressing, plan.addressing.loop
        with self.own_mapping():
            self.mapping |= addressing.at_iteration(index, state)
            if index:
                exists = self.lt(index, self[loop.operands[0]])
            else:
                self._copy_masked(addressing.test, state[-1])
                exists = self.and_(state[-1], self[loop.regions[0].yields[0]])
            self._copy_masked(addressing.ops, exists)
            following = self.mapped(addressing.next_state) + ([] if index else [exists])
            slots = self.emit("ring.acquire", handle, ring=plan.ring).results if handle else []
            for load, slot in zip(plan.loads, slots):
                self.location = load.location
                self.emit("ring.async_copy", *self._masked(load, exists), slot, **load.attrs)
            for load in () if handle else plan.loads:
                self.location = load.location
                if plan.prefetch_distance:
                    self.emit("prefetch", self[load.pointer], self.and_(self[load.mask], exists))
                    continue
                tile = self.op("load", *self._masked(load, exists), **load.attrs, ahead=True)
                following.append(self._in_memory_order(load, tile))
            return following

    def _in_memory_order(self, load: Op, tile: Value) -> Value:
        """Exchanges the contiguous axis with the last. Narrow elements cross from iteration to iteration packed along
        the last, and packing them anew would mean waiting for the load."""
        if len(tile.shape) < 2:
            return tile
        order, axis = list(range(len(tile.shape))), describe_access(load, self.planner.facts).axis
        order[axis], order[-1] = order[-1], order[axis]
        return self.op("permute", tile, order=tuple(order))

    def _prefetching(self, loop: Op, plan: Plan) -> Sequence[Value]:
        """The prologue is a loop, so that a short recurrence pays only for the iterations that it has."""
        trips, *initial = self.mapped(loop.operands)
        x, y, z = (self.cast(self.op("num_programs", axis=axis), int64) for axis in range(3))
        is_worth_it = self.le(self.mul(self.mul(x, y), z), plan.most_programs)

        def prologue(index: Value, *state: Value) -> list[Value]:
            return self._start(plan, None, index, state)

        def steady_state(index: Value, *carried: Value) -> list[Value]:
            state = list(carried[len(initial) :])
            later = index_ahead(self, self.planner.facts, loop, index, plan.distance)
            following = self.branch(is_worth_it, lambda: self._start(plan, None, later, state), lambda: state)
            return [*self.inline(loop.body, [index, *carried[: len(initial)]]), *following]

        first = self.select(is_worth_it, self.min(trips, plan.distance), 0)
        state = self.loop(first, plan.addressing.state_in(initial), prologue, rolled=True)
        self.location = loop.location
        return self.loop(trips, [*initial, *state], steady_state, **loop.attrs)[: len(initial)]

    def _expanded(self, loop: Op, plan: Plan) -> Sequence[Value]:
        operands, ring, is_counted = self.mapped(loop.operands), plan.ring, loop.name == "for"
        handle, own = self.op("ring.new", ring=ring) if ring else None, len(operands)
        state = plan.addressing.state_in(operands[is_counted:]) + ([] if is_counted else [self.constant(True, int1)])
        size = len(state)

        def commit() -> None:
            if handle:
                self.emit("ring.commit", handle, ring=ring)

        for number in range(plan.distance):
            state = self._start(plan, handle, self.constant(number, operands[0].type) if is_counted else None, state)
            commit()

        def steady_state(*args: Value) -> list[Value]:
            if handle:
                tiles = self.emit("ring.wait", handle, ring=ring, pending=plan.distance - 1).results
            else:
                tiles = list(map(self._in_memory_order, plan.loads, args[own + size :]))
            self.arrived.update(zip(plan.loads, tiles))
            index = index_ahead(self, self.planner.facts, loop, args[0], plan.distance) if is_counted else None
            following = self._start(plan, handle, index, args[own : own + size])
            yields = self.inline(loop.regions[-1], args[:own])
            commit()  # last, which gives a copy that passes through registers the whole iteration to arrive
            return [*yields, *following]

        def test(*args: Value) -> list[Value]:
            return self.inline(loop.regions[0], args[:own])

        types, self.location = [value.type for value in (*operands, *state)], loop.location
        regions = [self.region(types, build) for build in ([steady_state] if is_counted else [test, steady_state])]
        results = self.emit(loop.name, *operands, *state, regions=regions, **loop.attrs).results
        if handle:
            self.emit("ring.drain", handle, ring=ring)
        return results[: len(loop.results)]


def _loops_in(block: Block) -> list[Op]:
    return [op for op in block.walk() if op.name in ("for", "while")]


def _one_round(function: Function, planner: Planner, choose: Callable[[Op], Plan | None]) -> Function:
    plans = {loop: plan for loop in _loops_in(function.body) if (plan := choose(loop))}
    for load in (load for plan in plans.values() for load in plan.loads):
        function.remark("pipeline", planner.verdicts[load], load.location)
    return _Expander(function, planner, plans).run() if plans else function


def _explain_the_rest(function: Function, verdicts: dict[Op, str]) -> None:
    explained = {remark.location for remark in function.remarks if remark.topic == "pipeline"}
    for loop in (loop for loop in _loops_in(function.body) if not loop.attrs.get("over_programs")):
        for op in (op for op in loop.walk() if op.name in ("load", "row.load") and op.location not in explained):
            cause = "it is under a condition" if op not in loop.regions[-1].ops else "its loop has one stage"
            cause = "its row may start anywhere" if op.name == "row.load" else cause
            if not any(op in inner.walk() for inner in _loops_in(loop.regions[-1])):
                function.remark("pipeline", verdicts.get(op, f"not pipelined: {cause}"), op.location)


@compiler_pass
def software_pipeline(
    function: Function, hardware: Hardware, stages: int, most_stages: int = _ANY_DEPTH, with_rings: bool = True
) -> Function:
    """The threads that compute also fetch. `stages` is for the loops that do not give their own. Every load in a loop
    gets a remark. Simplify afterwards."""
    if not function.allows("software-pipelining") or not _loops_in(function.body):
        return function
    planner = Planner(function, hardware, stages, most_stages)
    for in_registers in [False] * with_rings + [True] * _LONGEST_CHAIN:
        expanded = _one_round(function, planner, planner.in_registers if in_registers else planner.through_a_ring)
        if expanded is not function:
            function = remove_dead_code(expanded)
            planner = Planner(function, hardware, stages, most_stages)
        elif in_registers:
            break
    _explain_the_rest(function, planner.verdicts)
    if hardware.prefetches_to_cache and with_rings and function.allows("cache-prefetching"):
        return _one_round(function, planner, planner.into_the_cache)
    return function
