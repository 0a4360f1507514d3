"""Two warpgroups take turns to start a rotated loop's dots, so that one's softmax runs under the other's dots.

    for rotated=True                    for rotated=True
        scores = dot(q, k)       →          nv.ping_pong_wait
        total = dot(p, v, total)            scores = dot(q, k)
        p = softmax(scores)                 total = dot(p, v, total)
                                            nv.ping_pong_pass
                                            p = softmax(scores)

The turns are named barriers, so a turn may hold no barrier of the whole partition.

So they do for a loop with one dot whose result is then worked on, as by a block's scales. Left alone the two fall into
step, and the tensor cores rest while both compute.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....compiler.ir import Function, Op, Value, compiler_pass
from ....compiler.layout.registers import Team
from ..matrix.atoms import uses_wgmma
from ..targets import CONSUMERS, WARPGROUP


def _works_on_its_dot(loop: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    dots = [op for op in loop.walk() if op.name == "dot"]
    is_alone = len(dots) == 1 and dots[0] in loop.body.ops and uses_wgmma(dots[0])
    return is_alone and users[dots[0].result] != [loop]


@compiler_pass
def play_ping_pong(function: Function, team: Team) -> None:
    """In place, in a specialised kernel."""
    consumers = function.body.ops[-1].regions[CONSUMERS]
    users, loops = consumers.users(), [op for op in consumers.walk() if op.name in ("for", "while")]
    own = (loop for loop in loops if not loop.attrs.get("over_programs"))
    loops = [loop for loop in own if "rotated" in loop.attrs or _works_on_its_dot(loop, users)]
    if not loops or team.subgroups != 2 * WARPGROUP or not function.allows("ping-pong"):
        return
    consumers.ops.insert(0, Op("nv.ping_pong_begin", (), {}))
    for loop in loops:
        loop.attrs["takes_turns"], ops = True, loop.body.ops
        dots = [op for op in ops if op.name == "dot"]
        first, last = dots[0], dots[-1]
        ops.insert(ops.index(first), Op("nv.ping_pong_wait", (), {}, location=first.location))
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
