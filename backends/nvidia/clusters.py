"""Pairs of programs that run as a cluster, and fetch a tile that both want only once, by multicast.

The odd lanes of the producer warp work out the partner's addresses while the even lanes work out their own, so that
whether a tile is shared is one comparison at run time, whatever order the kernel visits its tiles in.
"""

from __future__ import annotations

from ...compiler.analysis.axes import AxisAnalysis
from ...compiler.ir import Function
from .targets import SECTOR, SWIZZLE_ROWS

CLUSTER = 2


def pairing_pays(function: Function) -> bool:
    """For a specialised, persistent kernel whose fills have been promoted.

    Rows that start in the middle of a sector double the requests that the L2 cache must serve. When all of a kernel's
    do, the cache limits it; otherwise keeping two programs in step costs more than it saves.
    """
    producer, axes = list(function.body.ops[-1].regions[1].walk()), AxisAnalysis(function)
    if any(
        op.name in ("if", "while") or op.name != "ring.acquire" and any(v.shape for v in op.results) for op in producer
    ):
        return False  # lanes that stand for different programs can share neither branches nor tiles
    loads = [op for op in producer if op.name == "nv.tma_load"]
    return all(
        axes[op.operands[3]].common_divisor * op.operands[4].dtype.itemsize < SECTOR
        and op.attrs["sizes"][1] >= SWIZZLE_ROWS * CLUSTER
        for op in loads
    )
