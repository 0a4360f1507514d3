"""The stages that every GPU back end goes through, on either side of its own choices."""

from __future__ import annotations

from dataclasses import replace

from .evaluate.simulator import LaneProgram
from .ir import Function, OutOfResources, Target, verify
from .layout.registers import Team
from .passes.allocate_shared import allocate_shared
from .passes.barriers import place_barriers
from .passes.carried_offsets import carry_offsets
from .passes.dead_code import remove_dead_code
from .passes.narrow_floats import NativeCast, widen_narrow_floats
from .passes.padding import pad_to_powers_of_two
from .passes.simplify import simplify

MOST_THREADS = 1024
MOST_ELEMENTS_PER_THREAD = 2048  # registers are unrolled, so beyond this compiling would take minutes


def prepare(function: Function, team: Team) -> Function:
    """From the front end's block IR to the form that the analyses read best."""
    if team.size > MOST_THREADS:
        raise OutOfResources(team.size, MOST_THREADS, "threads")
    function = simplify(pad_to_powers_of_two(replace(function, remarks=list(function.remarks))))
    largest = max((value.type.numel for op in function.body.walk() for value in op.results), default=0)
    if largest > MOST_ELEMENTS_PER_THREAD * team.size:
        raise OutOfResources(largest // team.size, MOST_ELEMENTS_PER_THREAD, "elements of one tile per thread")
    return simplify(carry_offsets(function))


def finish(lanes: Function, team: Team, target: Target, is_native: NativeCast) -> LaneProgram:
    """From freshly lowered lane IR to what is simulated and printed."""
    lanes = remove_dead_code(widen_narrow_floats(lanes, is_native))
    shared_bytes = allocate_shared(lanes, target.shared_memory_limit)
    verify(place_barriers(lanes))
    return LaneProgram(lanes, team, shared_bytes)
