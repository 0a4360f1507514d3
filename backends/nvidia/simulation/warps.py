"""A warp's instructions on shared memory: matrix loads, asynchronous copies, mbarriers and proxy fences.

They are written from the PTX ISA manual, and know nothing of lane IR, so that the tests can run real PTX on the same
models. Asynchronous work lands only when something waits for it. Addresses are offsets in shared memory, and `op`
gives an error its name and its place.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ....compiler.evaluate.memory import Memory
from ....compiler.evaluate.scheduler import Thread, Wait
from ....compiler.evaluate.shared_memory import Clock, SharedMemory
from ....compiler.ir import ExecutionError, Op
from ....compiler.ir.numbers import Array, storage
from ....compiler.ir.types import integer
from .matrices import SHARED_WINDOW, SharedMatrix, operand_addresses, swizzled_address

Finisher = Callable[[], None]
_OPERAND_BYTES = 32  # along K, of one wgmma or tcgen05.mma


@dataclass
class Group:
    """Asynchronous work that is committed, and waited for, together."""

    finishers: list[Finisher] = field(default_factory=list)
    done: bool = False


class Queue:
    def __init__(self) -> None:
        self.open, self.committed = Group(), list[Group]()

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = Group()

    def wait(self, pending: int) -> None:
        while len(self.committed) > pending:
            group = self.committed.pop(0)
            for finish in group.finishers:
                finish()
            group.done = True


@dataclass
class Signal:
    """What the arrivals of an mbarrier's phase pass on to those who wait for it."""

    told: Array = 0  # a vector clock
    finishers: list[Finisher] = field(default_factory=list)
    progress: Array = 0  # of the tensor cores, as `tcgen05.py` counts it


@dataclass
class Mbarrier:
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0
    current: Signal = field(default_factory=Signal)
    completed: Signal = field(default_factory=Signal)

    def settle(self) -> None:
        if self.pending == 0 and self.bytes_due == 0:
            self.current.finishers[:0] = self.completed.finishers  # of a phase that nobody waited for
            self.completed, self.current = self.current, Signal(self.current.told, [], self.current.progress)
            self.phase, self.pending = self.phase + 1, self.count


class FenceLog:
    """What each warp's fences vouch for. That only grows, and counts only for those who know that the fence has run."""

    def __init__(self) -> None:
        self.by_warp: dict[int, tuple[list[int], list[Array]]] = {}

    def add(self, clock: Clock, covered: Array) -> None:
        times, entries = self.by_warp.setdefault(clock.subgroup, ([], []))
        times.append(int(clock.known[clock.subgroup]))
        entries.append(covered)

    def known_to(self, clock: Clock, least: Array) -> Array:
        for warp, (times, entries) in self.by_warp.items():
            if count := bisect_right(times, clock.known[warp]):
                least = np.maximum(least, entries[count - 1])
        return least


class ThreadBlock:
    """What a program's warps share. Clocks count the warps of its whole cluster."""

    def __init__(self, shared: SharedMemory, rank: int = 0, cluster: dict[int, ThreadBlock] | None = None) -> None:
        self.shared, self.rank, self.cluster = shared, rank, {} if cluster is None else cluster
        self.cluster[rank] = self
        self.mbarriers: dict[int, Mbarrier] = {}
        self.proxy_fences = FenceLog()
        self.tensor_memory: Any = None  # which `tcgen05.py` makes for a kernel that uses it

    def mbarrier(self, op: Op, address: int) -> Mbarrier:
        if address not in self.mbarriers:
            raise ExecutionError(f"{op.name} on an mbarrier that is not initialised", op.location)
        return self.mbarriers[address]


@dataclass(frozen=True)
class TiledMap:
    """A tensor map, as cuTensorMapEncodeTiled takes it. Each tuple starts with the innermost dimension."""

    base: int
    itemsize: int
    extents: Sequence[int]
    strides: Sequence[int]  # in bytes, of all dimensions but the first
    box: Sequence[int]
    swizzle: int  # bytes in a row of shared memory; 16 is no swizzle

    def elements(self, op: Op, corner: Sequence[int], start: int) -> tuple[Array, Array, Array]:
        """The address of each element of a box in global memory, whether it is in bounds, and the place of each 16
        bytes in shared memory."""
        pointers, inside = np.full(1, self.base, "u8"), np.ones(1, bool)
        steps = (self.itemsize, *self.strides)
        for first, size, extent, step in reversed(list(zip(corner, self.box, self.extents, steps, strict=True))):
            index = first + np.arange(size)
            pointers = (pointers[:, None] + index.astype("u8") * np.uint64(step)).ravel()
            inside = (inside[:, None] & (index >= 0) & (index < extent)).ravel()
        if start % 128 or any(size % 16 for size in (int(pointers[0]), self.box[0] * self.itemsize, *self.strides)):
            raise ExecutionError(f"{op.name} with a misaligned box", op.location)
        places = start + SHARED_WINDOW + np.arange(0, pointers.size * self.itemsize, 16)
        return pointers, inside, swizzled_address(places, self.swizzle) - SHARED_WINDOW


class Warp:
    strict = True  # whether to enforce the rules of the manual that Triton does without

    def __init__(self, block: ThreadBlock, index: int, clock: Clock, memory: Memory) -> None:
        self.block, self.index, self.clock, self.memory, self.shared = block, index, clock, memory, block.shared
        self.copies, self.products = Queue(), Queue()  # of cp.async and of wgmma
        self.reading, self.writing = Queue(), Queue()  # the two halves of TMA's stores
        self.has_wgmma_fence = False
        self.progress: Array = 0  # all that its waits on mbarriers have told it of the tensor cores

    def exit(self) -> None:
        if any(group.finishers for group in (*self.reading.committed, self.reading.open)):
            raise ExecutionError("the program ends while TMA still reads its shared memory")
        self.writing.wait(0)

    def ldmatrix(self, op: Op, rows: Array, transposed: bool) -> Array:
        """From the addresses of each matrix's 8 rows, (matrices, lanes, 2) halves of registers."""
        matrices = self.shared.load(op, self.clock, rows, 16).view("u2")
        return (matrices.transpose(0, 2, 1) if transposed else matrices).reshape(-1, 32, 2)

    def stmatrix(self, op: Op, rows: Array, halves: Array, transposed: bool) -> None:
        matrices = halves.reshape(-1, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if transposed else matrices
        self.shared.store(op, self.clock, rows, np.ascontiguousarray(matrices).view("u1"))

    def cp_async(self, op: Op, targets: Array, data: Array) -> None:
        """`data` has each target's bytes along its last axis."""
        claimed = self.shared.begin_copy(op, self.clock, targets, data.shape[-1])
        self.copies.open.finishers.append(lambda: self.shared.land(self.clock, targets, data, claimed))

    def cp_async_arrive(self, barrier: Mbarrier) -> None:
        """Hands the copies that are not committed to the barrier's phase."""
        known, own = self.clock.known, self.clock.subgroup
        time, finishers, self.copies.open.finishers = known[own], self.copies.open.finishers, []

        def land() -> None:
            now, known[own] = known[own], time
            for finish in finishers:
                finish()
            known[own] = now

        barrier.current.finishers.append(land)

    def arrive(self, op: Op, barrier: Mbarrier, count: int) -> None:
        told = self.clock.release()
        while count:  # each lane arrives by itself, so a warp may finish one phase and go on into the next
            if not barrier.pending:
                raise ExecutionError(f"{op.name}: an mbarrier gets more arrivals than it counts", op.location)
            taken = min(count, barrier.pending)
            barrier.pending, count = barrier.pending - taken, count - taken
            barrier.current.told = np.maximum(barrier.current.told, told)
            barrier.settle()

    def wait(self, op: Op, barrier: Mbarrier, parity: int) -> Thread:
        yield Wait(lambda: barrier.phase % 2 != parity, "an mbarrier's phase never completes", op.location)
        signal = barrier.completed
        self.clock.acquire(signal.told)
        self.progress = np.maximum(self.progress, signal.progress)
        while signal.finishers:
            signal.finishers.pop(0)()

    def proxy_fence(self) -> None:
        """It covers this warp's stores so far, and those of others that it has synchronised with."""
        self.block.proxy_fences.add(self.clock, self.clock.release())

    def fenced_times(self, block: ThreadBlock) -> Array:
        """For each warp, the time after which its accesses are not ordered with what this one starts now."""
        return block.proxy_fences.known_to(self.clock, np.zeros_like(self.clock.known))

    def begin_asynchronous_read(self, op: Op, words: Array, group: Group, block: ThreadBlock | None = None) -> None:
        """Nothing may overwrite the words until the group is waited for."""
        block = block or self.block
        shared = block.shared
        shared.note_read(op, self.clock, words)
        writer = shared.writer[words]
        if ((writer >= 0) & (shared.written_at[words] > self.fenced_times(block)[writer])).any():
            raise ExecutionError(f"{op.name} reads stores to shared memory that no proxy fence follows", op.location)
        shared.held[words] += 1
        # A warp that waits for its own read passes that on from then. Others learn of tcgen05's from an mbarrier.
        is_own = any(group is queue.open for queue in (self.products, self.reading))

        def finish() -> None:
            shared.held[words] -= 1
            if is_own:
                shared.read_at[self.clock.subgroup, words] = self.clock.known[self.clock.subgroup]

        group.finishers.append(finish)

    def shared_operand(
        self,
        op: Op,
        matrix: SharedMatrix,
        rows: range,
        itemsize: int,
        transposed: bool,
        group: Group,
        block: ThreadBlock | None = None,
        size: int = _OPERAND_BYTES,
    ) -> Array:
        """The `size` bytes of each row that a matrix instruction reads."""
        shared = (block or self.block).shared
        addresses = operand_addresses(matrix, rows, size // itemsize, itemsize, transposed)
        step = 16 // itemsize
        heads = addresses[::step] if transposed else addresses[:, ::step]
        self.begin_asynchronous_read(op, shared.words(op, heads, 16), group, block)
        return shared.bytes.view(f"u{itemsize}").take(addresses // itemsize).view("u1")

    def check_wgmma_fence(self, op: Op) -> None:
        if not self.has_wgmma_fence:
            raise ExecutionError("a wgmma follows other use of its registers with no wgmma.fence", op.location)

    def wgmma_commit(self) -> None:
        self.products.commit()
        self.has_wgmma_fence = False

    def bulk_load(
        self, op: Op, map: TiledMap, corner: Sequence[int], start: int, to: Sequence[tuple[ThreadBlock, Mbarrier]]
    ) -> None:
        """A box goes to the same place in each of the blocks, and its bytes are counted on the barrier beside it."""
        pointers, inside, chunks = map.elements(op, corner, start)
        dtype = integer(8 * map.itemsize, signed=False)
        data = self.memory.load(op, pointers, inside, storage(dtype).type(0), dtype).view("u1").reshape(-1, 16)

        def land(shared: SharedMemory, words: Array) -> None:
            shared.land(self.clock, chunks, data, words)
            shared.written_at[words] = 0  # the copy engine's writes need no proxy fence

        for block, barrier in to:
            words = block.shared.begin_copy(op, self.clock, chunks, 16)
            if self.strict and (block.shared.loaded_at.take(words, 1) > self.fenced_times(block)[:, None]).any():
                raise ExecutionError(f"{op.name} overwrites what was loaded, with no proxy fence between", op.location)
            barrier.current.finishers.append(partial(land, block.shared, words))
            barrier.bytes_due -= data.size
            barrier.settle()

    def bulk_store(self, op: Op, map: TiledMap, corner: Sequence[int], start: int) -> None:
        pointers, inside, chunks = map.elements(op, corner, start)
        dtype = integer(8 * map.itemsize, signed=False)
        self.begin_asynchronous_read(op, self.shared.words(op, chunks, 16), self.reading.open)
        data = self.shared.units(16)[chunks // 16].view(storage(dtype))
        self.writing.open.finishers.append(lambda: self.memory.store(op, pointers, inside, data, dtype))

    def bulk_commit(self) -> None:
        self.reading.commit()
        self.writing.commit()

    def bulk_wait(self, pending: int, complete: bool) -> None:
        self.reading.wait(pending)
        if complete:
            self.writing.wait(pending)
