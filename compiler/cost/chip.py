"""A GPU as the cost model sees it. A wrong figure here costs speed, never a result."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir import Op


class Pipe(enum.Enum):
    """A kind of work that a subgroup gives its multiprocessor."""

    ARITHMETIC = "arithmetic"
    SPECIAL = "special functions"
    SHUFFLE = "shuffles"
    SHARED = "shared memory"  # counted in rows of its banks
    ACCESS = "global accesses"  # counted in instructions
    SECTOR = "sectors"  # that those touch
    BARRIER = "barriers"


_SPECIAL_FUNCTIONS = ("exp2", "log2", "sin", "cos", "tanh", "div", "sqrt", "rsqrt")


def pipe_of(elementwise: Op) -> Pipe:
    return Pipe.SPECIAL if elementwise.name in _SPECIAL_FUNCTIONS else Pipe.ARITHMETIC


USUAL_CYCLES: Mapping[Pipe, float] = {
    Pipe.ARITHMETIC: 0.25,
    Pipe.SPECIAL: 2,
    Pipe.SHUFFLE: 1,
    Pipe.SHARED: 1,
    Pipe.ACCESS: 2,
    Pipe.SECTOR: 0.25,
    Pipe.BARRIER: 8,
}


def _roughly(size: float) -> int:
    """The nearest power of two, which is what the sizes that it is compared with mostly are."""
    return 1 << round(math.log2(size))


@dataclass(frozen=True, eq=False)
class Chip:
    """The defaults are those of a large card for data centres. A back end gives what differs."""

    # What the programs on one multiprocessor share.
    register_file: int = 1 << 16  # of 32 bits
    schedulers: int = 4  # each has an equal part of the register file, and a subgroup stays with one
    register_step: int = 8  # a thread's registers are allocated in multiples of this
    shared_bytes: int = 1 << 16
    reserved_shared: int = 0  # the system's own bytes beside each program's
    most_threads: int = 2048
    most_programs: int = 32
    # Of a whole multiprocessor, for each unit of one subgroup's work.
    cycles: Mapping[Pipe, float] = field(default_factory=lambda: USUAL_CYCLES)
    has_dear_shuffles: bool = False  # whether one takes as long as several additions, so that selects which save it pay
    # The whole card.
    memory_rate: float = 3.35e6  # bytes a microsecond, at the peak
    memory_latency: float = 0.63  # microseconds, under load
    start_rate: float = 1600  # workgroups a microsecond

    @property
    def bytes_in_flight(self) -> int:
        """That the whole grid must have asked for at any moment, to keep memory busy (Little's law)."""
        return _roughly(self.memory_rate * self.memory_latency)

    @property
    def bytes_per_start(self) -> int:
        """With fewer in each workgroup, memory waits for workgroups to start."""
        return _roughly(self.memory_rate / self.start_rate)
