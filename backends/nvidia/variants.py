"""Chooses among the ways through pipeline.py: the best one whose tiles fit, from the boldest to the plainest.

the grid      tiny programs are packed, a tall one is halved for a pair of blocks, or a long sum is split
the dots      tcgen05, or else wgmma, or else mma.sync
the loads     by producer warps, with as many programs to a multiprocessor as fit; or else by all warps
the rings     as deep as shared memory allows
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...compiler import gpu
from ...compiler.cost.fewer_threads import may_pack, subgroups_to_prepare_for
from ...compiler.cost.registers import RegisterPressure
from ...compiler.cost.residency import ENOUGH_PROGRAMS, registers_for
from ...compiler.cost.subgroups import streams_ragged_rows
from ...compiler.cost.workload import workload
from ...compiler.ir import Function, Op, Options, OutOfResources, Rewriter
from ...compiler.ir.remarks import because
from ...compiler.layout.registers import Team
from ...compiler.passes.program_order import ProgramOrder
from ...compiler.passes.simplify import simplify
from ...compiler.schedule.fetches import Fetch, find_fetches
from ...compiler.schedule.rendezvous import obstacle_to_a_partition
from ..interface import Artifact
from . import pipeline
from .artifact import assemble
from .chips import chip_of
from .copies.tma import producers_keep_up
from .grid.assembly import with_assembly_respected
from .grid.dependent_launch import overlap_launches
from .grid.halves import halve_programs
from .grid.split_sums import find_long_sum, split_sums
from .matrix.atoms import NvidiaHardware
from .matrix.tcgen05 import blocks_per_dot, has_tcgen05_dots, uses_tcgen05
from .pipeline import DEFAULT_STAGES, Lowered
from .schedule.accumulators import place_accumulators
from .schedule.budget import shared_plans
from .schedule.hand_overs import hand_over_operands
from .schedule.short_dots import pays_to_feed_mma_sync
from .targets import TARGETS, TILE_ALIGNMENT, WARP, WARPGROUP, NvidiaTarget

_MOST_CONSUMERS = 4 * WARPGROUP
_MOST_SPILLS = 16  # registers
_PADDING = 3 * TILE_ALIGNMENT  # by which the same buffers may need more shared memory in one plan than in another


def lower(function: Function, target: NvidiaTarget, options: Options, most_resident: int = ENOUGH_PROGRAMS) -> Lowered:
    function = with_assembly_respected(function)
    lowered = gpu.within_shared_memory(function, lambda each: _with_its_grid(each, target, options, most_resident))
    may_overlap = options.launch_pdl and not options.launch_cooperative_grid and function.allows("dependent-launch")
    if may_overlap and target.architecture >= 90:
        overlap_launches(lowered.code.function, lowered.packed == 1, partial(_is_crowded, lowered, target))
        text = "programmatic dependent launch: it may start while the kernel before it is ending"
        lowered.planned.remark("grid", text, function.location)
        return replace(lowered, dependent=True)
    return lowered


def _is_crowded(lowered: Lowered, target: NvidiaTarget) -> bool:
    """Whether its tiles would not fit the registers, even with the multiprocessor to itself."""
    team = lowered.code.team
    return RegisterPressure(lowered.planned, team.size).is_crowded(registers_for(chip_of(target), team, 1))


def _with_its_grid(function: Function, target: NvidiaTarget, options: Options, most_resident: int) -> Lowered:
    is_small = options.num_warps * WARP <= gpu.MOST_THREADS and may_pack(function, WARP, chip_of(target))
    if is_small and (lowered := pipeline.packed(function, target, options)):
        return lowered
    if "tcgen05" in target.capabilities:
        function = function.forked()
        if isinstance(outcome := _with_tensor_memory(function, target, options, most_resident), Lowered):
            return outcome
        target = replace(target, capabilities=target.capabilities - {"tcgen05", "tma", "block_scaling"})
        for dot in filter(_is_dot, function.body.walk()):
            function.remark("dot", because("not tcgen05", outcome), dot.location)
    function, options = _prepared_for_fewer_warps(function, target, options)
    loaded = workload(function)
    may_split = target.splits_sums and function.allows("sum-splitting") and not options.launch_cooperative_grid
    long_sum = find_long_sum(function) if may_split else None
    if long_sum and options.split_sums:
        with suppress(OutOfResources):
            lowered = _scheduled(simplify(split_sums(function.forked(), long_sum)), target, options, most_resident)
            return replace(lowered, workload=loaded, split=True)
    lowered = _scheduled(function, target, options, most_resident)
    return replace(lowered, workload=loaded, has_long_sum=bool(long_sum) and not options.split_sums)


def _prepared_for_fewer_warps(function: Function, target: NvidiaTarget, options: Options) -> tuple[Function, Options]:
    """Or for as many as were asked for, if fewer would not do."""
    asked_for = Team(WARP, options.num_warps)
    warps = subgroups_to_prepare_for(function, asked_for, chip_of(target))
    if warps < options.num_warps and asked_for.size <= gpu.MOST_THREADS:
        fewer = replace(options, num_warps=warps)
        if not streams_ragged_rows(prepared := pipeline.prepared(function, target, fewer)):
            return prepared, fewer
    return pipeline.prepared(function, target, options), options


def _is_dot(op: Op) -> bool:
    return op.name in ("dot", "dot_scaled")


def _scheduled(function: Function, target: NvidiaTarget, options: Options, most_resident: int) -> Lowered:
    if not function.allows("warpgroup-dots"):
        target = replace(target, capabilities=target.capabilities - {"wgmma"})
    function, hardware = pipeline.with_atoms(function, target, options)
    has_tma = "tma" in TARGETS[target.name].capabilities and _may_specialise(function, options)
    is_fed = any(map(hardware.is_fed_by_producers, function.body.walk()))
    if has_tma and not is_fed and pays_to_feed_mma_sync(function, hardware):
        target = replace(target, capabilities=target.capabilities - {"wgmma"} | {"tma"})
        hardware = NvidiaHardware(hardware.team, target, options.maxnreg)
    lowered = _with_producers(function, hardware, options, most_resident)
    return lowered or _deepest_that_fits(function, hardware, options.num_stages or DEFAULT_STAGES)


def _may_specialise(function: Function, options: Options) -> bool:
    allowed = function.allows("warp-specialisation") and function.allows("software-pipelining")
    return allowed and options.num_stages != 1 and not options.maxnreg and options.num_warps <= _MOST_CONSUMERS


def _with_tensor_memory(
    function: Function, target: NvidiaTarget, options: Options, most_resident: int
) -> Lowered | str:
    """Or why the kernel's dots must do without tcgen05, which only an MMA warp issues."""
    if not function.allows("tensor-memory"):
        return "tensor-memory is disabled"
    if not _may_specialise(function, options):
        return "it needs producer warps, which num_stages=1, a maxnreg or more than 16 warps rule out"
    if not any(any(map(_is_dot, op.walk())) for op in function.body.walk() if op.is_loop):
        return "no dot is in a loop"
    prepared = pipeline.prepared(function, target, options)
    loaded = workload(prepared)
    if lowered := _in_pairs(prepared, target, options):
        return replace(lowered, workload=loaded)
    tiled, hardware = pipeline.with_atoms(prepared, target, options)
    if not has_tcgen05_dots(tiled):
        return "it needs 4 warps, a result of at least 64x16 in fp32, and fp16, bf16, tf32 or fp8 operands"
    if obstacle := _obstacle_to_an_mma_warp(tiled, hardware):
        return obstacle
    if lowered := _with_producers(tiled, hardware, options, most_resident):
        return replace(lowered, workload=loaded)
    if any("formats" in op.attrs for op in tiled.body.walk()):
        function.remark("dot", "scaled operands are decoded first, since the scales do not fit too", function.location)
        decoding = replace(target, capabilities=target.capabilities - {"block_scaling"})
        return _with_tensor_memory(function, decoding, options, most_resident)
    function.remarks += [remark for remark in tiled.remarks if remark.topic == "tma"]  # why loads were not fetched
    return "producer warps can fetch no operand in a loop, or the tiles do not fit tensor and shared memory"


def _obstacle_to_an_mma_warp(function: Function, hardware: NvidiaHardware) -> str | None:
    return obstacle_to_a_partition(function, hardware, filter(uses_tcgen05, function.body.walk()))


def _in_pairs(function: Function, target: NvidiaTarget, options: Options) -> Lowered | None:
    may_pair = function.allows("paired-dots") and not options.launch_cooperative_grid and options.num_warps >= WARPGROUP
    if not may_pair or not (halved := halve_programs(function)) or not ProgramOrder(function).persistent:
        return None
    halved.remark("grid", "two blocks share each program, and do its dots together", function.location)
    tiled, hardware = pipeline.with_atoms(halved, target, options)
    if not all(map(uses_tcgen05, filter(_is_dot, tiled.body.walk()))) or _obstacle_to_an_mma_warp(tiled, hardware):
        return None
    lowered = _with_producers(tiled, hardware, options, most_resident=1)
    return lowered and replace(lowered, halved=True)


def _with_producers(
    function: Function, hardware: NvidiaHardware, options: Options, most_resident: int
) -> Lowered | None:
    if not _may_specialise(function, options) or not any(map(hardware.is_fed_by_producers, function.body.walk())):
        return None
    has_mma_warp = has_tcgen05_dots(function)
    for with_auxiliary_loads in (True, False):
        attempt = Rewriter(function).run()  # since what follows works in place
        fetches = find_fetches(attempt, hardware, with_auxiliary_loads)
        looped = [load for fetch in fetches if fetch.in_loop for load in fetch.loads]
        if not fetches or not (has_mma_warp or producers_keep_up(attempt, looped)):
            break
        if has_mma_warp:
            place_accumulators(attempt)
            hand_over_operands(attempt, fetches, hardware)
            if blocks_per_dot(attempt) > 1 and any(op.name == "ring.hand_over" for op in attempt.body.walk()):
                return None
        if lowered := _best_that_fits(attempt, hardware, options, fetches, most_resident):
            return lowered
        if not any(fetch.auxiliary for fetch in fetches):
            break
    return None


def _deepest_that_fits(function: Function, hardware: NvidiaHardware, stages: int) -> Lowered:
    """Gives up depth, and at last the overlap of dots, each of which holds its operands until it is waited for."""
    deepest = max([stages, *(op.attrs.get("num_stages", 0) for op in function.body.walk())])
    for most_stages in range(deepest, 0, -1):
        with suppress(OutOfResources):
            return pipeline.cooperative(function.forked(), hardware, stages, most_stages)
    return pipeline.cooperative(
        replace(function, disabled=function.disabled | {"asynchronous-dots"}), hardware, stages, 1
    )


def _best_that_fits(
    function: Function, hardware: NvidiaHardware, options: Options, fetches: list[Fetch], most_resident: int
) -> Lowered | None:
    order = ProgramOrder(function, together=blocks_per_dot(function))
    asked = [op.attrs["num_stages"] for op in function.body.walk() if op.attrs.get("num_stages", 0) > 1]
    stages, other_buffers = max(asked, default=options.num_stages), 0  # whose size only lowering can tell
    for plan in shared_plans(function, fetches, hardware, stages, order.persistent):
        if plan.resident > most_resident or plan.size + other_buffers > plan.limit + _PADDING:
            continue
        try:
            lowered = pipeline.specialised(function.forked(), hardware, fetches, order, plan)
        except OutOfResources as error:
            other_buffers = error.required - plan.size
            continue
        if lowered.code.shared_bytes <= plan.limit:
            return replace(lowered, resident=plan.resident)
        other_buffers = lowered.code.shared_bytes - plan.size
    return None


def build(function: Function, target: NvidiaTarget, options: Options) -> Artifact:
    """The budget only estimates registers. Where ptxas runs short, fewer programs share them, and then a lone one
    holds less. (A simulation, which does not wait for ptxas, keeps to the first plan.)"""
    lowered = lower(function, target, options)
    artifact = assemble(function, lowered, target, options)
    while lowered.resident > 1 and _is_short_of_registers(artifact, lowered.resident):
        lowered = lower(function, target, options, lowered.resident - 1)
        artifact = assemble(function, lowered, target, options)
    given_up = []
    for name in ("register-operands", "loop-rotation"):
        is_rotated = any("rotated" in op.attrs for op in lowered.planned.body.walk())
        if is_rotated and _is_short_of_registers(artifact, 1):
            given_up.append(name)
            function = replace(function, disabled=function.disabled | {name})
            lowered = lower(function, target, options, 1)
            artifact = assemble(function, lowered, target, options)
    return replace(artifact, metadata={**artifact.metadata, "given_up": given_up})


def lower_again(function: Function, target: NvidiaTarget, options: Options, metadata: Mapping[str, Any]) -> Lowered:
    """Goes the way that `build` ended on, with no need to ask ptxas. An older bundle may not say which that was."""
    function = replace(function, disabled=function.disabled.union(metadata.get("given_up", ())))
    return lower(function, target, options, metadata.get("resident", ENOUGH_PROGRAMS))


def _is_short_of_registers(artifact: Artifact, resident: int) -> bool:
    serialised = any(remark.topic == "ptxas" and "register resources" in remark.text for remark in artifact.remarks)
    # With two programs, spills are usually the epilogue's, and the other program hides them.
    return serialised or resident > 2 and artifact.metadata.get("n_spills", 0) > _MOST_SPILLS
