"""The passes from block IR to lane IR. variants.py chooses the way through them, and artifact.py makes the binary."""

from __future__ import annotations

from functools import partial

from ...compiler import gpu
from ...compiler.ir import Function, Options, OutOfResources
from ...compiler.lane_program import LaneProgram
from ...compiler.passes.assign_layouts import assign_layouts
from ...compiler.passes.peeling import peel_scheduled
from ...compiler.passes.simplify import simplify
from ...compiler.passes.wrapped_indices import version_wrapped_indices
from ...compiler.schedule.pipelining import software_pipeline
from ...compiler.schedule.slot_order import take_out_late_operands
from . import ops  # noqa: F401 (importing it defines them)
from .codegen.float_writer import converts_natively
from .codegen.lowering import AmdLowering
from .codegen.ping_pong import ping_pong
from .copies.direct import pin_direct_loads
from .copies.staging import keep_invariants_in_registers, lay_out_rings, plan_fetches, swizzle_operands
from .matrix.arrangement import arrange_dots
from .matrix.atoms import AmdHardware

DEFAULT_STAGES = 2
_LONGEST_ACCESS = 256  # instructions; twice as many cannot have registers, and LLVM takes minutes to spill them


def _refuse_long_accesses(function: Function) -> None:
    accesses = (op for op in function.body.walk() if op.name in ("load", "store") and op.operands[0].shape)
    longest = max((op.operands[0].layout.count // op.attrs.get("width", 1) for op in accesses), default=0)
    if longest > _LONGEST_ACCESS:
        raise OutOfResources(longest, _LONGEST_ACCESS, "instructions per thread for one load or store")


def scheduled(function: Function, hardware: AmdHardware, options: Options, most_slots: int) -> Function:
    function = simplify(version_wrapped_indices(gpu.prepare(function, hardware.team, hardware)))
    function = plan_fetches(gpu.choose_atoms(function, hardware), hardware)  # while loads lead straight to their dots
    function = software_pipeline(function, hardware, options.num_stages or DEFAULT_STAGES, most_slots)
    return peel_scheduled(simplify(function))


def finished(function: Function, hardware: AmdHardware, options: Options) -> tuple[Function, LaneProgram]:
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
