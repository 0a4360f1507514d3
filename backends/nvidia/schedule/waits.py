"""Keeps the tensor cores busy: starts each wgmma early, and waits for it as late as its users allow.

It assumes that a slot's release comes after every dot that reads the slot, and holds the release back until they end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ....compiler.ir import Block, Builder, Function, Op, Value, compiler_pass
from ....compiler.ir.planned import Ring
from ..matrix.atoms import uses_wgmma
from ..matrix.descriptors import derive_descriptor
from .dot_queries import is_busy, layout_in_slot, leading_dots, slot_of


@dataclass
class _Running:
    dot: Op
    releases: list[Op] = field(default_factory=list)  # held back until it ends


class _Waiter(Builder):
    """Rewrites one block in place."""

    def __init__(self, block: Block, users: Mapping[Value, Sequence[Op]]) -> None:
        super().__init__(block)
        self.users = users
        self.running: list[_Running] = []
        self.renamed: dict[Value, Value] = {}

    def rename(self, op: Op) -> None:
        for inner in op.walk():
            for values in (inner.operands, *(region.yields for region in inner.regions)):
                values[:] = [self.renamed.get(value, value) for value in values]

    def wait(self, count: int, pinned: Sequence[Value] = ()) -> None:
        """For the oldest `count` dots. `pinned` tiles pass through too, so that they are computed before the wait."""
        ended, self.running = self.running[:count], self.running[count:]
        chained = {running.dot.operands[2] for running in (*ended, *self.running)}
        values = [*(running.dot.result for running in ended if running.dot.result not in chained), *pinned]
        results = self.emit("nv.dot_wait", *values, passes_through=len(values), pending=len(self.running)).results
        self.renamed.update(zip(values, results))
        self.block.ops += [release for running in ended for release in running.releases]

    def _needs(self, op: Op) -> int:
        """How many of the running dots must end before an operation."""
        if op.regions and is_busy(op):
            return len(self.running)
        used = {
            value
            for inner in op.walk()
            for values in (inner.operands, *(r.yields for r in inner.regions))
            for value in values
        }
        if uses_wgmma(op) and self.running and op.operands[2] is self.running[-1].dot.result:
            previous = self.running[-1].dot
            if self.users[previous.result] == [op] and previous.attrs["mma"].atom.shape == op.attrs["mma"].atom.shape:
                used.discard(previous.result)  # the hardware orders instructions that add to the same registers
        return max((n + 1 for n, running in enumerate(self.running) if running.dot.result in used), default=0)

    def schedule(self, loop: Op | None) -> list[Op]:
        """Returns what must follow the loop, if this block is the body of one that leaves dots running."""
        leading = leading_dots(self.block) if loop else []
        ping_pong = any(op.name == "nv.ping_pong_wait" for op in self.block.ops)
        ops = self.block.ops if ping_pong else [*leading, *(op for op in self.block.ops if op not in leading)]
        self.block.ops = []
        for position, op in enumerate(ops):
            self.location = op.location
            if count := self._needs(op):
                following = [
                    later for later in ops[position + 1 :] if later.name == "cast" and later.result in self.block.yields
                ]
                pinned = [later.operands[0] for later in following if later.operands[0].op in self.block.ops]
                self.wait(count, pinned if count == len(self.running) and self.renamed else ())
            self.rename(op)
            readers = [
                running
                for running in self.running
                if op.name == "ring.release" and _reads(running.dot, op.attrs["ring"])
            ]
            (readers[-1].releases if readers else self.block.ops).append(op)
            if uses_wgmma(op):
                op.attrs["asynchronous"] = True
                self.running.append(_Running(op))
        after = self._leave_running(loop) if loop and self.running and self._only_accumulates(loop) else []
        if self.running:
            self.wait(len(self.running))
        self.block.yields = [self.renamed.get(value, value) for value in self.block.yields]
        return after

    def _only_accumulates(self, loop: Op) -> bool:
        """Whether the iteration's every dot still runs, reads only slots, and adds to a tile that nothing else uses."""
        body, dots = self.block, [running.dot for running in self.running]
        for dot in dots:
            c, layouts = dot.operands[2], map(layout_in_slot, dot.operands[:2])
            if c not in body.args[1:] or self.users[c] != [dot] or self.users[dot.result] != [loop]:
                return False
            in_place = all(
                own and derive_descriptor(own, dot.attrs["mma"].atom, name) for own, name in zip(layouts, "ab")
            )
            if body.yields[body.args.index(c) - 1] is not dot.result or not in_place:
                return False
        return dots == [op for op in body.walk() if op.name == "dot"]

    def _leave_running(self, loop: Op) -> list[Op]:
        """Each iteration waits for the iteration before, and releases that one's slots."""
        releases, count = [release for running in self.running for release in running.releases], len(self.running)
        totals = [running.dot.result for running in self.running]
        self.renamed.update(zip(totals, self.emit("nv.dot_wait", *totals, passes_through=count, pending=count).results))
        self.running = []

        def release_all(b: Builder) -> None:
            for op in releases:
                b.emit(op.name, *op.operands, **op.attrs)

        self.branch(self.lt(0, self.block.args[0]), lambda: release_all(self))
        after = Builder()
        after.location = loop.location
        results = [loop.results[self.block.yields.index(total)] for total in totals]
        after.emit("nv.dot_wait", *results, passes_through=count, pending=0)
        release_all(after)
        return after.block.ops


def _if_it_runs(b: Builder, loop: Op, after: Sequence[Op]) -> list[Value]:
    """A loop and its last wait, which the way round the loop must not pass: ptxas would see accumulators being set
    while a dot may run, and wait for each wgmma in turn."""
    waited = dict(zip(after[0].operands, after[0].results))

    def run() -> list[Value]:
        b.block.ops += [loop, *after]
        return [waited.get(value, value) for value in loop.results]

    b.location = loop.location
    return b.branch(b.lt(0, loop.operands[0]), run, lambda: loop.operands[1:])


def _reads(dot: Op, ring: Ring) -> bool:
    return any((slot := slot_of(tile)) and slot.attrs["ring"] is ring for tile in dot.operands[:2])


def _place_waits(block: Block, loop: Op | None, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    old, block.ops, waiter = block.ops, [], _Waiter(block, users)
    for op in old:
        waiter.rename(op)
        after = [
            later for region in op.regions for later in _place_waits(region, op if op.name == "for" else None, users)
        ]
        if after:
            waiter.renamed.update(zip(op.results, _if_it_runs(waiter, op, after)))
        else:
            block.ops.append(op)
    block.yields = [waiter.renamed.get(value, value) for value in block.yields]
    return _Waiter(block, users).schedule(loop) if any(map(uses_wgmma, block.ops)) else []


@compiler_pass
def place_waits(function: Function) -> None:
    """Makes each wgmma asynchronous, in place."""
    if function.allows("asynchronous-dots"):
        _place_waits(function.body, None, function.body.users())
