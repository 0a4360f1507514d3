"""Loop rotation: overlaps the softmax of one iteration with the dots of the next.

The first iteration is peeled off as a prologue, and the last dot of all is the epilogue. Two warpgroups also play
ping-pong: they take turns to start their dots, so that one's softmax runs under the other's dots.

The last dot's result then comes an iteration late, so only the loop may take it, and the first dots must not read it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Effect, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.layout.registers import Team
from ....compiler.schedule.operands import readers_of
from ..matrix.atoms import uses_wgmma
from ..targets import WARPGROUP
from .dot_queries import leading_dots, registers_of, slot_of, with_sources


class _LoopRotator(Rewriter):
    """In a loop such as attention's, where a last dot accumulates what is computed from the first ones, moves that last
    dot to the next iteration, right behind the first ones. The computation then runs while it does."""

    def __init__(self, function: Function, team: Team, most_registers: int) -> None:
        super().__init__(function)
        self.most_registers = most_registers
        self.team, self.users, self.plays_ping_pong = team, function.body.users(), False

    def _trailing(self, loop: Op) -> list[Op]:
        """The last dot, with its slot's wait, views and release; or nothing if the loop has not this form."""
        (body,), users = loop.regions, self.users
        dots = [op for op in body.walk() if op.name == "dot"]
        leading = [op for op in leading_dots(body) if op.name == "dot"]
        if any(dot.operands[2] in body.args for dot in leading):
            return []
        if not leading or dots[:-1] != leading or dots[-1] not in body.ops or not uses_wgmma(last := dots[-1]):
            return []
        slot = slot_of(last.operands[1])
        if users[last.result] != [loop] or slot not in body.ops or slot_of(last.operands[0]):
            return []
        total = body.args[1 + body.yields.index(last.result)]
        if any(total in op.operands for op in leading_dots(body)):
            return []
        if any(readers_of(tile, users) != [last] for tile in slot.results):
            return []
        if registers_of([last.operands[0], *(dot.result for dot in dots)], self.team) > self.most_registers:
            return []
        views = with_sources(last.operands[1].op, body)
        return [op for op in body.ops if op in views or op is last or op.attrs.get("ring") is slot.attrs["ring"]]

    def visit(self, op: Op) -> Sequence[Value]:
        trailing = self._trailing(op) if op.name == "for" and self.function.allows("loop-rotation") else []
        if not trailing:
            return self.copy(op)
        (body,), (iterations, *initial) = op.regions, self.mapped(op.operands)
        last, leading = next(inner for inner in trailing if inner.name == "dot"), leading_dots(body)
        rest = [inner for inner in body.ops if inner not in trailing and inner not in leading]
        (a, _, c), totals = last.operands, [n for n, value in enumerate(body.yields) if value is last.result]
        # What overwrites the running dot's operands must come after it ends, so it goes last, if it may move.
        movable = [inner for inner in rest if inner.effect is Effect.NONE and len(inner.results) == 1]
        late = [inner for inner in movable if inner in (a.op, c.op) and self.users[inner.result] == [last]]
        rest = [*(inner for inner in rest if inner not in late), *sorted(late, key=lambda inner: inner is a.op)]
        plays_ping_pong = self.team.subgroups == 2 * WARPGROUP and self.function.allows("ping-pong")
        self.plays_ping_pong |= plays_ping_pong

        def finish(carried: Sequence[Value]) -> list[Value]:
            """Do the previous iteration's last dot. `carried` has its C in place of its result, and its A last."""
            with self.own_mapping():  # A or C may be a result of the first dots, which this iteration has too
                *state, self.mapping[a] = carried
                self.mapping[c] = state[totals[0]]
                self.copy_ops(trailing)
                return [self[last.result] if n in totals else value for n, value in enumerate(state)]

        def iteration(index: Value, *carried: Value) -> list[Value]:
            first = len(carried) == len(initial)
            with self.own_mapping():
                self.mapping.update(zip(body.args, [index, *carried]))
                self.copy_ops(inner for inner in leading if inner.name != "dot")
                if plays_ping_pong and not first:
                    self.emit("nv.ping_pong_wait")
                self.copy_ops(inner for inner in leading if inner.name == "dot")
                if not first:
                    state = finish(carried)
                    self.mapping.update(zip(body.args[1:], state))
                    if plays_ping_pong:
                        self.emit("nv.ping_pong_pass")
                self.copy_ops(rest)
                return [self[c if n in totals else value] for n, value in enumerate(body.yields)] + [self[a]]

        def run() -> list[Value]:
            started = iteration(self.constant(0, iterations.type), *initial)
            others = self.sub(iterations, 1)
            return finish(self.loop(others, started, lambda index, *rest: iteration(self.add(index, 1), *rest)))

        return self.branch(self.lt(0, iterations), run, lambda: initial)


@compiler_pass
def rotate_loops(function: Function, team: Team, most_registers: int) -> Function:
    """`most_registers` is what each thread can spare for the tiles that are then alive together."""
    rotator = _LoopRotator(function, team, most_registers)
    function = rotator.run()
    if rotator.plays_ping_pong:
        next(op for op in function.body.ops if op.name == "partitions").regions[0].ops.insert(
            0, Op("nv.ping_pong_begin", (), {})
        )
    return function


@compiler_pass
def drop_ping_pong_around_barriers(lanes: Function) -> None:
    """A warpgroup that met a barrier during its turn would wait for the other, which waits for the turn."""
    in_turn = clash = False
    for op in lanes.body.walk():
        in_turn = op.name == "nv.ping_pong_wait" or in_turn and op.name != "nv.ping_pong_pass"
        clash |= in_turn and op.name == "barrier"
    for region in (region for op in lanes.body.walk() for region in op.regions) if clash else ():
        region.ops = [op for op in region.ops if not op.name.startswith("nv.ping_pong")]
