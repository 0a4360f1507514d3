"""Totals that a loop keeps are right whether or not the threads combine them only after it."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit(do_not_specialize=["iterations"])
def totals(x, out, iterations, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    total, highest, halved = tl.full((ROWS,), 5.0, tl.float32), tl.full((ROWS,), 2.0, tl.float32), i.to(tl.float32)
    lowest, count, watched, seen = tl.zeros((COLUMNS,), tl.float32), 7, 0.0, 0.0
    for iteration in range(iterations):
        tile = tl.load(x + (iteration * ROWS + i[:, None]) * COLUMNS + j[None, :])
        total += tl.sum(tile, 1)
        highest = tl.maximum(highest, tl.max(tile * 2, 1))
        halved = halved * tl.exp2(-(i % 2).to(tl.float32) * iteration) + tl.sum(tile + 1, 1)
        lowest = tl.minimum(tl.min(tile, 0), lowest)
        count += tl.sum((tl.load(x + iteration * COLUMNS + j) > 0).to(tl.int32))
        watched += tl.sum(tl.load(x + iteration * COLUMNS + j))
        seen = tl.maximum(seen, watched)
    tl.store(out + i, total)
    tl.store(out + ROWS + i, highest)
    tl.store(out + 2 * ROWS + i, halved)
    tl.store(out + 3 * ROWS + j, lowest)
    tl.store(out + 3 * ROWS + COLUMNS, count)
    tl.store(out + 3 * ROWS + COLUMNS + 1, seen)


@pytest.mark.parametrize("rows, columns", [(2, 256), pytest.param(64, 8, marks=pytest.mark.slow)])
def test_against_pytorch(tw_target, rows, columns):
    x = torch.randint(-9, 9, (3, rows, columns), generator=torch.Generator().manual_seed(0)).float()
    for iterations in (0, 1, 3):
        total, highest, halved = torch.full((rows,), 5.0), torch.full((rows,), 2.0), torch.arange(rows).float()
        lowest, lines = torch.zeros(columns), x.view(-1, columns)[:iterations]
        for iteration, tile in enumerate(x[:iterations]):
            total, highest = total + tile.sum(1), highest.maximum(2 * tile.amax(1))
            halved = halved * 2.0 ** -(torch.arange(rows) % 2 * iteration) + (tile + 1).sum(1)
            lowest = lowest.minimum(tile.amin(0))
        scalars = torch.tensor([7 + (lines > 0).sum(), max([0, *lines.sum(1).cumsum(0)])])
        out = torch.empty(3 * rows + columns + 2, device=tw_target.device)
        totals[(1,)](x.to(tw_target.device), out, iterations, rows, columns)
        torch.testing.assert_close(out.cpu(), torch.cat([total, highest, halved, lowest, scalars]))


@tw.jit
def row_sum(x, out, n):
    total = 0.0
    for start in range(0, n, 1024):
        total += tl.sum(tl.load(x + start + tl.arange(0, 1024)))
    tl.store(out, total)


def test_the_threads_meet_only_after_the_loop():
    ptx = row_sum.compile(torch.float32, torch.float32, 4096, target="sm_80").asm["ptx"]
    last_iteration = ptx.index("bra", ptx.index("ld.global"))
    assert last_iteration < ptx.index("shfl") < ptx.index("bar.sync")
