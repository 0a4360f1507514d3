"""Warp specialisation: a producer warpgroup fetches the dots' tiles into rings, and the other warps consume them.

Both roles run a copy of the whole kernel. The producer's keeps only what the fetches need, so it runs ahead across
loops, and in a persistent grid across programs.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...compiler.analysis.axes import AxisAnalysis
from ...compiler.analysis.roots import RootAnalysis, may_share
from ...compiler.ir import Block, Effect, Function, Op, Rewriter, Value
from ...compiler.ir.effects import ACCESSES
from ...compiler.ir.planned import Ring
from ...compiler.passes.dead_code import needed_for
from ...compiler.passes.pipeline import dots_fed_by, orders_memory, ring_for
from ...compiler.passes.program_order import ProgramOrder
from .atoms import NvidiaHardware, uses_wgmma
from .targets import WARPGROUP


@dataclass(frozen=True, eq=False)
class Fetch:
    """Loads of one block that feed the same dots, and so share a slot."""

    loads: tuple[Op, ...]
    ring: Ring  # with one stage, until the plan deepens it
    in_loop: bool


def _can_run_ahead(function: Function, load: Op, candidates: set[Op], roots: RootAnalysis) -> str | None:
    """What keeps the producer from doing a load by itself, if anything."""
    # Consumers leave a loop only once its tiles have landed, so what they write after it cannot reach those. The loads
    # that addresses come from have no such order, since each role does them for itself.
    tops = function.body.ops
    end = next((n + 1 for n, top in enumerate(tops) if top.regions and load in top.walk()), len(tops))
    meanwhile = frozenset().union(*(roots.written_by(op) for top in tops[:end] for op in top.walk()))
    for op in needed_for(function.body, [load]):
        if not isinstance(op, Op) or op.regions:
            continue
        if op.name == "load" and may_share(roots[op.operands[0]], meanwhile if op is load else roots.written):
            return "the kernel also writes through the same argument, or a pointer from a table may point anywhere"
        if op.name == "dot" or op.effect is Effect.WRITE or op in candidates and op is not load:
            return "whether or where it reads depends on the kernel's own results"
    return None


def find_fetches(function: Function, hardware: NvidiaHardware) -> list[Fetch]:
    """Empty if a producer would have no loop to run ahead in, or may not."""
    ops, users = list(function.body.walk()), function.body.users()
    if any(orders_memory(op, users) for op in ops):
        return []
    fed = {op: frozenset(dots) for op in ops if any(map(uses_wgmma, dots := dots_fed_by(op, users)))}
    roots, axes = RootAnalysis(function), AxisAnalysis(function)
    fetches: list[Fetch] = []
    rings: dict[object, Ring] = {}

    def visit(block: Block, in_loop: bool, held: Counter[object]) -> None:
        groups: defaultdict[frozenset[Op], list[Op]] = defaultdict(list)
        for load in (op for op in block.ops if op in fed):
            if obstacle := _can_run_ahead(function, load, set(fed), roots):
                function.remark("tma", f"not fetched by the producer warps: {obstacle}", load.location)
            else:
                groups[fed[load]].append(load)
        for group in groups.values():
            # Tiles can share a slot only if none of them is needed before the last is asked for.
            early = {op for top in block.ops[: block.ops.index(group[-1])] for op in top.walk()}
            together = not any(user in early for load in group for user in real_users(load.result, users))
            for loads in [group] if together else [[load] for load in group]:
                # Loops that follow each other use the same rings; a block within another needs its own.
                ring = ring_for(loads, 1, axes, hardware)
                kind = (ring.types, ring.layouts, in_loop)
                held[kind] += 1
                fetches.append(Fetch(tuple(loads), rings.setdefault((kind, held[kind]), ring), in_loop))
        for op in block.ops:
            for region in op.regions:
                if op.attrs.get("num_stages", 2) > 1:
                    visit(region, in_loop or op.name in ("for", "while"), held.copy())

    visit(function.body, False, Counter())
    return fetches if any(fetch.in_loop for fetch in fetches) else []


def real_users(tile: Value, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    """The operations that read a tile in shared memory, where a transposition is only another view."""
    return [op for user in users[tile] for op in (real_users(user.result, users) if user.name == "permute" else [user])]


class _Role(Rewriter):
    def __init__(self, function: Function, fetches: Sequence[Fetch], order: ProgramOrder) -> None:
        super().__init__(function)
        self.fetch_of, self.order = {load: fetch for fetch in fetches for load in fetch.loads}, order
        self.users = function.body.users()
        self.handles: dict[Ring, Value] = {}
        self.grid: dict[tuple[str, int], Value] = {}

    def build(self, handles: dict[Ring, Value]) -> Block:
        self.handles = handles
        return self.region([], self.programs)

    def programs(self, partner: Value | None = None) -> None:
        def program(grid: dict[tuple[str, int], Value], real: Value) -> None:
            self.grid, self.real = grid, real
            self.copy_ops(self.function.body.ops)

        self.order.for_each_program(self, program, partner)

    def on_ring(self, name: str, ring: Ring) -> list[Value]:
        return self.emit(name, self.handles[ring], ring=ring).results

    def visit(self, op: Op) -> Sequence[Value]:
        return [self.grid[op.name, op.attrs["axis"]]] if op.name in ("program_id", "num_programs") else self.copy(op)


class _Producer(_Role):
    def programs(self, partner: Value | None = None) -> None:
        paired = self.order.in_step > 1
        super().programs(self.and_(self.op("thread_id"), 1) if paired else None)
        # The partner's releases arrive in this program's shared memory, which must last until the last of them.
        for ring in self.handles if paired else ():
            for _ in range(ring.stages):
                self.on_ring("ring.acquire", ring)

    def visit(self, op: Op) -> Sequence[Value]:
        fetch = self.fetch_of.get(op)
        if fetch and op is fetch.loads[-1]:
            for load, tile in zip(fetch.loads, self.on_ring("ring.acquire", fetch.ring)):
                self.location = load.location
                self.emit("ring.fill", *self.mapped(load.operands), tile, **load.attrs)
            self.on_ring("ring.commit", fetch.ring)
        if fetch or not op.regions and op.effect is Effect.WRITE:
            return [self.constant(0, result.type) for result in op.results]  # which nothing that stays will use
        return super().visit(op)


class _Consumer(_Role):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ACCESSES and op.name != "load":
            pointer, mask, *values = self.mapped(op.operands)
            return self.copy(op, [pointer, self.and_(mask, self.real), *values])
        return super().visit(op)

    def copy_ops(self, ops: Iterable[Op]) -> None:
        """Waits for a slot just before it is first needed, and releases it after its last use."""
        ops, users, first, last = list(ops), self.users, defaultdict(list), defaultdict(list)
        owner = {inner: op for op in ops for inner in op.walk()}
        for fetch in dict.fromkeys(self.fetch_of[op] for op in ops if op in self.fetch_of):
            readers = [user for load in fetch.loads for user in real_users(load.result, users)]
            places = sorted(ops.index(owner[user]) if user in owner else len(ops) - 1 for user in readers)
            first[places[0]].append(fetch)
            last[places[-1]].append(fetch)
        views: list[Op] = []
        for place, op in enumerate(ops):
            self.location = op.location
            for fetch in first[place]:
                self.mapping.update(zip((load.result for load in fetch.loads), self.on_ring("ring.wait", fetch.ring)))
            if op.name == "permute" and op.operands[0] not in self.mapping:
                views.append(op)
            for view in list(views):
                if view.operands[0] in self.mapping:
                    views.remove(view)
                    super().copy_ops([view])
            if op not in self.fetch_of and op not in views:
                super().copy_ops([op])
            for fetch in last[place]:
                self.on_ring("ring.release", fetch.ring)


def specialise_warps(
    function: Function, fetches: Sequence[Fetch], stages: Mapping[Ring, int], order: ProgramOrder, consumers: int
) -> Function:
    rings = {ring: replace(ring, stages=count, between_roles=True) for ring, count in stages.items()}
    fetches = [replace(fetch, ring=rings[fetch.ring]) for fetch in fetches]
    top = Rewriter(function)
    top.location, top.block.args = function.location, [*function.body.args, *order.extra_arguments]
    handles = {ring: top.op("ring.new", ring=ring) for ring in rings.values()}
    regions = [role(function, fetches, order).build(handles) for role in (_Consumer, _Producer)]
    top.emit("roles", regions=regions, subgroups=(consumers, WARPGROUP), cluster=order.in_step)
    return replace(function, parameters=[*function.parameters, *order.extra_parameters], body=top.block)
