"""How many blocks a launch starts. The driver and the cost model run `shaping`; the C launcher and the simulator,
which has a small card of its own, go by the same figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....compiler.cost.workload import workload_source
from ..targets import WARP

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


class Shaping(NamedTuple):
    """Python source. It reads the grid of programs `x, y, z` and the kernel's arguments; and of the card, `resident`,
    the blocks that it holds at once, and `shares_for`, which is the function above with the card's room."""

    first: str  # statements
    grid: str
    threads: str
    shared: str
    cluster: str
    added: Sequence[str] = ()  # int32 arguments, after the kernel's own


def shaping(metadata: Mapping[str, Any], arguments: Sequence[str]) -> Shaping:
    """Metadata may come from a bundle's file, and nothing of it but numbers may reach the source."""
    threads, shared, cluster = (int(metadata[name]) for name in ("threads", "shared", "cluster"))
    plain = Shaping("", "x, y, z", str(threads), str(shared), str(cluster))
    loaded = workload_source(metadata.get("workload", ()), arguments)
    if together := int(metadata.get("packed", 0)):
        most, plenty = threads // WARP, PLENTY_OF_BLOCKS * together
        first = f"warps = min(x * y * z // {plenty} or 1, -(-x // {together}), {most}); packed = warps * {together}"
        return Shaping(
            first, "-(-x // packed), y, z", f"{WARP} * warps", f"{shared // most} * warps", "1", ("x", "packed")
        )
    if metadata["persistent"]:
        waves = "1" if metadata.get("cooperative") else f"max(programs * {loaded} // {BYTES_PER_WAVE}, 1)"
        blocks = f"programs * {cluster}" if metadata.get("halved") else f"programs + {cluster - 1}"
        grid = f"min({blocks}, resident * {waves}) & -{cluster}, 1, 1"
        return plain._replace(first="programs = x * y * z", grid=grid, added=("x", "y", "z"))
    if metadata.get("split"):
        return plain._replace(
            first=f"shares = shares_for(x * y * z, {loaded})", grid="x * shares, y, z", cluster="shares"
        )
    return plain
