"""Finds which optimisations to switch off, so that a check that fails passes."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from functools import cache


def fewest_to_disable(names: Sequence[str], passes_without: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """None if it fails even without all of `names`. It is known to fail with them all on.

    The table of optimisations goes from the general to the particular, so this bisects for the shortest end of it that
    must go. A fault in multicast then costs multicast, though it would also go away without TMA or any pipelining."""
    needed: list[str] = []
    passes = cache(lambda disabled: bool(disabled) and passes_without(disabled))
    if not passes(tuple(names)):
        return None
    while not passes(tuple(needed)):
        last = bisect.bisect_left(range(len(names)), True, key=lambda start: not passes((*needed, *names[start:]))) - 1
        needed.append(names[last])
        names = names[last + 1 :]
    return needed
