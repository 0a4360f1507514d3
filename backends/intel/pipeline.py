"""The way from block IR to SPIR-V."""

from __future__ import annotations

from ...compiler import gpu
from ...compiler.evaluate.simulator import LaneProgram
from ...compiler.ir import Function, Options, Target
from ...compiler.layout.registers import Team
from ...compiler.passes.assign_layouts import assign_layouts
from ..interface import Artifact
from . import ops  # noqa: F401 (importing ops defines them)
from .atoms import XeHardware
from .codegen import spirv  # noqa: F401 (importing ops defines them)
from .codegen.lowering import XeLowering
from .codegen.writer import XeWriter, converts_natively
from .copies.block_copies import use_block_copies
from .copies.block_plan import plan_block_copies
from .targets import SUBGROUP

_DEFAULT_STAGES = 3
_LARGE_FILE_SUBGROUPS = 32  # with 256 registers for each subgroup instead of 128, a core holds no more than this


def lower(function: Function, target: Target, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    hardware = XeHardware(Team(SUBGROUP, options.num_warps))
    function = gpu.choose_atoms(gpu.prepare(function, hardware.team), hardware)
    # Nothing simplifies after this, or it would merge the general path's addresses with the block copies'.
    function = use_block_copies(function, plan_block_copies(function, hardware), options.num_stages or _DEFAULT_STAGES)
    function = assign_layouts(function, hardware)
    lanes = XeLowering(function, hardware).run()
    return function, gpu.finish(lanes, hardware.team, target, converts_natively)


def _build_options(code: LaneProgram) -> str:
    """For the driver's compiler."""
    names, chosen = {op.name for op in code.function.body.walk()}, []
    if names & {"div_rn", "sqrt_rn"}:
        chosen.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if "xe.dpas" in names and code.team.subgroups <= _LARGE_FILE_SUBGROUPS:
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
