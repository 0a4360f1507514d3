"""A GPU as the cost model sees it. A wrong figure here costs speed, never a result."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir import Op


class Pipe(enum.Enum):
    """A kind of work that a subgroup gives its multiprocessor. Unless noted, it is counted in instructions."""

    ARITHMETIC = "arithmetic"  # which runs as fast as instructions are issued
    LOGIC = "logic and comparisons"
    SPECIAL = "special functions"
    MATRIX = "matrix units"  # in multiply-adds of 16-bit floats
    SHUFFLE = "shuffles"
    SHARED = "shared memory"  # in rows of its banks
    ACCESS = "global accesses"
    SECTOR = "sectors"  # that those touch
    BARRIER = "barriers"


Work = Mapping[Pipe, float]
LOAD_STORE_UNIT = (Pipe.SHUFFLE, Pipe.SHARED, Pipe.ACCESS, Pipe.SECTOR)  # these take turns, for all the schedulers
_IN_EACH_SCHEDULER = (Pipe.ARITHMETIC, Pipe.LOGIC, Pipe.SPECIAL, Pipe.MATRIX)

_USUAL_CYCLES: Work = {
    Pipe.ARITHMETIC: 0.25,
    Pipe.LOGIC: 0.5,
    Pipe.SPECIAL: 2,
    Pipe.MATRIX: 1 / 1800,
    Pipe.SHUFFLE: 1,
    Pipe.SHARED: 1,
    Pipe.ACCESS: 2,
    Pipe.SECTOR: 0.25,
    Pipe.BARRIER: 8,
}
_USUAL_LATENCIES: Work = {
    Pipe.ARITHMETIC: 4,
    Pipe.LOGIC: 5,
    Pipe.SPECIAL: 18,
    Pipe.MATRIX: 33,
    Pipe.SHUFFLE: 25,
    Pipe.SHARED: 30,
    Pipe.BARRIER: 30,
}

_SPECIAL_FUNCTIONS = ("exp2", "log2", "sin", "cos", "tanh", "div", "sqrt", "rsqrt")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint", "clz", "popcount")


def elementwise_work(op: Op) -> Work:
    """For each element."""
    source, result = op.operands[-1].dtype, op.result.dtype
    words = max(1, source.itemsize // 4)
    if op.name in (*_SPECIAL_FUNCTIONS, *_ROUNDINGS):
        return {Pipe.SPECIAL: words, Pipe.ARITHMETIC: op.name == "div"}
    if op.name in ("div_rn", "sqrt_rn"):
        return {Pipe.SPECIAL: 1, Pipe.ARITHMETIC: 8 * words}
    if op.name in ("quot", "rem"):
        by_constant = op.operands[1].constant is not None
        return {Pipe.LOGIC: 2 * words} if by_constant else {Pipe.SPECIAL: 1, Pipe.LOGIC: 10 * words**2}
    if op.name == "cast" and source.is_floating() != result.is_floating():
        return {Pipe.SPECIAL: 1}
    if op.name == "cast":  # floats are narrowed in pairs, and integers for nothing
        narrows = result.itemsize <= source.itemsize
        return {Pipe.LOGIC: (0.5 if source.is_floating() else 0) if narrows else 1}
    if op.name in ("add", "sub", "mul", "mulhi", "offset", "shl", "fma", "abs"):  # each can be a multiply-add
        return {Pipe.ARITHMETIC: source.itemsize / 4 if source.is_floating() else words}
    return {Pipe.LOGIC: words if source.bits > 1 else 0.5}  # a comparison can take a predicate along


def roughly(size: float) -> int:
    """The nearest power of two, which is what the sizes that it is compared with mostly are."""
    return 1 << round(math.log2(size))


@dataclass(frozen=True, eq=False)
class Chip:
    """The defaults are those of a large card for data centres. A back end gives what differs."""

    # What the programs on one multiprocessor share.
    register_file: int = 1 << 16  # of 32 bits
    schedulers: int = 4  # each has an equal part of the register file, and a subgroup stays with one
    register_step: int = 8  # a thread's registers are allocated in multiples of this
    thread_registers: int = 255  # the most that one can address
    shared_bytes: int = 1 << 16
    reserved_shared: int = 0  # the system's own bytes beside each program's
    most_threads: int = 2048
    most_programs: int = 32
    cycles: Work = field(default_factory=lambda: _USUAL_CYCLES)  # of a whole multiprocessor, for each unit of work
    latencies: Work = field(default_factory=lambda: _USUAL_LATENCIES)  # in cycles
    exchange_cycles: float = 8  # for one subgroup to pass data through shared memory, besides the accesses
    has_dear_shuffles: bool = False  # whether one takes as long as several additions, so that selects which save it pay
    near_cache_bytes: int = 128 << 10  # that its own cache can keep
    port_width: float = 64  # bytes a cycle, between it and the shared cache
    deepest_ring: int = 6  # the most slots that it pays a producer to fill, however small they are
    # The whole card. Times are in microseconds, and rates are what it sustains in one.
    multiprocessors: int = 132
    clock: float = 1755
    cache_line: int = 128
    sector: int = 32
    cache_bytes: int = 30 << 20  # that the shared cache can keep for all multiprocessors
    cache_rate: float = 13e6
    cache_latency: float = 0.2
    atomic_weight: float = 3  # how many bytes the cache could serve in the time that it updates one
    atomic_interval: float = 0.001  # between two updates of one address
    memory_rate: float = 3.05e6
    memory_latency: float = 0.6
    start_rate: float = 1600  # of workgroups
    start_latency: float = 0.3  # from the end of one workgroup to the start of the next in its place
    launch_latency: float = 0.4

    def cycles_for(self, work: Work) -> float:
        """Of a multiprocessor, if nothing overlaps."""
        return sum(count * self.cycles[pipe] for pipe, count in work.items())

    def cycles_alone(self, work: Work) -> float:
        """That one subgroup takes, which can use only its own scheduler's pipes."""
        shares = (self.schedulers if pipe in _IN_EACH_SCHEDULER else 2 for pipe in work)
        return max((count * self.cycles[pipe] * share for (pipe, count), share in zip(work.items(), shares)), default=0)

    @property
    def bytes_in_flight(self) -> int:
        """That the whole grid must have asked for at any moment, to keep memory busy (Little's law)."""
        return roughly(self.memory_rate * self.memory_latency)

    @property
    def instructions_per_trip(self) -> int:
        """That a subgroup runs in the time of one trip to memory, if each waits for the one before."""
        return roughly(self.memory_latency * self.clock / self.latencies[Pipe.ARITHMETIC])

    @property
    def bytes_per_start(self) -> int:
        """With fewer in each workgroup, memory waits for workgroups to start."""
        return roughly(self.memory_rate / self.start_rate)
