"""How many programs fit a multiprocessor at once, and what each may then have of it."""

from __future__ import annotations

from typing import NamedTuple

from ..layout.registers import Team
from .chip import Chip

ENOUGH_PROGRAMS = 3  # on a multiprocessor: one can then load, one compute and one store
_SHARE_FOR_RINGS = 0.8  # of shared memory; the rest is for conversions and reductions


class Residency(NamedTuple):
    programs: int
    limit: str  # what keeps one more out: "registers", "shared memory", "threads" or "programs"


def residency(chip: Chip, team: Team, registers: int, shared_bytes: int = 0) -> Residency:
    """Of programs that take so many registers for each thread."""
    allocated = -(-max(registers, 1) // chip.register_step) * chip.register_step
    subgroups = chip.register_file // chip.schedulers // (allocated * team.subgroup_size) * chip.schedulers
    limits = (
        Residency(chip.most_threads // team.size, "threads"),
        Residency(chip.most_programs, "programs"),
        Residency(chip.shared_bytes // max(1, shared_bytes + chip.reserved_shared), "shared memory"),
        Residency(subgroups // team.subgroups, "registers"),
    )
    return min(limits, key=lambda each: each.programs)


def rounded_registers(chip: Chip, count: int) -> int:
    """Down to what can be allocated."""
    return count // chip.register_step * chip.register_step


def registers_for(chip: Chip, team: Team, programs: int) -> int:
    """The most that a thread can have if so many programs are to fit."""
    on_one_scheduler = -(-programs * team.subgroups // chip.schedulers)
    return rounded_registers(chip, chip.register_file // chip.schedulers // (on_one_scheduler * team.subgroup_size))


def shared_for(chip: Chip, programs: int) -> int:
    """The most bytes of shared memory that each can have if so many programs are to fit."""
    return chip.shared_bytes // programs - chip.reserved_shared


def idle_shared(chip: Chip, team: Team, registers: int) -> int:
    """The bytes that a program's rings can have for nothing, since its registers keep more programs out anyway."""
    return int(_SHARE_FOR_RINGS * shared_for(chip, max(1, residency(chip, team, registers).programs)))
