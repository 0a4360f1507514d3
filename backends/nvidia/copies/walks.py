"""Finds the copies that walk slowly along rows, as those of a column of scales do: gathers.py loads them in vectors.

    for k: slot = scales[rows, k]

The mask must be the same in every iteration, and all pointers must move together. How fast is only guessed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....compiler.analysis.index import IndexAnalysis
from ....compiler.analysis.sources import SHAPE_CHANGES, increment_of, inputs_first, is_arithmetic, is_invariant
from ....compiler.ir import Block, Function, Op, Value
from ....compiler.layout.accesses import describe_access


class Walk(NamedTuple):
    """A copy whose pointers are those of a tile from before its loop, plus a scalar."""

    loop: Op
    distances: tuple[Value, ...]  # the terms of that scalar, in elements


def is_auxiliary_copy(op: Op) -> bool:
    return op.name == "ring.async_copy" and bool(op.attrs.get("auxiliary"))


def _speed(distance: Value, loop: Op, inside: set[Value]) -> float:
    """A guess at how far a scalar moves in an iteration. A divisor that is not known is a group's size, and no less
    than what it divides moves by."""

    def operands(value: Value) -> Sequence[Value]:
        return value.op.operands if value in inside and value.op and is_arithmetic(value.op) else ()

    speeds: dict[Value, float] = {}
    for value in inputs_first([distance], operands):
        op, known = value.op, [speeds[each] for each in operands(value)]
        if value not in inside or op and is_arithmetic(op) and not any(known):
            speeds[value] = 0
        elif op is None:
            speeds[value] = _step(value, loop, inside)
        elif op.name in ("cast", "bounded"):
            speeds[value] = known[0]
        elif op.name in ("add", "sub"):
            speeds[value] = sum(known)
        elif op.name == "mul" and (factor := op.left.constant or op.right.constant):
            speeds[value] = max(known) * abs(factor)
        elif op.name == "quot" and not known[1] and known[0] < math.inf:
            speeds[value] = known[0] / abs(op.right.constant or known[0])
        else:
            speeds[value] = math.inf
    return speeds[distance]


def _step(carried: Value, loop: Op, inside: set[Value]) -> float:
    if carried not in loop.body.args[1:]:
        return 1 if carried is loop.body.args[0] else math.inf
    increment = increment_of(carried, loop.body.yields[loop.body.args.index(carried) - 1])
    if not increment or increment[1] < 0 or not is_invariant(step := increment[0], inside):
        return math.inf
    while cast := step.made_by("cast"):
        step = cast.source
    return abs(step.constant) if step.constant is not None else 1 if step.made_by("quot") else math.inf


def _as_walk(copy: Op, loop: Op) -> Walk | None:
    inside, pointer, distances = loop.body.defined(), copy.pointer, list[Value]()
    while not is_invariant(pointer, inside):
        op = pointer.made_by("offset", *SHAPE_CHANGES)
        if op is None:
            return None
        if op.name == "offset" and not is_invariant(moved := op.operands[1], inside):
            spread = moved.made_by("broadcast")
            if (moved := spread.source if spread else moved).shape:
                return None
            distances.append(moved)
        pointer = op.operands[0]
    is_slow = sum(_speed(distance, loop, inside) for distance in distances) <= 1
    return Walk(loop, tuple(distances)) if distances and is_slow and is_invariant(copy.mask, inside) else None


def find_walks(function: Function, partition: Block) -> dict[Op, Walk]:
    """By the copy that each is."""
    loops = [op for op in partition.walk() if op.name == "for"] if function.allows("gather-batching") else []
    copies = [
        (op, loop) for loop in loops for op in loop.body.ops if is_auxiliary_copy(op) and op.pointer.type.numel > 1
    ]
    walks = {copy: walk for copy, loop in copies if copy.other.dtype.bits == 32 and (walk := _as_walk(copy, loop))}
    facts = IndexAnalysis(function) if walks else None
    return {copy: walk for copy, walk in walks.items() if facts and describe_access(copy, facts).contiguity == 1}
