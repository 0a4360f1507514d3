"""Says of each load in a loop how it is fetched ahead, or why not."""

from __future__ import annotations

from ....compiler.ir import Op, Remark
from ....compiler.ir.remarks import because, pipelined
from .indexing import row_axis
from .plan import Plan


def _how(load: Op, plan: Plan) -> str | None:
    if any(load in loads for loads in plan.loads_before.values()):
        return "its next tile is prefetched while the dot runs"
    if any(load in rows for rows in plan.streams.rows.values()):
        return "the next row is prefetched while this one is worked on"
    if load in plan.streams.hops:
        return "prefetched some iterations ahead, by the distance that it last moved"
    return "each row of its next tile is prefetched as this one's is read" if load in plan.streams.strips else None


def _why_not(load: Op, plan: Plan) -> str:
    shape = load.result.shape
    if not plan.function.allows("prefetching"):
        return "prefetching is disabled"
    if load.attrs.get("volatile"):
        return "it is volatile"
    if load.result.type.numel == 1:
        return "the processor starts a scalar's load early by itself"
    step = plan.steps.along(load.pointer, row_axis(shape))
    if not step or step.amount != 1:
        return "its elements are not known to be neighbours, so each would need a prefetch of its own"
    return "it reads consecutive addresses, which are left to the processor's own prefetcher"


def prefetch_remarks(plan: Plan) -> list[Remark]:
    loops = [op for op in plan.function.body.walk() if op.is_loop]
    remarks = []
    for load in dict.fromkeys(op for loop in loops for op in loop.walk() if op.name == "load"):
        how = _how(load, plan) if plan.function.allows("prefetching") else None
        text = pipelined(how) if how else because("not prefetched", _why_not(load, plan))
        remarks.append(Remark.saying("pipeline", text, load.location))
    return list(dict.fromkeys(remarks))
