"""The way from block IR to a code object."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...compiler import gpu
from ...compiler.ir import Function, Options, OutOfResources
from ...compiler.lane_program import LaneProgram
from ...compiler.llvm.toolchain import optimised_module, target_machine
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.peeling import peel_scheduled
from ...compiler.passes.simplify import simplify
from ...compiler.passes.wrapped_indices import version_wrapped_indices
from ...compiler.schedule.pipelining import software_pipeline
from ...compiler.schedule.slot_order import take_out_late_operands
from ..interface import Artifact
from . import ops  # noqa: F401 (importing it defines them)
from .codegen.float_writer import converts_natively
from .codegen.linker import link
from .codegen.lowering import AmdLowering
from .codegen.ping_pong import ping_pong
from .codegen.signed_zeros import with_zeros_kept
from .codegen.writer import AmdWriter, Schedule
from .copies.direct import has_wide_loads, pin_direct_loads
from .copies.staging import keep_invariants_in_registers, lay_out_rings, plan_fetches, swizzle_operands
from .matrix.arrangement import arrange_dots
from .matrix.atoms import AmdHardware
from .targets import RDNA3, AmdTarget

DEFAULT_STAGES = 2
_MOST_SLOTS = 32  # a wait can tell 63 loads apart, and a slot takes at least two
_SAVING_LDS = {"matrix-instructions", "register-operands"}  # without these, every operand of a dot lies in LDS
_LONGEST_ACCESS = 256  # instructions; twice as many cannot have registers, and LLVM takes minutes to spill them


def _refuse_long_accesses(function: Function) -> None:
    accesses = (op for op in function.body.walk() if op.name in ("load", "store") and op.operands[0].shape)
    longest = max((op.operands[0].layout.count // op.attrs.get("width", 1) for op in accesses), default=0)
    if longest > _LONGEST_ACCESS:
        raise OutOfResources(longest, _LONGEST_ACCESS, "instructions per thread for one load or store")


def lower(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    """The block IR with its layouts, and the lane IR."""
    return gpu.within_shared_memory(function, lambda each: _fastest_that_fits(each, target, options))


def _ring_depths(function: Function, target: AmdTarget, options: Options) -> range:
    """Those to try, the deepest first."""
    asked = [options.num_stages or DEFAULT_STAGES, *(op.attrs.get("num_stages", 0) for op in function.body.walk())]
    most = 1 if target.is_rdna or not function.allows("asynchronous-copies") else min(max(asked), _MOST_SLOTS)
    if has_wide_loads(target):
        return range(most, 1, -1)
    return range(most, DEFAULT_STAGES, -1) if any(op.name == "dot" for op in function.body.walk()) else range(0)


def _suits_narrow_loads(scheduled: Function) -> bool:
    """Narrow direct loads take more instructions than loads into registers, so they must run further ahead than
    those. They cannot if one of those is among them, since loads return in order."""
    loops = [op for op in scheduled.body.walk() if op.name in ("for", "while")]
    bodies = [loop.body for loop in loops if any(op.name == "ring.wait" for op in loop.body.ops)]
    depths = [op.attrs["ring"].stages for op in scheduled.body.walk() if op.name == "ring.new"]
    is_all_direct = not any(op.name == "load" for body in bodies for op in body.walk())
    return min(depths, default=0) > DEFAULT_STAGES and is_all_direct


def _fastest_that_fits(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    hardware = AmdHardware(target, options)
    for most_slots in _ring_depths(function, target, options):
        with suppress(OutOfResources):
            scheduled = _scheduled(function, hardware, options, most_slots)
            if not (has_wide_loads(target) or _suits_narrow_loads(scheduled)):
                break
            return _finished(scheduled, hardware, options)
    with suppress(OutOfResources):
        return _without_rings(function, target, options)
    # Every tile that was fetched ahead lies in LDS at once, so this gives up fetching ahead.
    frugal = replace(function.forked(), disabled=(function.disabled - _SAVING_LDS) | {"software-pipelining"})
    if needed := function.disabled & _SAVING_LDS:
        frugal.remark("dot", f"kept on though disabled, to fit in LDS: {', '.join(sorted(needed))}", function.location)
    return _without_rings(frugal, target, options)


def _scheduled(function: Function, hardware: AmdHardware, options: Options, most_slots: int) -> Function:
    function = simplify(version_wrapped_indices(gpu.prepare(function, hardware.team, hardware)))
    function = plan_fetches(gpu.choose_atoms(function, hardware), hardware)  # while loads lead straight to their dots
    function = software_pipeline(function, hardware, options.num_stages or DEFAULT_STAGES, most_slots)
    return peel_scheduled(simplify(function))


def _without_rings(function: Function, target: AmdTarget, options: Options) -> tuple[Function, LaneProgram]:
    """A dot's operands wait in registers, which are their second stage."""
    hardware = AmdHardware(target, options, with_rings=False)
    return _finished(_scheduled(function, hardware, options, DEFAULT_STAGES), hardware, options)


def _finished(function: Function, hardware: AmdHardware, options: Options) -> tuple[Function, LaneProgram]:
    target = hardware.target
    take_out_late_operands(function)
    function = pin_direct_loads(arrange_dots(function), hardware.team, target)  # arranging looks for rings
    function = keep_invariants_in_registers(assign_layouts(function, hardware))
    _refuse_long_accesses(function)
    function = lay_out_rings(swizzle_operands(function, hardware), hardware)  # last, when every reader of LDS is known
    lanes = AmdLowering(function, hardware, options.compact_arguments).run()
    # Tiles often fill a half or a quarter of LDS exactly, and then a few more bytes cost a resident program.
    code = gpu.finish(lanes, hardware.team, target, partial(converts_natively, target), spare_bytes=0)
    ping_pong(code.function, code.team)
    return function, code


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
