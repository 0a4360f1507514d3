"""Finds two programs that touch one address of global memory, one of them writing, with no atomic to order them.

Each program has a vector clock. A releasing atomic leaves that clock at its address, and an acquiring one picks it up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..ir import Op
from ..ir.effects import writes_memory
from ..ir.numbers import Array
from .evaluator import Grid

_PAGE_BITS = 16


@dataclass(frozen=True)
class Event:
    """One access of a tile."""

    op: Op
    program: Grid
    number: int  # the program's
    time: int


def _is_atomic(op: Op) -> bool:
    return op.name.startswith("atomic") or bool(op.attrs.get("volatile"))


class RaceDetector:
    """For each byte it keeps the last store, and the first and the last load and atomic since. A race with a program
    between those two goes unseen; a report is never false."""

    _STORE, _LOADS, _ATOMICS = 0, 1, 3

    def __init__(self, grid: Grid) -> None:
        self.grid, self.events = grid, list[Event]()
        self.pages: dict[int, Array] = {}  # positions in `events`, plus one
        self.clocks: dict[int, Array] = {}
        self.released: dict[int, Array] = {}  # by address

    def _clock(self, number: int) -> Array:
        if number not in self.clocks:
            self.clocks[number] = np.zeros(math.prod(self.grid), "i4")
            self.clocks[number][number] = 1
        return self.clocks[number]

    def _number(self, program: Grid) -> int:
        return int(np.ravel_multi_index(program, self.grid))

    def retire(self, program: Grid) -> None:
        self.clocks.pop(self._number(program), None)

    def access(self, op: Op, program: Grid, addresses: Array, size: int) -> tuple[int, Event] | None:
        """Record an access. If it races: the address at which it does, and the other access."""
        number = self._number(program)
        clock: Array = self._clock(number)
        order = op.attrs.get("order", "acquire") if _is_atomic(op) else None
        if order in ("acquire", "acq_rel"):
            found = [self.released[address] for address in addresses.tolist() if address in self.released]
            for left in {id(left): left for left in found}.values():
                np.maximum(clock, left, out=clock)
        self.events.append(Event(op, program, number, int(clock[number])))
        places = (addresses.view("i8")[:, None] + np.arange(size)).ravel()
        for page in np.unique(places >> _PAGE_BITS).tolist():
            if race := self._touch(op, clock, page, places[places >> _PAGE_BITS == page]):
                return race[0] - race[0] % size, race[1]
        if order in ("release", "acq_rel"):
            self._release(clock, addresses)
            clock[number] += 1
        return None

    def _release(self, clock: Array, addresses: Array) -> None:
        merged: dict[int, tuple[Array, Array]] = {}  # addresses that shared a clock still do
        for address in set(addresses.tolist()):
            before: Array = self.released.get(address, clock)
            if id(before) not in merged:
                merged[id(before)] = before, np.maximum(before, clock)
            self.released[address] = merged[id(before)][1]

    def _touch(self, op: Op, clock: Array, page: int, places: Array) -> tuple[int, Event] | None:
        if page not in self.pages:
            self.pages[page] = np.zeros((5, 1 << _PAGE_BITS), "i4")
        history, within = self.pages[page], places & (1 << _PAGE_BITS) - 1
        own = self._ATOMICS if _is_atomic(op) else self._LOADS if op.name == "load" else self._STORE
        rivals = [row for row in range(5) if own == self._STORE or row not in (own, own + 1)]
        earlier = history[:, within][rivals]
        for position in np.unique(earlier[earlier > 0]).tolist():
            event = self.events[position - 1]
            if event.time > clock[event.number] and (writes_memory(event.op) or writes_memory(op)):
                return int(places[(earlier == position).any(0)][0]), event
        if own == self._STORE:
            history[:, within] = 0
            history[own, within] = len(self.events)
        else:
            history[own + (history[own, within] > 0), within] = len(self.events)
        return None
