"""Shares a multiprocessor's registers and shared memory among a specialised kernel's roles and rings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...compiler.ir import Block, Function, OutOfResources
from ...compiler.ir.planned import Ring
from ...compiler.layout.registers import Team
from ...compiler.lowering.rings import slot_sizes
from .atoms import WGMMA_ROWS
from .hopper_lowering import STAGING_SLOT
from .overlap import registers_of
from .roles import Fetch
from .targets import WARP, WARPGROUP, NvidiaTarget

_REGISTER_FILE, _MOST_REGISTERS, _REGISTER_STEP = 65536, 240, 8
_RESERVED_SHARED = 1024  # the system's share of each resident program's shared memory
_SMALL_BUFFERS = 1024  # left for mbarriers and reductions
_DEEPEST_DEFAULT = 6
_LEAN_PRODUCER, _BUSY_PRODUCER = 40, 104  # registers for one that only starts TMA, and one that computes addresses
_BESIDE_TILES = 48  # registers that a consumer needs for all but its dots' tiles
_CROWDED = 200  # registers of dots' results per thread, from which a kernel would spill


def tile_registers(block: Block, team: Team) -> int:
    """Roughly the most that a thread holds of dots' results at once: all those of one block."""
    dots = [op for op in block.ops if op.name == "dot"]
    chained = {dot.operands[2] for dot in dots}
    own = registers_of([dot.result for dot in dots if dot.result not in chained], team)
    return max([own, *(tile_registers(region, team) for op in block.ops for region in op.regions)])


def enough_warps(function: Function, warps: int) -> int:
    """`num_warps`, or two warpgroups where one could not hold the accumulators."""
    tall = all(op.result.shape[-2] >= 2 * WGMMA_ROWS for op in function.body.walk() if op.name == "dot")
    crowded = tile_registers(function.body, Team(WARP, warps)) >= _CROWDED - _BESIDE_TILES // 2
    return 2 * warps if warps == WARPGROUP and tall and crowded else warps


@dataclass(frozen=True)
class RegisterSplit:
    at_launch: int
    consumer: int
    producer: int


def split_registers(function: Function, team: Team, resident: int, busy_producer: bool) -> RegisterSplit | None:
    """None if every thread can have all that it could use."""
    groups = team.subgroups // WARPGROUP

    def rounded(count: int) -> int:
        return count // _REGISTER_STEP * _REGISTER_STEP

    at_launch = rounded(_REGISTER_FILE // (resident * (groups + 1) * WARPGROUP * WARP))
    if at_launch > _MOST_REGISTERS:
        return None
    total = at_launch * (groups + 1)
    spare = rounded(total - groups * (tile_registers(function.body, team) + _BESIDE_TILES))
    producer = max(_LEAN_PRODUCER, min(spare, at_launch, _BUSY_PRODUCER if busy_producer else 0))
    consumer = min(_MOST_REGISTERS, rounded((total - producer) // groups))
    return RegisterSplit(at_launch, consumer, producer) if consumer > at_launch else None


@dataclass(frozen=True)
class SharedPlan:
    stages: dict[Ring, int]
    staging_slots: int
    resident: int  # programs on a multiprocessor at once


def shared_plans(
    fetches: Sequence[Fetch], team: Team, target: NvidiaTarget, stages: int | None, persistent: bool
) -> Iterator[SharedPlan]:
    """From the best to the most frugal, for the caller to try until its other buffers fit too."""
    looped = {fetch.ring: sum(slot_sizes(fetch.ring)) for fetch in fetches if fetch.in_loop}
    once = {fetch.ring: sum(slot_sizes(fetch.ring)) for fetch in fetches if not fetch.in_loop}
    slot, limit = team.subgroups * STAGING_SLOT, target.shared_memory_limit
    if stages and max(looped.values()) * stages > limit:
        raise OutOfResources(max(looped.values()) * stages, limit, "shared memory")
    # A lone warpgroup leaves the tensor cores idle between its dots, unless another program fills in.
    for resident in (2, 1) if team.subgroups == WARPGROUP else (1,):
        room = (limit + _RESERVED_SHARED) // resident - _RESERVED_SHARED - _SMALL_BUFFERS - sum(once.values())
        deepest = min(stages or _DEEPEST_DEFAULT, (room - slot) // sum(looped.values()))
        for depth in range(deepest, 1 if resident == 1 else (stages or 3) - 1, -1):
            left = room - depth * sum(looped.values())
            ahead = persistent and left - sum(once.values()) >= 2 * slot  # fetch the next program's tiles early too
            slots = max(count for count in (1, 2, 4) if count * slot <= left - ahead * sum(once.values()))
            yield SharedPlan(dict.fromkeys(looped, depth) | dict.fromkeys(once, 1 + ahead), slots, resident)
            if ahead or slots > 1:
                yield SharedPlan(dict.fromkeys(looped, depth) | dict.fromkeys(once, 1), 1, resident)
