"""Turns LLVM text into SPIR-V, and names the built-in functions that SPIR-V and the driver supply."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ....compiler.ir import InvalidIR
from ....compiler.llvm.toolchain import binding
from .spirv_writer import write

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


def translate(text: str) -> tuple[bytes, str]:
    """The binary and its listing.

    LLVM's optimiser is left out. It invents types that SPIR-V lacks (i3, vectors of bools or of 32 elements), and the
    driver optimises the module anyway.
    """
    try:
        module = binding().parse_assembly(text, binding().create_context())
        module.verify()
    except RuntimeError as error:
        raise InvalidIR(str(error)) from None
    try:
        binary, listing = write(binding(), module, text)
    except EOFError:
        raise InvalidIR("LLVM's SPIR-V writer failed on this kernel; its own message is above") from None
    return binary, listing.decode()
