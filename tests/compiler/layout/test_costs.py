"""Layouts that are chosen by cost, and reductions that share their results out among lanes, against PyTorch."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def weighted(x, row_weights, sums, peaks, places, running, M: tl.constexpr, N: tl.constexpr, AXIS: tl.constexpr):
    rows, kept = tl.arange(0, M), tl.arange(0, M if AXIS else N)
    offsets = rows[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + offsets) * tl.load(row_weights + rows)[:, None]
    peak, place = tl.max(tile, AXIS, return_indices=True)
    tl.store(sums + kept, tl.sum(tile, AXIS))
    tl.store(peaks + kept, peak)
    tl.store(places + kept, place)
    if running is not None:
        tl.store(running + offsets, tl.cumsum(tile, AXIS))


@pytest.mark.parametrize("disable", [None, "layout-costs"])
@pytest.mark.parametrize(
    ("shape", "axis", "warps", "dtype", "scans"),
    [
        ((32, 128), 1, 4, torch.float32, False),
        ((8, 512), 1, 1, torch.int64, False),
        ((4, 1024), 1, 8, torch.float16, False),
        ((128, 16), 0, 1, torch.float32, True),
        ((64, 32), 0, 4, torch.bfloat16, False),
        ((64, 16), 0, 2, torch.int8, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
def test_reductions_are_right_in_any_layout(tw_target, shape, axis, warps, dtype, scans, disable):
    """The values are few, so every sum is exact and the first of many equal peaks has to be found."""
    generator, device = torch.Generator().manual_seed(0), tw_target.device
    x, weights = (torch.randint(-1, 2, size, generator=generator).to(device, dtype) for size in (shape, shape[:1]))
    sums, peaks, places = torch.empty(3, shape[1 - axis], device=device)
    running = torch.empty(shape, device=device) if scans else None
    weighted[(1,)](x, weights, sums, peaks, places, running, *shape, axis, num_warps=warps, disable=disable)
    tile = (x * weights[:, None]).float().cpu()
    for found, expected in [(sums, tile.sum(axis)), (peaks, tile.amax(axis)), (places, tile.argmax(axis).float())]:
        assert torch.equal(found.cpu(), expected)
    assert not scans or torch.equal(running.cpu(), tile.cumsum(axis))


@tw.jit
def row_sums(x, out):
    rows = tl.arange(0, 32)
    tl.store(out + rows, tl.sum(tl.load(x + rows[:, None] * 128 + tl.arange(0, 128)[None, :]), 1))


def test_row_sums_take_few_shuffles_and_keep_their_wide_loads():
    def counts(*disable):
        ptx = row_sums.compile(torch.empty(16), torch.empty(16), target="sm_90a", disable=disable).asm["ptx"]
        return ptx.count("shfl.sync"), ptx.count("ld.global")

    assert counts("layout-costs", "reduce-scatter") == (40, 8)
    assert counts("layout-costs") == (17, 8)
    assert counts() == (6, 8)


@tw.jit
def decayed_product(a, b, decay, out, depth):
    i = tl.arange(0, 32)
    own, total = tl.load(decay + i), tl.zeros((32, 32), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + i[:, None] * depth + start + i[None, :])
        left *= tl.exp2(own[:, None] - tl.load(decay + start + i)[None, :])
        total = tl.dot(left.to(tl.bfloat16), tl.load(b + (start + i[:, None]) * 32 + i[None, :]), total)
    tl.store(out + i[:, None] * 32 + i[None, :], total)


def test_warps_that_share_an_operand_do_not_repeat_its_maths():
    full = torch.empty(16)
    compiled = decayed_product.compile(full, full.bfloat16(), full, full, 256, num_warps=8, target="sm_90a")
    assert compiled.asm["ptx"].count("ex2.approx") == 32 * 32 // (8 * 32)


@tw.jit
def both_of_each_pair(tile, step: tl.constexpr):
    shape: tl.constexpr = (tile.numel // step // 2, 2, step)
    pairs, is_second = tl.reshape(tile, shape), tl.arange(0, 2)[None, :, None]
    first, second = tl.sum(pairs * (1 - is_second), 1, keep_dims=True), tl.sum(pairs * is_second, 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(first, shape), tile.shape), tl.reshape(tl.broadcast_to(second, shape), tile.shape)


@tw.jit
def merged_with_places(x, out, places):
    """The places are made from indices alone, and meet the values only through broadcasts."""
    at = tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64)[None, :]
    values, where = tl.load(x + at), at % 64
    for power in tl.static_range(5, -1, -1):
        (low, high), (left, right) = both_of_each_pair(values, 1 << power), both_of_each_pair(where, 1 << power)
        values, where = values ^ tl.where(low > high, low ^ high, 0), where ^ tl.where(low > high, left ^ right, 0)
    tl.store(out + at, values)
    tl.store(places + at, where.to(tl.int64))


def test_indices_that_follow_values_take_their_layout():
    rising = torch.stack([torch.randperm(64, generator=torch.Generator().manual_seed(n)) for n in range(32)])
    x = torch.cat([rising[:, :32].sort().values, rising[:, 32:].sort(descending=True).values], 1).int()
    out, places = torch.empty_like(x), torch.empty_like(rising)
    with tw.target("gfx942"):
        compiled = merged_with_places[(1,)](x, out, places)
    assert torch.equal(out, x.sort().values) and torch.equal(places, x.argsort())
    assert "= convert" not in compiled.asm["layouts"]


@tw.jit
def recurrence(k, v, out, length):
    at, state = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for n in range(length):
        keys = tl.load(k + n * 64 + at)[:, None]
        state += keys * tl.load(v + n * 64 + at)[None, :]
        tl.store(out + n * 64 + at, tl.sum(state * tl.load(v + n * 64 + 63 - at)[:, None], 0))


def test_a_state_of_outer_products_is_not_laid_out_for_its_sums_alone():
    """With a column in each thread the sum needs no shuffles, but every thread would read half of each operand."""
    k, v = (torch.randint(-3, 4, (5, 64)).float() for _ in range(2))
    out = torch.empty(5, 64)
    with tw.target("sm_90a"):
        compiled = recurrence[(1,)](k, v, out, 5)
    assert torch.equal(out, (v.flip(1) @ k.T).tril() @ v)
    state = next(line for line in compiled.asm["layouts"].splitlines() if " = for " in line)
    assert "fp32[64, 64] in <lanes 0,4 0,8 0,16 0,32 " in state
