"""Picks the loads that a producer warp does for the others, and groups them into rings."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ....compiler.analysis.index import AffineReader, IndexAnalysis
from ....compiler.ir import Block, Builder, Function, Op, Value
from ....compiler.ir.effects import CONTROL_FLOW
from ....compiler.ir.planned import Ring
from ....compiler.passes.dead_code import needed_for
from ....compiler.schedule.dependences import Dependences, Overtaken
from ....compiler.schedule.operands import bytes_of, copies_asynchronously, dots_fed_by, readers_of, ring_for
from ..copies.tma import obstacle_to_tma
from ..matrix.atoms import NvidiaHardware
from ..matrix.tcgen05 import has_tcgen05_dots, scale_layout, uses_tcgen05
from ..targets import NARROWEST_ASYNC_COPY

_MOST_ONE_BY_ONE = 2048  # elements of an iteration, for each of which a producer's thread would have to wait


@dataclass(frozen=True, eq=False)
class Fetch:
    """Loads of one block that share a slot."""

    loads: tuple[Op, ...]
    ring: Ring  # with one stage, until the plan deepens it
    in_loop: bool
    # Auxiliary loads feed no dot: scales or a bias, for which the consumers would otherwise wait in every iteration.
    auxiliary: frozenset[Op]


def obstacle_to_an_mma_warp(function: Function) -> str | None:
    """It runs a copy of the loops and branches that tcgen05's dots are in, so it must be able to follow them alone."""
    dependences = Dependences(function)
    around = [op for op in function.body.walk() if op.regions and any(map(uses_tcgen05, op.walk()))]
    steering = [op for op in needed_for(function.body, around) if isinstance(op, Op)]
    last = max((function.body.ops.index(op) for op in around if op in function.body.ops), default=-1)
    overtaken = replace(dependences.overtaken(function.body.ops[: last + 1]), written=dependences.aliases.written)
    has_obstacle = dependences.obstacle(None, steering, overtaken)
    return "whether it runs depends on what the kernel computes or writes" if has_obstacle else None


class _Finder:
    def __init__(self, function: Function, hardware: NvidiaHardware, with_auxiliary_loads: bool) -> None:
        self.with_auxiliary_loads = with_auxiliary_loads and function.allows("auxiliary-loads")
        self.dependences, self.facts = Dependences(function), IndexAnalysis(function)
        self.function, self.hardware, self.users = function, hardware, self.dependences.users
        ops = list(function.body.walk())
        fed = {op: frozenset(dots_fed_by(op, self.users)) for op in ops}
        self.fed = {load: dots for load, dots in fed.items() if any(map(hardware.is_fed_by_producers, dots))}
        # Both partitions work out addresses and conditions, so each does the loads that those come from for itself.
        steering: list[Op | Value] = [value for op in ops if op.name == "load" for value in op.operands]
        steering += [op for op in ops if op.name in CONTROL_FLOW]
        self.steering = needed_for(function.body, steering, control=False)
        self.fetches: list[Fetch] = []
        self.rings: dict[object, Ring] = {}

    def _overtaken_by(self, load: Op) -> Overtaken:
        """Consumers leave a loop only once its tiles have landed, so nothing that they do after it is overtaken."""
        tops = self.function.body.ops
        end = next((n + 1 for n, top in enumerate(tops) if top.regions and load in top.walk()), len(tops))
        return self.dependences.overtaken(tops[:end])

    def _obstacle(self, load: Op) -> str | None:
        """What keeps the producer from doing a load by itself, if anything."""
        addressing = [op for op in needed_for(self.function.body, [load]) if isinstance(op, Op)]
        # The producer may read what an address comes from at any time, even after the consumers have left the loop.
        anything_written = Overtaken(self.dependences.aliases.written, listens=False, has_barrier=False)
        late = (
            self.dependences.conflict(op, anything_written) for op in addressing if op.name == "load" and op is not load
        )
        return self.dependences.obstacle(load, addressing, self._overtaken_by(load)) or next(filter(None, late), None)

    def goes_one_by_one(self, load: Op) -> bool:
        """Whether its rows lie so that neither TMA nor cp.async can move them, wherever the tile starts."""
        itemsize, form = load.result.dtype.itemsize, AffineReader(Builder(), self.facts).form(load.pointer)
        pitches = [stride for stride in form.strides if stride.constant != 1] if form else []
        return any(self.facts[pitch].common_divisor * itemsize < NARROWEST_ASYNC_COPY for pitch in pitches)

    def _may_be_auxiliary(self, op: Op) -> bool:
        if op.name != "load" or op in self.steering or dots_fed_by(op, self.users):
            return False
        return copies_asynchronously(op, self.facts, self.hardware) and not self._obstacle(op)

    def _ring_for(self, loads: list[Op]) -> Ring:
        """Scales land as tcgen05 wants them, where their rows are contiguous."""
        ring = ring_for(loads, 1, self.facts, self.hardware)
        layouts = list(ring.layouts)
        for place, tile in enumerate(load.result for load in loads):
            is_scale = all(uses_tcgen05(user) and tile not in user.operands[:3] for user in self.users[tile])
            if self.users[tile] and is_scale and layouts[place].inner_axis == 1:
                layouts[place] = scale_layout(tile.shape) or layouts[place]
        return replace(ring, layouts=tuple(layouts))

    def _add(self, group: list[Op], block: Block, in_loop: bool, held: Counter[object]) -> None:
        # A slot is filled where its last tile is asked for. If another is needed sooner, then the consumers wait
        # while the producer gets there, so it must meet no other ring on the way.
        early = {op for top in block.ops[: block.ops.index(group[-1])] for op in top.walk()}
        needed_early = any(user in early for load in group for user in readers_of(load.result, self.users))
        between = block.ops[block.ops.index(group[0]) : block.ops.index(group[-1])]
        apart = needed_early and any(op in self.fed and op not in group for top in between for op in top.walk())
        for loads in [[load] for load in group] if apart else [group]:
            # Loops that follow each other use the same rings; a block within another needs its own.
            ring, auxiliary = self._ring_for(loads), frozenset(loads).difference(self.fed)
            kind = (ring.types, ring.layouts, in_loop, len(auxiliary))
            held[kind] += 1
            self.fetches.append(
                Fetch(tuple(loads), self.rings.setdefault((kind, held[kind]), ring), in_loop, auxiliary)
            )

    def visit(self, block: Block, in_loop: bool, held: Counter[object]) -> None:
        by_dots: defaultdict[frozenset[Op], list[Op]] = defaultdict(list)
        for load in (op for op in block.ops if op in self.fed):
            if obstacle := self._obstacle(load):
                self.function.remark("tma", f"not fetched by the producer warps: {obstacle}", load.location)
            else:
                by_dots[self.fed[load]].append(load)
        groups = list(by_dots.values())
        auxiliary = [
            op for op in block.ops if self.with_auxiliary_loads and in_loop and groups and self._may_be_auxiliary(op)
        ]
        if auxiliary and 2 * bytes_of(auxiliary) <= sum(map(bytes_of, groups)):
            # Each ring costs the producer's one warp some hundreds of cycles per iteration.
            groups = [sorted(groups[0] + auxiliary, key=block.ops.index)] if len(groups) == 1 else [*groups, auxiliary]
        for group in groups:
            self._add(group, block, in_loop, held)
        for op in block.ops:
            for region in op.regions:
                if op.attrs.get("num_stages", 2) > 1:
                    self.visit(region, in_loop or op.name in ("for", "while"), held.copy())


def find_fetches(function: Function, hardware: NvidiaHardware, with_auxiliary_loads: bool) -> list[Fetch]:
    """Empty if a producer would have no loop to run ahead in, or could not keep up."""
    if not any(map(hardware.is_fed_by_producers, function.body.walk())):
        return []
    finder = _Finder(function, hardware, with_auxiliary_loads)
    finder.visit(function.body, False, Counter())
    slow = [load for fetch in finder.fetches if fetch.in_loop for load in fetch.loads if finder.goes_one_by_one(load)]
    if sum(load.result.type.numel for load in slow) > _MOST_ONE_BY_ONE and not has_tcgen05_dots(function):
        for load in slow:
            function.remark("tma", f"not TMA: {obstacle_to_tma(finder.facts, load)}", load.location)
            function.remark("pipeline", "all warps load it, since it moves an element at a time", load.location)
        return []
    return finder.fetches if any(fetch.in_loop for fetch in finder.fetches) else []
