"""Lookahead, where a partition of its own issues the dots. It starts the next iteration's first dots before it waits
for the consumers. They then find the next scores ready, and both dots run under their softmax.

    for j:                               scores(0)
        scores(j)                        for j:
        wait for the softmax      →          scores(j + 1), if there is one
        output(j)                            wait for the softmax; output(j)

If the consumers compute an operand of those first dots, as from an fp8 cache, they look ahead likewise: they hand the
next iteration's over before they wait for this one's scores.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from ..ir import Block, Effect, Op, Value
from ..ir.planned import CONSUMERS, PRODUCERS, SLOTS, Ring
from .addressing import Addressing, carried_arguments, loops_in
from .expand import Guard, Schedule, Step
from .stretches import FEWEST_IF_HELD, GIVES, TAKES, backward_slice, is_boundary, rings_of, still_held

_Blocks = Callable[[Op], bool]  # whether taking that slot may have to wait for the rest of the iteration


def _is_a_slot(tile: Value) -> bool:
    return tile.made_by("ring.acquire", "ring.held") is not None


def _has_a_slot_to_spare(taken: Sequence[Ring]) -> bool:
    return len(set(taken)) == len(taken) and all(ring.stages > 1 for ring in taken)


def _can_fetch_ahead(producer: Block, rings: set[Ring]) -> bool:
    for loop in (op for op in producer.walk() if op.is_loop):
        taken = rings_of(loop.body.ops, *TAKES)
        if rings.intersection(taken) and (taken != rings_of(loop.walk(), *TAKES) or not _has_a_slot_to_spare(taken)):
            return False
    return True


def _beginnings(ops: Sequence[Op], blocks: _Blocks) -> list[Sequence[Op]]:
    """What comes before the first operation that blocks, cut at each point where it has committed something and holds
    no slot but the producers'. The longest is first."""
    held, has_committed, found = set[Ring](), False, list[Sequence[Op]]()
    for place, op in enumerate(ops):
        if op.name in TAKES:
            if blocks(op):
                return found[::-1]
            held.add(op.attrs["ring"])
        elif op.name in (*GIVES, "ring.held") and op.attrs["ring"] not in held:
            break
        elif op.name in GIVES:
            held.remove(op.attrs["ring"])
            has_committed |= op.name == "ring.commit"
            if has_committed and all(ring.filled_by == PRODUCERS for ring in held):
                found.append(ops[: place + 1])
    return []


def _steps(loop: Op, beginning: Sequence[Op], ops: Sequence[Op], producer: Block) -> tuple[Step, Step] | None:
    """`ops` as two steps, of which the early one has the work on slots that their `beginning` has."""
    writing = (op for op in beginning if op.effect is Effect.WRITE)
    on_slots = [op for op in writing if op.name in (*SLOTS, *GIVES) or any(map(_is_a_slot, op.operands))]
    needed = {*on_slots, *backward_slice((value for op in on_slots for value in op.uses()), loop.body)}
    early = Step(1, [op for op in ops if op in needed], Guard.BRANCH)
    wanted = [*(value for op in ops if op not in needed for value in op.uses()), *loop.body.yields]
    repeated = set(backward_slice(wanted, loop.body, lambda op: op in needed))
    rest = Step(0, [still_held(op) if op in repeated else op for op in ops if op in repeated or op not in needed])

    taken, given = rings_of(early.ops, *TAKES), rings_of(early.ops, *GIVES)
    kept = set(taken).difference(given)
    only_computes = all(op in on_slots or op.effect is Effect.NONE for op in early.ops)
    can_repeat = all(op.effect is Effect.NONE or op.attrs.get("ring") in kept for op in repeated)
    uses_state = not set(early.inputs).isdisjoint(carried_arguments(loop, loop.body))
    others = [op for op in loop.body.ops if op not in needed]
    shares_rings = set(taken).intersection(rings_of(others, *TAKES)) or set(given) & set(rings_of(others, *GIVES))
    if not only_computes or not can_repeat or uses_state or shares_rings:
        return None
    has_room = _has_a_slot_to_spare(taken) and all(ring.stages >= FEWEST_IF_HELD for ring in kept)
    return (early, rest) if has_room and _can_fetch_ahead(producer, set(taken)) else None


def _one_ahead(loop: Op, producer: Block, blocks: _Blocks) -> Schedule | str:
    """The schedule, or why there is none."""
    if any(map(is_boundary, loop.body.ops)):
        return "a dot or a fetched tile is under a condition, or in an inner loop"
    # A `while` loop knows whether there is a next iteration only once it has run its test ahead.
    if not (counting := Addressing.of(loop, ())).is_pure:
        return "whether there is a next iteration is not known early"
    # An iteration may start by giving the consumers what the one before has accumulated.
    closing = list(itertools.takewhile(lambda op: op.name == "ring.commit", loop.body.ops))
    ops = loop.body.ops[len(closing) :]
    if not (beginnings := _beginnings(ops, blocks)):
        return "even the first must wait for other work"
    for beginning in beginnings:
        if steps := _steps(loop, beginning, ops, producer):
            return Schedule(loop, [Step(0, closing), Step(1, counting.ops), *steps])
    return "the first ones' operands or results have no room for another iteration's"


def _early_ops(schedules: Iterable[Schedule | str]) -> list[Op]:
    steps = (step for each in schedules if isinstance(each, Schedule) for step in each.steps)
    return [op for step in steps if step.lead for op in step.ops]


def lookaheads(partitions: Sequence[Block], issuer: Block) -> tuple[dict[Op, Schedule | str], list[Schedule]]:
    """For each loop of the partition that issues dots, its schedule or why it has none; and the consumers' schedules
    that those rely on."""
    consumers, producer = partitions[CONSUMERS], partitions[PRODUCERS]

    def blocks_a_consumer(take: Op) -> bool:
        return take.attrs["ring"].filled_by not in (CONSUMERS, PRODUCERS)

    offered = [_one_ahead(loop, producer, blocks_a_consumer) for loop in loops_in(consumers)]
    early = set(_early_ops(offered))
    handed_late = set(rings_of((op for op in consumers.walk() if op not in early), "ring.commit"))

    def blocks_the_issuer(take: Op) -> bool:
        return take.attrs["ring"] in handed_late or take.attrs["ring"].is_lent

    issuing = {loop: _one_ahead(loop, producer, blocks_the_issuer) for loop in loops_in(issuer)}
    wanted = set(rings_of(_early_ops(issuing.values()), "ring.wait"))
    handing = (each for each in offered if wanted.intersection(rings_of(_early_ops([each]), "ring.commit")))
    return issuing, [each for each in handing if isinstance(each, Schedule)]
