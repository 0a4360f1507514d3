"""What the schedules for dots ask of a block: where its straight stretches end, and what each operation needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from ..analysis.sources import inputs_first
from ..ir import Block, Op, Value
from ..ir.planned import Ring
from ..layout.hardware import Hardware

TAKES, GIVES = ("ring.wait", "ring.acquire"), ("ring.release", "ring.commit")
FEWEST_IF_HELD = 3  # slots of a ring of which two are in use at once; the producer needs another to work in


def is_busy(op: Op) -> bool:
    return any(inner.name in ("dot", "for", "while", "rendezvous") or "ring" in inner.attrs for inner in op.walk())


def is_boundary(op: Op) -> bool:
    """Whether no dot runs through it, and no slot's wait moves across it."""
    return op.name == "rendezvous" or bool(op.regions) and is_busy(op)


def backward_slice(values: Iterable[Value], block: Block, through: Callable[[Op], object] = bool) -> list[Op]:
    """The operations of a block that these values come from, in its order."""
    own = set(block.ops)

    def makers(values: Iterable[Value]) -> list[Op]:
        return [value.op for value in values if value.op and value.op in own and through(value.op)]

    found = set(inputs_first(makers(values), lambda op: makers(op.uses())))
    return [op for op in block.ops if op in found]


def forward_slice(values: Iterable[Value], block: Block) -> list[Op]:
    """The operations of a block that depend on these values, in its order."""
    reached, found = set(values), []
    for op in block.ops:
        if not reached.isdisjoint(op.uses()):
            reached.update(op.results)
            found.append(op)
    return found


def rings_of(ops: Iterable[Op], *names: str) -> list[Ring]:
    return [op.attrs["ring"] for op in ops if op.name in names]


def takes_a_ring_twice(body: Block) -> bool:
    """Blocks that follow each other share a ring, and folding can make one of them. A schedule that holds a slot into
    the next iteration would then swap the two, or leave the producer none."""
    taken = rings_of(body.ops, "ring.wait")
    return len(set(taken)) < len(taken)


def still_held(op: Op) -> Op:
    """An operation as a later step repeats it. A slot that an earlier step has waited for is not waited for again."""
    if op.name != "ring.wait":
        return op
    held = Op("ring.held", op.operands, op.attrs, location=op.location)
    held.results = op.results
    return held


def _follows_a_release(wait: Op, ops: Sequence[Op]) -> bool:
    """The producer may need that slot back before it can fill this one."""
    return wait.attrs["ring"] in rings_of(itertools.takewhile(lambda op: op is not wait, ops), "ring.release")


def leading_dots(block: Block, hardware: Hardware, may_move: Callable[[Op], bool]) -> list[Op]:
    """The asynchronous dots that can start at the top of a block, each after the operations that it needs there. Those
    are all ones that `may_move`, or a leading dot that it adds to."""
    found: dict[Op, None] = {}
    # A slot that is filled after an inner loop's must not be waited for before them.
    straight = list(itertools.takewhile(lambda op: not is_boundary(op), block.ops))
    for dot in filter(hardware.runs_asynchronously, straight):
        ops = backward_slice([value for value in dot.operands if value is not dot.c or value.op not in found], block)
        if not all(map(may_move, ops)):
            continue
        passed = set(straight[: straight.index(dot)]).difference(ops, found)
        comes_in_order = set(rings_of(ops, *TAKES)).isdisjoint(rings_of(passed, *TAKES, "ring.held"))
        if comes_in_order and not any(_follows_a_release(op, straight) for op in ops if op.name == "ring.wait"):
            found.update(dict.fromkeys([*ops, dot]))
    return list(found)
