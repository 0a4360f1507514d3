"""Keeps the matrix units busy: starts each asynchronous dot early, and waits for it as late as its users allow.

    %s = dot %q, %k                     %running: future<…> = dot %q, %k, asynchronous=True
    ring.release k               →      %x = exp2 %other
    %x = exp2 %other                    %s = dot.wait %running, pending=0
    %y = add %s, %x                     ring.release k
                                        %y = add %s, %x

A loop that only accumulates carries the future, and each iteration waits for the dot of the one before.

It assumes that a slot's release comes after every dot that reads the slot, and holds the release back until they end.
Where the next `ring.wait` or the drain stands for the release, the dots end before that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..analysis.index.views import untransposed
from ..ir import Block, Builder, Function, Op, Value, compiler_pass
from ..ir.planned import Ring, slot_layout
from ..ir.types import future, is_future
from ..layout.hardware import Hardware
from .operands import slot_of
from .stretches import is_boundary, leading_dots, takes_a_ring_twice


@dataclass
class _Running:
    dot: Op
    releases: list[Op] = field(default_factory=list)  # held back until it ends


class _Waiter(Builder):
    """Rewrites one block in place."""

    def __init__(self, block: Block, hardware: Hardware, users: Mapping[Value, Sequence[Op]]) -> None:
        super().__init__(block)
        self.hardware, self.users = hardware, users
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
        results = self.emit("dot.wait", *values, passes_through=len(values), pending=len(self.running)).results
        self.renamed.update(zip(values, results))
        self.block.ops += [release for running in ended for release in running.releases]

    def _needs(self, op: Op) -> int:
        """How many of the running dots must end before an operation."""
        if is_boundary(op):
            return len(self.running)
        used = set(op.uses())
        if self.hardware.runs_asynchronously(op) and self.running and op.operands[2] is self.running[-1].dot.result:
            previous = self.running[-1].dot
            if self.users[previous.result] == [op] and previous.attrs["mma"].atom.shape == op.attrs["mma"].atom.shape:
                used.discard(previous.result)  # the hardware orders instructions that add to the same registers
        # The next iteration's A goes into the registers of this one's.
        overwritten = {arg for arg, value in zip(self.block.args[::-1], self.block.yields[::-1]) if value.op is op}
        # Which slot is held depends on how many have been released.
        ring = op.attrs["ring"] if op.name == "ring.held" else None
        # A ring within one partition has no release: each wait, and the drain, lets the slot before be filled again.
        waited = [inner.attrs["ring"] for inner in op.walk() if inner.name in ("ring.wait", "ring.drain")]
        reopened = [each for each in waited if not each.between_partitions]
        # Nor can a producer fill a ring all of whose slots wait for dots to end.
        held_back = [release.attrs["ring"] for running in self.running for release in running.releases]
        reopened += [each for each in waited if held_back.count(each) >= each.stages]

        def is_needed(running: _Running) -> bool:
            is_released = any(release.attrs["ring"] is ring for release in running.releases)
            if any(_reads(running.dot, each) for each in reopened):
                return True
            return running.dot.result in used or self.is_rotated and running.dot.a in overwritten or is_released

        return max((n + 1 for n, running in enumerate(self.running) if is_needed(running)), default=0)

    def schedule(self, loop: Op | None) -> list[Op]:
        """Returns what must follow the loop, if this block is the body of one that leaves dots running."""
        self.is_rotated = loop is not None and "rotated" in loop.attrs
        may_reorder = loop is not None and not self.is_rotated and "takes_turns" not in loop.attrs
        leading = leading_dots(self.block, self.hardware, _only_takes_a_slot) if may_reorder else []
        # A total that is only transposed on its way round the loop need not hold up the work for the next dot.
        views = (op for op in self.block.ops if op.name == "permute" and op.source.made_by("dot"))
        last = [op for op in views if may_reorder and self.users[op.result] == [loop]]
        ops = [*leading, *(op for op in self.block.ops if op not in leading and op not in last), *last]
        self.block.ops = []
        for position, op in enumerate(ops):
            self.location = op.location
            if count := self._needs(op):
                # What is rounded for the next iteration is computed under the dots, and not sunk past their wait.
                casts = (later for later in ops[position:] if later.name == "cast")
                rounded = (cast.source for cast in casts if cast.result in self.block.yields)
                pinned = [tile for tile in rounded if tile.op in self.block.ops and not is_future(tile.type)]
                self.wait(count, pinned if count == len(self.running) and self.renamed else ())
            self.rename(op)
            readers = [
                running
                for running in self.running
                if op.name == "ring.release" and _reads(running.dot, op.attrs["ring"])
            ]
            (readers[-1].releases if readers else self.block.ops).append(op)
            if self.hardware.runs_asynchronously(op):
                op.attrs["asynchronous"], op.result.type = True, future(op.result.type)
                self.running.append(_Running(op))
        may_run_on = loop is not None and loop.name == "for" and self.running and self._only_accumulates(loop)
        after = self._leave_running(loop) if loop and may_run_on else []
        if self.running:
            self.wait(len(self.running))
        self.block.yields = [self.renamed.get(value, value) for value in self.block.yields]
        return after

    def _is_read_in_its_slot(self, dot: Op, operand: str) -> bool:
        tile, order = untransposed(dot.operand(operand))
        slot = tile.made_by("ring.wait")
        if not slot or not slot.attrs["ring"].between_partitions:
            return False
        return self.hardware.reads_in_place(dot.attrs["mma"], operand, slot_layout(tile).permuted(order))

    def _only_accumulates(self, loop: Op) -> bool:
        """Whether the iteration's every dot still runs, reads only slots, and adds to a tile that nothing else uses."""
        body, dots = self.block, [running.dot for running in self.running]
        for dot in dots:
            c = dot.c
            if c not in body.args[1:] or self.users[c] != [dot] or self.users[dot.result] != [loop]:
                return False
            in_place = self._is_read_in_its_slot(dot, "a") and self._is_read_in_its_slot(dot, "b")
            if body.yields[body.args.index(c) - 1] is not dot.result or not in_place:
                return False
        return dots == [op for op in body.walk() if op.name == "dot"] and not takes_a_ring_twice(body)

    def _leave_running(self, loop: Op) -> list[Op]:
        """Each iteration waits for the iteration before, and releases that one's slots."""
        releases, count = [release for running in self.running for release in running.releases], len(self.running)
        totals = [running.dot.result for running in self.running]
        wait = self.emit("dot.wait", *totals, passes_through=count, pending=count, running=True)
        self.renamed.update(zip(totals, wait.results))
        results = [loop.results[self.block.yields.index(total)] for total in totals]
        for running, result in zip(self.running, results):
            running.dot.c.type = result.type = running.dot.result.type
        self.running = []

        def release_all(b: Builder) -> None:
            for op in releases:
                b.emit(op.name, *op.operands, **op.attrs)

        self.branch(self.lt(0, self.block.args[0]), lambda: release_all(self))
        after = Builder()
        after.location = loop.location
        after.emit("dot.wait", *results, passes_through=count, pending=0)
        release_all(after)
        return after.block.ops


def _if_it_runs(b: Builder, loop: Op, after: Sequence[Op]) -> list[Value]:
    """A loop and its last wait, which the way round the loop must not pass: an assembler would see accumulators
    being set while a dot may run, and wait for each instruction in turn."""
    waited = dict(zip(after[0].operands, after[0].results))

    def run() -> list[Value]:
        b.block.ops += [loop, *after]
        return [waited.get(value, value) for value in loop.results]

    b.location = loop.location
    return b.branch(b.lt(0, loop.operands[0]), run, lambda: loop.operands[1:])


def _only_takes_a_slot(op: Op) -> bool:
    return op.name in ("ring.wait", "permute", "constant")


def _reads(dot: Op, ring: Ring) -> bool:
    return any((slot := slot_of(tile)) and slot.attrs["ring"] is ring for tile in dot.operands[:2])


def _place_waits(block: Block, loop: Op | None, hardware: Hardware, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    old, block.ops, waiter = block.ops, [], _Waiter(block, hardware, users)
    for op in old:
        waiter.rename(op)
        bodies = {op.body: op} if op.is_loop else {}
        after = [later for region in op.regions for later in _place_waits(region, bodies.get(region), hardware, users)]
        if after:
            waiter.renamed.update(zip(op.results, _if_it_runs(waiter, op, after)))
        else:
            block.ops.append(op)
    block.yields = [waiter.renamed.get(value, value) for value in block.yields]
    has_dots = any(map(hardware.runs_asynchronously, block.ops))
    return _Waiter(block, hardware, users).schedule(loop) if has_dots else []


@compiler_pass
def place_waits(function: Function, hardware: Hardware) -> None:
    """In place, before layouts are assigned."""
    if function.allows("asynchronous-dots"):
        _place_waits(function.body, None, hardware, function.body.users())
