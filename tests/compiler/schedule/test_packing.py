"""Tiny programs that share a workgroup still each see their own number, grid and shared memory."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tw.jit
def flipped_and_numbered(x, out, skipped):
    number = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if number == skipped:
        return
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + number * 256 + square)
    tl.store(out + number * 256 + square, tl.gather(tile, (15 - square) & 15, 1) + (tl.sum(tile) + number).to(tl.int16))


@pytest.mark.parametrize("grid", [(1, 3), (11, 2), *[(4099, 3)] * (DEVICE == "cuda")])
def test_each_packed_program_does_its_own_work(grid):
    count = grid[0] * grid[1]
    x = torch.randint(9, (count, 16, 16), dtype=torch.int16, device=DEVICE)
    out = torch.zeros_like(x)
    with tw.target("sm_80"):
        compiled = flipped_and_numbered[grid](x, out, 2)
    expected = x.flip(2) + (x.sum((1, 2)) + torch.arange(count, device=DEVICE))[:, None, None]
    expected[2] = 0
    assert compiled.metadata.packed and compiled.metadata.shared and torch.equal(out, expected.short())


@tw.jit
def asks_where_it_runs(out):
    warp = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    tl.store(out, warp)


def test_assembly_keeps_the_threads_that_it_was_given():
    metadata = asks_where_it_runs.compile(torch.int32, num_warps=2, target="sm_80").metadata
    assert not metadata.packed and metadata.threads == 64
