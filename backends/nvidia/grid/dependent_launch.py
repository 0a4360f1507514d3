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


def _last_slow(block: Block) -> Op | None:
    return next((op for op in reversed(block.ops) if any(inner.name in _SLOW for inner in op.walk())), None)


def _release(block: Block, after: Op | None, by_a_branch: bool) -> None:
    """A branch keeps the later arithmetic from moving up among the loads, where it would cost registers."""
    b, place = Builder(), block.ops.index(after) + 1 if after else 0
    blocks = reduce(b.mul, (b.op("num_programs", axis=axis) for axis in range(3)))
    is_small = b.le(blocks, _MOST_RELEASING)  # if the product wraps, only speed suffers
    if by_a_branch:
        b.branch(is_small, lambda: b.emit("nv.grid_release", b.constant(True, is_small.type)).results)
    else:
        b.emit("nv.grid_release", is_small)
    block.ops[place:place] = b.block.ops


def _is_loop(op: Op | None) -> bool:
    return op is not None and op.is_loop


@compiler_pass
def overlap_launches(
    lanes: Function, has_a_program_a_warp: bool = False, is_crowded: Callable[[], bool] = lambda: False
) -> None:
    """In place, on finished lane IR. Packed programs are under a branch that a block's first warp always takes. They
    wait inside it, since ptxas would otherwise fetch their arguments only after the wait. `is_crowded` takes an
    analysis of the whole kernel, so it is asked only where the answer matters."""
    block = lanes.body.ops[-1].regions[0] if has_a_program_a_warp and lanes.body.ops else lanes.body
    ops = block.ops
    first = next((n for n, op in enumerate(ops) if not _is_set_up(op)), len(ops))
    ops.insert(first, wait := Op("nv.grid_wait", (), {}))
    last = _last_slow(block) or wait
    if last.name == "partitions":  # one thread speaks for its block, and the producer ends first
        producer = last.regions[PRODUCERS]
        producers_last = _last_slow(producer)
        _release(producer, producers_last, by_a_branch=not _is_loop(producers_last))
    elif _is_loop(last):
        _release(block, last, by_a_branch=False)
    elif not is_crowded():
        _release(block, last, by_a_branch=True)
