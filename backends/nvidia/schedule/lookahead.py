"""Loop rotation for the MMA warp: it starts the next iteration's first dots before it waits for the consumers.

    for j:                               scores(0)
        scores(j)                        for j:
        wait for the softmax      →          scores(j + 1), if there is one
        output(j)                            wait for the softmax
                                             output(j)

The consumers then find the next scores ready, and both dots run under their softmax. The MMA warp no longer meets the
rings in the kernel's order, so what goes early must wait for nothing that iteration j gives back: each ring that it, or
the producer on its behalf, takes from has a second slot, and is used once in an iteration.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir import Block, Function, Op, Rewriter, Value, compiler_pass
from ....compiler.ir.planned import Ring
from ..targets import CONSUMERS, MMA_WARP, PRODUCERS

_TAKES, _GIVES = ("ring.wait", "ring.acquire"), ("ring.release", "ring.commit")


def _rings(ops: Sequence[Op], *names: str) -> list[Ring]:
    return [op.attrs["ring"] for op in ops if op.name in names]


def _has_a_slot_to_spare(taken: Sequence[Ring]) -> bool:
    return len(set(taken)) == len(taken) and all(ring.stages > 1 for ring in taken)


def _closing(body: Block) -> int:
    """How many operations at an iteration's start only give the consumers what the one before has accumulated."""
    return next((place for place, op in enumerate(body.ops) if op.name != "ring.commit"), 0)


def _first_dots(body: Block) -> list[Op]:
    """What comes before the first wait for the consumers, as far as it gives back all the slots that it takes."""
    ops, held, whole = body.ops[_closing(body) :], set[Ring](), 0
    for place, op in enumerate(ops):
        if op.name in _TAKES:
            if op.attrs["ring"].filled_by == CONSUMERS or op.attrs["ring"].is_lent:
                return ops[:whole]
            held.add(op.attrs["ring"])
        elif op.name in (*_GIVES, "ring.held") and op.attrs["ring"] not in held:
            break
        elif op.name in _GIVES:
            held.remove(op.attrs["ring"])
            whole = whole if held else place + 1
    return []


def _stands_alone(head: Sequence[Op], body: Block) -> bool:
    """Whether it shares no value and no ring with the rest of an iteration."""
    rest, own = [op for op in body.ops if op not in head], {value for op in head for value in op.results}
    used_later = {*body.yields, *(value for op in rest for value in op.operands)}
    takes_arguments = any(value in body.args for op in head for value in op.operands)
    shared_rings = set(_rings(head, *_TAKES)).intersection(_rings(rest, *_TAKES, *_GIVES))
    return not (own & used_later or takes_arguments or shared_rings)


def _can_fetch_ahead(producer: Block, rings: set[Ring]) -> bool:
    for loop in (op for op in producer.walk() if op.name == "for" and rings & set(_rings(op.body.ops, *_TAKES))):
        taken = _rings(loop.body.ops, *_TAKES)
        if taken != _rings(list(loop.body.walk()), *_TAKES) or not _has_a_slot_to_spare(taken):
            return False
    return True


class _Rotator(Rewriter):
    def __init__(self, function: Function, heads: dict[Op, list[Op]]) -> None:
        super().__init__(function)
        self.heads = heads

    def visit(self, op: Op) -> Sequence[Value]:
        if not (head := self.heads.get(op)):
            return self.copy(op)
        self.function.remark("pipeline", "the next iteration's first dots start early", op.location)
        count, *initial = self.mapped(op.operands)
        closing = _closing(op.body)

        def start(exists: Value) -> None:
            self.branch(exists, lambda: self.copy_ops(head))

        def iteration(index: Value, *carried: Value) -> list[Value]:
            self.mapping.update(zip(op.body.args, (index, *carried)))
            self.copy_ops(op.body.ops[:closing])
            start(self.lt(self.add(index, 1), count))
            self.copy_ops(op.body.ops[closing + len(head) :])
            return self.mapped(op.body.yields)

        start(self.lt(0, count))
        return self.loop(count, initial, iteration, **op.attrs)


@compiler_pass
def start_dots_early(function: Function) -> Function:
    """Takes a kernel that has just been specialised and simplified."""
    partitions = function.body.ops[-1].regions
    if len(partitions) <= MMA_WARP or not function.allows("loop-rotation"):
        return function
    heads = {}
    for loop in (op for op in partitions[MMA_WARP].walk() if op.name == "for"):
        head = [] if any(op.regions for op in loop.body.ops) else _first_dots(loop.body)
        taken = _rings(head, *_TAKES)
        if head and _has_a_slot_to_spare(taken) and _stands_alone(head, loop.body):
            heads[loop] = head if _can_fetch_ahead(partitions[PRODUCERS], set(taken)) else []
    return _Rotator(function, heads).run() if any(heads.values()) else function
