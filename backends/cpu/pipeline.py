"""From block IR to a relocatable object."""

from __future__ import annotations

from typing import Any

from ...compiler.ir import Function, Options, to_text, verify_structure
from ...compiler.ir.types import DType, float16
from ...compiler.llvm.toolchain import binding, optimised_module, target_machine
from ...compiler.llvm.writer import quoted, symbol
from ...compiler.passes.carried_offsets import carry_offsets
from ...compiler.passes.contraction import mark_unfusable
from ...compiler.passes.dot_operands import decompose_scaled_dots
from ...compiler.passes.loads.remarks import explain_lost_loads
from ...compiler.passes.narrow_floats import widen_narrow_floats
from ...compiler.passes.simplify import simplify, simplify_if_changed
from ..interface import Artifact
from .analysis.remarks import prefetch_remarks
from .analysis.workload import work_of
from .codegen.program import ProgramWriter
from .codegen.writer import VectorWriter
from .host import Processor
from .runtime.entry import write_entry
from .runtime.loader import EXTERNALS
from .runtime.system import system_functions
from .runtime.worker import write_worker
from .transforms.accumulators import shrink_accumulators
from .transforms.merging import merge_programs
from .transforms.orientation import drop_hints, orient


def prepare(function: Function, processor: Processor) -> Function:
    def is_native(source: DType, to: DType, toward_zero: bool) -> bool:
        return float16 in (source, to) and processor.converts_fp16 and not toward_zero

    source = function.forked()
    function = simplify(drop_hints(decompose_scaled_dots(source)))
    function = simplify_if_changed(function, carry_offsets(function))  # so that no pointer tile is ever stored
    function = shrink_accumulators(function)  # a tile in memory is dearer than a reduction
    function = orient(function)  # vectors run along rows
    function = simplify(widen_narrow_floats(function, is_native))  # LLVM would call routines that may be missing
    mark_unfusable(function)
    explain_lost_loads(source, function)
    verify_structure(function)
    return function


def assemble(assembly: str, machine: Any) -> bytes:
    """This takes a fraction of the time of generating the code a second time, as an object."""
    return machine.emit_object(
        binding().parse_assembly(f'target triple = "{machine.triple}"\nmodule asm {quoted(assembly)}')
    )


def compile_kernel(function: Function, options: Options, processor: Processor) -> Artifact:
    (prepared, merge), w = merge_programs(prepare(function, processor)), VectorWriter(options, processor)
    program, work = ProgramWriter(w, prepared, merge), work_of(prepared, merge)
    program.write(symbol(function.name))
    write_worker(program, symbol(function.name), work)
    write_entry(w, prepared, work)
    machine = target_machine(processor.triple, processor.name, processor.features, reloc="pic", codemodel="small")
    module = optimised_module(llvm := w.text(), machine, (*EXTERNALS, *system_functions(processor)), level=2)
    assembly = machine.emit_assembly(module)
    stages = {"block": to_text(function), "prepared": to_text(prepared), "llvm": llvm, "assembly": assembly}
    metadata = {"scratch": program.scratch.size, "sites": program.sites}
    return Artifact(assemble(assembly, machine), stages, metadata, [*prepared.remarks, *prefetch_remarks(program.plan)])
