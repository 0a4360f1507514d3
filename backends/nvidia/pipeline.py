"""The passes from block IR to lane IR. variants.py chooses the way through them, and artifact.py makes the cubin.

prepared → with_atoms → cooperative or specialised → _finished
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ...compiler import gpu
from ...compiler.cost.fewer_threads import fewer_subgroups, lanes_for_each
from ...compiler.cost.registers import BESIDE_TILES
from ...compiler.cost.residency import registers_for
from ...compiler.cost.workload import Workload
from ...compiler.ir import Function, Options
from ...compiler.ir.remarks import pipelined
from ...compiler.lane_program import LaneProgram
from ...compiler.layout.registers import Team
from ...compiler.layout.shared import BANK_ROW
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.dead_code import remove_dead_code
from ...compiler.passes.mask_elision import elide_masks
from ...compiler.passes.peeling import peel_scheduled
from ...compiler.passes.program_order import ProgramOrder
from ...compiler.passes.simplify import simplify, simplify_if_changed
from ...compiler.passes.wrapped_indices import version_wrapped_indices
from ...compiler.schedule.async_copies import has_async_copies, shape_async_copies, split_async_copies_by_sign
from ...compiler.schedule.fetches import Fetch
from ...compiler.schedule.overlap import overlap_dots
from ...compiler.schedule.packing import pack_programs
from ...compiler.schedule.partition import Partitioning, specialise_warps
from ...compiler.schedule.pipelining import software_pipeline
from ...compiler.schedule.rendezvous import has_rendezvous
from ...compiler.schedule.slot_order import take_out_late_operands
from ...compiler.schedule.waits import place_waits
from . import ops  # noqa: F401 (importing ops defines them)
from .chips import chip_of
from .codegen.fences import merge_copy_arrivals, merge_proxy_fences
from .codegen.float_writer import converts_natively
from .codegen.lowering import NvidiaLowering
from .codegen.partition_lowering import is_busy_copy
from .copies.auxiliary import add_auxiliary_warps
from .copies.clusters import CLUSTER, may_repeat_a_program, paired_producer, pairing_pays
from .copies.direct import copy_directly
from .copies.misaligned import widen_misaligned_copies
from .copies.tensor_maps import TensorMap
from .copies.tma import use_tma_for_loads, use_tma_for_stores
from .matrix.atoms import NvidiaHardware
from .matrix.dequantisation import unpack_by_bit_tricks
from .matrix.half_sums import narrow_accumulators
from .matrix.nibbles import unpack_whole_bytes
from .matrix.operand_swap import swap_operands
from .matrix.register_pairs import pair_as_used
from .matrix.scalar_scales import load_scalars_as_tiles
from .matrix.scale_folding import fold_scales
from .matrix.tcgen05 import COLUMNS, has_tcgen05_dots
from .matrix.waves import split_into_waves
from .schedule.accumulators import PARTITION_RULES, free_tensor_memory
from .schedule.budget import (
    SharedPlan,
    enough_warps,
    room_for_tiles,
    shared_to_keep_out_others,
    split_registers,
    staging_slot,
)
from .schedule.held_operands import hold_in_registers, renew_held_operands
from .schedule.lone_dots import start_dots_first
from .schedule.ping_pong import drop_ping_pong_around_barriers, pass_turns_late, play_ping_pong
from .targets import NARROWEST_ASYNC_COPY, WARP, WARPGROUP, NvidiaTarget

DEFAULT_STAGES = 3


@dataclass(frozen=True)
class Lowered:
    planned: Function  # block IR with its layouts
    code: LaneProgram
    maps: list[TensorMap]
    persistent: bool
    cluster: int
    resident: int = 1  # the programs that are meant to share a multiprocessor, and so its registers
    packed: int = 0  # the programs in each warp, if a block runs several
    dependent: bool = False  # whether it waits for the kernel before it by itself
    workload: Workload = ()
    has_long_sum: bool = False  # one that could be split
    split: bool = False  # whether a cluster of blocks runs each program
    halved: bool = False  # whether each program has both blocks of a persistent cluster


def prepared(function: Function, target: NvidiaTarget, options: Options) -> Function:
    hardware = NvidiaHardware(Team(WARP, options.num_warps), target, options.maxnreg)
    function = gpu.prepare(function, hardware.team, hardware)
    return simplify_if_changed(function, unpack_by_bit_tricks(function, target))


def with_atoms(function: Function, target: NvidiaTarget, options: Options) -> tuple[Function, NvidiaHardware]:
    asked_for = NvidiaHardware(Team(WARP, options.num_warps), target, options.maxnreg)
    function = swap_operands(function, asked_for)
    if not asked_for.narrowest_async_copy:  # with cp.async, each copy tests the sign by itself
        function = simplify(version_wrapped_indices(function))
    warps = fewer_subgroups(function, asked_for.team, asked_for.chip)
    has_producer = asked_for.has_producers and options.num_stages != 1
    warps = enough_warps(function, Team(WARP, warps), has_producer, asked_for.chip)
    hardware = NvidiaHardware(Team(WARP, warps), target, options.maxnreg)
    return load_scalars_as_tiles(gpu.choose_atoms(narrow_accumulators(function, hardware), hardware)), hardware


def packed(function: Function, target: NvidiaTarget, options: Options) -> Lowered | None:
    function = gpu.prepare(function, Team(WARP, 1))
    fewest = lanes_for_each(function, WARP, chip_of(target))
    for lanes in dict.fromkeys((fewest, WARP)) if fewest else ():
        hardware = NvidiaHardware(Team(lanes, 1), target, options.maxnreg)
        alone = cooperative(gpu.choose_atoms(function.forked(), hardware), hardware, 1, 1)
        if code := pack_programs(alone.code, WARP, BANK_ROW):
            text = f"each program has {lanes} of a warp's lanes, and a large grid packs them into blocks"
            alone.planned.remark("grid", text, function.location)
            return replace(alone, code=code, packed=WARP // lanes)
    return None


def cooperative(function: Function, hardware: NvidiaHardware, stages: int, most_stages: int) -> Lowered:
    """All warps both fetch and compute."""
    function = peel_scheduled(simplify(software_pipeline(function, hardware, stages, most_stages)))
    split_async_copies_by_sign(function)
    widen_misaligned_copies(function, hardware.team.size)
    function = shape_async_copies(function, hardware.team.size, NARROWEST_ASYNC_COPY)
    elided = elide_masks(function)
    function = simplify(elided) if elided is not function or has_async_copies(function) else function
    return _finished(function, hardware, hardware.team, persistent=False)


def specialised(
    function: Function, hardware: NvidiaHardware, fetches: list[Fetch], order: ProgramOrder, plan: SharedPlan
) -> Lowered:
    """Producer warps fetch, and with tcgen05 one more warp issues the dots."""
    for fetch in fetches:
        for load in fetch.loads:
            text = pipelined(f"fetched by producer warps, in {plan.stages[fetch.ring]} stages")
            function.remark("pipeline", text, load.location)
    team, mma_warps = hardware.team, (1,) * has_tcgen05_dots(function)
    partitioning = Partitioning((team.subgroups, WARPGROUP, *mma_warps), fetches, plan.stages, order, PARTITION_RULES)
    split = _in_partitions(function, hardware, partitioning, plan.resident)
    may_pair = order.persistent and plan.resident == 1 and hardware.target.has_multicast
    # A partner's producer loads for this program too, and does not come to its rendezvous.
    may_pair = may_pair and function.allows("multicast") and not has_rendezvous(function.body)
    if may_pair and pairing_pays(split) and may_repeat_a_program(function):
        in_pairs = replace(partitioning, order=ProgramOrder(function, CLUSTER))
        split = paired_producer(_in_partitions(function, hardware, in_pairs, plan.resident)) or split
    use_tma_for_stores(split, hardware, plan.staging_slots, staging_slot(split))
    # One warp is enough to start TMA; copies by threads need the warpgroup's registers, and as many of its warps as
    # they can have: a power of two, beside the MMA warp if there is one.
    copiers = WARPGROUP // 2 if mma_warps else WARPGROUP
    widen_misaligned_copies(split, copiers * WARP)
    split = shape_async_copies(split, copiers * WARP, NARROWEST_ASYNC_COPY)
    split = simplify(elide_masks(split))
    busy, partitions = any(map(is_busy_copy, split.body.walk())), split.body.ops[-1]
    partitions.attrs["subgroups"] = (team.subgroups, copiers if busy else 1, *mma_warps)
    if not mma_warps:
        add_auxiliary_warps(split, plan.resident)
    partitions.attrs["registers"] = registers = split_registers(split, hardware, plan.resident, busy)
    everyone = Team(WARP, team.subgroups + WARPGROUP)
    most_registers = registers.consumer if registers else registers_for(hardware.chip, everyone, plan.resident)
    reordered = start_dots_first(split, team, most_registers, plan.resident)
    return _finished(simplify_if_changed(split, reordered), hardware, everyone, order.persistent)


def _in_partitions(function: Function, hardware: NvidiaHardware, plan: Partitioning, resident: int) -> Function:
    function = specialise_warps(function, hardware, plan)
    free_tensor_memory(function)
    function = simplify(function)
    function = peel_scheduled(simplify(software_pipeline(function, hardware, DEFAULT_STAGES, with_rings=False)))
    hold_in_registers(function, hardware.team, room_for_tiles(hardware, resident))
    # Rotation copies a loop's body, so it goes before the passes that put branches in it.
    function = overlap_dots(function, hardware, room_for_tiles(hardware, resident))
    play_ping_pong(function, hardware.team)
    function = simplify(function)
    split_async_copies_by_sign(function)
    use_tma_for_loads(function)
    return remove_dead_code(function)


def _finished(function: Function, hardware: NvidiaHardware, everyone: Team, persistent: bool) -> Lowered:
    take_out_late_operands(function)
    # Waits go in before layouts, so that no conversion reads a result that is still being computed.
    place_waits(function, hardware)
    function, target = assign_layouts(function, hardware), hardware.target
    renew_held_operands(function)
    if hardware.narrowest_async_copy:
        copy_directly(function)
    if any("rotated" in op.attrs for op in function.body.walk()):
        # Attention seldom computes its masks, and with them folded ptxas orders the softmax up to 2% worse.
        function = replace(function, disabled=function.disabled | {"index-folding"})
    lowering = NvidiaLowering(function, hardware)
    lanes = lowering.run()
    waves = partial(split_into_waves, room=hardware.most_registers - BESIDE_TILES)
    for run in (pair_as_used, unpack_whole_bytes, fold_scales, waves):
        changed = run(lanes)
        lanes = lanes if changed is lanes else remove_dead_code(changed)
    code = gpu.finish(lanes, everyone, target, partial(converts_natively, target))
    drop_ping_pong_around_barriers(code.function)
    pass_turns_late(code.function, hardware.chip)
    merge_proxy_fences(code.function)
    merge_copy_arrivals(code.function)
    if lowering.tensor_memory.rings:
        # A pair needs the same columns in two multiprocessors, which it is sure of only if it has them to itself.
        columns = lowering.tensor_memory.columns if lowering.blocks_per_dot == 1 else COLUMNS
        least = shared_to_keep_out_others(columns, hardware.chip)
        code = replace(code, shared_bytes=max(code.shared_bytes, least))
    return Lowered(function, code, lowering.maps, persistent, lowering.cluster * lowering.blocks_per_dot)
