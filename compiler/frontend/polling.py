"""Makes a load volatile if it goes past the cache and decides when a `while` loop ends.

    while load(flag, cache_modifier=".cv") == 0:    →    while load(flag, cache_modifier=".cv", volatile=True) == 0:

Such a loop waits for another program. Triton repeats every load in it, so kernels rely on the modifier alone. Here a
plain load would be made once, before the loop, which would then never end.
"""

from __future__ import annotations

from ..ir import Block, Function, Op
from ..passes.dead_code import needed_for


def _may_poll(op: Op) -> bool:
    """A matrix is taken for data, which must still be fetched ahead."""
    return op.name == "load" and op.attrs.get("cache") in ("cg", "cv") and len(op.result.shape) < 2


def mark_polling_loads(function: Function) -> None:
    """In place."""
    for loop in (op for op in function.body.walk() if op.name == "while"):
        if loads := list(filter(_may_poll, loop.walk())):
            steering = needed_for(Block(ops=[loop]), [loop])
            for load in filter(steering.__contains__, loads):
                load.attrs["volatile"] = True
