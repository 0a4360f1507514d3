"""The lowest version of PTX that a kernel needs. A driver refuses PTX that declares a later one than it knows.

Versions are ten times their number, and come from each instruction's "PTX ISA Notes" in the manual. Only our inline
PTX is looked at: LLVM is told the version, and keeps to it.
"""

from __future__ import annotations

import re

from .targets import NvidiaTarget

_FIRST_WITH_TARGET = {"sm_75": 63, "sm_80": 70, "sm_86": 71, "sm_89": 78, "sm_90a": 80}
# What came later than one of those targets that has it.
_FIRST_WITH_INSTRUCTION = {
    r"\b(mma\.sync|ldmatrix)\.": 65,
    r"\btanh\.approx": 70,
    r"\.L1::evict_": 74,
    r"\bcp\.async\.": 75,  # with a predicate in place of the source's size
    r"\bcvt\.\S*e[45]m[23]x2": 81,
    r"\b(atom|red)\.\S*\.v\d\.": 81,
    r"\bmma\.sync\S*\.e[45]m[23]": 84,
    r"\bwgmma\S*\.(s8\.u8|u8\.s8)": 84,
}
_INLINE_PTX = re.compile(r' asm (?:sideeffect )?"([^"]*)"')


def lowest_version(llvm: str, target: NvidiaTarget, has_users_assembly: bool) -> int:
    """Users' assembly may hold anything, and later targets' own names need as much as their instructions do."""
    if has_users_assembly or target.name not in _FIRST_WITH_TARGET:
        return target.ptx_version
    inline = "\n".join(set(_INLINE_PTX.findall(llvm)))
    needed = [version for pattern, version in _FIRST_WITH_INSTRUCTION.items() if re.search(pattern, inline)]
    return max([_FIRST_WITH_TARGET[target.name], *needed])


def newest_version_in(major: int, minor: int) -> int:
    """That a release of CUDA knows."""
    if major == 12:  # CUDA 12.6 brought no new version
        return 80 + minor - (minor >= 6)
    return {10: 63, 11: 70}.get(major, 90 + 10 * (major - 13)) + minor
