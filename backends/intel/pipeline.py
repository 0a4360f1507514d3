"""The way from block IR to SPIR-V."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...compiler import gpu
from ...compiler.ir import Function, Options, OutOfResources, Target
from ...compiler.lane_program import LaneProgram
from ...compiler.layout.registers import Team
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.dead_code import remove_dead_code
from ...compiler.passes.peeling import peel_scheduled
from ...compiler.schedule.pipelining import software_pipeline
from ..interface import Artifact
from . import ops  # noqa: F401 (importing ops defines them)
from .atoms import XeHardware
from .chips import registers_of_a_lane
from .codegen import spirv  # noqa: F401 (importing ops defines them)
from .codegen.lowering import XeLowering
from .codegen.writer import XeWriter, converts_natively
from .copies.block_copies import use_block_copies
from .copies.block_plan import plan_block_copies
from .copies.late_loads import load_for_each_dot, sink_block_reads
from .targets import SUBGROUP

_DEFAULT_STAGES = 3


def lower(function: Function, target: Target, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    return gpu.within_shared_memory(function, lambda each: _fastest_that_fits(each, target, options))


def _fastest_that_fits(function: Function, target: Target, options: Options) -> tuple[Function, LaneProgram]:
    with suppress(OutOfResources):
        return _lower(function, target, options)
    # On the general path, an operand that is loaded again passes through shared memory beside the other.
    return _lower(replace(function.forked(), disabled=function.disabled | {"late-loads"}), target, options)


def _lower(function: Function, target: Target, options: Options) -> tuple[Function, LaneProgram]:
    hardware = XeHardware(Team(SUBGROUP, options.num_warps))
    function = gpu.choose_atoms(gpu.prepare(function, hardware.team), hardware)
    function = peel_scheduled(function)  # there are no rings to schedule first, and block copies must be planned last
    if loads_late := function.allows("late-loads") and any(op.name == "dot" for op in function.body.walk()):
        function = remove_dead_code(load_for_each_dot(function, hardware.team))
    plan_block_copies(function, hardware)
    function = software_pipeline(function, hardware, options.num_stages or _DEFAULT_STAGES)
    # Nothing simplifies after this, or it would merge the general path's addresses with the block copies'.
    function = use_block_copies(function)
    function = assign_layouts(function, hardware)
    lanes = XeLowering(function, hardware).run()
    code = gpu.finish(lanes, hardware.team, target, converts_natively)
    if loads_late:
        sink_block_reads(code.function)
    return function, code


def _build_options(code: LaneProgram) -> str:
    """For the driver's compiler."""
    names, chosen = {op.name for op in code.function.body.walk()}, []
    if names & {"div_rn", "sqrt_rn"}:
        chosen.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if "xe.dpas" in names and registers_of_a_lane(code.team) == 256:
        chosen.append("-cl-intel-256-GRF-per-thread")
    return " ".join(chosen)


def compile_kernel(function: Function, target: Target, options: Options) -> Artifact:
    planned, code = lower(function, target, options)
    writer = XeWriter(code, options)
    llvm = writer.text()
    binary, listing = spirv.translate(llvm)
    asm = {**gpu.stages(function, planned, code), "llir": llvm, "spirv": listing}
    metadata = {**gpu.metadata(planned, code, writer.symbol), "build_options": _build_options(code)}
    return Artifact(binary, asm, metadata, planned.remarks)
