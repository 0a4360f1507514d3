"""Says what became of a load that was in a loop, and is in none by the time that the loops are scheduled."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import Block, Function, Location
from ...schedule.addressing import LOADS

_MERGED = "merged with another load, which reads the same or neighbouring addresses"
_UNUSED = "left out, since it never runs or nothing uses it"
_OUTSIDE = "outside any loop, since it runs only once or its iterations were unrolled"


def _loads(block: Block, in_loop: bool = False) -> Iterator[tuple[Location | None, bool]]:
    """Each one's place in the source, and whether it is in a loop."""
    for op in block.ops:
        if op.name in LOADS:
            yield op.location, in_loop
        for region in op.regions:
            yield from _loads(region, in_loop or op.is_loop)


def explain_lost_loads(before: Function, after: Function, by_merging: bool = False) -> None:
    """Adds to `after` a remark for each load that has left its loop since `before`, unless it has one. A load of which
    any copy is still in a loop is the scheduler's to explain."""
    if after is before or not (looped := [place for place, in_loop in _loads(before.body) if in_loop]):
        return
    left = set(_loads(after.body))
    if_gone = _MERGED if by_merging else _UNUSED
    explained = {remark.location for remark in after.remarks if remark.topic == "pipeline"}
    for place in looped:
        if (place, True) not in left and place not in explained:
            after.remark("pipeline", _OUTSIDE if (place, False) in left else if_gone, place)
