"""Hands LLVM text to llvmlite to be parsed and optimised."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

from ..ir import InvalidIR


@cache
def binding() -> Any:
    """llvmlite, loaded on first use so that a launch from a warm cache never pays for it."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # In a function of fewer blocks than this, CodeGenPrepare starts again after each change, which takes cubic time.
    llvm.set_option("tilewright", "--cgpp-huge-func=400")
    # That upgrade is for older versions' text, and verifies the module, which `optimised_module` does anyway.
    llvm.set_option("tilewright", "--disable-auto-upgrade-debug-info")
    return llvm


@cache
def target_machine(triple: str, cpu: str, features: str = "", **settings: Any) -> Any:
    settings = {"codemodel": "large", **settings}  # llvmlite's default; but unnamed, on Windows it alters the triple
    return binding().Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3, **settings)


def optimised_module(text: str, machine: Any, externals: Collection[str] = (), level: int = 3) -> Any:
    """`externals` are the functions that the loader will supply. Any other undefined one is refused here, because a
    misspelt intrinsic silently becomes a call."""
    llvm = binding()
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise InvalidIR(str(error)) from None
    for function in module.functions:
        # LLVM gives attributes to every intrinsic that it knows.
        known = function.name.startswith("llvm.") and any(True for _ in function.attributes)
        if function.is_declaration and not known and function.name not in externals:
            raise InvalidIR(f"the module calls {function.name}, which nothing defines")
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module
