"""Launches a kernel's assembly as a runtime would, from its descriptor and its metadata. Each wave is a generator."""

from collections import deque
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from tilewright.backends.amd.models import model_of
from tilewright.backends.amd.targets import FAMILIES, RDNA4
from tilewright.compiler.evaluate.memory import Buffer
from tilewright.compiler.evaluate.scheduler import Wait, run_programs
from tilewright.compiler.evaluate.shared_memory import Clock, SharedMemory
from tilewright.compiler.ir import ExecutionError

from . import lanes, scalars, vectors  # noqa: F401 (they define the rules)
from .accesses import PER_LANE
from .decoding import EXEC, SCALARS, TTMP, Decoder, lanes_of
from .parser import parse
from .waits import Counters, Meeting

_UNDEFINED = 0xFFBD_FFBD  # what a register starts as: NaN in every float type, and no address
_MOST_ITERATIONS = 200_000  # of all of a wave's loops, beyond which it is taken to hang
_IDLE_POLLS = 3  # of unchanged memory, before a wave sleeps
# What a kernel's descriptor may ask to find in its first scalar registers, in order, and how many each takes.
_USER_REGISTERS = {"private_segment_buffer": 4, "dispatch_ptr": 2, "queue_ptr": 2, "kernarg_segment_ptr": 2}


def _in_memory(name, contents):
    """An array that holds the bytes, and its `Buffer`."""
    array = np.zeros(len(contents) + 256, "u1")
    array = array[-array.ctypes.data % 256 :][: len(contents)]
    array[:] = np.frombuffer(contents, "u1")
    return array, Buffer(name, array.ctypes.data, len(contents))


class Executable:
    def __init__(self, assembly):
        self.kernel = kernel = parse(assembly)
        self.family = FAMILIES[kernel.chip]
        self.model = model_of(self.family.name, 32 if kernel.directives.get("wavefront_size32") else 64)
        self.variables = [_in_memory(name, contents) for name, contents in kernel.variables.items()]
        self.addresses = {buffer.name: buffer.address for _, buffer in self.variables}
        steps = {text: Decoder(text, self).step() for text in {each.text for each in kernel.instructions}}
        self.steps = [steps[each.text] for each in kernel.instructions]

    def launch(self, grid, threads, shared_bytes, arguments, memory, seed=0):
        """An argument is its bytes. `seed` chooses the order in which waves run."""
        launch, (width, height, depth) = Launch(self, grid, threads, shared_bytes, arguments, memory), grid
        places = product(range(depth), range(height), range(width))
        try:
            run_programs((launch.workgroup_at(x, y, z) for z, y, x in places), seed, resident=2)
        finally:
            memory.buffers[:] = [buffer for buffer in memory.buffers if buffer.name not in ("kernarg", "scratch")]


@dataclass
class Workgroup:
    place: tuple
    size: int  # in waves
    shared: SharedMemory
    meeting: Meeting = field(default_factory=Meeting)


class Launch:
    def __init__(self, executable, grid, threads, shared_bytes, arguments, memory):
        self.executable, self.memory, self.directives = executable, memory, executable.kernel.directives
        self.waves = threads // executable.model.lanes
        self.shared_bytes = shared_bytes + self.directives["group_segment_fixed_size"]
        hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid)}
        hidden |= {f"hidden_group_size_{axis}": size for axis, size in zip("xyz", (threads, 1, 1))}
        segment, given = bytearray(self.directives["kernarg_size"] or 4), list(arguments)
        for offset, size, kind in executable.kernel.arguments:
            data = hidden.get(kind, 0).to_bytes(size, "little") if kind.startswith("hidden") else given.pop(0)
            if len(data) < size:
                raise ExecutionError(f"the argument at {offset} has {size} bytes, and is given {len(data)}")
            segment[offset : offset + size] = data[:size]
        if given:
            raise ExecutionError(f"the kernel takes {len(given)} arguments fewer than it is given")
        self.segment, self.kernarg = _in_memory("kernarg", segment)
        memory.buffers += [self.kernarg, *(buffer for _, buffer in executable.variables)]

    def workgroup_at(self, *place):
        group = Workgroup(place, self.waves, SharedMemory(self.shared_bytes, self.waves))
        return [Wave(self, group, index).run() for index in range(self.waves)]

    def first_scalars(self, place, wave):
        """See "Initial Kernel Execution State" in LLVM's guide to its AMDGPU back end."""
        registers, at, address = [_UNDEFINED] * 128, 0, self.kernarg.address
        known = {"private_segment_buffer": [0, 0, 0, PER_LANE], "kernarg_segment_ptr": [address % 2**32, address >> 32]}
        for name, count in _USER_REGISTERS.items():
            if self.directives.get(f"user_sgpr_{name}"):
                registers[at : at + count] = known.get(name, registers[at : at + count])
                at += count
        if self.executable.family is RDNA4:
            registers[TTMP + 7 : TTMP + 10] = place[2] << 16 | place[1], wave << 25, place[0]
        else:
            asked = [n for n, axis in zip(place, "xyz") if self.directives[f"system_sgpr_workgroup_id_{axis}"]]
            asked += [0] * self.directives.get("system_sgpr_private_segment_wavefront_offset", 0)
            at = self.directives["user_sgpr_count"]
            registers[at : at + len(asked)] = asked
        registers[EXEC:] = 0xFFFFFFFF, 0xFFFFFFFF * (self.executable.model.lanes == 64)
        return registers


class Wave:
    def __init__(self, launch, group, index):
        self.launch, self.group, self.index, self.memory = launch, group, index, launch.memory
        self.lane = launch.executable.model.lane
        self.s, self.scc = launch.first_scalars(group.place, index), False
        self.v = np.full((SCALARS, self.lane.size), _UNDEFINED, "u4")
        self.v[0] = index * self.lane.size + self.lane
        self.exec_changed()
        self.clock, self.counters, self.signalled = Clock(index, group.size), Counters(), None
        self.unseen_stores, self.scratch = deque(), None
        self.polled = None  # the version of global memory that it last polled, in this iteration of a loop
        self.last_polled, self.polls, self.iterations = None, 0, 0

    def exec_changed(self):
        """`enabled` is True if all lanes are active, which NumPy does sooner."""
        self.active = lanes_of(self.s[EXEC + 1] << 32 | self.s[EXEC], self.lane.size)
        self.enabled = bool(self.active.all()) or self.active

    def scratch_addresses(self, d, offsets):
        size = self.launch.directives["private_segment_fixed_size"]
        if ((offsets < 0) | (offsets >= size))[self.active if offsets.size > 1 else ...].any():
            raise d.fault(f"it is outside a lane's {size} bytes of scratch memory")
        if self.scratch is None:
            self.scratch = _in_memory("scratch", b"\xff" * size * self.lane.size)
            self.memory.buffers.append(self.scratch[1])
        return (self.scratch[1].address + size * self.lane + offsets).astype("u8")

    def hold_store(self, d, write):
        """Until it is waited for, or until the wave itself could tell."""

        def finish():
            if self.unseen_stores and self.unseen_stores[0] is write:
                self.unseen_stores.popleft()()

        self.unseen_stores.append(write)
        self.counters.start(d, "stores", finish=finish)

    def land_stores(self):
        while self.unseen_stores:
            self.unseen_stores.popleft()()

    def run(self):
        executable, awaited, at = self.launch.executable, self.counters.awaited, 0
        steps, instructions = executable.steps, executable.kernel.instructions
        try:
            while True:
                step = steps[at]
                if awaited and not awaited.keys().isdisjoint(step.registers):
                    self.counters.check(step.registers)
                outcome = step.run(self)
                if outcome is None:
                    at += 1
                elif type(outcome) is not int:
                    yield from outcome
                    at += 1
                elif outcome == len(steps):
                    return self._end()
                else:
                    if outcome <= at:
                        yield from self._repeat()
                    at = outcome
        except ExecutionError as error:
            where = f"line {instructions[at].line} of the assembly, in wave {self.index} of program {self.group.place}"
            message = f"{error.message}\n  at `{instructions[at].text}`, {where}"
            raise ExecutionError(message, instructions[at].location) from None

    def _repeat(self):
        """At the end of a loop's iteration. One that polls memory lets others run, and sleeps if nothing changes."""
        self.iterations += 1
        memory, version, self.polled = self.memory, self.polled, None
        if version is not None:
            self.polls, self.last_polled = self.polls + 1 if version == self.last_polled else 0, version
            changes = Wait(lambda: memory.version != version, "memory never changes", None, times_out=True)
            yield changes if self.polls >= _IDLE_POLLS else None
        if self.iterations > _MOST_ITERATIONS:
            raise ExecutionError("a loop does not end")

    def _end(self):
        self.land_stores()
        if any(access.finish for access in self.counters.queues["loads"]):
            raise ExecutionError("a wave ends while a direct load may still write LDS, which another program may get")
        if self.signalled:
            raise ExecutionError("a wave ends without waiting for a barrier that it has signalled")
        if self.scratch:
            self.memory.buffers.remove(self.scratch[1])
