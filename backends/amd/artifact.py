"""From lane IR to a code object."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...compiler import gpu
from ...compiler.ir import Function, Options
from ...compiler.lane_program import LaneProgram
from ...compiler.llvm.toolchain import optimised_module, target_machine
from ..interface import Artifact
from .codegen.linker import link
from .codegen.signed_zeros import with_zeros_kept
from .codegen.writer import AmdWriter, Schedule
from .targets import RDNA3, AmdTarget
from .variants import lower


def machine_for(target: AmdTarget) -> Any:
    features = f"+wavefrontsize{target.subgroup_size}" if target.is_rdna else ""
    features += ",-real-true16" * (target.family is RDNA3)  # with half registers, LLVM packs them one at a time
    return target_machine("amdgcn-amd-amdhsa", target.chip, features, reloc="pic", codemodel="small")


@dataclass(frozen=True)
class _Attempt:
    writer: AmdWriter
    llvm: str
    code_object: bytes

    def figure(self, name: str) -> int:
        """From the code object's metadata, which is MessagePack: a short string, then an integer of up to 32 bits."""
        value = self.code_object.rpartition(bytes([0xA0 + len(name) + 1]) + f".{name}".encode())[2]
        return value[0] if value[0] < 0x80 else int.from_bytes(value[1 : 1 + (1 << value[0] - 0xCC)], "big")


def _optimised(llvm: str, target: AmdTarget) -> Any:
    return with_zeros_kept(optimised_module(llvm, machine_for(target)))


def assembly_of(llvm: str, target: AmdTarget) -> str:
    """LLVM has no assembler for AMD here, so the text costs as much as the binary, and is made only when asked for."""
    return machine_for(target).emit_assembly(_optimised(llvm, target))


def _attempt(code: LaneProgram, target: AmdTarget, options: Options, schedule: Schedule) -> _Attempt:
    writer = AmdWriter(code, target, options, schedule)
    return _Attempt(writer, llvm := writer.text(), machine_for(target).emit_object(_optimised(llvm, target)))


def _generate(code: LaneProgram, target: AmdTarget, options: Options) -> _Attempt:
    """LLVM schedules freely, unless that spills and a dot's steps in order spill less."""
    waves = min(options.waves_per_eu, 16 if target.is_rdna else 8)
    free = _attempt(code, target, options, Schedule(waves))
    if not free.figure("vgpr_spill_count") or not any(op.name == "amd.mma" for op in code.function.body.walk()):
        return free
    in_order = _attempt(code, target, options, Schedule(waves, in_order=True))
    return min(free, in_order, key=lambda attempt: attempt.figure("vgpr_spill_count"))


def compile_kernel(function: Function, target: AmdTarget, options: Options) -> Artifact:
    planned, code = lower(function, target, options)
    made = _generate(code, target, options)
    asm = gpu.stages(function, planned, code) | {"llir": made.llvm}
    metadata = gpu.metadata(planned, code, made.writer.symbol) | {
        "n_regs": made.figure("vgpr_count"),
        "n_spills": made.figure("vgpr_spill_count"),
        "sites": made.writer.sites,
    }
    return Artifact(link(made.code_object), asm, metadata, planned.remarks)
