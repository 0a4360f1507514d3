"""The way from block IR to SPIR-V."""

from __future__ import annotations

from ...compiler import gpu
from ...compiler.evaluate.simulator import LaneProgram
from ...compiler.ir import Function, Options, Target, to_text
from ...compiler.layout.registers import Team
from ...compiler.lowering import Lowering
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.dot_operands import widen_dot_operands
from ...compiler.passes.tile_dots import tile_dots, tile_levels
from ..interface import Artifact
from . import ops, spirv  # noqa: F401 (importing ops defines them)
from .atoms import XeHardware
from .matrix_writer import MatrixWriter
from .targets import SUBGROUP
from .writer import converts_natively


def lower(function: Function, target: Target, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    hardware = XeHardware(Team(SUBGROUP, options.num_warps))
    function = widen_dot_operands(gpu.prepare(function, hardware.team), hardware)
    function = tile_dots(function, hardware)
    function = assign_layouts(function, hardware)
    lanes = Lowering(function, hardware).run()
    return function, gpu.finish(lanes, hardware.team, target, converts_natively)


def compile_kernel(function: Function, target: Target, options: Options) -> Artifact:
    planned, code = lower(function, target, options)
    writer = MatrixWriter(code, options)
    llvm = writer.text()
    binary = spirv.assemble(llvm)
    asm = {
        "block": to_text(function),
        "layouts": to_text(planned),
        "lanes": to_text(code.function),
        "llir": llvm,
        "spirv": spirv.listing(llvm),
    }
    metadata = {
        "symbol": writer.symbol,
        "num_warps": options.num_warps,
        "threads": code.team.size,
        "shared": code.shared_bytes,
        "parameters": [parameter.type.name for parameter in function.parameters],
        "build_options": "",
        **tile_levels(planned),
    }
    return Artifact(binary, asm, metadata, planned.remarks)
