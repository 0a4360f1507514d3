"""Warp specialisation: a producer warpgroup fetches the dots' tiles into rings, and the other warps consume them.

Both partitions run a copy of the whole kernel. The producer's keeps only what the fetches need, so it runs ahead across
loops, and in a persistent grid across programs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.effects import ACCESSES
from ....compiler.ir.planned import Ring
from ....compiler.passes.program_order import ProgramOrder
from ....compiler.schedule.operands import readers_of
from ..targets import WARPGROUP
from .fetches import Fetch


class _Partition(Rewriter):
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


class _Producer(_Partition):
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
                self.emit(
                    "ring.async_copy",
                    *self.mapped(load.operands),
                    tile,
                    auxiliary=load in fetch.auxiliary,
                    **load.attrs,
                )
            self.on_ring("ring.commit", fetch.ring)
        if fetch or not op.regions and op.effect is Effect.WRITE:
            return [self.constant(0, result.type) for result in op.results]  # which nothing that stays will use
        return super().visit(op)


class _Consumer(_Partition):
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
            readers = [user for load in fetch.loads for user in readers_of(load.result, users)]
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


@compiler_pass
def specialise_warps(
    function: Function, fetches: Sequence[Fetch], stages: Mapping[Ring, int], order: ProgramOrder, consumers: int
) -> Function:
    rings = {ring: replace(ring, stages=count, between_partitions=True) for ring, count in stages.items()}
    fetches = [replace(fetch, ring=rings[fetch.ring]) for fetch in fetches]
    top = Rewriter(function)
    top.location, top.block.args = function.location, [*function.body.args, *order.extra_arguments]
    handles = {ring: top.op("ring.new", ring=ring) for ring in rings.values()}
    regions = [partition(function, fetches, order).build(handles) for partition in (_Consumer, _Producer)]
    top.emit("partitions", regions=regions, subgroups=(consumers, WARPGROUP), cluster=order.in_step)
    return replace(function, parameters=[*function.parameters, *order.extra_parameters], body=top.block)
