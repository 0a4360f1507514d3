"""Puts a barrier between any two accesses of lane IR that different threads could otherwise make out of order.

    for …:                                  for …:
        shared.store writes=#buffer    →        barrier; shared.store writes=#buffer
        shared.load reads=#buffer               barrier; shared.load reads=#buffer

It assumes that each access names what it touches, and that all subgroups take the same arm of a branch that has
accesses, unless it is marked `divergent`.
"""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.ownership import Footprint
from ..ir import Block, Function, Op, compiler_pass
from ..ir.lanes import Buffer


class _Touch(NamedTuple):
    buffer: Buffer
    writes: bool
    seen_by_subgroup: bool = False


Pending = frozenset[_Touch | Footprint]  # the accesses since the last barrier
_BARRIERS = ("barrier", "subgroup_barrier")  # the stronger first


def _accesses(op: Op) -> list[_Touch | Footprint]:
    found: list[_Touch | Footprint] = [op.attrs["footprint"]] if "footprint" in op.attrs else []
    for key in ("reads", "writes"):
        if key in op.attrs:
            found += [_Touch(buffer, key == "writes") for buffer in op.attrs[key]]
    return found


def _barrier_between(earlier: _Touch | Footprint, later: _Touch | Footprint) -> str | None:
    if isinstance(earlier, Footprint):
        return "barrier" if isinstance(later, Footprint) and earlier.conflicts_with(later) else None
    if isinstance(later, Footprint):
        return None
    first, second = earlier.buffer, later.buffer
    if first is not second:
        overlap = first.offset < second.offset + second.size and second.offset < first.offset + first.size
        return "barrier" if overlap and (earlier.writes or later.writes) else None
    if earlier.writes == later.writes or first.sharing == "none":
        return None
    if first.sharing == "subgroup":
        return None if earlier.seen_by_subgroup else "subgroup_barrier"
    return "barrier"


def _after(op: Op, pending: Pending, depth: int) -> Pending:
    if op.name == "barrier":
        return frozenset()
    if op.name == "subgroup_barrier":
        return frozenset(a._replace(seen_by_subgroup=True) if isinstance(a, _Touch) else a for a in pending)
    if op.name in ("if", "partitions"):
        return frozenset().union(*(_place(region, pending, depth) for region in op.regions))
    if not op.is_loop:
        return pending.union(_accesses(op))
    while True:
        state = leaving = pending
        for region in op.regions:
            state = _place(region, state, depth + 1)
            leaving |= state
        if op.attrs.get("over_programs"):  # its iterations are different programs, which owe each other no order
            leaving = pending | {access for access in leaving if isinstance(access, _Touch)}
        moved = pending | {a.after_iteration(depth + 1) if isinstance(a, Footprint) else a for a in leaving - pending}
        if moved == pending:
            return pending
        pending = moved


def _place(block: Block, pending: Pending, depth: int) -> Pending:
    ops = []
    for op in block.ops:
        if not (op.regions or op.name in _BARRIERS or _accesses(op)):
            ops.append(op)
            continue
        if op.name != "barrier":
            # Subgroups may take different arms of a `divergent` branch, so no barrier can go inside it.
            later = [a for inner in (op.walk() if op.attrs.get("divergent") else [op]) for a in _accesses(inner)]
            needed = {_barrier_between(earlier, access) for access in later for earlier in pending}
            if name := next((name for name in _BARRIERS if name in needed), None):
                ops.append(Op(name, (), {}, location=op.location))
                pending = _after(ops[-1], pending, depth)
        ops.append(op)
        pending = pending.union(later) if op.attrs.get("divergent") else _after(op, pending, depth)
    block.ops = ops
    return pending


@compiler_pass
def place_barriers(function: Function) -> Function:
    """Works in place, after allocation, since buffers that share memory conflict too."""
    _place(function.body, frozenset(), 0)
    return function
