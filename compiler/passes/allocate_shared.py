"""Places the buffers of lane IR in shared memory, letting those that are never alive together overlap.

It assumes that each operation names the buffers that it touches, also while it is still in flight, and that a buffer
which begins inside a loop carries nothing into the next iteration.

    kernel scratch(%address: int32[1]) {stage='lanes'}:
      %0 = shared.base buffer=#whole_time
      %1 = shared.base buffer=#early
      %2: fp32[1] = shared.load %address, offsets=(0,), reads=(#early,)
      %3 = shared.base buffer=#late
      %4: fp32[1] = shared.load %address, offsets=(0,), reads=(#late, #whole_time)
    #whole_time = compiler.ir.lanes.Buffer(size=4096)
    #early = compiler.ir.lanes.Buffer(size=2048)
    #late = compiler.ir.lanes.Buffer(size=1024)

needs 6144 bytes, and its buffers become

    #whole_time = compiler.ir.lanes.Buffer(size=4096, offset=0)
    #early = compiler.ir.lanes.Buffer(size=2048, offset=4096)
    #late = compiler.ir.lanes.Buffer(size=1024, offset=4096)
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ..ir import Block, Function, Op, OutOfResources, compiler_pass
from ..ir.lanes import Buffer

# Reusing memory costs a barrier, so small buffers each keep their own, up to a total of `spare_bytes`.
_SMALL = 512

SHARED_MEMORY = "shared memory"  # the name of this resource in an `OutOfResources`


def touched_buffers(op: Op) -> tuple[Buffer, ...]:
    return (*op.attrs.get("reads", ()), *op.attrs.get("writes", ()))


@dataclass
class _Life:
    start: int
    end: int
    partition: Block | None


def _lifetimes(function: Function) -> dict[Buffer, _Life]:
    lives: dict[Buffer, _Life] = {}
    clock = itertools.count()

    def visit(block: Block, partition: Block | None) -> None:
        for op in block.ops:
            now = next(clock)
            if op.name == "shared.base":
                lives[op.attrs["buffer"]] = _Life(now, now, partition)
            for buffer in touched_buffers(op):
                lives.setdefault(buffer, _Life(now, now, partition)).end = now
            for region in op.regions:
                visit(region, region if op.name == "partitions" else partition)
            if op.name in ("for", "while", "partitions"):
                end = next(clock)
                for life in lives.values():
                    if life.start < now < life.end:
                        life.end = end

    visit(function.body, None)
    return lives


def _place(lives: dict[Buffer, _Life], apart: set[Buffer]) -> int:
    placed: list[Buffer] = []
    for buffer in sorted(lives, key=lambda buffer: (-buffer.alignment, -buffer.size)):
        own, offset = lives[buffer], 0
        for other in sorted(placed, key=lambda other: other.offset):
            life = lives[other]
            concurrent = own.partition is not life.partition and None not in (own.partition, life.partition)
            together = concurrent or own.start <= life.end and life.start <= own.end or {buffer, other} <= apart
            if together and offset < other.offset + other.size and other.offset < offset + buffer.size:
                offset = -(-(other.offset + other.size) // buffer.alignment) * buffer.alignment
        buffer.offset = offset
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=0)


@compiler_pass
def allocate_shared(function: Function, limit: int, spare_bytes: int) -> int:
    """Sets each buffer's `offset`, and returns the bytes needed."""
    lives = _lifetimes(function)
    small = [buffer for buffer in lives if buffer.size <= _SMALL]
    totals = itertools.accumulate(buffer.size for buffer in small)
    size = _place(lives, {buffer for buffer, total in zip(small, totals) if total <= spare_bytes})
    if size > limit and (size := _place(lives, set())) > limit:
        raise OutOfResources(size, limit, SHARED_MEMORY)
    return size
