"""What a kernel's own inline assembly could notice of how it is launched.

inline_asm text="mov.u32 $0, %ctaid.x;"         →      no persistent-programs, no longest-first
inline_asm text="ld.global.nc.u32 $0, [$1];"    →      no dependent-launch
"""

from __future__ import annotations

import re
from dataclasses import replace

from ....compiler.ir import Function

_PLACE_IN_GRID = re.compile(r"%n?(ctaid|clusterid)\b")
# ptxas takes these to read memory that nothing writes while the kernel runs, and may move them above any wait.
_READ_ONLY_LOAD = re.compile(r"\.nc\b|\bldu\.|\btex\.")
_LOAD = re.compile(r"\bld\.")  # LLVM may move it likewise, if it is declared pure


def with_assembly_respected(function: Function) -> Function:
    """Switches off the optimisations of the launch that would change what the assembly reads."""
    disabled = set(function.disabled)
    for op in (op for op in function.body.walk() if op.name == "inline_asm"):
        text = op.attrs["text"]
        if _PLACE_IN_GRID.search(text):
            disabled |= {"persistent-programs", "longest-first"}
        if _READ_ONLY_LOAD.search(text) or _LOAD.search(text) and not op.attrs["volatile"]:
            disabled.add("dependent-launch")
    return replace(function, disabled=frozenset(disabled))
