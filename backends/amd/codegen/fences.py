"""Finds the barriers that need order only LDS. The others also wait for global memory, which would stall a prefetch."""

from __future__ import annotations

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Function, Op


def lds_only_barriers(function: Function) -> set[Op]:
    if not function.allows("fence-narrowing"):
        return set()
    ops = [op for outer in function.body.ops for op in outer.walk()]
    # Where each operation may run: at its place, or if it is in a loop anywhere in the outermost one.
    first, last = ({op: n for n, op in enumerate(ops)} for _ in range(2))
    looped: set[Op] = set()
    for loop in ops:
        if loop.name in ("for", "while") and loop not in looped:
            inside = list(loop.walk())
            looped.update(inside)
            first |= dict.fromkeys(inside, first[loop])
            last |= dict.fromkeys(inside, first[loop] + len(inside) - 1)
    earliest, latest = dict[Footprint, int](), dict[Footprint, int]()
    for op in ops:
        if footprint := op.attrs.get("footprint"):
            footprint = footprint.after_iteration(1) if op in looped else footprint
            earliest.setdefault(footprint, first[op])
            latest[footprint] = last[op]
    spans = [(earliest[a], latest[b]) for a in earliest for b in latest if a.conflicts_with(b)]
    return {
        op
        for n, op in enumerate(ops)
        if op.name == "barrier" and not op.attrs.get("explicit") and not any(start < n <= end for start, end in spans)
    }
