"""The table that a run prints."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping

from .results import Row

HEADING = f"{'':58}{'Triton':>9}{'ours':>9} us  ratio  first call, s"


def line(name: str, row: Row) -> str:
    sides = {"Triton": row.triton, "Tilewright": row.tilewright}
    errors = [
        f"{who}: {side.error.strip().splitlines()[-1][:150]}" for who, side in sides.items() if side and side.error
    ]
    if errors:
        return f"{name:58} {'; '.join(errors)}"
    if not (row.triton and row.is_timed):
        return f"{name:58} {len(row.tilewright.launches)} launches recorded"
    theirs, ours = row.triton, row.tilewright
    verdict = f"{row.ratio:5.2f}" if row.ratio else f"DIFFERS by {row.difference:.2g}"
    times = f"{sum(theirs.micros.values()):9.1f}{sum(ours.micros.values()):9.1f}{' *'[theirs.is_earlier]}"
    return f"{name[:58]:58}{times}    {verdict} {theirs.first_call_s:5.1f} {ours.first_call_s:5.1f}"


def _slow_kernels(rows: Mapping[str, Row], count: int) -> Iterator[str]:
    """Those that lose the largest share of their case's time."""
    found = []
    for name, row in rows.items():
        if row.triton and row.ratio:
            for kernel, ours in row.tilewright.micros.items():
                if (theirs := row.triton.micros.get(kernel, ours)) < ours:
                    found.append(((ours - theirs) / sum(row.tilewright.micros.values()), name, kernel, theirs, ours))
    for _, name, kernel, theirs, ours in sorted(found, reverse=True)[:count]:
        yield f"{name[:36]:37}{kernel[:44]:45}{theirs:9.1f}{ours:9.1f} us {theirs / ours:5.2f}"


def summary(rows: Mapping[str, Row], slowest: int) -> Iterator[str]:
    if slow := list(_slow_kernels(rows, slowest)):
        yield from ("", "The kernels that cost their cases most, under Triton and under Tilewright:", *slow, "")
    groups = defaultdict(list)
    for name, row in rows.items():
        library = name.split()[0].rstrip("0123456789")
        for group in [library] if library == "inductor" else [library, "libraries"]:
            groups[group].append(row)
    for group in sorted(groups, key=lambda group: (group == "libraries", group)):
        if timed := [row for row in groups[group] if row.ratio]:
            ratios = [row.ratio for row in timed]
            ours, theirs = (sum(getattr(row, who).first_call_s for row in timed) for who in ("tilewright", "triton"))
            yield (
                f"{group:10} {len(timed)} of {len(groups[group])} timed: geometric mean "
                f"{statistics.geometric_mean(ratios):.3f} of Triton, lowest {min(ratios):.2f}; "
                f"first calls take {ours / (theirs or ours):.2f} of Triton's"
            )
    if any(row.triton and row.triton.is_earlier for row in rows.values()):
        yield "* Triton's times are from an earlier run, perhaps on another card. These ratios are not for publishing."
