"""Keeps the tensor cores busy: starts each wgmma early, and waits for it as late as its users allow."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...compiler.ir import Block, Builder, Function, Op, Rewriter, Value
from ...compiler.ir.planned import Ring
from ...compiler.layout.registers import Team
from ...compiler.layout.shared import SharedLayout
from .atoms import uses_wgmma
from .descriptors import derive_descriptor
from .roles import real_users
from .targets import WARPGROUP


def registers_of(values: Sequence[Value], team: Team) -> int:
    return sum(value.type.numel * value.dtype.itemsize // 4 // team.size for value in values)


def _slot_of(tile: Value) -> Op | None:
    """The `ring.wait` that a dot's operand comes straight from."""
    return _slot_of(tile.op.operands[0]) if tile.op and tile.op.name == "permute" else tile.made_by("ring.wait")


def _layout_in_slot(tile: Value) -> SharedLayout | None:
    if view := tile.made_by("permute"):
        layout = _layout_in_slot(view.operands[0])
        return layout and layout.permuted(view.attrs["order"])
    slot = tile.made_by("ring.wait")
    return slot.attrs["ring"].layouts[slot.results.index(tile)] if slot and slot.attrs["ring"].between_roles else None


def _is_busy(op: Op) -> bool:
    return any(inner.name in ("dot", "for", "while") or "ring" in inner.attrs for inner in op.walk())


def _sources(op: Op | None, block: Block) -> list[Op]:
    """An operation and those of its block that it takes values from, in order."""
    needed = {op}
    for earlier in reversed(block.ops):
        if earlier in needed:
            needed.update(value.op for value in earlier.operands)
    return [op for op in block.ops if op in needed]


def _leading(block: Block) -> list[Op]:
    """The dots that need nothing from their own block but slots, with the operations that get them those."""
    found: dict[Op, None] = {}
    # A slot that is filled after an inner loop's must not be waited for before them.
    straight = itertools.takewhile(lambda op: not (op.regions and _is_busy(op)), block.ops)
    for dot in filter(uses_wgmma, straight):
        ops = _sources(dot, block)
        if (
            all(op is dot or op.name in ("ring.wait", "permute", "constant") for op in ops)
            and dot.operands[2] not in block.args
        ):
            found.update(dict.fromkeys(ops))
    return list(found)


class _Rotator(Rewriter):
    """In a loop such as attention's, where a last dot accumulates what is computed from the first ones, moves that last
    dot to the next trip, right behind the first ones. The computation then runs while it does."""

    def __init__(self, function: Function, team: Team, most_registers: int) -> None:
        super().__init__(function)
        self.most_registers = most_registers
        self.team, self.users, self.takes_turns = team, function.body.users(), False

    def _trailing(self, loop: Op) -> list[Op]:
        """The last dot, with its slot's wait, views and release; or nothing if the loop has not this form."""
        (body,), users = loop.regions, self.users
        dots = [op for op in body.walk() if op.name == "dot"]
        leading = [op for op in _leading(body) if op.name == "dot"]
        if not leading or dots[:-1] != leading or dots[-1] not in body.ops or not uses_wgmma(last := dots[-1]):
            return []
        slot = _slot_of(last.operands[1])
        if users[last.result] != [loop] or slot not in body.ops or _slot_of(last.operands[0]):
            return []
        if any(real_users(tile, users) != [last] for tile in slot.results):
            return []
        if registers_of([last.operands[0], *(dot.result for dot in dots)], self.team) > self.most_registers:
            return []
        views = _sources(last.operands[1].op, body)
        return [op for op in body.ops if op in views or op is last or op.attrs.get("ring") is slot.attrs["ring"]]

    def visit(self, op: Op) -> Sequence[Value]:
        trailing = self._trailing(op) if op.name == "for" else []
        if not trailing:
            return self.copy(op)
        (body,), (trips, *initial) = op.regions, self.mapped(op.operands)
        last, leading = next(inner for inner in trailing if inner.name == "dot"), _leading(body)
        rest = [inner for inner in body.ops if inner not in trailing and inner not in leading]
        (a, _, c), totals = last.operands, [n for n, value in enumerate(body.yields) if value is last.result]
        # What overwrites the running dot's operands must come after it ends, so it goes last.
        late = [
            inner
            for inner in rest
            if inner in (a.op, c.op) and self.users[inner.results[0]] == [last] and len(inner.results) == 1
        ]
        rest = [*(inner for inner in rest if inner not in late), *sorted(late, key=lambda inner: inner is a.op)]
        takes_turns = self.team.subgroups == 2 * WARPGROUP
        self.takes_turns |= takes_turns

        def finish(carried: Sequence[Value]) -> list[Value]:
            """Do the previous trip's last dot. `carried` has its C in place of its result, and its A at the end."""
            *state, self.mapping[a] = carried
            self.mapping[c] = state[totals[0]]
            self.copy_ops(trailing)
            return [self[last.result] if n in totals else value for n, value in enumerate(state)]

        def trip(index: Value, *carried: Value) -> list[Value]:
            first, outer = len(carried) == len(initial), dict(self.mapping)
            self.mapping.update(zip(body.args, [index, *carried]))
            self.copy_ops(inner for inner in leading if inner.name != "dot")
            if takes_turns and not first:
                self.emit("nv.turn_wait")
            self.copy_ops(inner for inner in leading if inner.name == "dot")
            if not first:
                state = finish(carried)
                self.mapping |= {value: outer[value] for value in (a, c) if value in outer}
                self.mapping.update(zip(body.args[1:], state))
                if takes_turns:
                    self.emit("nv.turn_pass")
            self.copy_ops(rest)
            following = [self[c if n in totals else value] for n, value in enumerate(body.yields)] + [self[a]]
            self.mapping = outer
            return following

        def run() -> list[Value]:
            started = trip(self.constant(0, trips.type), *initial)
            outer = dict(self.mapping)
            results = finish(
                self.loop(self.sub(trips, 1), started, lambda index, *rest: trip(self.add(index, 1), *rest))
            )
            self.mapping = outer
            return results

        return self.branch(self.lt(0, trips), run, lambda: initial)


def rotate_loops(function: Function, team: Team, most_registers: int) -> Function:
    """`most_registers` is what each thread can spare for the tiles that are then alive together."""
    rotator = _Rotator(function, team, most_registers)
    function = rotator.run()
    if rotator.takes_turns:
        next(op for op in function.body.ops if op.name == "roles").regions[0].ops.insert(
            0, Op("nv.turns_begin", (), {})
        )
    return function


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
        if op.regions and _is_busy(op):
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
        leading = _leading(self.block) if loop else []
        turns = any(op.name == "nv.turn_wait" for op in self.block.ops)
        ops = self.block.ops if turns else [*leading, *(op for op in self.block.ops if op not in leading)]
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
        """Whether every dot of the trip is still running, reads only slots, and adds to a tile that nothing else uses."""
        body, inside = self.block, set(self.block.walk())
        dots = [running.dot for running in self.running]
        for dot in dots:
            c, layouts = dot.operands[2], map(_layout_in_slot, dot.operands[:2])
            if c not in body.args[1:] or self.users[c] != [dot] or self.users[dot.result] != [loop]:
                return False
            in_place = all(
                own and derive_descriptor(own, dot.attrs["mma"].atom, name) for own, name in zip(layouts, "ab")
            )
            if body.yields[body.args.index(c) - 1] is not dot.result or not in_place:
                return False
        return dots == [op for op in body.ops if op.name == "dot"] and not any(
            op.name == "dot" and op not in dots for op in inside
        )

    def _leave_running(self, loop: Op) -> list[Op]:
        """Each trip waits for the trip before, and releases that one's slots."""
        releases, count = [release for running in self.running for release in running.releases], len(self.running)
        totals = [running.dot.result for running in self.running]
        self.renamed.update(zip(totals, self.emit("nv.dot_wait", *totals, passes_through=count, pending=count).results))
        self.running = []

        def release_if_positive(b: Builder, count: Value) -> None:
            b.branch(b.lt(0, count), lambda: [b.emit(op.name, *op.operands, **op.attrs) for op in releases] and None)

        release_if_positive(self, self.block.args[0])
        after = Builder()
        after.location = loop.location
        results = [loop.results[self.block.yields.index(total)] for total in totals]
        after.emit("nv.dot_wait", *results, passes_through=count, pending=0)
        release_if_positive(after, loop.operands[0])
        return after.block.ops


def _reads(dot: Op, ring: Ring) -> bool:
    return any((slot := _slot_of(tile)) and slot.attrs["ring"] is ring for tile in dot.operands[:2])


def _place_waits(block: Block, loop: Op | None, users: Mapping[Value, Sequence[Op]]) -> list[Op]:
    old, block.ops, waiter = block.ops, [], _Waiter(block, users)
    for op in old:
        waiter.rename(op)
        after = [
            later for region in op.regions for later in _place_waits(region, op if op.name == "for" else None, users)
        ]
        block.ops += [op, *after]
        if after:
            waiter.renamed.update(zip(after[0].operands, after[0].results))
    block.yields = [waiter.renamed.get(value, value) for value in block.yields]
    return _Waiter(block, users).schedule(loop) if any(map(uses_wgmma, block.ops)) else []


def place_waits(function: Function) -> None:
    """Makes each wgmma asynchronous, in place."""
    _place_waits(function.body, None, function.body.users())


def drop_turns_around_barriers(lanes: Function) -> None:
    """A warpgroup that met a barrier during its turn would wait for the other, which waits for the turn."""
    in_turn = clash = False
    for op in lanes.body.walk():
        in_turn = op.name == "nv.turn_wait" or in_turn and op.name != "nv.turn_pass"
        clash |= in_turn and op.name == "barrier"
    for region in (region for op in lanes.body.walk() for region in op.regions) if clash else ():
        region.ops = [op for op in region.ops if not op.name.startswith("nv.turn")]
