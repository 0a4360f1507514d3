"""Refuses a kernel that may write through a `tl.const` pointer.

A pointer's type says whether it is const, but where a const pointer meets another, in `where`, an `if` or a loop, the
result has the type of only one of them. So this follows the values, once the whole kernel is traced.
"""

from __future__ import annotations

from collections import defaultdict

from ..ir import CompilationError, Function, Value
from ..ir.effects import ACCESSES, CONTROL_FLOW, carried_groups, writes_memory


def _read_only_pointers(function: Function) -> set[Value]:
    work = [arg for arg in function.body.args if arg.dtype.is_const()]
    derived: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        if op.name in ("bitcast", "load"):  # the kernel itself has chosen the type of the result
            if op.result.dtype.is_const():
                work.append(op.result)
            if op.name == "load" or op.operands[0].dtype.is_const():
                continue
        for sources, targets in carried_groups(op) if op.name in CONTROL_FLOW else [(op.operands, op.results)]:
            if pointers := [target for target in targets if target.dtype.is_ptr()]:
                for source in sources:
                    derived[source] += pointers
    found: set[Value] = set()
    while work:
        if (pointer := work.pop()) not in found:
            found.add(pointer)
            work += derived[pointer]
    return found


def check_read_only(function: Function) -> None:
    read_only = _read_only_pointers(function)
    for op in function.body.walk() if read_only else ():
        if op.name in ACCESSES and writes_memory(op) and op.operands[0] in read_only:
            raise CompilationError(
                "cannot store to a constant pointer: write through another argument, or drop this one's `tl.const`",
                op.location,
            )
