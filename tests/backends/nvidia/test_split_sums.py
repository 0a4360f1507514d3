"""Sums that are split among the blocks of a cluster. Small integers make every order of adding exact."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.nvidia import variants

from ...compiler.evaluate.test_synchronisation import is_missed

pytestmark = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)


def integers(*shape, device, dtype=torch.float16):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(len(shape))).to(device, dtype)


@tw.jit
def product(a, b, bias, c, K, M: tl.constexpr, N: tl.constexpr):
    """It walks by pointers, starts from a bias, and uses two axes of the grid and their sizes."""
    m, n, k = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N), tl.arange(0, 64)
    width = tl.num_programs(1) * N
    a += m[:, None] * K + k[None, :]
    b += k[:, None] * width + n[None, :]
    total = tl.zeros((M, N), tl.float32) + tl.load(bias + n)[None, :]
    for start in range(0, K, 64):
        total += tl.dot(tl.load(a, k[None, :] < K - start, 0.0), tl.load(b, k[:, None] < K - start, 0.0))
        a += 64
        b += 64 * width
    tl.store(c + m[:, None] * width + n[None, :], tl.maximum(total, 0) + tl.num_programs(0))


def multiply(rows, depth, device, grid=(2, 2), **options):
    a, b = integers(grid[0] * rows, depth, device=device), integers(depth, grid[1] * 64, device=device)
    bias, c = integers(b.shape[1], device=device), torch.zeros(len(a), b.shape[1], device=device)
    compiled = product[grid](a, b, bias, c, depth, rows, 64, **options)
    assert torch.equal(c.cpu(), (a.cpu().float() @ b.cpu().float() + bias.cpu()).relu() + grid[0])
    return compiled


@pytest.mark.parametrize("rows", [16, 64])
def test_a_product_of_any_depth_can_be_split(tw_target, rows):
    for depth in (0, 16, 80, 336):
        assert multiply(rows, depth, tw_target.device, split_sums=True).metadata.split


def test_the_sums_pass_through_the_loops_own_ring(tw_target):
    """So they cost it no depth. The simulator would report a slot that was still being read or filled."""
    whole, split = (multiply(64, 1040, tw_target.device, (1, 1), split_sums=each).metadata for each in (False, True))
    assert split.split and split.shared <= whole.shared


def test_each_launch_is_split_only_if_it_has_few_programs_with_long_sums(tw_target):
    launches = [((1, 1), 64), ((1, 1), 5184), ((1, 1), 64), ((1, 1), 2048), ((1, 1), 128)]
    launches += [((67, 1), 5184), ((33, 2), 5184), ((5, 3), 5184)] * (not tw_target.simulated)
    found = [multiply(64, depth, tw_target.device, grid).metadata.split for grid, depth in launches]
    assert found == [depth > 1000 and grid[0] < 67 for grid, depth in launches]
    assert not multiply(64, 2048, tw_target.device, (1, 1), disable="sum-splitting").metadata.split


@tw.jit
def moments(x, out, count, rows, FAULT: tl.constexpr):
    i, step = tl.arange(0, 256), 3
    sums, squares, everything = tl.zeros([256], tl.int32), tl.full([256], 5, tl.int64), 0
    if FAULT == "written before":
        tl.store(x + i, tl.load(x + i) + 1)
    for row in range(rows):
        values = tl.load(x + row * 256 + i)
        if FAULT == "scaled":
            sums *= 2
        if FAULT == "seen in the loop":
            squares += sums
        if FAULT == "written in the loop":
            tl.atomic_add(count, 1)
        sums = values - sums if FAULT == "subtracted from" else sums - values * step
        squares += values * values
        everything += tl.sum(values)
        step += step if FAULT == "uneven steps" else 2
    tl.store(out + i, sums + squares + everything + (step if FAULT == "steps seen after" else 0))
    tl.atomic_add(count, 1)


FAULTS = "written before", "scaled", "seen in the loop", "written in the loop", "subtracted from", "uneven steps"


@pytest.mark.parametrize("fault", ["", *FAULTS, "steps seen after"])
def test_only_a_loop_that_does_nothing_but_add_is_split(tw_target, fault):
    def run(device):
        x = integers(9, 256, device=device, dtype=torch.int32)
        out, count = torch.zeros(256, dtype=torch.int64, device=device), x.new_zeros(1)
        return moments[(1,)](x, out, count, 9, fault, split_sums=True), [x.cpu(), out.cpu(), count.cpu()]

    compiled, found = run(tw_target.device)
    with tw.target("interpreter"):
        assert all(map(torch.equal, found, run("cpu")[1]))
    assert compiled.metadata.split == (fault == "")


def test_the_simulator_misses_each_meeting_of_the_cluster(tw_target, monkeypatch):
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: lowered.append(lower(*args)) or lowered[-1])

    def launch():
        multiply(32, 128, "cpu", split_sums=True)

    with tw.target("sm_90a"):
        launch()
        meetings = [op for op in lowered[-1].code.function.body.walk() if op.name == "nv.cluster_meet"]
        assert [is_missed(op, launch) for op in meetings] == [True, True]


@tw.jit
def add_rows(x, total, rows):
    i = tl.arange(0, 128)
    sums = tl.load(total + i)
    for row in range(rows):
        sums += tl.load(x + row * 128 + i)
    tl.store(total + i, sums)


def test_a_split_sum_keeps_a_negative_zero(tw_target):
    x, total = (torch.full(shape, -0.0, device=tw_target.device) for shape in ((3, 128), (128,)))
    for rows in (0, 3):
        assert add_rows[(1,)](x, total, rows, split_sums=True).metadata.split
        assert total.signbit().all()
