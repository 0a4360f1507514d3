"""Turns LLVM text into SPIR-V, and names the built-in functions that SPIR-V and the driver supply."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...compiler.ir import InvalidIR
from ...compiler.llvm.toolchain import binding

_TRIPLE = "spirv64-unknown-unknown"
_EXTENSIONS = "+SPV_EXT_shader_atomic_float_add"  # LLVM ends the process on one that is used and not listed
_CODES = {"i8": "c", "i16": "s", "i32": "i", "i64": "l", "half": "Dh", "float": "f", "double": "d"}


def code_of(type: str, unsigned: bool = False) -> str:
    """A scalar or vector type as the Itanium C++ ABI spells it."""
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type):
        return f"Dv{vector[1]}_{code_of(vector[2], unsigned)}"
    return _CODES[type].translate(str.maketrans("csil", "htjm")) if unsigned else _CODES[type]


def overloaded(name: str, codes: Sequence[str]) -> str:
    """The symbol of an OpenCL C built-in, in which a vector type that comes again is a reference to its first use."""
    vectors: list[str] = []
    spelt = []
    for code in codes:
        spelt.append(("S_", "S0_", "S1_")[vectors.index(code)] if code in vectors else code)
        vectors += [code] if code.startswith("Dv") and code not in vectors else []
    return f"_Z{len(name)}{name}{''.join(spelt) or 'v'}"


@cache
def _llvm() -> Any:
    binding().set_option("tilewright", f"--spirv-ext={_EXTENSIONS}")
    return binding()


def _ready(text: str) -> tuple[Any, Any]:
    """A machine and a module, both good for one use: the writer leaves pointers to the module in the machine."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0)
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise InvalidIR(str(error)) from None
    return machine, module


def assemble(text: str) -> bytes:
    """LLVM's optimiser is left out. It invents types that SPIR-V lacks (i3, vectors of bools or of 32 elements), on
    which LLVM's writer ends the process; and the driver optimises the module anyway."""
    machine, module = _ready(text)
    return machine.emit_object(module)


def listing(text: str) -> str:
    machine, module = _ready(text)
    return machine.emit_assembly(module)
