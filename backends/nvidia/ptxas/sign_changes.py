"""Keeps `abs.s16` and `neg.s16` from ptxas.

ptxas 13.0 does them in 32 bits, and then reads the result as if it had been narrowed again, which makes 32768 of
-32768. So the narrowing is spelt out.
"""

from __future__ import annotations

import re

_SIGN_CHANGE = re.compile(r"(?m)^\t(abs|neg)\.s16\s+(%rs\d+), (%rs\d+);")
_IN_32_BITS = r"\t{ .reg .b32 wide; cvt.s32.s16 wide, \3; \1.s32 wide, wide; cvt.u16.u32 \2, wide; }"


def widen_sign_changes(ptx: str) -> str:
    return _SIGN_CHANGE.sub(_IN_32_BITS, ptx)
