"""Guesses how much a program does, in elements summed over operations.

The guess decides only how many threads run a launch and how they share it. A kernel that could wait for another program
has a `while`, so it is never taken for small and run with the GIL held.
"""

from __future__ import annotations

from ....compiler.ir import Block, Function, Op
from ..runtime.job import signals
from ..transforms.merging import Merge

WORTH_SHARING = 1 << 18  # below this, waking other threads costs more than it saves
_PER_PROGRAM, _PER_ATOMIC = 256, 64


def _of_operation(op: Op) -> int:
    if op.is_loop:
        iterations = op.operands[0].constant if op.name == "for" else None
        return WORTH_SHARING if iterations is None else max(iterations, 0) * _of_block(op.regions[0])
    if op.name in ("if", "keep"):
        return sum(map(_of_block, op.regions))
    size = max((value.type.numel for value in (*op.operands, *op.results)), default=0)
    return size * (op.operands[0].shape[-1] if op.name == "dot" else _PER_ATOMIC if signals(op) else 1)


def _of_block(block: Block) -> int:
    return sum(map(_of_operation, block.ops))


def work_of(function: Function, merge: Merge) -> int:
    """A loop of unknown length is taken to be worth sharing."""
    return (_of_block(function.body) + _PER_PROGRAM) // merge.most + 1
