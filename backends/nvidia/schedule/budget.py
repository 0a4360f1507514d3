"""Shares a multiprocessor's registers and shared memory among a specialised kernel's warp partitions and rings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ....compiler.cost.chip import Chip
from ....compiler.cost.registers import BESIDE_TILES, RegisterPressure, registers_to_multiply, result_registers
from ....compiler.cost.residency import registers_for, rounded_registers, shared_for
from ....compiler.cost.rings import depths_to_try, programs_to_try
from ....compiler.ir import Function
from ....compiler.ir.planned import Ring
from ....compiler.layout.registers import REGISTER_BYTES, Team
from ....compiler.lowering.rings import slot_sizes
from ....compiler.passes.program_order import deals_out_tiles
from ....compiler.schedule.fetches import Fetch
from ..copies.misaligned import shifting_registers
from ..matrix.atoms import WGMMA_ROWS, NvidiaHardware, uses_wgmma, widest_wgmma
from ..matrix.descriptors import depth_in_bytes
from ..matrix.tcgen05 import COLUMNS, has_tcgen05_dots
from ..targets import TILE_ALIGNMENT, WARP, WARPGROUP, WIDEST_SWIZZLE
from .hand_overs import hand_over_stages

_MOST_REGISTERS = 240  # of a consumer: what two warpgroups of them can have beside the leanest producer
_SMALL_BUFFERS = 1024  # left for mbarriers and reductions
# Registers for a producer that only starts TMA, at the least and with room to spare, and one that computes addresses.
_LEANEST_PRODUCER, _LEAN_PRODUCER, _BUSY_PRODUCER = 24, 40, 104


def enough_warps(function: Function, team: Team, has_producer: bool, chip: Chip) -> int:
    """The team's, or twice as many where the tiles would not fit their registers. One warpgroup also becomes two where
    it would have a multiprocessor to itself and leave it idle between its tiles."""
    warps, heights = team.subgroups, [op.result.shape[-2] for op in function.body.walk() if op.name == "dot"]
    if warps > WARPGROUP or not heights or not function.allows("extra-warps"):
        return warps
    if RegisterPressure(function, team.size).is_crowded(chip.thread_registers, shifting_registers(function, warps)):
        return 2 * warps
    # A loop that fetches nothing ahead needs a second program to hide its loads, more than it needs registers.
    may_share_out = warps == WARPGROUP and min(heights) >= 2 * WGMMA_ROWS and has_producer
    is_crowded = registers_to_multiply(function.body, team.size) >= _MOST_REGISTERS
    return 2 * warps if may_share_out and (is_crowded or deals_out_tiles(function)) else warps


@dataclass(frozen=True)
class RegisterSplit:
    at_launch: int
    consumer: int
    producer: int


def _at_launch(hardware: NvidiaHardware, resident: int) -> int:
    """The registers of every thread, the producers' included, before any have moved."""
    return registers_for(hardware.chip, Team(WARP, hardware.team.subgroups + WARPGROUP), resident)


def room_for_tiles(hardware: NvidiaHardware, resident: int) -> int:
    """The registers that a consumer can give to its dots' tiles."""
    groups = hardware.team.subgroups // WARPGROUP
    most = (_at_launch(hardware, resident) * (groups + 1) - _LEANEST_PRODUCER) // groups
    return min(_MOST_REGISTERS, rounded_registers(hardware.chip, most)) - BESIDE_TILES


def split_registers(
    function: Function, hardware: NvidiaHardware, resident: int, busy_producer: bool
) -> RegisterSplit | None:
    """None if there is nothing to gain from moving registers."""
    team, rounded = hardware.team, partial(rounded_registers, hardware.chip)
    groups, at_launch = team.subgroups // WARPGROUP, _at_launch(hardware, resident)
    total = at_launch * (groups + 1)
    spare = rounded(total - groups * registers_to_multiply(function.body, team.size))
    wanted = _BUSY_PRODUCER if busy_producer else _LEAN_PRODUCER
    producer = min(at_launch, max(_LEAN_PRODUCER + 16 if busy_producer else _LEANEST_PRODUCER, min(spare, wanted)))
    consumer = min(_MOST_REGISTERS, rounded((total - producer) // groups))
    if consumer <= at_launch:
        return None
    return RegisterSplit(at_launch, consumer, min(at_launch, rounded(total - groups * consumer)))


class SharedPlan(NamedTuple):
    stages: dict[Ring, int]
    staging_slots: int
    resident: int  # programs on a multiprocessor at once
    size: int  # bytes, of the rings and the staging slots
    limit: int  # for those and all other buffers, if that many programs are to fit


def staging_slot(function: Function) -> int:
    """In bytes: a warp's rows of an accumulator, as wide as the widest swizzle."""
    return (WARP if has_tcgen05_dots(function) else WGMMA_ROWS // WARPGROUP) * WIDEST_SWIZZLE


def shared_to_keep_out_others(columns: int, chip: Chip) -> int:
    """The bytes of shared memory with which no more programs share a multiprocessor than its tensor memory has room
    for. Another would start and then wait for its columns, so a grid that is meant to run all at once might never."""
    return shared_for(chip, COLUMNS // columns + 1) + 1


def _fragment_registers(function: Function) -> int:
    """The most that a thread holds of the operands of mma.sync: two steps along K, of which one is being loaded."""
    tiled = [mma for op in function.body.walk() if (mma := op.attrs.get("mma")) and mma.atom.b]
    steps = [sum(mma.subgroup_tile[:2]) * depth_in_bytes(mma.atom) for mma in tiled]
    return 2 * max(steps, default=0) // REGISTER_BYTES // WARP


def shared_plans(
    function: Function, fetches: Sequence[Fetch], hardware: NvidiaHardware, stages: int | None, persistent: bool
) -> Iterator[SharedPlan]:
    """From the best to the most frugal, for the caller to try until its other buffers fit too."""
    team = hardware.team
    looped = {fetch.ring: sum(slot_sizes(fetch.ring, TILE_ALIGNMENT)) for fetch in fetches if fetch.in_loop}
    once = {fetch.ring: sum(slot_sizes(fetch.ring, TILE_ALIGNMENT)) for fetch in fetches if not fetch.in_loop}
    per_stage, fixed, slot = sum(looped.values()), sum(once.values()), team.subgroups * staging_slot(function)
    leaves_gaps = sum("mma" in op.attrs for op in function.body.walk()) > 1  # where warps compute between their dots
    widest = max((op.attrs["mma"].mma_shape[1] for op in function.body.walk() if uses_wgmma(op)), default=0)
    needed = result_registers(function.body, team.size) + (0 if widest else _fragment_registers(function))
    for resident in programs_to_try(deals_out_tiles(function), leaves_gaps):
        crowded = needed > room_for_tiles(hardware, resident)
        if resident > 1 and (crowded or widest > widest_wgmma(_at_launch(hardware, resident))):
            continue
        # Tensor memory is allocated in powers of two.
        handed = hand_over_stages(function, COLUMNS >> (resident - 1).bit_length(), persistent)
        if handed is None:
            continue
        share = shared_for(hardware.chip, resident)
        room = share - _SMALL_BUFFERS - fixed
        for depth in depths_to_try(stages, (room - slot) // per_stage, resident, leaves_gaps, hardware.chip):
            left = room - depth * per_stage
            ahead = persistent and left - fixed >= 2 * slot  # fetch the next program's tiles early too
            most_slots = max(count for count in (1, 2, 4) if count * slot <= left - ahead * fixed)
            for early, slots in dict.fromkeys([(ahead, most_slots), (False, 1)]):
                depths = dict.fromkeys(looped, depth) | dict.fromkeys(once, 1 + early) | handed
                size = depth * per_stage + (1 + early) * fixed + slots * slot
                yield SharedPlan(depths, slots, resident, size, share)
