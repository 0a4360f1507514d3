"""Whether a kernel gets producer warps, and so TMA, when all its dots are too short for wgmma or tcgen05.

Producers spare the other warps their copies, but take threads and registers that another program could have had. On a
Hopper card, a plain product of 32 rows is up to 1.6 times as fast with them where it has many tiles. Where the weights
alone bound it, it is from 10% slower to 1.5 times as fast, and a launch of a few microseconds takes about one more.
A product of 16 rows is used only where the weights bound it, and gains nothing there.
"""

from __future__ import annotations

from ....compiler.cost.rings import repays_producers
from ....compiler.ir import Function, Op
from ....compiler.ir.remarks import because
from ....compiler.schedule.operands import bytes_of, dots_fed_by, readers_of
from ..copies.tma import obstacle_to_tma
from ..matrix.atoms import NvidiaHardware
from ..targets import WARPGROUP

_FEWEST_ROWS = 32
_SMALLEST_SLOT = 8 << 10  # bytes; the smallest that was measured


def _obstacle(function: Function, hardware: NvidiaHardware, dots: list[Op], loads: list[Op]) -> str | None:
    if hardware.team.subgroups < WARPGROUP:
        return f"producer warps need `num_warps` to be at least {WARPGROUP}"
    if len(dots) > 1:  # the warps compute between their dots, as in decoding
        pays = repays_producers(bytes_of(loads), hardware.chip)
        return None if pays else "its loop's tiles are so small that it is faster without producer warps"
    if dots[0].result.shape[-2] < _FEWEST_ROWS or bytes_of(loads) < _SMALLEST_SLOT:
        return f"producer warps need at least {_FEWEST_ROWS} rows, and {_SMALLEST_SLOT >> 10} KiB an iteration"
    users = function.body.users()
    if any(reader.name != "dot" for load in loads for reader in readers_of(load.result, users)):
        return "an operand goes through arithmetic before the dot, which is faster without producer warps"
    return obstacle_to_tma(function, loads)


def pays_to_feed_mma_sync(function: Function, hardware: NvidiaHardware) -> bool:
    """If not, each operand in a loop gets a remark."""
    users, declined = function.body.users(), list[tuple[list[Op], str]]()
    for loop in (op for op in function.body.walk() if op.is_loop):
        inner = {op for each in loop.body.walk() if each.is_loop for op in each.walk()}
        own = [op for op in loop.body.walk() if op not in inner]
        dots = [op for op in own if op.name == "dot" and op.attrs["mma"]]
        if dots and (loads := [op for op in own if dots_fed_by(op, users)]):
            if not (obstacle := _obstacle(function, hardware, dots, loads)):
                return True
            declined.append((loads, obstacle))
    for loads, obstacle in declined:
        for load in loads:
            function.remark("tma", because("not TMA", obstacle), load.location)
    return False
