"""An Xe core, as the cost model sees it."""

from __future__ import annotations

from ...compiler.cost.chip import Chip
from ...compiler.cost.residency import registers_for
from ...compiler.layout.registers import Team
from .targets import SUBGROUP

# It has 8 vector engines, each with 8 threads of 128 registers. Its rates are the defaults.
CHIP = Chip(register_file=8 * 8 * 128 * SUBGROUP, schedulers=8, shared_bytes=128 * 1024, most_threads=8 * 8 * SUBGROUP)


def registers_of_a_lane(team: Team) -> int:
    """Of 32 bits, in a kernel with DPAS. With 256 for each instead of 128, a core holds only 32 subgroups."""
    return min(256, registers_for(CHIP, team, 1))
