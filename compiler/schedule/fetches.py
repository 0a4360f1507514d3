"""Picks the loads that a partition of producers does for the others, and groups them into rings.

Loads of one block share a slot if they feed the same dots. So a matmul has one ring, and attention one each for its
queries, keys and values.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ..analysis.index import IndexAnalysis
from ..ir import Block, Function, Op, Value
from ..ir.effects import CONTROL_FLOW
from ..ir.planned import CONSUMERS, Ring
from ..ir.remarks import because
from ..layout.hardware import Hardware
from ..passes.dead_code import needed_for
from .dependences import Dependences
from .operands import copies_asynchronously, dots_fed_by, may_ride_with, readers_of, ring_for
from .rendezvous import Followers, add_rendezvous, has_rendezvous


@dataclass(frozen=True, eq=False)
class Fetch:
    """Loads of one block that share a slot; or one `ring.hand_over`."""

    loads: tuple[Op, ...]
    ring: Ring  # with one stage, until the plan deepens it
    in_loop: bool
    # Auxiliary loads are read by the consumers' threads, which would otherwise wait for them in every iteration:
    # scales, a bias, or the operands of a dot that is too short for the best instruction.
    auxiliary: frozenset[Op] = frozenset()


class _Finder:
    def __init__(self, function: Function, hardware: Hardware, with_auxiliary_loads: bool) -> None:
        self.with_auxiliary_loads = with_auxiliary_loads and function.allows("auxiliary-loads")
        dependences, self.facts = Dependences(function), IndexAnalysis(function)
        self.function, self.hardware, self.users = function, hardware, dependences.users
        self.followers = Followers(function, hardware, dependences)
        ops = list(function.body.walk())
        fed = {op: frozenset(dots_fed_by(op, self.users)) for op in ops}
        self.fed = {load: dots for load, dots in fed.items() if any(map(hardware.is_fed_by_producers, dots))}
        # Both partitions work out addresses and conditions, so each does the loads that those come from for itself.
        steering: list[Op | Value] = [value for op in ops if op.name == "load" for value in op.operands]
        steering += [op for op in ops if op.name in CONTROL_FLOW]
        self.steering = needed_for(function.body, steering, control=False)
        self.work = [op for op in ops if hardware.partition_of(op) != CONSUMERS]  # and the loads, as they are chosen
        self.fetches: list[Fetch] = []
        self.rings: dict[object, Ring] = {}

    def choose(self) -> None:
        """Only a load in a loop is worth a rendezvous, so the others come last, and must do with those that there
        are."""
        blocks = sorted(_blocks_in(self.function.body, False), key=lambda pair: not pair[1])
        for block, in_loop in blocks:
            operands = [op for op in block.ops if op in self.fed and self._admits(op, in_loop)]
            if in_loop and self.with_auxiliary_loads:
                self.work += self._auxiliary(block, operands)

    def _obstacle(self, load: Op, is_worth_a_rendezvous: bool) -> str | None:
        """What keeps the producer from doing a load by itself, if anything."""
        obstacle, places = self.followers.obstacle(load), self.followers.places
        if obstacle or is_worth_a_rendezvous and self.function.allows("rendezvous"):
            return obstacle
        adds_one = (needed := len(places([*self.work, load]))) and needed > len(places(self.work))
        return "they would have to wait for the kernel's stores or synchronisation" if adds_one else None

    def _admits(self, load: Op, in_loop: bool) -> bool:
        if obstacle := self._obstacle(load, in_loop):
            self.function.remark("tma", because("not fetched by the producer warps", obstacle), load.location)
        else:
            self.work.append(load)
        return not obstacle

    def _auxiliary(self, block: Block, operands: list[Op]) -> list[Op]:
        """The operands of dots that would not be worth producers by themselves, and small tiles that feed no dot."""
        loads = [op for op in block.ops if op.name == "load" and op not in self.steering and op not in self.fed]
        loads = [op for op in loads if operands or dots_fed_by(op, self.users)]
        loads = [op for op in loads if copies_asynchronously(op, self.facts, self.hardware)]
        loads = [op for op in loads if not self._obstacle(op, is_worth_a_rendezvous=bool(operands))]
        lesser = [op for op in loads if dots_fed_by(op, self.users)]
        small = [op for op in loads if op not in lesser]
        return loads if may_ride_with(small, operands) else lesser

    def _ring_for(self, loads: list[Op]) -> Ring:
        ring = ring_for(loads, 1, self.facts, self.hardware)
        tiles = zip((load.result for load in loads), ring.layouts)
        layouts = (self.hardware.fetched_layout(tile, self.users[tile], usual) for tile, usual in tiles)
        return replace(ring, layouts=tuple(layouts))

    def _add(self, group: list[Op], block: Block, in_loop: bool, held: Counter[object]) -> None:
        # A slot is filled where its last tile is asked for. If another is needed sooner, then the consumers wait
        # while the producer gets there, so it must meet no other ring on the way.
        early = {op for top in block.ops[: block.ops.index(group[-1])] for op in top.walk()}
        needed_early = any(user in early for load in group for user in readers_of(load.result, self.users))
        between = block.ops[block.ops.index(group[0]) : block.ops.index(group[-1])]
        others = {op for op in self.work if op.name == "load"}.difference(group)
        apart = needed_early and any(op in others for top in between for op in top.walk())
        for loads in [[load] for load in group] if apart else [group]:
            # Loops that follow each other use the same rings; a block within another needs its own.
            ring, auxiliary = self._ring_for(loads), frozenset(loads).difference(self.fed)
            kind = (ring.types, ring.layouts, in_loop, len(auxiliary))
            held[kind] += 1
            self.fetches.append(
                Fetch(tuple(loads), self.rings.setdefault((kind, held[kind]), ring), in_loop, auxiliary)
            )

    def group(self, block: Block, in_loop: bool, held: Counter[object]) -> None:
        """No slot is shared across a rendezvous, since the readers wait there for every tile that comes before it."""
        chosen = set(self.work)
        for _, stretch in itertools.groupby(block.ops, has_rendezvous):
            by_dots: defaultdict[frozenset[Op] | None, list[Op]] = defaultdict(list)
            for load in (op for op in stretch if op.name == "load" and op in chosen):
                by_dots[self.fed.get(load)].append(load)
            auxiliary, groups = by_dots.pop(None, []), list(by_dots.values())
            if len(groups) == 1:  # each ring costs the producer's one warp some hundreds of cycles per iteration
                groups, auxiliary = [sorted(groups[0] + auxiliary, key=block.ops.index)], []
            for group in filter(None, [*groups, auxiliary]):
                self._add(group, block, in_loop, held)
        for region, is_repeated in _regions_of(block, in_loop):
            self.group(region, is_repeated, held.copy())


def _regions_of(block: Block, in_loop: bool) -> list[tuple[Block, bool]]:
    """Those that may be fetched for, each with whether it is in a loop."""
    owners = (op for op in block.ops if op.attrs.get("num_stages", 2) > 1)
    return [(region, in_loop or op.is_loop) for op in owners for region in op.regions]


def _blocks_in(block: Block, in_loop: bool) -> list[tuple[Block, bool]]:
    return [(block, in_loop), *(pair for inner in _regions_of(block, in_loop) for pair in _blocks_in(*inner))]


def find_fetches(function: Function, hardware: Hardware, with_auxiliary_loads: bool) -> list[Fetch]:
    """Empty if a producer would have no loop to run ahead in. It adds, in place, the rendezvous that they need."""
    if not any(map(hardware.is_fed_by_producers, function.body.walk())):
        return []
    finder = _Finder(function, hardware, with_auxiliary_loads)
    finder.choose()
    add_rendezvous(function.body, finder.followers.places(finder.work))
    finder.group(function.body, False, Counter())
    is_worth_it = any(fetch.in_loop and len(fetch.auxiliary) < len(fetch.loads) for fetch in finder.fetches)
    return finder.fetches if is_worth_it else []
