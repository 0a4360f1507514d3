"""The way from block IR to a cubin."""

from __future__ import annotations

from functools import partial

from ...compiler import gpu
from ...compiler.evaluate.simulator import LaneProgram
from ...compiler.ir import CompilationError, Function, InvalidIR, Options, to_text
from ...compiler.layout.registers import Team
from ...compiler.llvm.toolchain import optimised_module, target_machine
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.dot_operands import widen_dot_operands
from ...compiler.passes.pipeline import pipeline_loops
from ...compiler.passes.simplify import simplify
from ...compiler.passes.tile_dots import tile_dots, tile_levels
from ..interface import Artifact
from . import assembler, ops  # noqa: F401 (importing ops defines them)
from .atoms import NvidiaHardware
from .lowering import NvidiaLowering
from .matrix_writer import MatrixWriter
from .targets import WARP, NvidiaTarget
from .writer import EXTERNALS, converts_natively

DEFAULT_STAGES = 3


def lower(function: Function, target: NvidiaTarget, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    hardware = NvidiaHardware(Team(WARP, options.num_warps), target)
    function = widen_dot_operands(gpu.prepare(function, hardware.team), hardware)
    function = tile_dots(function, hardware)  # before pipelining, which asks which loads feed matrix instructions
    function = simplify(pipeline_loops(function, hardware, options.num_stages or DEFAULT_STAGES))
    function = assign_layouts(function, hardware)
    lanes = NvidiaLowering(function, hardware).run()
    return function, gpu.finish(lanes, hardware.team, target, partial(converts_natively, target))


def compile_kernel(function: Function, target: NvidiaTarget, options: Options) -> Artifact:
    planned, code = lower(function, target, options)
    writer = MatrixWriter(code, target, options)
    llvm = writer.text()
    machine = target_machine("nvptx64-nvidia-cuda", target.name, f"+ptx{target.ptx_version}")
    ptx = machine.emit_assembly(optimised_module(llvm, machine, EXTERNALS))
    try:
        assembled = assembler.assemble(ptx, target)
    except assembler.Rejected as error:
        if users := [op for op in function.body.walk() if op.name == "inline_asm"]:
            raise CompilationError(f"ptxas rejects the kernel's inline assembly:\n{error}", users[0].location) from None
        raise InvalidIR(str(error)) from None
    for warning in assembled.warnings():
        planned.remark("ptxas", warning, function.location)
    asm = {
        "block": to_text(function),
        "layouts": to_text(planned),
        "lanes": to_text(code.function),
        "llir": llvm,
        "ptx": ptx,
    }
    metadata = {
        **{
            "symbol": writer.symbol,
            "num_warps": options.num_warps,
            "threads": code.team.size,
            "shared": code.shared_bytes,
        },
        **{"parameters": [parameter.type.name for parameter in function.parameters]},
        **{"persistent": False, "tensor_maps": []},
        **tile_levels(planned),
        **assembled.figures(),
    }
    return Artifact(assembled.binary, asm, metadata, planned.remarks)
