"""The way from block IR to a cubin."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from ...compiler import gpu
from ...compiler.cost.workload import Workload, workload
from ...compiler.evaluate.simulator import LaneProgram
from ...compiler.ir import CompilationError, Function, InvalidIR, Op, Options, OutOfResources, Rewriter
from ...compiler.layout.registers import Team
from ...compiler.layout.shared import BANK_ROW
from ...compiler.llvm.toolchain import optimised_module, target_machine
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.dead_code import remove_dead_code
from ...compiler.passes.mask_elision import elide_masks
from ...compiler.passes.program_order import ProgramOrder
from ...compiler.passes.simplify import simplify
from ...compiler.passes.tile_dots import tile_levels
from ...compiler.passes.wrapped_indices import version_wrapped_indices
from ...compiler.schedule.async_copies import shape_async_copies, split_async_copies_by_sign
from ...compiler.schedule.expand import software_pipeline
from ...compiler.schedule.packing import is_tiny, pack_programs
from ..interface import Artifact
from . import ops  # noqa: F401 (importing ops defines them)
from .chips import chip_of
from .codegen import assembler  # noqa: F401 (importing ops defines them)
from .codegen.fences import merge_copy_arrivals, merge_proxy_fences
from .codegen.float_writer import converts_natively
from .codegen.lowering import NvidiaLowering
from .codegen.occupancy import with_one_more_resident
from .codegen.partition_lowering import is_busy_copy
from .codegen.writer import EXTERNALS, NvidiaWriter
from .copies.clusters import CLUSTER, paired_producer, pairing_pays
from .copies.direct import copy_directly
from .copies.tensor_maps import TensorMap
from .copies.tma import use_tma_for_loads, use_tma_for_stores
from .grid.assembly import with_assembly_respected
from .grid.dependent_launch import overlap_launches
from .grid.halves import halve_programs
from .grid.shapes import FEW_PROGRAMS, LEAST_SHARE
from .grid.split_sums import find_long_sum, split_sums
from .matrix.atoms import NvidiaHardware
from .matrix.dequantisation import unpack_by_bit_tricks
from .matrix.operand_swap import swap_operands
from .matrix.register_pairs import pair_as_used
from .matrix.tcgen05 import COLUMNS, blocks_per_dot, has_tcgen05_dots, uses_tcgen05
from .ptx_versions import lowest_version
from .schedule.accumulators import place_accumulators
from .schedule.budget import (
    MOST_RESIDENT,
    SharedPlan,
    enough_warps,
    room_for_tiles,
    shared_plans,
    shared_to_keep_out_others,
    split_registers,
    staging_slot,
)
from .schedule.fetches import Fetch, find_fetches, obstacle_to_an_mma_warp
from .schedule.hand_overs import hand_over_operands
from .schedule.held_operands import hold_in_registers, renew_held_operands
from .schedule.lookahead import start_dots_early
from .schedule.rotation import drop_ping_pong_around_barriers, rotate_loops
from .schedule.waits import place_waits
from .schedule.warp_specialisation import specialise_warps
from .targets import MMA_WARP, NARROWEST_ASYNC_COPY, TILE_ALIGNMENT, WARP, WARPGROUP, NvidiaTarget

_DEFAULT_STAGES = 3
_MOST_CONSUMERS = 4 * WARPGROUP
_MOST_SPILLS = 16  # registers
_PADDING = 3 * TILE_ALIGNMENT  # by which the same buffers may need more shared memory in one plan than in another


@dataclass(frozen=True)
class Lowered:
    planned: Function  # block IR with its layouts
    code: LaneProgram
    maps: list[TensorMap]
    persistent: bool
    cluster: int
    resident: int = 1  # the programs that are meant to share a multiprocessor, and so its registers
    packed: bool = False  # whether each warp is a program of its own
    dependent: bool = False  # whether it waits for the kernel before it by itself
    workload: Workload = ()
    has_long_sum: bool = False  # one that could be split
    split: bool = False  # whether a cluster of blocks runs each program
    halved: bool = False  # whether each program has both blocks of a persistent cluster


def lower(function: Function, target: NvidiaTarget, options: Options, most_resident: int = MOST_RESIDENT) -> Lowered:
    function = with_assembly_respected(function)
    lowered = _with_its_grid(function, target, options, most_resident)
    may_overlap = options.launch_pdl and not options.launch_cooperative_grid and function.allows("dependent-launch")
    if may_overlap and target.architecture >= 90:
        overlap_launches(lowered.code.function)
        lowered.planned.remark("grid", "it may start while the kernel before it is ending", function.location)
        return replace(lowered, dependent=True)
    return lowered


def _with_its_grid(function: Function, target: NvidiaTarget, options: Options, most_resident: int) -> Lowered:
    may_pack = options.num_warps * WARP <= gpu.MOST_THREADS and is_tiny(function, WARP, chip_of(target))
    if may_pack and (lowered := _packed(function, target, options)):
        return lowered
    if "tcgen05" in target.capabilities:
        function = function.forked()
        if isinstance(outcome := _with_tensor_memory(function, target, options, most_resident), Lowered):
            return outcome
        target = replace(target, capabilities=target.capabilities - {"tcgen05", "tma", "block_scaling"})
        for dot in filter(_is_dot, function.body.walk()):
            function.remark("dot", f"not tcgen05: {outcome}", dot.location)
    function = _prepared(function, target, options)
    loaded = workload(function)
    may_split = target.splits_sums and function.allows("sum-splitting") and not options.launch_cooperative_grid
    long_sum = find_long_sum(function) if may_split else None
    if long_sum and options.split_sums:
        with suppress(OutOfResources):
            lowered = _scheduled(simplify(split_sums(function.forked(), long_sum)), target, options, most_resident)
            return replace(lowered, workload=loaded, split=True)
    lowered = _scheduled(function, target, options, most_resident)
    return replace(lowered, workload=loaded, has_long_sum=bool(long_sum) and not options.split_sums)


def _is_dot(op: Op) -> bool:
    return op.name in ("dot", "dot_scaled")


def _prepared(function: Function, target: NvidiaTarget, options: Options) -> Function:
    hardware = NvidiaHardware(Team(WARP, options.num_warps), target, options.maxnreg)
    function = gpu.prepare(function, hardware.team, hardware)
    unpacked = unpack_by_bit_tricks(function, target)
    return function if unpacked is function else simplify(unpacked)


def _scheduled(function: Function, target: NvidiaTarget, options: Options, most_resident: int) -> Lowered:
    if not function.allows("warpgroup-dots"):
        target = replace(target, capabilities=target.capabilities - {"wgmma"})
    function, hardware = _with_atoms(function, target, options)
    lowered = _with_producers(function, hardware, options, most_resident)
    return lowered or _deepest_that_fits(function, hardware, options.num_stages or _DEFAULT_STAGES)


def _with_atoms(function: Function, target: NvidiaTarget, options: Options) -> tuple[Function, NvidiaHardware]:
    asked_for = NvidiaHardware(Team(WARP, options.num_warps), target, options.maxnreg)
    function = swap_operands(function, asked_for)
    if not asked_for.narrowest_async_copy:  # with cp.async, each copy tests the sign by itself
        function = simplify(version_wrapped_indices(function))
    warps = enough_warps(function, options.num_warps, asked_for.has_producers and options.num_stages != 1)
    hardware = NvidiaHardware(Team(WARP, warps), target, options.maxnreg)
    return gpu.choose_atoms(function, hardware), hardware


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
    if not any(any(map(_is_dot, op.walk())) for op in function.body.walk() if op.name in ("for", "while")):
        return "no dot is in a loop"
    prepared = _prepared(function, target, options)
    loaded = workload(prepared)
    if lowered := _in_pairs(prepared, target, options):
        return replace(lowered, workload=loaded)
    tiled, hardware = _with_atoms(prepared, target, options)
    if not has_tcgen05_dots(tiled):
        return "it needs 4 warps, a result of at least 64x16 in fp32, and fp16, bf16, tf32 or fp8 operands"
    if obstacle := obstacle_to_an_mma_warp(tiled):
        return obstacle
    if lowered := _with_producers(tiled, hardware, options, most_resident):
        return replace(lowered, workload=loaded)
    if any("formats" in op.attrs for op in tiled.body.walk()):
        function.remark("dot", "scaled operands are decoded first, since the scales do not fit too", function.location)
        decoding = replace(target, capabilities=target.capabilities - {"block_scaling"})
        return _with_tensor_memory(function, decoding, options, most_resident)
    function.remarks += [remark for remark in tiled.remarks if remark.topic == "tma"]  # why loads were not fetched
    return "producer warps can fetch no operand in a loop, or the tiles do not fit tensor and shared memory"


def _in_pairs(function: Function, target: NvidiaTarget, options: Options) -> Lowered | None:
    may_pair = function.allows("paired-dots") and not options.launch_cooperative_grid and options.num_warps >= WARPGROUP
    if not may_pair or not (halved := halve_programs(function)) or not ProgramOrder(function).persistent:
        return None
    halved.remark("grid", "two blocks share each program, and do its dots together", function.location)
    tiled, hardware = _with_atoms(halved, target, options)
    if not all(map(uses_tcgen05, filter(_is_dot, tiled.body.walk()))) or obstacle_to_an_mma_warp(tiled):
        return None
    lowered = _with_producers(tiled, hardware, options, most_resident=1)
    return lowered and replace(lowered, halved=True)


def _with_producers(
    function: Function, hardware: NvidiaHardware, options: Options, most_resident: int
) -> Lowered | None:
    has_mma_warp = has_tcgen05_dots(function)
    for with_auxiliary_loads in (True, False) if _may_specialise(function, options) else ():
        attempt = Rewriter(function).run() if has_mma_warp else function
        fetches = find_fetches(attempt, hardware, with_auxiliary_loads)
        if fetches and has_mma_warp:
            place_accumulators(attempt)
            hand_over_operands(attempt, fetches, hardware)
            if blocks_per_dot(attempt) > 1 and any(op.name == "nv.hand_over" for op in attempt.body.walk()):
                return None
        if fetches and (lowered := _best_that_fits(attempt, hardware, options, fetches, most_resident)):
            return lowered
        if not any(fetch.auxiliary for fetch in fetches):
            break
    return None


def _packed(function: Function, target: NvidiaTarget, options: Options) -> Lowered | None:
    hardware = NvidiaHardware(Team(WARP, 1), target, options.maxnreg)
    alone = _cooperative(gpu.choose_atoms(gpu.prepare(function, hardware.team), hardware), hardware, 1, 1)
    code = pack_programs(alone.code, BANK_ROW)
    alone.planned.remark("grid", "each program is one warp, and a large grid packs them into blocks", function.location)
    return None if code is None else replace(alone, code=code, packed=True)


def _deepest_that_fits(function: Function, hardware: NvidiaHardware, stages: int) -> Lowered:
    """Gives up depth, and at last the overlap of dots, each of which holds its operands until it is waited for."""
    deepest = max([stages, *(op.attrs.get("num_stages", 0) for op in function.body.walk())])
    for most_stages in range(deepest, 0, -1):
        with suppress(OutOfResources):
            return _cooperative(function.forked(), hardware, stages, most_stages)
    return _cooperative(replace(function, disabled=function.disabled | {"asynchronous-dots"}), hardware, stages, 1)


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
            lowered = _specialised(function.forked(), hardware, options, fetches, order, plan)
        except OutOfResources as error:
            other_buffers = error.required - plan.size
            continue
        if lowered.code.shared_bytes <= plan.limit:
            return replace(lowered, resident=plan.resident)
        other_buffers = lowered.code.shared_bytes - plan.size
    return None


def _cooperative(function: Function, hardware: NvidiaHardware, stages: int, most_stages: int) -> Lowered:
    function = simplify(software_pipeline(function, hardware, stages, most_stages))
    split_async_copies_by_sign(function)
    function = shape_async_copies(function, hardware.team.size, NARROWEST_ASYNC_COPY)
    function = simplify(elide_masks(function))
    return _finished(function, hardware, hardware.team, persistent=False)


def _specialised(
    function: Function,
    hardware: NvidiaHardware,
    options: Options,
    fetches: list[Fetch],
    order: ProgramOrder,
    plan: SharedPlan,
) -> Lowered:
    team = hardware.team
    for fetch in fetches:
        text = f"fetched by producer warps, in {plan.stages[fetch.ring]} stages"
        for load in fetch.loads:
            function.remark("pipeline", text, load.location)

    def with_partitions(order: ProgramOrder) -> Function:
        split = start_dots_early(simplify(specialise_warps(function, fetches, plan.stages, order, team.subgroups)))
        split = simplify(software_pipeline(split, hardware, _DEFAULT_STAGES, with_rings=False))
        hold_in_registers(split, team, room_for_tiles(hardware, plan.resident))
        # Rotation copies a loop's body, so it goes before the passes that put branches in it.
        split = simplify(rotate_loops(split, team, room_for_tiles(hardware, plan.resident)))
        split_async_copies_by_sign(split)
        use_tma_for_loads(split)
        return remove_dead_code(split)

    alone = with_partitions(order)
    pays = order.persistent and plan.resident == 1 and function.allows("multicast")
    pays = pays and hardware.target.has_multicast and pairing_pays(alone)
    function = (paired_producer(with_partitions(ProgramOrder(function, CLUSTER))) if pays else None) or alone
    use_tma_for_stores(function, hardware, plan.staging_slots, staging_slot(function))
    # One warp is enough to start TMA; copies by threads need the warpgroup's registers, and as many of its warps as
    # they can have: a power of two, beside the MMA warp if there is one.
    mma_warps = function.body.ops[-1].attrs["subgroups"][MMA_WARP:]
    copiers = WARPGROUP // 2 if mma_warps else WARPGROUP
    function = shape_async_copies(function, copiers * WARP, NARROWEST_ASYNC_COPY)
    function = simplify(elide_masks(function))
    busy = any(map(is_busy_copy, function.body.walk()))
    partitions = function.body.ops[-1]
    partitions.attrs["subgroups"] = (team.subgroups, copiers if busy else 1, *mma_warps)
    partitions.attrs["registers"] = split_registers(function, hardware, plan.resident, busy)
    return _finished(function, hardware, Team(WARP, team.subgroups + WARPGROUP), order.persistent)


def _finished(function: Function, hardware: NvidiaHardware, everyone: Team, persistent: bool) -> Lowered:
    # Waits go in before layouts, so that no conversion reads a result that is still being computed.
    place_waits(function)
    function, target = assign_layouts(function, hardware), hardware.target
    renew_held_operands(function)
    if hardware.narrowest_async_copy:
        copy_directly(function)
    lowering = NvidiaLowering(function, hardware)
    code = gpu.finish(pair_as_used(lowering.run()), everyone, target, partial(converts_natively, target))
    drop_ping_pong_around_barriers(code.function)
    merge_proxy_fences(code.function)
    merge_copy_arrivals(code.function)
    if lowering.tensor_memory.rings:
        # A pair needs the same columns in two multiprocessors, which it is sure of only if it has them to itself.
        columns = lowering.tensor_memory.columns if lowering.blocks_per_dot == 1 else COLUMNS
        least = shared_to_keep_out_others(columns, hardware.chip)
        code = replace(code, shared_bytes=max(code.shared_bytes, least))
    return Lowered(function, code, lowering.maps, persistent, lowering.cluster * lowering.blocks_per_dot)


def build(function: Function, target: NvidiaTarget, options: Options) -> tuple[Lowered, Artifact]:
    """The budget only estimates registers. Where ptxas runs short, fewer programs share them. (A simulation, which
    does not wait for ptxas, keeps to the first plan.)"""
    lowered = lower(function, target, options)
    artifact = _assembled(function, lowered, target, options)
    while lowered.resident > 1 and _is_short_of_registers(artifact, lowered.resident):
        lowered = lower(function, target, options, lowered.resident - 1)
        artifact = _assembled(function, lowered, target, options)
    return lowered, artifact


def _is_short_of_registers(artifact: Artifact, resident: int) -> bool:
    serialised = any(remark.topic == "ptxas" and "register resources" in remark.text for remark in artifact.remarks)
    # With two programs, spills are usually the epilogue's, and the other program hides them.
    return serialised or resident > 2 and artifact.metadata.get("n_spills", 0) > _MOST_SPILLS


def _assembled(function: Function, lowered: Lowered, target: NvidiaTarget, options: Options) -> Artifact:
    planned, code = lowered.planned, lowered.code
    writer = NvidiaWriter(code, target, options)
    if lowered.packed:
        writer.allow_fewer_threads()
    writer.add_tensor_maps(len(lowered.maps))
    llvm = writer.text()
    users = [op for op in function.body.walk() if op.name == "inline_asm"]
    version = lowest_version(llvm, target, has_users_assembly=bool(users))
    machine = target_machine("nvptx64-nvidia-cuda", target.ptx_target, f"+ptx{version}")
    ptx = machine.emit_assembly(optimised_module(llvm, machine, EXTERNALS))
    # On Windows, LLVM puts a backslash between a file's folder and its name.
    ptx = re.sub(r'(?m)^(\t\.file\t\d+ "[^"\\]*)\\\\', r"\1/", ptx)
    try:
        assembled = assembler.assemble(ptx, target)
    except assembler.Rejected as error:
        if options.maxnreg and error.registers_needed:
            message = f"maxnreg={options.maxnreg} is too few for this kernel: give it at least {error.registers_needed}"
            raise CompilationError(message, function.location) from None
        if users:
            raise CompilationError(f"ptxas rejects the kernel's inline assembly:\n{error}", users[0].location) from None
        raise InvalidIR(str(error)) from None
    is_specialised = planned.body.ops and planned.body.ops[-1].name == "partitions"
    if not (options.maxnreg or is_specialised or lowered.packed) and function.allows("register-capping"):
        ptx, assembled = with_one_more_resident(ptx, assembled, writer.symbol, code, target, bool(tile_levels(planned)))
    for warning in assembled.warnings():
        planned.remark("ptxas", warning, function.location)
    metadata = {
        **gpu.metadata(replace(planned, parameters=function.parameters), code, writer.symbol),
        "persistent": lowered.persistent,
        "resident": lowered.resident,
        "cluster": lowered.cluster,
        "packed": lowered.packed,
        "dependent": lowered.dependent,
        "cooperative": options.launch_cooperative_grid,
        "split": lowered.split,
        "halved": lowered.halved,
        "workload": lowered.workload,
        "split_when": [FEW_PROGRAMS, 2 * LEAST_SHARE] if lowered.has_long_sum and lowered.workload else None,
        "tensor_maps": [asdict(description) for description in lowered.maps],
        **assembled.figures(writer.symbol),
    }
    asm = {**gpu.stages(function, planned, code), "llir": llvm, "ptx": ptx}
    return Artifact(assembled.binary, asm, metadata, planned.remarks)
