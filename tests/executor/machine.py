"""Launches a kernel's PTX: each warp is a generator that steps through the instructions for its 32 lanes."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilewright.backends.nvidia.simulation.matrices import SHARED_WINDOW
from tilewright.backends.nvidia.simulation.tcgen05 import TensorCore
from tilewright.backends.nvidia.simulation.warps import ThreadBlock, TiledMap, Warp
from tilewright.compiler.evaluate.memory import Buffer, Memory
from tilewright.compiler.evaluate.scheduler import Wait, run_programs
from tilewright.compiler.evaluate.shared_memory import Clock, SharedMemory
from tilewright.compiler.ir import ExecutionError

from . import accesses, control, floats, mbarriers, products, synchronisation  # noqa: F401 (they define the rules)
from .accesses import RANK_SHIFT
from .decoding import LANE, constant, decode, register_type
from .lane_order import LaneOrder
from .parser import Unsupported, parse

_UNDEFINED = 0xFFBD_FFBD_FFBD_FFBD  # what a register starts as: NaN in every float type, and no address
_EVERY_LANE = np.ones(32, bool)
_MOST_ITERATIONS = 200_000  # of all of a warp's loops, beyond which it is taken to hang
_ITERATION_TIME = 1_000_000  # nanoseconds: so long that a wait with a time limit soon ends
_IDLE_POLLS, _MOST_POLLS = 3, 2000  # of unchanged memory, before a warp sleeps and before it is taken to hang


@dataclass(frozen=True)
class Shape:
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    cluster: int | None = None  # blocks along x, where the launch says so and the kernel does not
    starts_early: bool = False  # whether the kernel before it on its stream may still be running


class Executable:
    """`strict` adds the rules that the manual has and Triton does without: see `TensorCore` and `LaneOrder`."""

    def __init__(self, ptx, strict=True):
        self.kernel, self.strict = parse(ptx), strict
        self.steps = [decode(instruction) for instruction in self.kernel.instructions]
        self.uses_tensor_memory = any(step.instruction.name.startswith("tcgen05") for step in self.steps)
        self.first_registers = [constant(_UNDEFINED, register_type(each.bits)) for each in self.kernel.registers]
        self.addresses, self.local_bytes, self.storage, self.buffers = {}, 0, [], []
        for variable in self.kernel.variables:
            self._place(variable)

    def _place(self, variable):
        if variable.space == "local":
            self.addresses[variable.name] = self.local_bytes
            self.local_bytes += variable.size + -variable.size % 16
        elif variable.space == "shared":
            if variable.size:
                raise Unsupported(f"{variable.name} is shared memory that the launch does not size")
        else:
            self.storage.append(data := np.zeros(variable.size + variable.alignment, "u1"))
            skip = -data.ctypes.data % variable.alignment
            data[skip : skip + len(variable.contents)] = list(variable.contents)
            self.addresses[variable.name] = data.ctypes.data + skip
            self.buffers.append(Buffer(variable.name, data.ctypes.data + skip, variable.size))

    def launch(self, shape, arguments, memory, seed=0):
        """An argument is its bytes, or a `TiledMap`. `seed` chooses the order in which warps run."""
        memory.buffers += self.buffers
        launch = Launch(self, shape, arguments, memory)
        (width, height, depth), size = shape.grid, launch.cluster_size
        firsts = product(range(depth), range(height), range(0, width, size))
        run_programs((launch.cluster_at(x, y, z) for z, y, x in firsts), seed, resident=2)


class Launch:
    def __init__(self, executable, shape, arguments, memory: Memory):
        self.executable, self.shape, self.memory = executable, shape, memory
        directives, parameters = executable.kernel.directives, executable.kernel.parameters
        self.cluster_size, *others = directives.get("reqnctapercluster", (shape.cluster or 1,))
        required, most = (math.prod(directives.get(name, (shape.threads,))) for name in ("reqntid", "maxntid"))
        has_whole_clusters = shape.cluster in (None, self.cluster_size) and shape.grid[0] % self.cluster_size == 0
        if shape.threads != required or shape.threads > most or not has_whole_clusters:
            raise ExecutionError(f"a launch of {shape} does not suit the kernel's directives {directives}")
        if shape.threads % 32 or math.prod(others) != 1:
            raise Unsupported("blocks must be whole warps, and clusters must lie along x")
        self.addresses, self.parameters, self.maps = dict(executable.addresses), bytearray(), {}
        for parameter, argument in zip(parameters, arguments, strict=True):
            self.parameters += bytes(-len(self.parameters) % parameter.alignment)
            self.addresses[parameter.name] = len(self.parameters)
            if isinstance(argument, TiledMap):
                self.maps[len(self.parameters)], argument = argument, bytes(parameter.size)
            if len(argument) < parameter.size:
                raise ExecutionError(f"{parameter.name} has {parameter.size} bytes, and is given {len(argument)}")
            self.parameters += argument[: parameter.size]

    def cluster_at(self, x, y, z):
        count, members, barrier = self.shape.threads // 32, {}, synchronisation.ClusterBarrier()
        everyone, warps = count * self.cluster_size, []
        for rank in range(self.cluster_size):
            block = Block(SharedMemory(self.shape.shared_bytes, everyone), rank, members, (x + rank, y, z), barrier)
            warps += [RunningWarp(self, block, n, Clock(rank * count + n, everyone)) for n in range(count)]
        return [warp.run() for warp in warps]


class Block(ThreadBlock):
    def __init__(self, shared, rank, cluster, place, cluster_barrier):
        super().__init__(shared, rank, cluster)
        self.place, self.cluster_barrier = place, cluster_barrier
        self.live_warps = self.spare_registers = 0
        self.meetings = {}  # by the number of a named barrier
        self.initialisations = {}  # of mbarriers, by address
        self.known_at_exit = 0  # a vector clock, of the warps that have exited
        self.has_waited_for_grid = False


class _StillInUse:
    """Global memory, to a warp that has not waited for the kernel before."""

    def _refuse(self, d, *operands):
        raise d.fault("global memory is accessed before griddepcontrol.wait")

    load = store = _refuse


class RunningWarp(Warp):
    def __init__(self, launch, block, index, clock):
        super().__init__(block, index, clock, _StillInUse() if launch.shape.starts_early else launch.memory)
        executable = launch.executable
        self.launch, self.strict, self.registers = launch, executable.strict, list(executable.first_registers)
        self.local = np.full((32, executable.local_bytes), 0xFF, "u1")
        self.tensor_core = TensorCore(self, self.strict) if executable.uses_tensor_memory else None
        self.register_count = executable.kernel.directives.get("maxnreg", (None,))[0]
        self.lane_order = LaneOrder(self)
        self.bulk_lane = self.product_lane = None  # which started the copies, or products, that it must commit
        self.cluster_phase = 0
        self.polled = None  # the version of global memory that it last polled, in this iteration of a loop
        self.last_polled, self.polls, self.iterations = None, 0, 0
        block.live_warps += 1

    def address_of(self, variable):
        if variable.space == "shared":
            return SHARED_WINDOW + (self.block.rank << RANK_SHIFT)
        return self.launch.addresses[variable.name]

    def special_register(self, name):
        shape, size, block = self.launch.shape, self.launch.cluster_size, self.block
        name, _, axis = name[1:].partition(".")
        value = {
            "tid": (32 * self.index + LANE, 0, 0),
            "ntid": (shape.threads, 1, 1),
            "ctaid": block.place,
            "nctaid": shape.grid,
            "clusterid": (block.place[0] // size, *block.place[1:]),
            "nclusterid": (shape.grid[0] // size, *shape.grid[1:]),
            "cluster_ctaid": (block.rank, 0, 0),
            "cluster_ctarank": block.rank,
            "cluster_nctarank": size,
            "dynamic_smem_size": shape.shared_bytes,
            "laneid": LANE,
            "globaltimer": (1 + self.iterations) * _ITERATION_TIME,
        }.get(name)
        if value is None:
            raise Unsupported(f"there is no model of %{name}")
        return np.broadcast_to(value["xyz".index(axis)] if axis else value, 32)

    def before_signal(self):
        if self.tensor_core and not self.strict:
            self.tensor_core.fence_after()
            self.tensor_core.fence_before()

    def run(self):
        """Lanes that a branch parts go on lowest address first, and meet again at the same instruction."""
        executable = self.launch.executable
        steps, end = executable.steps, len(executable.steps)
        at, active, parked = 0, None, {}
        try:
            while True:
                if parked:
                    at, active = self._next_lanes(steps, parked, at, active)
                if at == end:
                    break
                step, lanes = steps[at], active
                if step.guard:
                    lanes = step.guard(self) if active is None else step.guard(self) & active
                    if not (count := np.count_nonzero(lanes)):
                        at += 1
                        continue
                    lanes = None if count == 32 else lanes
                if step.is_collective and lanes is not None:
                    raise ExecutionError(f"only some lanes of a warp execute {step.instruction.name}")
                outcome = step.run(self, lanes)
                if outcome is None:
                    at += 1
                elif type(outcome) is int:
                    if lanes is not active and (rest := ~lanes if active is None else active & ~lanes).any():
                        parked[at + 1], active = parked.get(at + 1, False) | rest, lanes
                    if outcome <= at:
                        yield from self._repeat(step.instruction)
                    at = min(outcome, end)
                else:
                    yield from outcome
                    at += 1
        except ExecutionError as error:
            instruction = steps[at].instruction
            where = f"line {instruction.line} of the PTX, in warp {self.index} of program {self.block.place}"
            message = f"{error.message}\n  at `{instruction.text[:160]}`, {where}"
            raise ExecutionError(message, instruction.location) from None
        self.exit()

    def _next_lanes(self, steps, parked, at, active):
        parked[at] = parked.get(at, False) | (_EVERY_LANE if active is None else active)
        free = [index for index in parked if index < len(steps) and not steps[index].is_collective]
        at = min(free or parked)
        lanes = parked.pop(at)
        return at, lanes if parked else None

    def _repeat(self, instruction):
        """At the end of a loop's iteration. One that polls memory lets others run, and sleeps if nothing changes."""
        self.iterations += 1
        memory, version, self.polled = self.launch.memory, self.polled, None
        if version is not None:
            self.polls, self.last_polled = self.polls + 1 if version == self.last_polled else 0, version
            changes = Wait(lambda: memory.version != version, "memory never changes", instruction.location, True)
            yield changes if self.polls >= _IDLE_POLLS else None
        if self.iterations > _MOST_ITERATIONS or self.polls > _MOST_POLLS:
            raise ExecutionError("a loop does not end")

    def exit(self):
        super().exit()
        block = self.block
        block.live_warps -= 1
        block.cluster_barrier.exited.add(self.clock.subgroup)
        block.known_at_exit = np.maximum(block.known_at_exit, self.clock.known)
        if self.tensor_core:
            self.tensor_core.exit()
        if block.live_warps:
            return
        if (block.shared.loaded_at > block.known_at_exit[:, None]).any():
            raise ExecutionError("a program ends while another of its cluster may still load from its shared memory")
        if self.strict and any(each.current.finishers or each.completed.finishers for each in block.mbarriers.values()):
            raise ExecutionError(
                "a program ends while a copy or a tcgen05.commit may still signal one of its mbarriers"
            )
        if self.launch.shape.starts_early and not block.has_waited_for_grid:
            raise ExecutionError("a program ends with no griddepcontrol.wait, so the next kernel may overtake the last")
