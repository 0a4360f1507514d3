"""Warp specialisation: a producer warpgroup fetches the dots' tiles into rings, and the other warps consume them.

Each partition runs a copy of the whole kernel. The producer's keeps only what the fetches need, so it runs ahead across
loops, and in a persistent grid across programs. With tcgen05 a third partition, of one warp, keeps only the dots; the
consumers then do the epilogue of one tile while it multiplies the next. All of them meet each ring in the kernel's own
order, so none can wait for something that comes later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....compiler.ir import Block, Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.effects import ACCESSES
from ....compiler.ir.planned import Ring
from ....compiler.ir.types import int1
from ....compiler.layout.registers import Team
from ....compiler.passes.program_order import ProgramOrder
from ....compiler.schedule.operands import readers_of
from ..matrix.tcgen05 import register_layout
from ..targets import CONSUMERS, MMA_WARP, PRODUCERS, WARP, WARPGROUP
from .fetches import Fetch

Rings = Mapping[Ring, Ring]  # each as it was found, and with its depth and its readers


def _has_an_effect(op: Op) -> bool:
    return not op.regions and op.effect is Effect.WRITE


class _Partition(Rewriter):
    number: int

    def __init__(self, function: Function, fetches: Sequence[Fetch], order: ProgramOrder, rings: Rings) -> None:
        super().__init__(function)
        self.rings = rings
        self.fetch_of, self.order = {load: fetch for fetch in fetches for load in fetch.loads}, order
        self.users = function.body.users()
        self.handles: dict[Ring, Value] = {}
        self.grid: dict[tuple[str, int], Value] = {}

    def build(self, handles: dict[Ring, Value], team: Team) -> Block:
        self.handles, self.team = handles, team
        return self.region([], self.programs)

    def programs(self, partner: Value | None = None) -> None:
        def program(grid: dict[tuple[str, int], Value], real: Value) -> None:
            self.grid, self.real = grid, real
            self.copy_ops(self.function.body.ops)

        self.order.for_each_program(self, program, partner)
        # A partner's releases, and the MMA warp's, arrive later in shared memory, which must last until they all have.
        for ring in (ring for ring in self.handles if ring.filled_by == self.number):
            for _ in range(ring.stages if self.order.in_step > 1 or MMA_WARP in ring.read_by else 0):
                self.on_ring("ring.acquire", ring)

    def stand_ins(self, op: Op) -> Sequence[Value]:
        """For the results of another partition's operation. Nothing that stays will use them."""
        return [self.constant(0, result.type) for result in op.results]

    def on_ring(self, name: str, ring: Ring) -> list[Value]:
        return self.emit(name, self.handles[ring], ring=ring).results

    def visit(self, op: Op) -> Sequence[Value]:
        return [self.grid[op.name, op.attrs["axis"]]] if op.name in ("program_id", "num_programs") else self.copy(op)


class _Producer(_Partition):
    number = PRODUCERS

    def programs(self, partner: Value | None = None) -> None:
        super().programs(self.and_(self.op("thread_id"), 1) if self.order.in_step > 1 else None)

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
        return self.stand_ins(op) if fetch or _has_an_effect(op) else super().visit(op)


class _Reader(_Partition):
    """A partition that takes tiles out of rings."""

    def __init__(self, function: Function, fetches: Sequence[Fetch], order: ProgramOrder, rings: Rings) -> None:
        super().__init__(function, [fetch for fetch in fetches if self.number in fetch.ring.read_by], order, rings)
        self.not_read = {load for fetch in fetches for load in fetch.loads}.difference(self.fetch_of)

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


class _Consumer(_Reader):
    number = CONSUMERS

    def programs(self, partner: Value | None = None) -> None:
        super().programs()
        if any(ring.space == "tensor" for ring in self.handles):
            self.emit("nv.tensor_memory_end")

    def _registers(self, ring: Ring) -> dict[str, Any]:
        """The attribute for an access to a slot, where its memory has a say."""
        return (
            {"layout": register_layout(ring.layouts[0], ring.types[0].scalar, self.team)}
            if ring.space == "tensor"
            else {}
        )

    def _result(self, ring: Ring, filled: Value) -> Value:
        """After a loop that never ran, a slot that did not start with a value holds nothing."""
        (tile,) = self.on_ring("ring.wait", ring)
        (result,) = self.branch(
            self.or_(filled, ring.is_lent),
            lambda: [self.op("ring.read", tile, **self._registers(ring))],
            lambda: [self.constant(0, tile.type)],
        )
        if not ring.is_lent:
            self.on_ring("ring.release", ring)
        return result

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ACCESSES and op.name != "load":
            pointer, mask, *values = self.mapped(op.operands)
            return self.copy(op, [pointer, self.and_(mask, self.real), *values])
        if "ring" not in op.attrs:
            return self.stand_ins(op) if op in self.not_read else super().visit(op)
        ring, operands = self.rings[op.attrs["ring"]], self.mapped(op.operands)
        if op.name == "nv.accumulator_read":
            return [self._result(ring, *operands)]
        if op.name == "nv.hand_over":
            attrs = {name: value for name, value in op.attrs.items() if name == "layout"} | self._registers(ring)
            self.emit("ring.write", *operands, *self.on_ring("ring.acquire", ring), **attrs)
            self.on_ring("ring.commit", ring)
        elif op.name == "nv.accumulator_open" and ring.is_lent:
            self.emit("ring.write", *operands, *self.on_ring("ring.held", ring), **self._registers(ring))
            self.on_ring("ring.release", ring)
        return [self.constant(True, int1)] if op.name == "nv.tensor_dot" else self.stand_ins(op)


class _MmaWarp(_Reader):
    """Issues tcgen05's dots, and never waits for one: it runs ahead as far as it has operands and accumulators."""

    number = MMA_WARP

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "nv.accumulator_open":
            self.on_ring("ring.acquire", self.rings[op.attrs["ring"]])
            return [self.constant(op.attrs["ring"].is_lent, int1)]
        if op.name == "nv.tensor_dot":
            a, b, filled, *scales = self.mapped(op.operands)
            (c,) = self.on_ring("ring.held", self.rings[op.attrs["ring"]])
            self.emit("nv.tensor_mma", a, b, c, filled, *scales, mma=op.attrs["mma"])
            return [self.constant(True, int1)]
        if op.name == "nv.accumulator_close":
            self.on_ring("ring.commit", self.rings[op.attrs["ring"]])
        return self.stand_ins(op) if op in self.not_read or _has_an_effect(op) else super().visit(op)


def _planned_rings(function: Function, fetches: Sequence[Fetch], stages: Mapping[Ring, int]) -> Rings:
    users, read_by = function.body.users(), defaultdict[Ring, set[int]](set)
    for fetch in fetches:
        readers = (user for load in fetch.loads for user in readers_of(load.result, users))
        read_by[fetch.ring].update(MMA_WARP if user.name == "nv.tensor_dot" else CONSUMERS for user in readers)
    return {
        ring: replace(ring, stages=count, between_partitions=True, read_by=tuple(sorted(read_by[ring])) or ring.read_by)
        for ring, count in stages.items()
    }


@compiler_pass
def specialise_warps(
    function: Function, fetches: Sequence[Fetch], stages: Mapping[Ring, int], order: ProgramOrder, consumers: int
) -> Function:
    rings = _planned_rings(function, fetches, stages)
    handed = [op for op in function.body.walk() if op.name == "nv.hand_over"]
    fetches = [replace(fetch, ring=rings[fetch.ring]) for fetch in fetches]
    for_mma = [*fetches, *(Fetch((op,), rings[op.attrs["ring"]], True, frozenset()) for op in handed)]
    top = Rewriter(function)
    top.location, top.block.args = function.location, [*function.body.args, *order.extra_arguments]
    handles = {ring: top.op("ring.new", ring=ring) for ring in rings.values()}
    partitions = [(_Consumer, fetches, consumers), (_Producer, fetches, WARPGROUP), (_MmaWarp, for_mma, 1)]
    if not any(ring.filled_by == MMA_WARP for ring in handles):
        partitions.pop()
    regions = [kind(function, own, order, rings).build(handles, Team(WARP, size)) for kind, own, size in partitions]
    subgroups, cluster = tuple(size for *_, size in partitions), order.in_step * order.together
    top.emit("partitions", regions=regions, subgroups=subgroups, cluster=cluster)
    return replace(function, parameters=[*function.parameters, *order.extra_parameters], body=top.block)
