"""Software pipelining by the threads that compute: turns each of plan.py's plans into a schedule, and expands it.

                      lead 0           the lead of the plan                       lead 0
    through a ring    x = ring.wait    addresses; ring.acquire; ring.async_copy   use(x), and then ring.commit
    in registers                       addresses; x = load                        use(x)
    into the cache                     addresses; prefetch                        x = load; use(x)

Expanding a loop again puts the loads among the addresses, such as a page table's, further ahead still. So a chain of
dependent loads gets a stage for each link.

It assumes that plan.py has asked dependences.py about every load that it moves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..analysis.index import IndexAnalysis
from ..ir import Block, Builder, Function, Location, Op, Value, compiler_pass
from ..ir.planned import Ring
from ..ir.types import int64
from ..layout.accesses import describe_access
from ..layout.hardware import Hardware
from ..passes.dead_code import remove_dead_code
from .addressing import LOADS, address_of, carried_arguments, loops_in
from .expand import Guard, Schedule, Step, expand
from .lifting import lift_counters, lift_loads
from .plan import Plan, Planner

_LONGEST_CHAIN = 2  # of loads that wait in registers, each of which gives the next one's address
_ANY_DEPTH = 1 << 10


def _ahead(plan: Plan, ops: Sequence[Op]) -> Step:
    loop = plan.addressing.loop
    state = plan.addressing.state_in(carried_arguments(loop, loop.body))
    return Step(plan.distance, [*plan.addressing.ops, *ops], Guard.MASK, state)


def _through_a_ring(plan: Plan, ring: Ring) -> Schedule:
    loop = plan.addressing.loop
    new = Op("ring.new", (), {"ring": ring}, location=loop.location)

    def on_ring(name: str, **attrs: Any) -> Op:
        return Op(name, new.results, {"ring": ring, **attrs}, location=loop.location)

    wait, copies = on_ring("ring.wait", pending=plan.distance - 1), [on_ring("ring.acquire")]
    wait.results = [load.result for load in plan.loads]
    for load, slot in zip(plan.loads, copies[0].results):
        copies.append(Op("ring.async_copy", [*load.operands, slot], load.attrs, location=load.location))
    rest = Step(0, [op for op in loop.body.ops if op not in plan.loads])
    # The commit comes last, which gives a copy that passes through registers the whole iteration to arrive.
    steps = [Step(0, [wait]), _ahead(plan, copies), rest, Step(plan.distance, [on_ring("ring.commit")])]
    return Schedule(loop, steps, before=[new], after=[on_ring("ring.drain")])


def _in_registers(plan: Plan, facts: IndexAnalysis) -> Schedule:
    """A tile waits with its contiguous axis last. Narrow elements cross from iteration to iteration packed along the
    last axis, and packing them anew would mean waiting for the load."""
    loop, loads, arrivals = plan.addressing.loop, list[Op](), list[Op]()
    for load in plan.loads:
        loads.append(Op("load", load.operands, {**load.attrs, "ahead": True}, location=load.location))
        made, order = loads[-1], list(range(len(load.result.shape)))
        if len(order) > 1 and (axis := describe_access(load, facts).axis % len(order)) != order[-1]:
            order[axis], order[-1] = order[-1], order[axis]
            loads.append(Op("permute", made.results, {"order": tuple(order)}, location=load.location))
            arrivals.append(made := Op("permute", loads[-1].results, {"order": tuple(order)}, location=load.location))
        made.results = load.results
    ops = [op for op in loop.body.ops if op not in plan.loads]
    if plan.batch == 1:
        return Schedule(loop, [Step(0, arrivals), _ahead(plan, loads), Step(0, ops)])
    rest = Step(0, [*arrivals, *ops], Guard.BRANCH, carried_arguments(loop, loop.body))
    return Schedule(loop, [_ahead(plan, loads), rest], attrs={"num_stages": 1}, unroll=plan.batch)


def _prefetch(load: Op, sector: int) -> list[Op]:
    b = Builder()
    b.location, (where, live) = load.location, address_of(load)
    if load.name == "row.load":  # an element of each sector
        stride = min(sector // load.result.dtype.itemsize, load.result.type.numel)
        places = b.mul(b.op("arange", size=load.result.type.numel // stride), stride)
        where, live = b.offset(where, places), b.lt(places, live)
    b.emit("prefetch", where, live, **{name: value for name, value in load.attrs.items() if name == "copy"})
    return b.block.ops


def _into_the_cache(plan: Plan, sector: int) -> Schedule:
    loop, b = plan.addressing.loop, Builder()
    b.location = loop.location
    is_worth_it: Value | None = None
    if plan.most_programs is not None:
        x, y, z = (b.cast(b.op("num_programs", axis=axis), int64) for axis in range(3))
        is_worth_it = b.le(b.mul(b.mul(x, y), z), plan.most_programs)
    distinct = {tuple(address_of(load)): load for load in plan.loads}.values()
    steps = [_ahead(plan, [op for load in distinct for op in _prefetch(load, sector)]), Step(0, loop.body.ops)]
    return Schedule(loop, steps, before=b.block.ops, only_if=is_worth_it)


def _schedule(plan: Plan, facts: IndexAnalysis, sector: int) -> Schedule:
    if plan.ring:
        schedule = _through_a_ring(plan, plan.ring)
    else:
        schedule = _into_the_cache(plan, sector) if plan.prefetch_distance else _in_registers(plan, facts)
    loop = schedule.loop
    return replace(schedule, most_iterations=facts[loop.iterations].interval.high) if loop.name == "for" else schedule


def _inner_loops_first(block: Block) -> Iterator[Op]:
    for op in block.ops:
        for region in op.regions:
            yield from _inner_loops_first(region)
        if op.is_loop and not op.attrs.get("over_programs"):
            yield op


def _explain_the_rest(planner: Planner, planned: Iterable[Location | None] = ()) -> None:
    """A load belongs to the innermost loop around it, and to an unrolled loop rather than to its remainder."""
    function = planner.function
    explained = {*planned, *(remark.location for remark in function.remarks if remark.is_pipelined)}
    for loop in _inner_loops_first(function.body):
        loads = [op for op in loop.walk() if op.name in LOADS and op.location not in explained]
        for load in loads:
            function.remark("pipeline", planner.verdict(load, loop), load.location)
        explained.update(load.location for load in loads)


@compiler_pass
def software_pipeline(
    function: Function, hardware: Hardware, stages: int, most_stages: int = _ANY_DEPTH, with_rings: bool = True
) -> Function:
    """`stages` is for the loops that do not give their own. Every load in a loop gets a remark. Simplify afterwards."""
    if not loops_in(function.body):
        return function
    planner = Planner(function, hardware, stages, most_stages, with_rings)
    if not function.allows("software-pipelining"):
        _explain_the_rest(planner)
        return function

    planned: set[Location | None] = set()

    def one_round(choose: Callable[[Planner, Op], Plan | None]) -> Function:
        plans = [plan for loop in loops_in(planner.function.body) if (plan := choose(planner, loop))]
        for load in (load for plan in plans for load in plan.loads):
            function.remark("pipeline", planner.verdicts[load], load.location)
            planned.add(load.location)
        return expand(planner.function, [_schedule(plan, planner.facts, hardware.sector) for plan in plans])

    def go_on_with(changed: Function) -> bool:
        nonlocal planner
        if changed is planner.function:
            return False
        planner = Planner(remove_dead_code(changed), hardware, stages, most_stages, with_rings)
        return True

    go_on_with(lift_counters(function))
    conditional = [load for loop in loops_in(planner.function.body) for load in planner.worth_lifting(loop)]
    go_on_with(lift_loads(planner.function, conditional))
    if with_rings:
        go_on_with(one_round(Planner.as_whole_tiles if hardware.has_tile_prefetches else Planner.through_a_ring))
    for _ in range(_LONGEST_CHAIN):
        if not go_on_with(one_round(Planner.in_registers)):
            break
    _explain_the_rest(planner, planned)
    return one_round(Planner.into_the_cache)
