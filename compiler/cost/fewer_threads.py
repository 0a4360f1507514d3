"""Whether a program may have fewer threads than it asks for, and how many subgroups.py then gives it.

Only text that asks the hardware where it runs could tell the difference, so a kernel with any keeps its threads.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import Function
from ..layout.registers import Team
from .chip import Chip
from .subgroups import (
    fewest_subgroups,
    fewest_threads,
    is_light,
    is_short,
    is_tiny,
    subgroups_for_brief_loops,
    subgroups_for_vectors,
)

_KEEP_THEIR_THREADS = ("dot", "dot_scaled", "print", "inline_asm")
_LEFT_ALONE = (*_KEEP_THEIR_THREADS, "for", "while", "assert")


def _may_take_fewer_threads(function: Function, optimisation: str, unless: Sequence[str] = _LEFT_ALONE) -> bool:
    return function.allows(optimisation) and not any(op.name in unless for op in function.body.walk())


def may_pack(function: Function, subgroup_size: int, chip: Chip) -> bool:
    """A first test, on the front end's block IR."""
    return _may_take_fewer_threads(function, "program-packing") and is_light(function, subgroup_size, chip)


def lanes_for_each(function: Function, subgroup_size: int, chip: Chip) -> int | None:
    """For IR that was prepared for one subgroup. None if a lane's work would be too long even in a whole one."""
    if is_tiny(function, subgroup_size, chip):
        return fewest_threads(function, subgroup_size, chip) if function.allows("lane-packing") else subgroup_size
    return subgroup_size if is_short(function, subgroup_size, chip) else None


def subgroups_to_prepare_for(function: Function, team: Team, chip: Chip) -> int:
    """On the front end's block IR, since `prepare` goes by the number of threads. `fewer_subgroups` may go lower."""
    may_shrink = _may_take_fewer_threads(function, "fewer-warps", _KEEP_THEIR_THREADS)
    return subgroups_for_vectors(function, team, chip) if may_shrink else team.subgroups


def fewer_subgroups(function: Function, team: Team, chip: Chip) -> int:
    """For a program that is too large to pack."""
    if _may_take_fewer_threads(function, "fewer-warps"):
        return fewest_subgroups(function, team, chip)
    may_shrink = _may_take_fewer_threads(function, "fewer-warps", _KEEP_THEIR_THREADS)
    return subgroups_for_brief_loops(function, team, chip) if may_shrink else team.subgroups
