"""Keeps LLVM from draining a ring of direct loads.

LLVM knows that a direct load writes LDS, but not which slot. Left alone, it waits for all of them before every other
access to LDS, and at every fence. So they get an alias scope that all other accesses to LDS are declared not to touch,
barriers get no fence wider than a wave, and the waits that the ring does need are written by hand.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .writer import AmdWriter

DIRECT_LOADS = ("amd.buffer_load_lds", "amd.global_load_lds")
METADATA = [
    '!10 = distinct !{!10, !"LDS"}',
    '!11 = distinct !{!11, !10, !"direct loads"}',
    '!12 = distinct !{!12, !10, !"other accesses"}',
    "!13 = !{!11}",
    "!14 = !{!12}",
]
DIRECT_LOAD, BESIDE_DIRECT_LOADS = ", !alias.scope !13", ", !alias.scope !14, !noalias !13"
_ACCESS = re.compile(r"(%\w+ = )?(load|store|atomicrmw|call \S+ x \S+ @llvm.amdgcn.ds.read)\b.*ptr addrspace\(3\) ")
_ANY_EXPORTS = 7 << 4


def accesses_lds(instruction: str) -> bool:
    return bool(_ACCESS.match(instruction))


def wait(w: AmdWriter, global_accesses: int = 63, lds_accesses: int = 15) -> None:
    """Until no more than these are out. The defaults are the most that CDNA's counters, vmcnt and lgkmcnt, hold."""
    w.amdgcn("void", "s.waitcnt", global_accesses & 15 | _ANY_EXPORTS | lds_accesses << 8 | global_accesses >> 4 << 14)
