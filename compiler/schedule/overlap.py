"""Schedules that keep the matrix units busy while threads compute, in a kernel that has been split into partitions.

Where the threads start their own dots, a loop is *rotated*. Its trailing dots, which only accumulate what is computed
from the leading ones, move into the next iteration. The computation then runs under them.

    for j:                               scores(0); softmax(0)
        scores(j)                        for j:
        softmax(j)                →          scores(j + 1); output(j)
        output(j)                            softmax(j + 1)
                                         output(last)

Where a partition of its own issues the dots, it *looks ahead*: it starts the next iteration's first dots before it
waits for the consumers. They then find the next scores ready, and both dots run under their softmax.

    for j:                               scores(0)
        scores(j)                        for j:
        wait for the softmax      →          scores(j + 1), if there is one
        output(j)                            wait for the softmax; output(j)

Either way a partition no longer meets the rings in the kernel's order. So what goes early must wait for nothing that
iteration j has yet to give back, or the partitions deadlock: the rings concerned need a slot to spare.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..analysis.sources import sources
from ..cost.registers import registers_of
from ..ir import Block, Effect, Function, Op, Value, compiler_pass
from ..ir.planned import CONSUMERS, PRODUCERS, Ring
from ..layout.hardware import Hardware
from .addressing import Addressing, carried_arguments
from .expand import Guard, Schedule, Step, expand
from .operands import slot_of

_TAKES, _GIVES = ("ring.wait", "ring.acquire"), ("ring.release", "ring.commit")
_LOOPS = ("for", "while")
_FEWEST_IF_HELD = 3  # slots of a ring of which two are in use at once; the producer needs another to work in


def _is_busy(op: Op) -> bool:
    return any(inner.name in ("dot", "for", "while", "rendezvous") or "ring" in inner.attrs for inner in op.walk())


def is_boundary(op: Op) -> bool:
    """Whether no dot runs through it, and no slot's wait moves across it."""
    return op.name == "rendezvous" or bool(op.regions) and _is_busy(op)


def _slice(values: Iterable[Value], block: Block, through: Callable[[Op], object] = lambda op: True) -> list[Op]:
    """The operations of a block that these values come from, in its order."""
    own = set(block.ops)
    found = set(sources(values, lambda op: op in own and through(op)))
    return [op for op in block.ops if op in found]


def _rings(ops: Iterable[Op], *names: str) -> list[Ring]:
    return [op.attrs["ring"] for op in ops if op.name in names]


def _follows_a_release(wait: Op, ops: Sequence[Op]) -> bool:
    """The producer may need that slot back before it can fill this one."""
    return wait.attrs["ring"] in _rings(itertools.takewhile(lambda op: op is not wait, ops), "ring.release")


def leading_dots(block: Block, hardware: Hardware, may_move: Callable[[Op], bool]) -> list[Op]:
    """The asynchronous dots that can start at the top of a block, each after the operations that it needs there. Those
    are all ones that `may_move`, or a leading dot that it adds to."""
    found: dict[Op, None] = {}
    # A slot that is filled after an inner loop's must not be waited for before them.
    straight = list(itertools.takewhile(lambda op: not is_boundary(op), block.ops))
    for dot in filter(hardware.runs_asynchronously, straight):
        ops = _slice([value for value in dot.operands if value is not dot.c or value.op not in found], block)
        if not all(map(may_move, ops)):
            continue
        passed = set(straight[: straight.index(dot)]).difference(ops, found)
        comes_in_order = set(_rings(ops, *_TAKES)).isdisjoint(_rings(passed, *_TAKES, "ring.held"))
        if comes_in_order and not any(_follows_a_release(op, straight) for op in ops if op.name == "ring.wait"):
            found.update(dict.fromkeys([*ops, dot]))
    return list(found)


def _prepares(op: Op) -> bool:
    """Whether it takes a slot, or only computes: as converting an fp8 cache does."""
    return op.name == "ring.wait" or op.effect is Effect.NONE and not op.regions and op.name != "dot"


def _late_step(body: Block, trailing: Sequence[Op], users: Mapping[Value, Sequence[Op]]) -> tuple[list[Op], set[Op]]:
    """The trailing dots with what makes their Bs, and with the releases of those slots; and the operations that this
    leaves the rest of the iteration no need of. A slot that the rest reads too, as where the keys are the values, is
    waited for early and still held here."""
    makers = _slice((dot.b for dot in trailing), body, lambda op: _prepares(op) and op.results[0].shape)
    kept, rings = {value for dot in trailing for value in (dot.a, dot.c)}, _rings(makers, "ring.wait")
    moved = {*trailing, *(op for op in body.ops if op.name == "ring.release" and op.attrs["ring"] in rings)}
    for op in reversed(makers):
        if kept.isdisjoint(op.results) and all(moved.issuperset(users[value]) for value in op.results):
            moved.add(op)

    def when_late(op: Op) -> Op:
        if op in moved or op.name != "ring.wait":
            return op
        held = Op("ring.held", op.operands, op.attrs, location=op.location)
        held.results = op.results
        return held

    return [when_late(op) for op in body.ops if op in moved or op in makers], moved


def _rotation(loop: Op, hardware: Hardware, users: Mapping[Value, Sequence[Op]], room: int) -> Schedule | None:
    body, dots = loop.body, [op for op in loop.walk() if op.name == "dot"]
    test = loop.test if loop.name == "while" else Block()
    if len(dots) < 2 or any(map(is_boundary, body.ops)) or any(map(_is_busy, test.ops)):
        return None
    leading = leading_dots(body, hardware, _prepares)
    trailing = [dot for dot in dots if dot not in leading]
    if not leading or not trailing:
        return None
    for dot in trailing:
        only_accumulates = hardware.runs_asynchronously(dot) and users[dot.result] == [loop]
        follows = [any(op.name == "dot" for op in _slice([operand], body)) for operand in (dot.a, dot.b)]
        if not only_accumulates or follows != [True, False]:
            return None
    # The trailing dots' results come an iteration late.
    totals = {arg for arg, value in zip(carried_arguments(loop, body), body.yields) if value.op in trailing}
    tests_a_total = any(users[arg] for arg, value in zip(test.args, body.yields) if value.op in trailing)
    if tests_a_total or any(totals.intersection(op.operands) for op in leading):
        return None
    late, moved = _late_step(body, trailing, users)
    if any(ring.stages < _FEWEST_IF_HELD for ring in _rings(late, "ring.held")):
        return None
    # All results are alive at once, with what the late step is handed, and an operand on its way to shared memory.
    chained, inside = {dot.c for dot in dots}, body.defined()
    tiles = [dot.result for dot in dots if dot.result not in chained]
    tiles += [value for value in Step(0, late).inputs if value.shape and value in inside and value not in chained]
    tiles += [dot.b for dot in dots if dot.b in inside and not slot_of(dot.b)][:1]
    if registers_of(tiles, hardware.team.size) > room:
        return None
    # What overwrites a running dot's operands must come after it ends, so it goes last, if it may move.
    rest = [op for op in body.ops if op not in moved and op not in leading]
    handed = [(dot.operand(name), dot) for name in "ca" for dot in trailing]
    last = [tile.op for tile, dot in handed if tile.op in rest and users[tile] == [dot]]
    last = [op for op in last if op and op.effect is Effect.NONE and len(op.results) == 1]
    first = sorted(leading, key=lambda op: op.name == "dot")
    steps = [Step(1, first), Step(0, late), Step(1, [*(op for op in rest if op not in last), *last])]
    return Schedule(loop, steps, attrs={"rotated": True}, is_peeled=True)


def _has_a_slot_to_spare(taken: Sequence[Ring]) -> bool:
    return len(set(taken)) == len(taken) and all(ring.stages > 1 for ring in taken)


def _first_dots(ops: Sequence[Op]) -> Sequence[Op]:
    """What comes before the first wait for the consumers, as far as it gives back all the slots that it takes."""
    held, whole = set[Ring](), 0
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


def _can_fetch_ahead(producer: Block, rings: set[Ring]) -> bool:
    for loop in (op for op in producer.walk() if op.name in _LOOPS and rings & set(_rings(op.body.ops, *_TAKES))):
        taken = _rings(loop.body.ops, *_TAKES)
        if taken != _rings(loop.walk(), *_TAKES) or not _has_a_slot_to_spare(taken):
            return False
    return True


def _lookahead(loop: Op, producer: Block) -> Schedule | None:
    body = loop.body
    # An iteration may start by giving the consumers what the one before has accumulated.
    closing = list(itertools.takewhile(lambda op: op.name == "ring.commit", body.ops))
    is_straight = not any(op.regions or is_boundary(op) for op in body.ops)
    head = _first_dots(body.ops[len(closing) :]) if is_straight else []
    early, rest = Step(1, head, Guard.BRANCH), Step(0, body.ops[len(closing) + len(head) :])
    taken, made = _rings(head, *_TAKES), {value for op in head for value in op.results}
    shares_values = made.intersection([*rest.inputs, *body.yields]) or set(early.inputs).intersection(body.args)
    shares_rings = set(taken).intersection(_rings([*closing, *rest.ops], *_TAKES, *_GIVES))
    if not head or shares_values or shares_rings:
        return None
    is_safe = _has_a_slot_to_spare(taken) and _can_fetch_ahead(producer, set(taken))
    # A `while` loop knows whether there is a next iteration only once it has run its test ahead.
    counting = Addressing.of(loop, ())
    if not is_safe or not counting.is_pure:
        return None
    return Schedule(loop, [Step(0, closing), Step(1, counting.ops), early, rest])


@compiler_pass
def overlap_dots(function: Function, hardware: Hardware, room: int) -> Function:
    """Takes simplified IR. `room` is the registers that each thread can spare for tiles. Simplify afterwards."""
    if not function.allows("loop-rotation"):
        return function
    partitions, users, schedules = function.body.ops[-1].regions, function.body.users(), []
    for number, partition in enumerate(partitions):
        for loop in (op for op in partition.walk() if op.name in _LOOPS and not op.attrs.get("over_programs")):
            if number == CONSUMERS and (schedule := _rotation(loop, hardware, users, room)):
                function.remark("pipeline", "each iteration's last dots overlap the next one's work", loop.location)
                schedules.append(schedule)
            elif number > PRODUCERS and (schedule := _lookahead(loop, partitions[PRODUCERS])):
                function.remark("pipeline", "the next iteration's first dots start early", loop.location)
                schedules.append(schedule)
    return expand(function, schedules)
