"""How many blocks a launch starts. The driver, the C launcher and the simulator go by these figures."""

from __future__ import annotations

from collections.abc import Mapping

PLENTY_OF_BLOCKS = 512  # to keep every multiprocessor busy; tiny programs are packed down to this many
# A persistent grid has one more wave of blocks for each so many bytes that it loads, which take about 0.2 ms. The
# hardware starts a block wherever one ends, so a kernel that holds some multiprocessors delays no more than a wave.
BYTES_PER_WAVE = 2 << 30
MOST_PERSISTENT_PROGRAMS = 2**31 - 1  # they are numbered by an int32
SHARES = (8, 7, 6, 5, 4, 3, 2)  # the blocks of a cluster among which one program's sum may be split
LEAST_SHARE = 160 << 10  # bytes that each of them must have to load, to repay the exchange of their sums
FEW_PROGRAMS = 66  # half of a Hopper card's multiprocessors


def shares_for(room: Mapping[int, int], programs: int, loaded: int) -> int:
    """`room` has, for each of `SHARES`, the clusters that run at once with a multiprocessor for each block."""
    for shares in SHARES:
        if programs <= room[shares] and (loaded >= shares * LEAST_SHARE or shares == SHARES[-1]):
            return shares
    return 1
