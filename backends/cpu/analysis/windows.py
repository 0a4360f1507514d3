"""Finds the loads that need no copy in scratch when their whole tile is there in memory.

The left operand of a `dot` is read a scalar at a time, and a transposition in small blocks, so both can as well read
rows where they lie.

Nothing may be written between the load and its one reader. That the mask is all true and the rows are contiguous is
tested at run time, and the tile is otherwise copied.
"""

from __future__ import annotations

from dataclasses import dataclass

from ....compiler.analysis.index import AffineReader, Steps
from ....compiler.ir import Block, Builder, Effect, Function, Op, Value


@dataclass(frozen=True)
class Window:
    """Scalars that describe a tile of memory whose rows are contiguous, provided that `whole` is true."""

    whole: Value
    origin: Value
    pitch: Value


def _reads_in_place(user: Op, value: Value, users: dict[Value, list[Op]]) -> bool:
    if user.name == "dot":
        return value not in user.operands[1:]
    return user.name == "permute" and not any(
        op.name == "dot" and op.operands[0] is user.result for op in users[user.result]
    )


def _window(load: Op, block: Block, users: dict[Value, list[Op]], steps: Steps) -> Window | None:
    (pointer, mask, _), value = load.operands, load.result
    if len(value.shape) != 2 or 1 in value.shape or load.effect is Effect.WRITE or len(users[value]) != 1:
        return None
    (user,), position = users[value], block.ops.index(load)
    if user not in block.ops or not _reads_in_place(user, value, users) or not {pointer, mask} <= steps.without_data:
        return None
    if any(op.effect is Effect.WRITE for op in block.ops[position : block.ops.index(user)]):
        return None
    reader = AffineReader(b := Builder(), steps.facts)
    form, everywhere = reader.form(pointer), reader.everywhere(mask)
    if form is None or everywhere is None:
        return None
    whole = reader.all_of([everywhere, *form.conditions, b.eq(form.strides[1], 1)])
    block.ops[position:position] = b.block.ops
    return Window(whole, form.origin, form.strides[0])


def find_windows(function: Function, steps: Steps) -> dict[Op, Window]:
    """It adds the scalars to the function in place. Nothing uses them, so no pass may follow."""
    users = function.body.users()
    blocks = function.body.blocks()
    loads = [
        (op, block) for block in blocks for op in block.ops if op.name == "load" and function.allows("copy-elision")
    ]
    return {op: window for op, block in loads if (window := _window(op, block, users, steps))}
