"""Keeps LLVM from turning `0 - x` into a negated operand, which is -0 for an x of 0: `1 / -x` would change its sign.

LLVM 22 does that as it selects AMD's instructions. Its optimiser makes such subtractions out of other forms too, so
this works on the optimised module, and hides each one's zero:

    %y = fsub float 0.0, %x    →    %zero = asm ""(0.0);  %y = fsub float %zero, %x
"""

from __future__ import annotations

import re
from itertools import count
from typing import Any

from ....compiler.llvm.toolchain import binding

# In fp64 it becomes an addition first.
_FROM_ZERO = re.compile(r"^(  %\S+ = fsub (float|half)) (0\.0+e\+00|0xH0000),", re.MULTILINE)


def with_zeros_kept(module: Any) -> Any:
    numbers = count()

    def hidden(found: re.Match[str]) -> str:
        (head, type, zero), name = found.groups(), f"%zero.{next(numbers)}"
        return f'  {name} = call {type} asm "", "=s,0"({type} {zero}) memory(none) nounwind willreturn\n{head} {name},'

    text, changes = _FROM_ZERO.subn(hidden, str(module))
    return binding().parse_assembly(text, binding().create_context()) if changes else module
