"""How much shared memory a ring is worth.

Slots hide the latency of one program's loads. Other programs on the multiprocessor hide that too, and also whatever
else it waits for, so a slot that keeps a program out must be one that the loads really need.
"""

from __future__ import annotations

from ..ir import Op
from ..layout.hardware import Hardware
from .chip import Chip, roughly
from .registers import RegisterPressure
from .residency import ENOUGH_PROGRAMS, idle_shared, residency, shared_for

_OTHER_BUFFERS = 4096  # bytes, for conversions and reductions
_TINY_SLOT, _FOR_TINY_SLOTS = 4096, 4  # bytes; and the stages for such slots, whose iterations are over at once
_ENOUGH_SUBGROUPS = 4  # for each scheduler, to fill one another's gaps
# Slots that never stall: one is being filled, one is read, and one is held by the dot that is still running.
_STEADY = 3
_DOUBLE_BUFFERED = 2


def lets_more_in(size: int, smaller: int, pressure: RegisterPressure, hardware: Hardware) -> bool:
    """Whether a multiprocessor holds too few programs that have `size` bytes of tiles, and more of `smaller` ones."""
    chip, team, registers = hardware.chip, hardware.team, pressure.allocated(hardware.most_registers)
    now, then = (residency(chip, team, registers, tiles + _OTHER_BUFFERS).programs for tiles in (size, smaller))
    return 0 < now < then and now * team.subgroups < _ENOUGH_SUBGROUPS * chip.schedulers


def ring_depth(loop: Op, stages: int, slot_bytes: int, pressure: RegisterPressure, hardware: Hardware) -> int:
    """The `stages` that were asked for, or one fewer. That is for subgroups which compute between synchronous dots, and
    only if a program's remaining loads would by themselves keep its multiprocessor's share of memory busy."""
    dots, chip = [op for op in loop.walk() if op.name == "dot"], hardware.chip
    leaves_gaps = len(dots) > 1 and all(not dot.attrs["mma"] or dot.attrs["mma"].atom.b for dot in dots)
    if not leaves_gaps or (stages - 2) * slot_bytes < chip.bytes_in_flight // chip.multiprocessors:
        return stages
    held = {tile for dot in dots for tile in (dot.a, dot.b)} - loop.body.defined()  # these are in shared memory too
    size = stages * slot_bytes + sum(tile.type.numel * tile.dtype.itemsize for tile in held)
    return stages - lets_more_in(size, size - slot_bytes, pressure, hardware)


def depth_for_tiny_slots(stages: int, slot_bytes: int, pressure: RegisterPressure, hardware: Hardware) -> int:
    """Two stages leave such a loop waiting for memory in every iteration. More are free if they keep no program out."""
    room = idle_shared(hardware.chip, hardware.team, pressure.allocated(hardware.most_registers))
    return _FOR_TINY_SLOTS if stages == 2 and 0 < slot_bytes <= min(_TINY_SLOT, room // _FOR_TINY_SLOTS) else stages


# The rest is for rings that producers fill.


def repays_producers(slot_bytes: int, chip: Chip) -> bool:
    """For synchronous dots with work between them. Producers' threads and registers keep other programs out, which
    is no loss once a steady ring takes about half of the shared memory."""
    return slot_bytes >= roughly(shared_for(chip, ENOUGH_PROGRAMS - 1) / _STEADY)


def programs_to_try(is_lone: bool, leaves_gaps: bool) -> range:
    """On a multiprocessor, the best first. A program `is_lone` if its grid is made to have one for each."""
    return range(1 if is_lone and not leaves_gaps else ENOUGH_PROGRAMS, 0, -1)


def depths_to_try(asked: int | None, fitting: int, programs: int, leaves_gaps: bool, chip: Chip) -> range:
    """The best first, where each of so many `programs` has room for `fitting` slots. None may be worth having, and
    then fewer programs should share the room.

    A kernel's `num_stages` was tuned for rings that cost the computing subgroups something, and these cost only room.
    But where it `leaves_gaps` between its dots, other programs must fill them, which is worth more than depth."""
    keeps_to_it = leaves_gaps or programs > 1 and (asked or 0) < _STEADY  # a lone program's room is of no other use
    deepest = asked if asked and keeps_to_it else max(asked or 0, chip.deepest_ring)
    steady = min(deepest, max(_STEADY, (asked or 0) - 1))
    shallowest = _DOUBLE_BUFFERED if programs == 1 or leaves_gaps else steady
    return range(min(deepest, fitting), shallowest - 1, -1)
