"""How much shared memory a ring is worth, where the threads that compute also fill it.

Slots hide the latency of one program's loads. Other programs on the multiprocessor hide that too, and also whatever
else it waits for, so a slot that keeps a program out must be one that the loads really need.
"""

from __future__ import annotations

from ..ir import Op
from ..layout.hardware import Hardware
from .registers import BESIDE_TILES, RegisterPressure
from .residency import idle_shared, residency

_OTHER_BUFFERS = 4096  # bytes, for conversions and reductions
_TINY_SLOT, _FOR_TINY_SLOTS = 4096, 4  # bytes; and the stages for such slots, whose iterations are over at once
_ENOUGH_SUBGROUPS = 4  # for each scheduler, to fill one another's gaps


def lets_more_in(size: int, smaller: int, pressure: RegisterPressure, hardware: Hardware) -> bool:
    """Whether a multiprocessor holds too few programs that have `size` bytes of tiles, and more of `smaller` ones."""
    chip, team, registers = hardware.chip, hardware.team, min(pressure.peak + BESIDE_TILES, hardware.most_registers)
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
    room = idle_shared(hardware.chip, hardware.team, min(pressure.peak + BESIDE_TILES, hardware.most_registers))
    return _FOR_TINY_SLOTS if stages == 2 and 0 < slot_bytes <= min(_TINY_SLOT, room // _FOR_TINY_SLOTS) else stages
