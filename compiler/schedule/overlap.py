"""Keeps the matrix units busy while threads compute, in a kernel that has been split into partitions.

    for j:                               scores(0)
        scores(j)                        for j:
        softmax(j)                →          scores(j + 1), which runs beside softmax(j) or output(j)
        output(j)                            …

rotation.py has the schedule for threads that start their own dots, and lookahead.py that for a partition which issues
them. Either way a partition no longer meets the rings in the kernel's order. So what goes early must wait for nothing
that iteration j has yet to give back, or the partitions deadlock: the rings concerned need a slot to spare.
"""

from __future__ import annotations

import itertools

from ..ir import Function, Op, compiler_pass
from ..ir.planned import CONSUMERS, PRODUCERS
from ..ir.remarks import because
from ..layout.hardware import Hardware
from .addressing import inner_loops, loops_in
from .expand import Schedule, expand
from .lookahead import lookaheads
from .rotation import rotation
from .stretches import forward_slice, rings_of


def _has_chained_dots(loop: Op, hardware: Hardware) -> bool:
    """Whether threads compute something between one dot and the next."""
    for block in loop.body.blocks():
        results = [op.result for op in block.ops if hardware.runs_asynchronously(op)]
        between = [value for op in forward_slice(results, block) if op.name != "dot" for value in op.results]
        if any(op.name == "dot" for op in forward_slice(between, block)):
            return True
    return False


def _waits_for_consumers(loop: Op) -> bool:
    """Between one dot and the next, in the partition that issues them."""
    from_the_first = itertools.dropwhile(lambda op: op.name != "ring.held", loop.body.walk())
    return any(ring.filled_by == CONSUMERS for ring in rings_of(from_the_first, "ring.wait"))


@compiler_pass
def overlap_dots(function: Function, hardware: Hardware, room: int) -> Function:
    """Takes simplified IR. `room` is the registers that each thread can spare for tiles. Simplify afterwards."""
    if not function.allows("loop-rotation"):
        return function
    partitions, users, schedules = function.body.ops[-1].regions, function.body.users(), list[Schedule]()

    def adopt(loop: Op, found: Schedule | str, effect: str, is_wanted: bool) -> None:
        if isinstance(found, Schedule):
            schedules.append(found)
            function.remark("pipeline", effect, loop.location)
        elif is_wanted and not inner_loops(loop):
            function.remark("pipeline", because("its dots do not overlap the next iteration", found), loop.location)

    for loop in loops_in(partitions[CONSUMERS]):
        if sum(op.name == "dot" for op in loop.walk()) > 1:
            found = rotation(loop, hardware, users, room)
            adopt(
                loop, found, "each iteration's last dots overlap the next one's work", _has_chained_dots(loop, hardware)
            )
    for issuer in partitions[PRODUCERS + 1 :]:
        issuing, handing = lookaheads(partitions, issuer)
        schedules += handing
        for loop, found in issuing.items():
            adopt(loop, found, "the next iteration's first dots start early", _waits_for_consumers(loop))
    return expand(function, schedules)
