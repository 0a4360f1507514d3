"""Removes operations, results and carried values that nothing observable depends on.

It assumes that a loop ends, so one with no effect and no used result goes. So does an unused load, unless it is
volatile.

    kernel double(%out: pointer<int32>, %live: int1, %n: int32):
      %power, %unread = for %n, %n, %n
        region(%i: int32, %p: int32, %sum: int32):
          %twice = add %p, %p
          %more = add %sum, %i
          yield %twice, %more
      store %out, %live, %power

becomes

    kernel double(%out: pointer<int32>, %live: int1, %n: int32):
      %power = for %n, %n
        region(%i: int32, %p: int32):
          %twice = add %p, %p
          yield %twice
      store %out, %live, %power
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from ..ir import Block, Effect, Function, Op, Value, compiler_pass
from ..ir.effects import CONTROL_FLOW, carried_groups


def needed_for(
    block: Block, roots: Iterable[Op | Value], control: bool = True, given: Container[Value] = ()
) -> set[Op | Value]:
    """The operations and values inside `block` that `roots` depend on, through data and (if asked) control. Results
    that are `given` need only the control that leads to them."""
    parent: dict[Op | Value, Op] = {}
    sources: dict[Value, list[Value]] = {}
    for op in block.walk():
        for region in op.regions:
            parent.update(dict.fromkeys((*region.ops, *region.args), op))
        if op.name in CONTROL_FLOW:
            for incoming, targets in carried_groups(op):
                sources.update(dict.fromkeys(targets, [*incoming, *targets]))
    needed: set[Op | Value] = set()
    work = list(roots)
    while work:
        item = work.pop()
        if item in needed:
            continue
        needed.add(item)
        if control and item in parent:
            work.append(parent[item])
        if isinstance(item, Value):
            if item not in given:
                work += sources.get(item, ())
                if item.op:
                    work.append(item.op)
            elif item.op in parent:
                work.append(parent[item.op])
        elif item.name == "while":
            work += item.test.yields
        elif item.name in CONTROL_FLOW:
            work.append(item.operands[0])
        else:
            work += item.operands
            for region in item.regions:
                work += region.yields
    return needed


def _sweep(block: Block, needed: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in needed]
    for op in block.ops:
        if op.name in CONTROL_FLOW:
            keep = [result in needed for result in op.results]
            lists = [op.results, *(region.yields for region in op.regions[op.name == "while" :])]
            for values in lists if op.name == "if" else [*lists, op.operands, *(region.args for region in op.regions)]:
                first = len(values) - len(keep)
                values[first:] = [value for value, kept in zip(values[first:], keep) if kept]
        for region in op.regions:
            _sweep(region, needed)


@compiler_pass
def remove_dead_code(function: Function) -> Function:
    """Works in place, so it is for a function that the caller has just built."""
    effects = [op for op in function.body.walk() if not op.regions and op.effect is Effect.WRITE]
    _sweep(function.body, needed_for(function.body, effects))
    return function
