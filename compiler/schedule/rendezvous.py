"""Keeps the partitions that run ahead in order with the locks, counters and stores that are outside their loops.

At a `rendezvous` all partitions wait for one another. One goes between an effect of the consumers and a read by another
partition that must not pass it, either way round, as far out of the loops as it can. Another follows each atomic or
volatile scalar that the other partitions steer by, and passes it to them.

    tile = atomic_add(counter, 1)             tile = atomic_add(counter, 1)
    while atomic_cas(lock, 0, 1): pass        rendezvous(tile)
    for k in range(n):                   →    while atomic_cas(lock, 0, 1): pass
        dot(load(a + tile + k), …)            rendezvous
                                              for k in range(n): dot(load(a + tile + k), …)

It assumes that a partition waits for the slots that it reads before it goes to a rendezvous, which partition.py sees
to. So each one ends all the reads before it, and no schedule may move a slot's wait across it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ..analysis.alias import may_alias
from ..ir import Block, Effect, Function, Op
from ..ir.planned import CONSUMERS
from ..layout.hardware import Hardware
from ..passes.dead_code import needed_for
from .dependences import NOTHING, Dependences, Overtaken
from .operands import readers_of


class _Pending(NamedTuple):
    """Since the last rendezvous: what the consumers have done, and the reads that may not have ended."""

    effects: Overtaken = NOTHING
    reads: frozenset[Op] = frozenset()

    def __or__(self, other: _Pending) -> _Pending:
        return _Pending(self.effects | other.effects, self.reads | other.reads)


@dataclass
class Places:
    before: set[Op]
    after: set[Op]  # whose results are passed on

    def __len__(self) -> int:
        return len(self.before) + len(self.after)


class Followers:
    """What the partitions beside the consumers need in order to do their `work`: fetched loads, or dots."""

    def __init__(self, function: Function, hardware: Hardware, dependences: Dependences) -> None:
        self.function, self.hardware, self.dependences = function, hardware, dependences
        ops = list(function.body.walk())
        self.owner = {inner: op for op in ops for region in op.regions for inner in region.ops}
        self.passable = [op for op in ops if _gives_a_scalar_once(op) and function.allows("rendezvous")]
        self.effects = cache(lambda op: dependences.overtaken([op]))
        self.inside = cache(lambda op: frozenset(op.walk()))
        # An atomic that only releases learns nothing, so a read may go before it. But none may end after it.
        self.releases = cache(lambda op: any(inner.attrs.get("order") == "release" for inner in op.walk()))
        self.needs = cache(self._needs)

    def _loop_of(self, op: Op) -> Op | None:
        around = self.owner.get(op)
        while around and not around.is_loop:
            around = self.owner.get(around)
        return around

    def _needs(self, work: Op) -> tuple[list[Op], set[Op]]:
        """The operations that a partition repeats for it, and those whose results it is passed. In the work's own
        loop none is passed, or nothing would run ahead."""
        loop = self._loop_of(work)
        passable = [op for op in self.passable if not loop or op not in self.inside(loop)]
        roots = [work] if work.name == "load" else filter(None, [self.owner.get(work)])
        needed = needed_for(self.function.body, roots, given={op.result for op in passable})
        repeated = [op for op in self.function.body.walk() if op in needed]
        return repeated, {op for op in passable if op.result in needed}

    def obstacle(self, work: Op) -> str | None:
        """One that no rendezvous outside the work's own loop could remove."""
        loop, (repeated, _) = self._loop_of(work), self.needs(work)
        effects, load = self.effects(loop) if loop else NOTHING, work if work.name == "load" else None
        if obstacle := self.dependences.obstacle(load, repeated, effects):
            return obstacle
        if load and loop and self.releases(loop) and self.may_spoil(effects, load):
            return "a release in its loop may let another program overwrite it"
        steering = [op for op in repeated if op.name == "load" and op is not work and loop and op in self.inside(loop)]
        is_late = any(self.may_spoil(effects, op) for op in steering)
        return "the kernel writes the memory that its address comes from" if is_late else None

    def may_spoil(self, effects: Overtaken, read: Op) -> bool:
        """Whether a read that is still under way could see a change: any effect may tell another program to go on."""
        aliases = self.dependences.aliases
        return effects != NOTHING and may_alias(aliases[read.pointer], aliases.written)

    def places(self, work: Iterable[Op]) -> Places:
        """Where the partitions must meet."""
        placer = _Placer(self, list(work))
        placer.through(self.function.body, _Pending())
        return placer.places


def _gives_a_scalar_once(op: Op) -> bool:
    """Whether a second partition could not do it again, and get the same number."""
    is_read = op.name in ("atomic", "atomic_cas", "load", "clock")
    return is_read and op.effect is Effect.WRITE and not op.result.shape


class _Placer:
    def __init__(self, followers: Followers, work: list[Op]) -> None:
        self.followers, self.conflict = followers, followers.dependences.conflict
        needs, users = [followers.needs(op) for op in work], followers.dependences.users
        self.fetched = {op for op in work if op.name == "load"}
        self.reads = frozenset(op for repeated, _ in needs for op in repeated if op.name == "load")
        self.places = Places(set(), {op for _, passed in needs for op in passed})
        # The consumers know that a tile has landed once they have used it.
        readers = {load: readers_of(load.result, users) for load in self.fetched}
        partition_of = followers.hardware.partition_of
        self.uses = {load: {op for op in ops if partition_of(op) == CONSUMERS} for load, ops in readers.items()}

    def through(self, block: Block, pending: _Pending) -> _Pending:
        for op in block.ops:
            pending = self._after(op, pending)
        return _Pending(pending.effects, pending.reads.difference(op for op in block.ops if self.uses.get(op)))

    def _must_look_inside(self, op: Op) -> bool:
        inside, effects = self.followers.inside(op), self.followers.effects(op)
        reads = self.reads & inside
        exposed = reads if self.followers.releases(op) else reads - self.fetched
        is_spoilt = any(self.followers.may_spoil(effects, read) for read in exposed)
        return is_spoilt or any(self.conflict(read, effects) for read in reads) or bool(self.places.after & inside)

    def _after(self, op: Op, pending: _Pending) -> _Pending:
        inside, effects = self.followers.inside(op), self.followers.effects(op)
        under_way = frozenset(read for read in pending.reads if inside.isdisjoint(self.uses.get(read, ())))
        pending = _Pending(pending.effects, under_way)
        if op.regions and self._must_look_inside(op):
            return self._inside(op, pending)
        reads = self.reads & inside
        is_early = any(self.conflict(read, pending.effects) for read in reads)
        if is_early or op in self.places.before or any(self.followers.may_spoil(effects, r) for r in under_way):
            self.places.before.add(op)
            pending = _Pending()
        landed = {read for read in reads if op.regions and self.uses.get(read)}
        return _Pending() if op in self.places.after else pending | _Pending(effects, reads - landed)

    def _inside(self, op: Op, pending: _Pending) -> _Pending:
        if op.name == "if":
            return self.through(op.then, pending) | self.through(op.otherwise, pending)
        while True:
            state = leaving = pending
            for region in op.regions:
                state = self.through(region, state)
                leaving |= state
            if leaving == pending:
                return pending
            pending = leaving


def add_rendezvous(block: Block, places: Places) -> None:
    """In place."""
    old, block.ops = block.ops, []
    for op in old:
        for region in op.regions:
            add_rendezvous(region, places)
        if op in places.before:
            block.ops.append(Op("rendezvous", (), {}, location=op.location))
        block.ops.append(op)
        if op in places.after:
            block.ops.append(Op("rendezvous", op.results, {}, location=op.location))


def has_rendezvous(op: Op | Block) -> bool:
    return any(inner.name == "rendezvous" for inner in op.walk())


def obstacle_to_a_partition(function: Function, hardware: Hardware, work: Iterable[Op]) -> str | None:
    """One that does these operations runs a copy of the loops and branches around them, and must follow those alone."""
    followers, work = Followers(function, hardware, Dependences(function)), list(work)
    if any(map(followers.obstacle, work)) or not function.allows("rendezvous") and followers.places(work):
        return "whether it runs depends on what the kernel computes or writes"
    return None
