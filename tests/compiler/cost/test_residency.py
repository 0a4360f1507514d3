"""How many programs fit a multiprocessor, against the rules of the CUDA Occupancy Calculator worked by hand."""

import pytest

from tilewright.backends.nvidia.chips import chip_of
from tilewright.backends.nvidia.targets import TARGETS
from tilewright.compiler.cost.residency import registers_for, residency, shared_for
from tilewright.compiler.layout.registers import Team

HOPPER = chip_of(TARGETS["sm_90a"])


@pytest.mark.parametrize(
    ("target", "warps", "registers", "shared", "expected"),
    [
        ("sm_90a", 4, 32, 0, (16, "threads")),
        ("sm_90a", 4, 33, 0, (12, "registers")),
        ("sm_90a", 1, 24, 0, (32, "programs")),
        ("sm_90a", 1, 200, 0, (8, "registers")),  # and not 10: a quarter of the file holds two such warps
        ("sm_90a", 4, 64, 113 << 10, (2, "shared memory")),
        ("sm_90a", 4, 64, (113 << 10) + 1, (1, "shared memory")),
        ("sm_86", 8, 32, 0, (6, "threads")),
        ("sm_75", 4, 64, 32 << 10, (2, "shared memory")),
    ],
)
def test_the_programs_that_fit(target, warps, registers, shared, expected):
    assert residency(chip_of(TARGETS[target]), Team(32, warps), registers, shared) == expected


@pytest.mark.parametrize("warps", [1, 2, 4, 12])
@pytest.mark.parametrize("programs", [1, 2, 3, 5])
def test_a_share_is_the_most_with_which_so_many_fit(warps, programs):
    team = Team(32, warps)
    registers, shared = registers_for(HOPPER, team, programs), shared_for(HOPPER, programs)
    assert residency(HOPPER, team, registers, shared).programs == programs
    assert residency(HOPPER, team, registers + 1).programs < programs
    assert residency(HOPPER, team, 1, shared + 1).programs < programs
