"""A barrier at the head of a loop waits for what the iteration before has started, in the assembly that LLVM wrote."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

from .counters import check_waits


def before_the_first_barrier(compiled):
    """From the start of its basic block."""
    return compiled.asm["amdgcn"].partition("\ts_barrier")[0].rpartition("\n.LBB")[2]


@tw.jit
def stops_early(a, b, c, steps, last):
    """A's tile goes to LDS before the branch, and on one way back to the loop's head nothing reads it."""
    i, total = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    tile = i[:, None] * 32 + i[None, :]
    for step in range(steps):
        left = tl.load(a + step * 1024 + tile)
        if step > last:
            break
        total += tl.dot(left, tl.load(b + step * 1024 + tile))
    tl.store(c + tile, total)


@pytest.mark.parametrize(
    "target, wait", [("gfx942", r"lgkmcnt\(0\)"), ("gfx1100", r"lgkmcnt\(0\)"), ("gfx1201", r"dscnt 0x0")]
)
def test_accesses_to_lds_are_waited_for(target, wait):
    compiled = stops_early.compile(torch.half, torch.half, torch.float, 100, 7, target=target)
    assert re.search(wait, before_the_first_barrier(compiled))
    if target == "gfx942":
        check_waits(compiled.asm["amdgcn"])


@tw.jit
def rotates(x, steps):
    """Each iteration loads what other waves stored in the last."""
    i = tl.arange(0, 256)
    for step in range(steps):
        tl.store(x + 256 * (step + 1) + i, tl.load(x + 256 * step + (i + 64) % 256))


@pytest.mark.parametrize("target, wait", [("gfx1100", "s_waitcnt_vscnt null, 0x0"), ("gfx1201", "s_wait_storecnt")])
def test_stores_are_waited_for_where_a_workgroup_has_two_caches(target, wait):
    assert wait in before_the_first_barrier(rotates.compile(torch.float, 100, target=target))
