"""Follows CDNA's wait counters through the assembly that LLVM wrote, which the simulator never sees.

Loads from global memory return in order, as do accesses to LDS, and `s_waitcnt` holds a wave until no more than the
given numbers are out. A barrier waits for neither.
"""

import re
from typing import NamedTuple

_MOST = 64  # more than a counter can hold
_LANE_EXCHANGES = ("ds_bpermute", "ds_permute", "ds_swizzle")  # they touch no memory


class Out(NamedTuple):
    """The most that can be under way, over all paths to an instruction."""

    direct_loads: int = 0
    lds_accesses: int = 0


def _after(instruction, out):
    name = instruction.split()[0]
    if name == "s_waitcnt":
        counts = (re.search(rf"{counter}\((\d+)\)", instruction) for counter in ("vmcnt", "lgkmcnt"))
        return Out(*(min(each, int(count[1])) if count else each for each, count in zip(out, counts)))
    loads = name.startswith("global_load_lds") or name.startswith("buffer_load") and "lds" in instruction.split()
    accesses = name.startswith("ds_") and not name.startswith(_LANE_EXCHANGES)
    return Out(min(out.direct_loads + loads, _MOST), min(out.lds_accesses + accesses, _MOST))


def out_at(assembly, name):
    """For each instruction of this name that can be reached, in the order of the text."""
    instructions, labels = [], {}
    for line in assembly[: assembly.index(".Lfunc_end0")].splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\t[a-z]", line):
            instructions.append(line.partition(";")[0].strip())
    before, work = {0: Out()}, [0]
    while work:
        here = work.pop()
        opcode, *operands = instructions[here].split()
        if opcode == "s_setpc_b64":  # a long branch, whose target the two additions before it name
            opcode, operands = "s_branch", re.findall(r"\.LBB\w+", instructions[here - 1])
        following = [labels[operands[0]]] if "branch" in opcode else []
        following += [] if opcode in ("s_branch", "s_endpgm") else [here + 1]
        out = _after(instructions[here], before[here])
        for there in following:
            merged = Out(*map(max, out, before.get(there, out)))
            if there < len(instructions) and merged != before.get(there):
                before[there] = merged
                work.append(there)
    return [before[n] for n in sorted(before) if instructions[n].split()[0] == name]


def check_waits(assembly, direct_loads=_MOST):
    """A barrier is passed with no access to LDS under way and at most `direct_loads`, and the kernel ends with none."""
    for out in out_at(assembly, "s_barrier"):
        assert out.lds_accesses == 0 and out.direct_loads <= direct_loads, f"{out} at a barrier"
    for out in out_at(assembly, "s_endpgm"):
        assert out.direct_loads == 0, f"{out} at the end"
