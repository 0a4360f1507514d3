"""Counts the bank conflicts of simulated accesses to shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ..ir import Op
from ..ir.numbers import Array

WORD = 4  # bytes in a bank
BANKS = 32  # unless a back end's simulator says otherwise
CONFLICTS: ContextVar[Counter[Op] | None] = ContextVar("conflicts", default=None)


class Banked(NamedTuple):
    """How a lane operation goes to shared memory. What it moves is its result or else its second operand, unless its
    attribute `size` gives the bytes for each lane."""

    reads: bool
    addresses: int = 0  # which operand
    mask: int | None = None
    row: int | None = None  # if only the first lanes give addresses: the bytes at each


@contextmanager
def counting_bank_conflicts() -> Iterator[Counter[Op]]:
    """The cycles lost by each lane operation of the launches that are simulated inside."""
    token = CONFLICTS.set(counts := Counter[Op]())
    try:
        yield counts
    finally:
        CONFLICTS.reset(token)


def lost_cycles(addresses: Array, live: Array, size: int, phases: Array, banks: int) -> int:
    """`addresses` has a row for each instruction, and `phases` for each set of lanes that are served together. A phase
    takes a cycle for every different word that its busiest bank must supply."""
    words, lost = addresses[..., None] // WORD + np.arange(-(-size // WORD)), 0
    for instruction in words:
        for lanes in phases:
            wanted = np.unique(instruction[lanes[live[lanes]]])
            lost += int(np.bincount(wanted % banks).max()) - 1 if wanted.size else 0
    return lost
