"""Picks the loads that a partition of producers does for the others, and groups them into rings.

Loads of one block share a slot if they feed the same dots. So a matmul has one ring, and attention one each for its
queries, keys and values.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ..analysis.index import IndexAnalysis
from ..ir import Block, Function, Op, Value
from ..ir.effects import CONTROL_FLOW
from ..ir.planned import Ring
from ..ir.remarks import because
from ..layout.hardware import Hardware
from ..passes.dead_code import needed_for
from .dependences import Dependences, Overtaken
from .operands import bytes_of, copies_asynchronously, dots_fed_by, readers_of, ring_for


@dataclass(frozen=True, eq=False)
class Fetch:
    """Loads of one block that share a slot; or one `ring.hand_over`."""

    loads: tuple[Op, ...]
    ring: Ring  # with one stage, until the plan deepens it
    in_loop: bool
    # Auxiliary loads feed no dot: scales or a bias, for which the consumers would otherwise wait in every iteration.
    auxiliary: frozenset[Op] = frozenset()


class _Finder:
    def __init__(self, function: Function, hardware: Hardware, with_auxiliary_loads: bool) -> None:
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

    def _may_be_auxiliary(self, op: Op) -> bool:
        if op.name != "load" or op in self.steering or dots_fed_by(op, self.users):
            return False
        return copies_asynchronously(op, self.facts, self.hardware) and not self._obstacle(op)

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
                self.function.remark("tma", because("not fetched by the producer warps", obstacle), load.location)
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


def find_fetches(function: Function, hardware: Hardware, with_auxiliary_loads: bool) -> list[Fetch]:
    """Empty if a producer would have no loop to run ahead in."""
    if not any(map(hardware.is_fed_by_producers, function.body.walk())):
        return []
    finder = _Finder(function, hardware, with_auxiliary_loads)
    finder.visit(function.body, False, Counter())
    return finder.fetches if any(fetch.in_loop for fetch in finder.fetches) else []
