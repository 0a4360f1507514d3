"""Programmatic dependent launch: a kernel starts, and sets itself up, while the one before it on its stream is ending.

    set up barriers                 set up barriers
    for ...: load ...        →      nv.grid_wait
    store ...                       for ...: load ...
                                    nv.grid_release
                                    store ...

Each block waits for the earlier kernel before it does anything that could touch global memory, and so every order of
the stream holds. It lets the next kernel start only after that wait, so that whatever came before this kernel is over
by then, and only after its last loop, load or dot: the next kernel's blocks would otherwise crowd onto the
multiprocessors that are free first, or take the room of a kernel that a spinning loop waits for.

A block that lets the next kernel start takes twice as long to be replaced as one that just ends, which counts the same.
So only the blocks of a small grid do. Nor does a kernel do so by a branch if its tiles already outgrow its registers:
it leaves no room for the next one, and the branch would add to its spills.

It assumes that no load can be moved above the wait. Ours are never the non-coherent kind; see assembly.py for a user's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from ....compiler.ir import Block, Builder, Effect, Function, Op, compiler_pass
from ..targets import PRODUCERS

# Allocating tensor memory is not among these: a block that held it while it waited could starve the earlier kernel.
_SET_UP = (
    *("shared.base", "cell.new", "barrier"),
    *("nv.mbarrier_init", "nv.map_prefetch", "nv.proxy_fence", "nv.cluster_barrier"),
)
_MOST_RELEASING = 1024  # blocks
# The release must not come between a wgmma and its commit, where ptxas would add an empty wgmma.
_SLOW = ("for", "while", "global.load", "nv.mma", "nv.wgmma_commit")


def _is_set_up(op: Op) -> bool:
    return op.name in _SET_UP or op.effect is Effect.NONE and not op.regions


def _release_near_the_end(block: Block, earliest: int, is_crowded: Callable[[], bool]) -> None:
    slow = [n for n, op in enumerate(block.ops) if any(inner.name in _SLOW for inner in op.walk())]
    last = block.ops[slow[-1]] if slow else None
    if last and last.name == "partitions":  # one thread speaks for its block, and the producer ends first
        _release_near_the_end(last.regions[PRODUCERS], 0, lambda: False)
    else:
        b, place = Builder(), slow[-1] + 1 if slow else earliest
        blocks = reduce(b.mul, (b.op("num_programs", axis=axis) for axis in range(3)))
        is_small = b.le(blocks, _MOST_RELEASING)  # if the product wraps, only speed suffers
        if last and last.name in ("for", "while"):
            b.emit("nv.grid_release", is_small)
        elif is_crowded():
            return
        else:  # a branch keeps the later arithmetic from moving up among the loads, where it would cost registers
            b.branch(is_small, lambda: b.emit("nv.grid_release", b.constant(True, is_small.type)).results)
        block.ops[place:place] = b.block.ops


@compiler_pass
def overlap_launches(
    lanes: Function, has_a_program_a_warp: bool = False, is_crowded: Callable[[], bool] = lambda: False
) -> None:
    """In place, on finished lane IR. Packed programs are under a branch that a block's first warp always takes. They
    wait inside it, since ptxas would otherwise fetch their arguments only after the wait."""
    block = lanes.body.ops[-1].regions[0] if has_a_program_a_warp and lanes.body.ops else lanes.body
    ops = block.ops
    first = next((n for n, op in enumerate(ops) if not _is_set_up(op)), len(ops))
    ops.insert(first, Op("nv.grid_wait", (), {}))
    _release_near_the_end(block, first + 1, is_crowded)
