"""Loops that keep a running sum, maximum or minimum of a reduction in each iteration.

As long as nothing in the loop reads such a total, each thread can keep its own share of it, and the threads combine
their shares once, after the loop. That takes the shuffles and the barrier out of every iteration.

An online softmax first scales its total by a decay. Scaling each share gives the same sum only while the decay is
finite (an infinity makes NaN of a share that is zero), so the decay must be provably at most 1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..ir import Block, Op, Value
from ..ir.elementwise import COMMUTATIVE
from .sources import inputs_first

Users = Mapping[Value, Sequence[Op]]


def is_symmetric(combiner: Block) -> bool:
    ops = combiner.ops
    return len(ops) == 1 and ops[0].name in COMMUTATIVE and set(ops[0].operands) == set(combiner.args)


def _is_at_least(larger: Value, value: Value) -> bool:
    """Or else one of them is NaN."""

    def parts(candidate: Value) -> list[Value]:
        if maximum := candidate.made_by("max"):
            return maximum.operands
        choice = candidate.made_by("select")
        test = choice.condition.made_by("lt", "eq", "ne") if choice else None
        if not choice or not test:
            return []
        _, chosen, other = choice.operands
        # In `where(peak > -inf, peak, 0)`, what stands in for minus infinity is no smaller.
        kept = other if test.name == "eq" else chosen
        constants = [operand.constant for operand in test.operands if operand is not kept]
        is_guard = constants == [-math.inf] and (test.name in ("eq", "ne") or test.right is kept)
        return [kept] if is_guard else []

    return value in inputs_first([larger], parts)


def _is_decay(factor: Value) -> bool:
    """Whether it is `exp(peak - max(peak, x))`, in any base."""
    power = factor.made_by("exp2")
    exponent = power.source if power else factor
    while power and (product := exponent.made_by("mul")):
        scaled = [value for value in product.operands if value.constant is None or not value.constant > 0]
        if len(scaled) != 1:
            return False
        (exponent,) = scaled
    difference = exponent.made_by("sub")
    return bool(power and difference and _is_at_least(difference.right, difference.left))


def _only_user(users: Users, value: Value) -> Op | None:
    return users[value][0] if len(users[value]) == 1 else None


def _reduction_into(users: Users, loop: Op, carried: Value, final: Value) -> Op | None:
    """For `total = total + sum(x)`, or an online softmax's `total * exp2(d) + sum(x)`: the reduction."""
    update = _only_user(users, carried)
    decays = update is not None and update.name == "mul" and any(map(_is_decay, update.operands))
    if update and decays and not update.attrs:
        update = _only_user(users, update.result)
    if update is None or update is not final.op or _only_user(users, final) is not loop:
        return None
    if update.name not in (("add",) if decays else ("add", "max", "min")) or update.result.dtype.bits < 32:
        return None
    for term in update.operands:
        if (op := term.made_by("reduce")) and op in loop.body.ops and _only_user(users, term):
            combine = op.combiner.ops[0] if is_symmetric(op.combiner) else None
            return op if combine and (combine.name, combine.attrs) == (update.name, update.attrs) else None
    return None


def running_totals(loop: Op, users: Users) -> dict[int, Op]:
    """For each carried value of a `for` that is such a total, by its place: the reduction that goes into it."""
    pairs = enumerate(zip(loop.body.args[1:], loop.body.yields))
    return {place: reduction for place, pair in pairs if (reduction := _reduction_into(users, loop, *pair))}
