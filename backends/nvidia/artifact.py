"""Prints a lowered kernel as PTX, assembles that, and says what the driver needs to know of it."""

from __future__ import annotations

import re
from dataclasses import asdict, replace

from ...compiler import gpu
from ...compiler.ir import CompilationError, Function, InvalidIR, Options
from ...compiler.llvm.toolchain import optimised_module, target_machine
from ...compiler.passes.tile_dots import tile_levels
from ..interface import Artifact
from .codegen.writer import EXTERNALS, NvidiaWriter
from .grid.shapes import FEW_PROGRAMS, LEAST_SHARE
from .pipeline import Lowered
from .ptx_versions import lowest_version
from .ptxas import assembler
from .ptxas.constant_operands import hide_constants
from .ptxas.occupancy import with_one_more_resident
from .ptxas.sign_changes import widen_sign_changes
from .targets import NvidiaTarget


def assemble(function: Function, lowered: Lowered, target: NvidiaTarget, options: Options) -> Artifact:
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
    ptx = widen_sign_changes(hide_constants(ptx))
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
