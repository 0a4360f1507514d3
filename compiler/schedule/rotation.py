"""Rotation, for threads that start their own dots. A loop's trailing dots, which only accumulate what is computed from
the leading ones, move into the next iteration. The computation then runs under them.

    for j:                               scores(0); softmax(0)
        scores(j)                        for j:
        softmax(j)                →          scores(j + 1); output(j)
        output(j)                            softmax(j + 1)
        total += output * scale              total += output * scale(j)
                                         output(last); total += output * scale(last)

It assumes that nothing but the totals depends on a trailing dot, and that nothing early depends on the totals, which
now come an iteration late.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..analysis.sources import SHAPE_CHANGES
from ..cost.registers import registers_of
from ..ir import Block, Effect, Op, Value
from ..layout.hardware import Hardware
from .addressing import carried_arguments
from .expand import Schedule, Step
from .operands import slot_of
from .stretches import (
    FEWEST_IF_HELD,
    backward_slice,
    forward_slice,
    is_boundary,
    is_busy,
    leading_dots,
    rings_of,
    still_held,
    takes_a_ring_twice,
)

Users = Mapping[Value, Sequence[Op]]


def _only_computes(op: Op) -> bool:
    return op.effect is Effect.NONE and not op.regions and op.name != "dot"


def _prepares(op: Op) -> bool:
    """Whether it takes a slot, or only computes: as converting an fp8 cache does."""
    return op.name == "ring.wait" or _only_computes(op)


def _spreads_or_scales(op: Op, total: Value) -> bool:
    """Such work can wait for the next iteration, if only the vectors that it is spread from wait with it."""
    return _only_computes(op) and (
        op.name in SHAPE_CHANGES or op.definition.elementwise and op.result.shape == total.shape
    )


def _rescaling(dot: Op, body: Block, users: Users) -> list[Op]:
    """What makes a trailing dot's C from its total, as an online softmax's decay does. If this is put off until the
    dot, it runs under the leading ones."""
    ops = backward_slice([dot.c], body, lambda op: _spreads_or_scales(op, dot.c) and len(users[op.result]) == 1)
    needs_a_tile = any(value.type.numel >= dot.c.type.numel and value.op in body.ops for value in Step(0, ops).inputs)
    return [] if needs_a_tile else ops


def _accumulation(body: Block, trailing: Sequence[Op], users: Users) -> list[Op]:
    """What is computed from the trailing dots' results, and the scaling that nothing else needs."""
    found = set(forward_slice((dot.result for dot in trailing), body))
    for op in reversed(body.ops):
        if any(_spreads_or_scales(op, dot.result) for dot in trailing) and found.issuperset(users[op.result]):
            found.add(op)
    return [op for op in body.ops if op in found]


def _late_step(body: Block, trailing: Sequence[Op], after: Sequence[Op], users: Users) -> tuple[list[Op], set[Op]]:
    """The trailing dots with what makes their Bs and Cs, and with the releases of those slots; and the operations that
    this and the step `after` it leave the rest of the iteration no need of. A slot that the rest reads too, as where
    the keys are the values, is waited for early and still held here."""
    makers = backward_slice((dot.b for dot in trailing), body, lambda op: _prepares(op) and op.results[0].shape)
    kept, rings = {value for dot in trailing for value in (dot.a, dot.c)}, rings_of(makers, "ring.wait")
    moved = {*trailing, *after, *(op for op in body.ops if op.name == "ring.release" and op.attrs["ring"] in rings)}
    for op in reversed(makers):
        if kept.isdisjoint(op.results) and all(moved.issuperset(users[value]) for value in op.results):
            moved.add(op)
    late = [op for op in body.ops if op in makers or op in moved and op not in after]
    late = [op if op in moved else still_held(op) for op in late]
    for dot in trailing:
        rescaling, place = _rescaling(dot, body, users), late.index(dot)
        late[place:place] = [op for op in rescaling if op not in late]
        moved.update(rescaling)
    return late, moved


def _registers(body: Block, late: Sequence[Op], threads: int) -> int:
    """All results are alive at once, with the late steps' inputs, and an operand on its way to shared memory."""
    dots = [op for op in body.ops if op.name == "dot"]
    chained, inside = {dot.c for dot in dots}, body.defined()
    tiles = [dot.result for dot in dots if dot.result not in chained]
    # A total that goes on as a dot's C stays in the registers of that dot's result.
    chained.update(arg for arg, value in zip(body.args[::-1], body.yields[::-1]) if value.made_by("dot"))
    tiles += [value for value in Step(0, late).inputs if value.shape and value in inside and value not in chained]
    tiles += [dot.b for dot in dots if dot.b in inside and not slot_of(dot.b)][:1]
    return registers_of(tiles, threads)


def rotation(loop: Op, hardware: Hardware, users: Users, room: int) -> Schedule | str:
    """The schedule, or why there is none. `room` is the registers that each thread can spare for tiles."""
    body, dots = loop.body, [op for op in loop.walk() if op.name == "dot"]
    test = loop.test if loop.name == "while" else Block()
    if any(map(is_boundary, body.ops)) or any(map(is_busy, test.ops)):
        return "a dot or a fetched tile is under a condition, or in an inner loop"
    if takes_a_ring_twice(body):
        return "two of its tiles share a ring"
    leading = leading_dots(body, hardware, _prepares)
    trailing = [dot for dot in dots if dot not in leading]
    if not leading or not trailing:
        return "they all start together" if leading else "even the first must wait for other work"
    for dot in trailing:
        follows = [any(op.name == "dot" for op in backward_slice([operand], body)) for operand in (dot.a, dot.b)]
        if not hardware.runs_asynchronously(dot) or follows != [True, False]:
            return "a later one is not an asynchronous product of earlier results with a loaded tile"
    accumulation = _accumulation(body, trailing, users)
    if not all(map(_only_computes, accumulation)):
        return "the same iteration needs a later one's result, for more than a running total"
    late, moved = _late_step(body, trailing, accumulation, users)
    if any(ring.stages < FEWEST_IF_HELD for ring in rings_of(late, "ring.held")):
        return f"a tile that is used both early and late needs {FEWEST_IF_HELD} stages"

    # What overwrites a running dot's operands must come after it ends, so it goes last, if it may move.
    rest = [op for op in body.ops if op not in moved and op not in leading]
    handed = [(dot.operand(name), dot) for name in "ca" for dot in trailing]
    last = [tile.op for tile, dot in handed if tile.op in rest and users[tile] == [dot]]
    last = [op for op in last if op and op.effect is Effect.NONE and len(op.results) == 1]
    rest = [op for op in rest if op not in last]

    is_total = [value.op in trailing or value.op in accumulation for value in body.yields]
    totals = {arg for arg, is_late in zip(carried_arguments(loop, body), is_total) if is_late}
    too_early = [*leading, *rest] if accumulation else leading
    tests_a_total = any(users[arg] for arg, is_late in zip(test.args, is_total) if is_late)
    if tests_a_total or any(totals.intersection(op.uses()) for op in too_early):
        return "the next iteration needs this one's total at once"
    if _registers(body, [*late, *accumulation], hardware.team.size) > room:
        return "their results would not all fit in registers; smaller tiles or more warps would do"
    first = sorted(leading, key=lambda op: op.name == "dot")
    steps = [Step(1, first), Step(0, late), Step(1, rest), Step(0, accumulation), Step(1, last)]
    return Schedule(loop, steps, attrs={"rotated": True}, is_peeled=True)
