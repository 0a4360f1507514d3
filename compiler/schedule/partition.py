"""Warp specialisation: splits a kernel into any number of partitions, which run at the same time.

    for i in range(n):            consumers                      producers
        x = load(p + i)           for i in range(n):             for i in range(n):
        total = dot(x, total)  →      x = ring.wait                  ring.async_copy(p + i, ring.acquire)
    store(total)                      total = dot(x, total)          ring.commit
                                      ring.release
                                  store(total)

A fetched load belongs to the producers, and any other operation with an effect to the partition that the hardware names
for it. Each partition runs a copy of the whole kernel in which only its own effects are left, so dead-code removal
leaves it just what those depend on. A tile passes from one to another through a ring. So a partition runs ahead across
loops, and in a persistent grid across programs, as far as its rings allow. All of them meet each ring in the kernel's
own order, so none can wait for something that comes later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ..ir.effects import ACCESSES
from ..ir.planned import CONSUMERS, PRODUCERS, Ring
from ..ir.rules import Rule
from ..layout.hardware import Hardware
from ..passes.program_order import ProgramOrder
from .fetches import Fetch
from .operands import readers_of


@dataclass(frozen=True)
class Partitioning:
    subgroups: tuple[int, ...]  # of each partition
    fetches: Sequence[Fetch]
    stages: Mapping[Ring, int]  # for each ring of the fetches and of the kernel
    order: ProgramOrder
    # For a back end's operations in which several partitions have a share: (partition, op, *operands) -> results.
    rules: Mapping[str, Rule]


class Partition(Rewriter):
    """Builds one partition's copy of the kernel."""

    def __init__(
        self, function: Function, hardware: Hardware, plan: Partitioning, rings: Mapping[Ring, Value], number: int
    ) -> None:
        """`rings` has the `ring.new` of each, by the ring that the kernel and the fetches name."""
        super().__init__(function)
        self.hardware, self.plan, self.rings, self.number = hardware, plan, rings, number
        self.users = function.body.users()
        self.fetch_of = {source: fetch for fetch in plan.fetches for source in fetch.loads}
        self.received = {op for op, fetch in self.fetch_of.items() if number in self._planned(fetch.ring).read_by}

    def _planned(self, ring: Ring) -> Ring:
        made = self.rings[ring].op
        assert made
        return made.attrs["ring"]

    def on_ring(self, name: str, ring: Ring) -> list[Value]:
        return self.emit(name, self.rings[ring], ring=self._planned(ring)).results

    def stand_ins(self, op: Op) -> Sequence[Value]:
        """For the results of another partition's operation. Nothing that stays will use them."""
        return [self.constant(0, result.type) for result in op.results]

    def build(self) -> Block:
        def program(grid: dict[tuple[str, int], Value], real: Value) -> None:
            self.grid, self.real = grid, real
            self.copy_ops(self.function.body.ops)

        with self.inside(Block()) as block:
            in_pairs = self.plan.order.in_step > 1
            partner = self.and_(self.op("thread_id"), 1) if in_pairs and self.number == PRODUCERS else None
            self.plan.order.for_each_program(self, program, partner)
            # A partner's releases, and a matrix unit's, arrive late in shared memory, which must last until they have.
            for ring in (ring for ring in self.rings if ring.filled_by == self.number):
                planned = self._planned(ring)
                for _ in range(planned.stages if in_pairs or planned.read_by != (CONSUMERS,) else 0):
                    self.on_ring("ring.acquire", ring)
        return block

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("program_id", "num_programs"):
            return [self.grid[op.name, op.attrs["axis"]]]
        if fetch := self.fetch_of.get(op):
            if fetch.ring.filled_by == self.number and op is fetch.loads[-1]:
                self._fill(fetch)
            return self.stand_ins(op)
        if op.name == "rendezvous" and self.number != CONSUMERS:
            attrs = {"type": op.operands[0].type} if op.operands else {}
            passed = self.append(Op("rendezvous", (), attrs, location=op.location))
            self.mapping.update(zip(op.operands, passed.results))
            return ()
        if op.name in self.plan.rules:
            return self.plan.rules[op.name](self, op, *self.mapped(op.operands)) or self.stand_ins(op)
        if not op.regions and op.effect is Effect.WRITE and self.hardware.partition_of(op) != self.number:
            return self.stand_ins(op)
        if op.name in ACCESSES and op.name != "load":
            pointer, mask, *values = self.mapped(op.operands)
            return self.copy(op, [pointer, self.and_(mask, self.real), *values])
        if op.name == "assert":  # an unreal program sees the real one's stores, and none of its own
            return self.copy(op, [self.or_(self[op.condition], self.logical_not(self.real))])
        return self.copy(op)

    def _fill(self, fetch: Fetch) -> None:
        for source, slot in zip(fetch.loads, self.on_ring("ring.acquire", fetch.ring)):
            self.location, operands = source.location, self.mapped(source.operands)
            if source.name == "load":
                self.emit("ring.async_copy", *operands, slot, auxiliary=source in fetch.auxiliary, **source.attrs)
            else:
                layout = {name: value for name, value in source.attrs.items() if name == "layout"}
                self.emit("ring.write", *operands, slot, **layout)
        self.on_ring("ring.commit", fetch.ring)

    def copy_ops(self, ops: Iterable[Op]) -> None:
        """Waits for a slot just before it is first needed, or before a rendezvous; releases it after its last use."""
        ops, first, last = list(ops), defaultdict(list), defaultdict(list)
        fetches = dict.fromkeys(self.fetch_of[op] for op in ops if op in self.received)
        place_of = {inner: place for place, op in enumerate(ops) for inner in op.walk()} if fetches else {}
        meetings = [place for inner, place in place_of.items() if inner.name == "rendezvous"]
        for fetch in fetches:
            places = [place_of.get(user, len(ops) - 1) for user in _readers(fetch, self.users)]
            first[min(places + [place for place in meetings if place > place_of[fetch.loads[-1]]])].append(fetch)
            last[max(places)].append(fetch)
        views: list[Op] = []  # of slots that are yet to be waited for
        for place, op in enumerate(ops):
            self.location = op.location
            for fetch in first[place]:
                self.mapping.update(zip((load.result for load in fetch.loads), self.on_ring("ring.wait", fetch.ring)))
            if op.name == "permute" and op.source not in self.mapping:
                views.append(op)
            for view in list(views):
                if view.source in self.mapping:
                    views.remove(view)
                    super().copy_ops([view])
            if op not in self.received and op not in views:
                super().copy_ops([op])
            for fetch in last[place]:
                self.on_ring("ring.release", fetch.ring)


def _readers(fetch: Fetch, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    return [user for source in fetch.loads for user in readers_of(source.result, users)]


@compiler_pass
def specialise_warps(function: Function, hardware: Hardware, plan: Partitioning) -> Function:
    """Simplify afterwards."""
    users, read_by = function.body.users(), defaultdict[Ring, set[int]](set)
    for fetch in plan.fetches:
        read_by[fetch.ring].update(map(hardware.partition_of, _readers(fetch, users)))
    handed = [Fetch((op,), op.attrs["ring"], True) for op in function.body.walk() if op.name == "ring.hand_over"]
    plan, order = replace(plan, fetches=[*plan.fetches, *handed]), plan.order
    top, rings = Rewriter(function), {}
    top.location, top.block.args = function.location, [*function.body.args, *order.extra_arguments]
    for ring, stages in plan.stages.items():
        readers = tuple(sorted(read_by[ring])) or ring.read_by
        rings[ring] = top.op("ring.new", ring=replace(ring, stages=stages, between_partitions=True, read_by=readers))
    regions = [Partition(function, hardware, plan, rings, number).build() for number in range(len(plan.subgroups))]
    top.emit("partitions", regions=regions, subgroups=plan.subgroups, cluster=order.in_step * order.together)
    return replace(function, parameters=[*function.parameters, *order.extra_parameters], body=top.block)
