"""Finds the barriers that need order only LDS. The others also wait for global memory, which would stall a prefetch.

It assumes that every access to global memory has a footprint. A `debug_barrier` always orders everything.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from ....compiler.analysis.ownership import Footprint
from ....compiler.ir import Block, Function, Op


def _loops(block: Block) -> Iterator[tuple[Op, bool]]:
    """Each loop, and whether a barrier after it, such as the one that drains its ring, precedes all later accesses."""
    for n, op in enumerate(block.ops):
        if op.is_loop:
            clear = takewhile(lambda later: all("footprint" not in x.attrs for x in later.walk()), block.ops[n + 1 :])
            yield op, any(later.name == "barrier" for later in clear)
        for region in op.regions:
            yield from _loops(region)


def lds_only_barriers(function: Function) -> set[Op]:
    if not function.allows("fence-narrowing"):
        return set()
    ops = [op for outer in function.body.ops for op in outer.walk()]
    # Where each operation may run: at its place, or if it is in a loop anywhere in the outermost one.
    first, last = ({op: n for n, op in enumerate(ops)} for _ in range(2))
    looped: set[Op] = set()
    for loop in ops:
        if loop.is_loop and loop not in looped:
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
    narrow = {op for n, op in enumerate(ops) if not any(start < n <= end for start, end in spans)}
    # A loop may not run at all, so its barriers are never what orders an access before it with one after it.
    for loop, is_closed in _loops(function.body):
        own = {op.attrs["footprint"].after_iteration(1) for op in loop.walk() if "footprint" in op.attrs}
        others = [footprint for footprint, start in earliest.items() if not is_closed or start <= last[loop]]
        if not any(footprint.conflicts_with(other) for footprint in own for other in others):
            narrow.update(loop.walk())
    return {op for op in narrow if op.name == "barrier" and not op.attrs.get("explicit")}
