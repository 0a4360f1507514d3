"""Two warpgroups take turns to start a rotated loop's dots, so that one's softmax runs under the other's dots.

    for rotated=True                    for rotated=True
        scores = dot(q, k)       →          nv.ping_pong_wait
        total = dot(p, v, total)            scores = dot(q, k)
        p = softmax(scores)                 total = dot(p, v, total)
                                            nv.ping_pong_pass
                                            p = softmax(scores)

The turns are named barriers. It assumes that a turn holds no barrier of the whole partition, and that no slot which is
waited for in one needs the other warpgroup to have had its next turn.

So they do for a loop with one dot whose result is then worked on, as by a block's scales. Left alone the two fall into
step, and the tensor cores rest while both compute.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ....compiler.cost.chip import Chip, Pipe
from ....compiler.cost.instructions import products
from ....compiler.ir import Block, Function, Op, Value, compiler_pass
from ....compiler.layout.registers import Team
from ....compiler.schedule.addressing import loops_in
from ..matrix.atoms import uses_wgmma
from ..targets import CONSUMERS, WARPGROUP

_RIVALLING = 0.75  # of the dots' cycles. Heads of 64 have 1, and gain 8% by a late pass; those of 128 have half
_ENDS_A_TURN = frozenset({"exp2", "barrier", "nv.mbarrier_wait", "nv.partitions_barrier", "for", "while"})


def _works_on_its_dot(loop: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    dots = [op for op in loop.walk() if op.name == "dot"]
    is_alone = len(dots) == 1 and dots[0] in loop.body.ops and uses_wgmma(dots[0])
    return is_alone and users[dots[0].result] != [loop]


@compiler_pass
def play_ping_pong(function: Function, team: Team) -> None:
    """In place, in a specialised kernel."""
    consumers = function.body.ops[-1].regions[CONSUMERS]
    users = consumers.users()
    loops = [loop for loop in loops_in(consumers) if "rotated" in loop.attrs or _works_on_its_dot(loop, users)]
    if not loops or team.subgroups != 2 * WARPGROUP or not function.allows("ping-pong"):
        return
    consumers.ops.insert(0, Op("nv.ping_pong_begin", (), {}))
    for loop in loops:
        loop.attrs["takes_turns"], ops = True, loop.body.ops
        dots = [op for op in ops if op.name == "dot"]
        first, last = dots[0], dots[-1]
        start = ops.index(first)
        while "rotated" in loop.attrs and start and ops[start - 1].name in ("ring.wait", "permute"):
            start -= 1  # the slot's test then runs while the barrier is being waited for
        ops.insert(start, Op("nv.ping_pong_wait", (), {}, location=first.location))
        ops.insert(ops.index(last) + 1, Op("nv.ping_pong_pass", (), {}, location=last.location))


@compiler_pass
def drop_ping_pong_around_barriers(lanes: Function) -> None:
    """A warpgroup that met a barrier during its turn would wait for the other, which waits for the turn."""
    in_turn = clash = False
    for op in lanes.body.walk():
        in_turn = op.name == "nv.ping_pong_wait" or in_turn and op.name != "nv.ping_pong_pass"
        clash |= in_turn and op.name == "barrier"
    for region in (region for op in lanes.body.walk() for region in op.regions) if clash else ():
        region.ops = [op for op in region.ops if not op.name.startswith("nv.ping_pong")]


def _exponentials_rival_dots(body: Block, chip: Chip) -> bool:
    exponentials = sum(op.result.type.numel for op in body.ops if op.name == "exp2") * chip.cycles[Pipe.SPECIAL]
    dots = sum(products(op.attrs["atom"]) for op in body.ops if op.name == "nv.wgmma") * chip.cycles[Pipe.MATRIX]
    return exponentials > _RIVALLING * dots / WARPGROUP


@compiler_pass
def pass_turns_late(lanes: Function, chip: Chip) -> None:
    """In place, once barriers are placed. Where the exponentials take about as long as the dots, a turn lasts until the
    maxima are known. The warpgroups are then half an iteration apart, and do not want the special function unit at
    once. It assumes that nothing in between waits for another warp.

        nv.ping_pong_pass               %peak = shuffle_xor …
        %peak = shuffle_xor …     →     nv.ping_pong_pass pinned=True
        %weights = exp2 …               %weights = exp2 …
    """
    for body in (op.body for op in lanes.body.walk() if "rotated" in op.attrs and "takes_turns" in op.attrs):
        turn = next((op for op in body.ops if op.name == "nv.ping_pong_pass"), None)
        if not turn or not _exponentials_rival_dots(body, chip):
            continue
        later = body.ops[body.ops.index(turn) :]
        before = itertools.takewhile(lambda op: _ENDS_A_TURN.isdisjoint(inner.name for inner in op.walk()), later)
        if shuffles := [op for op in before if op.name == "shuffle_xor"]:
            body.ops.remove(turn)
            body.ops.insert(body.ops.index(shuffles[-1]) + 1, turn)
            turn.attrs["pinned"] = True
