"""The stages that every GPU back end goes through, on either side of its own choices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from .ir import Function, OutOfResources, Stage, Target, to_text, verify_structure
from .lane_program import LaneProgram
from .layout.hardware import Hardware
from .layout.registers import Team
from .passes.allocate_shared import SHARED_MEMORY, allocate_shared
from .passes.barriers import place_barriers
from .passes.carried_offsets import carry_offsets
from .passes.contraction import contract, round_addressing
from .passes.dead_code import remove_dead_code
from .passes.dot_operands import decompose_scaled_dots, widen_dot_operands
from .passes.elements.comparisons import minimise_comparisons
from .passes.elements.pairs import exchange_pairs
from .passes.elements.periods import compute_one_period
from .passes.loads.early_loads import start_loads_early
from .passes.loads.hoisting import move_loads
from .passes.loads.interleaved import merge_interleaved_loads
from .passes.loads.last_iteration import peel_last_iterations
from .passes.loads.remarks import explain_lost_loads
from .passes.loads.repeated_elements import load_repeated_elements_once
from .passes.loads.uniform_loads import version_uniform_loads
from .passes.narrow_floats import NativeCast, widen_narrow_floats
from .passes.padding import pad_to_powers_of_two
from .passes.peeling import peel_and_unroll
from .passes.ragged_rows import widen_ragged_rows
from .passes.simplify import simplify, simplify_if_changed
from .passes.tile_dots import tile_dots, tile_levels
from .passes.unwrap import unwrap_indices
from .schedule.counted_loops import count_while_loops

MOST_THREADS = 1024  # in a program, on every GPU that has a back end
MOST_ELEMENTS_PER_THREAD = 2048  # registers are unrolled, so beyond this compiling would take minutes
# What a kernel gives up, in this order, when no depth of its rings fits in shared memory.
_LAST_RESORTS = (
    {"load-hoisting"},
    {"whole-tiles", "software-pipelining", "warpgroup-dots", "tensor-memory"},
)

Lowered = TypeVar("Lowered")


def within_shared_memory(function: Function, lower: Callable[[Function], Lowered]) -> Lowered:
    """Lowers a function, with slower code if nothing else fits. `lower` gives up depth by itself."""
    for given_up in _LAST_RESORTS:
        try:
            return lower(function.forked())
        except OutOfResources as error:
            if error.name != SHARED_MEMORY:
                raise
        function = replace(function.forked(), disabled=function.disabled | given_up)
        text = f"switched off to fit in shared memory: {', '.join(sorted(given_up))}"
        function.remark("fit", text, function.location)
    return lower(function)


def prepare(function: Function, team: Team, hardware: Hardware | None = None) -> Function:
    """From the front end's block IR to the form that the analyses read best. A back end that has block-scaled
    instructions gives its `hardware`."""
    if team.size > MOST_THREADS:
        raise OutOfResources(team.size, MOST_THREADS, "threads")
    source = decompose_scaled_dots(function.forked(), hardware)
    function = simplify(replace(pad_to_powers_of_two(source), stage=Stage.PREPARED))
    largest = max((value.type.numel for op in function.body.walk() for value in op.results), default=0)
    if largest > MOST_ELEMENTS_PER_THREAD * team.size:
        raise OutOfResources(largest // team.size, MOST_ELEMENTS_PER_THREAD, "elements of one tile per thread")
    function = simplify_if_changed(function, carry_offsets(function))
    explain_lost_loads(source, function)
    round_addressing(function)
    has_dots = any(op.name == "dot" for op in function.body.walk())
    hoist_and_merge_loads = partial(move_loads, team=team)
    passes: list[Callable[[Function], Function]] = [
        count_while_loops,
        hoist_and_merge_loads,
        peel_and_unroll,
        *(() if has_dots else (peel_last_iterations,)),
        partial(start_loads_early, team=team),
        unwrap_indices if has_dots else partial(widen_ragged_rows, team=team),
        load_repeated_elements_once,  # after the two that need each load whole
        version_uniform_loads,
        *(() if has_dots else (compute_one_period, merge_interleaved_loads)),
        exchange_pairs,
        minimise_comparisons,
    ]
    for run in passes:
        before, function = function, simplify_if_changed(function, run(function))
        explain_lost_loads(before, function, by_merging=run in (hoist_and_merge_loads, merge_interleaved_loads))
    return function


def choose_atoms(function: Function, hardware: Hardware) -> Function:
    """Gives each dot its instruction and its tiling. Whatever plans a dot's operands needs them, so it comes later."""
    return replace(tile_dots(widen_dot_operands(function, hardware), hardware), stage=Stage.SCHEDULED)


def finish(lanes: Function, team: Team, target: Target, is_native: NativeCast, spare_bytes: int = 2048) -> LaneProgram:
    """From freshly lowered lane IR, with no dead code, to what is simulated and printed. It may work in place."""
    widened = widen_narrow_floats(lanes, is_native, target.narrow_arithmetic)
    lanes = contract(lanes if widened is lanes else remove_dead_code(widened))
    shared_bytes = allocate_shared(lanes, target.shared_memory_limit, spare_bytes)
    verify_structure(place_barriers(lanes))
    return LaneProgram(lanes, team, shared_bytes)


def stages(source: Function, planned: Function, code: LaneProgram) -> dict[str, str]:
    """The first entries of a compiled kernel's `asm`."""
    return {"block": to_text(source), "layouts": to_text(planned), "lanes": to_text(code.function)}


def metadata(planned: Function, code: LaneProgram, symbol: str) -> dict[str, object]:
    """What every driver needs to know of a kernel, and its largest dot."""
    parameters = [parameter.type.name for parameter in planned.parameters]
    launch = {"symbol": symbol, "threads": code.team.size, "shared": code.shared_bytes, "parameters": parameters}
    return {**launch, **tile_levels(planned)}
