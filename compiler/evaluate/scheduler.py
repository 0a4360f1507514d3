"""Runs threads of control, written as generators, in a seeded order, and finds deadlocks."""

from __future__ import annotations

import random
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir import ExecutionError, Location


@dataclass(frozen=True)
class Wait:
    """What a thread yields when it cannot go on until `ready()`."""

    ready: Callable[[], bool]
    reason: str
    location: Location | None
    times_out: bool = False  # whether it also goes on, as time passes, once nothing else can


# A thread that yields None can go on, and only offers the others a turn.
Thread = Generator[Wait | None, None, Any]


def run_programs(programs: Iterable[list[Thread]], seed: int = 0, resident: int = 1) -> None:
    """Keeps `resident` programs in flight, and starts more whenever all of those wait."""
    choose, pending = random.Random(seed).choice, iter(programs)
    running: dict[Thread, Wait | None] = {}
    program_of: dict[Thread, int] = {}
    with np.errstate(all="ignore"):
        while True:
            ready = [thread for thread, wait in running.items() if wait is None or wait.ready()]
            if not ready or len(set(program_of.values())) < resident:
                if threads := next(pending, None):
                    running |= dict.fromkeys(threads)
                    program_of |= dict.fromkeys(threads, id(threads[0]))
                    continue
                if not running:
                    return
            ready = ready or [thread for thread, wait in running.items() if wait and wait.times_out]
            if not ready:
                waits = [wait for wait in running.values() if wait]
                distinct = list(dict.fromkeys(wait.reason for wait in waits))
                reasons = "; ".join(distinct[:4]) + f"; and {len(distinct) - 4} more" * (len(distinct) > 4)
                raise ExecutionError(f"deadlock: everything is waiting ({reasons})", waits[0].location)
            thread = choose(ready)
            try:
                running[thread] = next(thread)
            except StopIteration:
                del running[thread], program_of[thread]
