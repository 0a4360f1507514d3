"""The counters of accesses that are under way, and barriers. An access ends only when a wait demands it."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.compiler.evaluate.scheduler import Wait
from tilewright.compiler.ir import ExecutionError

from .decoding import SCALARS, rule

# What each name in a wait counts. CDNA has no queue of stores: they are counted with its loads.
_COUNTED = {"vmcnt": ["loads"], "vscnt": ["stores"], "lgkmcnt": ["lds", "scalar"]}
_COUNTED |= {"loadcnt": ["loads"], "storecnt": ["stores"], "dscnt": ["lds"], "kmcnt": ["scalar"]}


class Access(NamedTuple):
    text: str
    queue: str
    registers: range  # that it will write
    finish: Callable | None  # has the effect that waits for its end
    repeat: Callable | None  # notes it in LDS again, as of now


class Counters:
    """One wave's. Each queue's accesses end in order, except scalar loads."""

    def __init__(self):
        self.queues = {name: deque() for name in ("loads", "stores", "lds", "scalar")}
        self.awaited = {}  # the last access to each register that has one under way

    def start(self, d, queue, registers=range(0), finish=None, repeat=None):
        access = Access(d.text, queue, registers, finish, repeat)
        for register in registers:
            if (earlier := self.awaited.get(register)) and (earlier.queue != queue or queue == "scalar"):
                self.check([register])
            self.awaited[register] = access
        self.queues[queue].append(access)

    def check(self, registers):
        for register in registers:
            if access := self.awaited.get(register):
                kind = "scalar" if register >= SCALARS else "vector"
                raise ExecutionError(f"a {kind} register is used before `{access.text}` has been waited for")

    def wait(self, queue, count):
        accesses = self.queues[queue]
        while len(accesses) > count and not (queue == "scalar" and count):
            access = accesses.popleft()
            for register in access.registers:
                if self.awaited.get(register) is access:
                    del self.awaited[register]
            if access.finish:
                access.finish()


def counts_in(d):
    """The most that a wait leaves under way, by queue."""
    if d.name == "s_waitcnt":
        named = re.findall(r"(\w+)\((\d+)\)", d.text)
    elif d.name == "s_waitcnt_vscnt":
        named = [("vscnt", d.operands[1])]
    else:
        names, fields = d.name.split("_")[2:], int(d.operands[0], 0)
        named = zip(names, map(str, divmod(fields, 256) if len(names) == 2 else [fields]))
    return [(queue, int(count, 0)) for name, count in named for queue in _COUNTED.get(name, ())]


@rule(r"s_waitcnt(?:_vscnt)?|s_wait(?:_(?:load|store|ds|km|sample|bvh|exp)cnt)+")
def wait(d):
    counts = counts_in(d)
    d.modifiers.clear()

    def run(wave):
        for queue, count in counts:
            wave.counters.wait(queue, count)

    return run


@rule(r"buffer_(?:inv|wbl2|wbinvl1_vol|invl2|gl[01]_inv)|global_(inv|wb)")
def flush_caches(d, counted):
    """Caches are not modelled. RDNA 4 counts these as a load and as a store."""
    d.modifiers.clear()
    return lambda wave: counted and wave.counters.start(d, "loads" if counted == "inv" else "stores")


@dataclass
class Meeting:
    """One use of a workgroup's barrier."""

    arrived: set = field(default_factory=set)
    told: np.ndarray | int = 0


@rule(r"s_barrier(?:_(signal|wait))?")
def barrier(d, half):
    """It waits for no access, so one to LDS that is still under way counts as coming after it."""
    if half and d.operands != ["-1"]:
        return None

    def signal(wave):
        if wave.signalled:
            raise d.fault("a wave signals a barrier twice, with no wait between")
        meeting = wave.signalled = wave.group.meeting
        meeting.arrived.add(wave.index)
        meeting.told = np.maximum(meeting.told, wave.clock.release())
        if len(meeting.arrived) == wave.group.size:
            wave.group.meeting = Meeting()
        for access in wave.counters.queues["lds"]:
            if access.repeat:
                access.repeat()

    def run(wave):
        if not half:
            signal(wave)
        if not (meeting := wave.signalled):
            raise d.fault("a wave waits at a barrier that it has not signalled")
        yield Wait(lambda: len(meeting.arrived) == wave.group.size, "a barrier that not all waves reach", None)
        wave.clock.acquire(meeting.told)
        wave.signalled = None

    return signal if half == "signal" else run
