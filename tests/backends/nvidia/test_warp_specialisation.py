"""Control flow that the producer and the consumers must both follow, compared with the interpreter."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import matmul, with_producers

pytestmark = with_producers


@tw.jit
def tile(x, number, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x + number * 512 + tl.arange(0, ROWS)[:, None] * 512 + tl.arange(0, COLUMNS)[None, :]


@tw.jit(do_not_specialize=["iterations"])
def accumulate(a, b, out, iterations, HOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    p, total = tl.program_id(0), tl.zeros((M, N), tl.float32)
    result, first = tile(out, p * M, M, N), tl.load(tile(a, p, M, K))
    if HOW == "while":
        t = 0
        while t < iterations + p - 1:
            total += tl.dot(tl.load(tile(a, t, M, K)), tl.load(tile(b, p, K, N)))
            t += 1
    else:
        for t in range(iterations):
            left, right = tl.load(tile(a, t + p, M, K)), tl.load(tile(b, t, K, N))
            if HOW == "dot under a condition":
                if (t + p) % 2:
                    total += tl.dot(left, right)
            elif HOW == "load under a condition":
                if (t + p) % 2:
                    total += tl.dot(left, tl.load(tile(b, p, K, N)))
                else:
                    total -= tl.dot(tl.load(tile(a, t, M, K)), right)
            elif HOW == "tile chosen by a condition":
                if (t + p) % 2:
                    right = tl.load(tile(b, 7, K, N))
                total += tl.dot(left, right) + tl.dot(first, tl.load(tile(b, 9, K, N)))
            elif HOW == "nested":
                for u in range(t):
                    total += tl.dot(left, tl.load(tile(b, u + p, K, N)))
                total += tl.dot(first, right)
            elif HOW == "tile kept for the next iteration":
                total += tl.dot(left, right) - 2 * tl.dot(first, right)
                first = left
            elif HOW == "tile also summed":
                total += tl.dot(left, right) + tl.sum(left.to(tl.float32), 1)[:, None] + tl.max(right, 0)[None, :]
            elif HOW == "result read on every iteration":
                earlier = total
                total = tl.dot(left, right, total)
                tl.store(result, total - 2 * earlier)
            elif HOW == "mixed with a dot by FMA":
                total += tl.dot(first.to(tl.float32), tl.full((K, N), t, tl.float32), input_precision="ieee") * 2
                total += tl.dot(left, right) * 3
            elif HOW == "address from a result":
                total += tl.dot(left, right)
                total += tl.dot(first, tl.load(tile(b, tl.max(total).to(tl.int32) & 7, K, N)))
            elif HOW == "two chained dots":
                scores = tl.dot(first, right).to(tl.float16)
                total = tl.dot(scores, tl.load(tile(b, t + p, N, N)), total)
            elif HOW == "chain that reads its total":
                scores = tl.dot(first, right) + (total > 0)
                total = tl.dot(scores.to(tl.float16), tl.load(tile(b, t + p, N, N)), total)
            elif HOW == "chain with a steady A":
                tl.store(result + 256, tl.dot(left, tl.load(tile(b, 5, K, N))))
                total = tl.dot(first + 1, right, total)
            elif HOW == "chain with a steady C":
                total = tl.dot(tl.dot(first, right).to(tl.float16), tl.load(tile(b, t + p, N, N)))
            elif HOW == "chain that keeps its A":
                scores = tl.dot(left, tl.load(tile(b, t + p, K, K))).to(tl.float16)
                total = tl.dot(first, right, total)
                first = scores
            else:
                total += tl.dot(left, right)
    if HOW == "second loop":
        for t in range(3 - iterations):
            total -= tl.dot(tl.load(tile(a, t, M, K)), tl.load(tile(b, t + p, K, N)))
    if HOW != "result read on every iteration":
        tl.store(result, total)


def check(device, how, shape=(64, 32, 32), warps=4, dtype=torch.float32):
    generator, programs = torch.Generator().manual_seed(0), 3 if device.type == "cpu" or how == "while" else 450
    a, b = torch.randint(-1, 2, (2, 520 + programs, 512), generator=generator).half()
    for iterations in (0, 1, 4) if device.type == "cpu" else (4,):
        expected = torch.full((programs * shape[0], 512), 7.0).to(dtype)
        out = expected.to(device, copy=True)
        with tw.target("interpreter"):
            accumulate[(programs,)](a, b, expected, iterations, how, *shape)
        compiled = accumulate[(programs,)](a.to(device), b.to(device), out, iterations, how, *shape, num_warps=warps)
        assert torch.equal(out.cpu().float(), expected.float()), iterations
    assert "cp.async.bulk.tensor" in compiled.asm["ptx"]


def has_large_shared_memory(tw_target):
    return tw_target.name != "sm_120"


QUICK = ["load under a condition", "nested", "tile kept for the next iteration", "chain that reads its total"]
OTHERS = [
    *("while", "dot under a condition", "tile chosen by a condition", "tile also summed", "second loop"),
    *("result read on every iteration", "address from a result", "two chained dots", "chain with a steady A"),
    *("chain with a steady C", "chain that keeps its A", "mixed with a dot by FMA"),
]


@pytest.mark.parametrize("how", [*QUICK, *(pytest.param(how, marks=pytest.mark.slow) for how in OTHERS)])
def test_control_flow(tw_target, how):
    check(tw_target.device, how)


@pytest.mark.slow
@pytest.mark.parametrize("how", QUICK + OTHERS)
def test_control_flow_with_two_warpgroups(tw_target, how):
    check(tw_target.device, how, (128, 128, 64) if has_large_shared_memory(tw_target) else (128, 64, 32), 8)


def test_a_store_of_which_each_warp_holds_rows_under_16_bytes(tw_target):
    check(tw_target.device, "plain", (64, 16, 16), 8, torch.int8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, warps, dtype",
    [
        ((64, 8, 32), 4, torch.float16),
        ((64, 8, 32), 8, torch.float32),
        ((64, 32, 16), 16, torch.float8_e4m3fn),
        ((512, 16, 16), 4, torch.float64),
        ((64, 256, 16), 16, torch.float8_e5m2),
        ((64, 16, 512), 4, torch.int64),
    ],
    ids=str,
)
def test_unusual_tiles(tw_target, shape, warps, dtype):
    m, n, k = shape
    n = max(n, 16) if "tcgen05" in tw_target.capabilities else n
    check(tw_target.device, "plain", (m, n, k if has_large_shared_memory(tw_target) else min(k, 256)), warps, dtype)


@pytest.mark.parametrize("rows", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_producers_feed_mma_sync_too(tw_target, rows):
    """sm_120's schedule, which Hopper takes when wgmma is switched off."""
    if "tcgen05" in tw_target.capabilities:
        pytest.skip("sm_100 has no wgmma to switch off")
    generator, disable = torch.Generator().manual_seed(0), ("warpgroup-dots",)
    a, b = (torch.randint(-2, 3, (size, 208), generator=generator).half() for size in (2 * rows - 3, 120))
    out = torch.zeros(len(a), len(b), device=tw_target.device)
    operands = a.to(tw_target.device), b.to(tw_target.device)
    ptx = matmul[2, 2](*operands, out, *out.shape, 208, rows, 64, 64, disable=disable).asm["ptx"]
    assert torch.equal(out.cpu(), a.float() @ b.float().T)
    assert "mma.sync" in ptx and "cp.async.bulk.tensor" in ptx and "wgmma" not in ptx


@tw.jit
def through_a_table(a, b, out, steps):
    m, k = tl.arange(0, 128), tl.arange(0, 32)
    rows, total = tl.gather(tl.arange(0, 1024) % 128, m * 7 + 127, 0), tl.zeros((128, 32), tl.float32)
    for t in range(steps):
        total += tl.dot(tl.load(a + rows[:, None] * 512 + t * 32 + k[None, :]), tl.load(tile(b, t, 32, 32)))
    tl.store(out + m[:, None] * 32 + k[None, :], total)


def test_a_producer_with_fewer_warps_than_the_consumers_fills_its_own_tables(tw_target):
    a, b = torch.randint(-2, 3, (2, 128, 512), generator=torch.Generator().manual_seed(0)).half()
    out = torch.empty(128, 32, device=tw_target.device)
    compiled = through_a_table[(1,)](a.to(out.device), b.to(out.device), out, 2, num_warps=8)
    rows = (torch.arange(128) * 7 + 127) % 128
    expected = sum(a[rows, 32 * t : 32 * t + 32].float() @ b[t : t + 32, :32].float() for t in range(2))
    assert "mbarrier" in compiled.asm["ptx"] and torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("rows, warps, cause", [(32, 4, None), (16, 4, "at least 32 rows"), (32, 2, "`num_warps`")])
def test_a_short_product_gets_tma_or_says_why_not(tw_target, rows, warps, cause):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, (size, 208), generator=generator).half() for size in (2 * rows - 3, 48))
    out = torch.zeros(len(a), len(b), device=tw_target.device)
    compiled = matmul[2, 1](a.to(out.device), b.to(out.device), out, *out.shape, 208, rows, 64, 64, num_warps=warps)
    assert torch.equal(out.cpu(), a.float() @ b.float().T) and "mma.sync" in compiled.asm["ptx"]
    is_declined = cause is not None and (warps < 4 or tw_target.name != "sm_120")  # where mma.sync is the best there is
    assert ("nv.bulk_load" in compiled.asm["lanes"]) != is_declined
    assert not is_declined or sum(cause in remark.text for remark in compiled.remarks) == 2


@tw.jit
def with_an_adapter(a, low, b, out, n):
    """One dot has the rows for wgmma, and the other has not."""
    i, j = tl.arange(0, 64), tl.arange(0, 16)
    total, thin = tl.zeros((64, 64), tl.float32), tl.zeros((16, 64), tl.float32)
    for step in range(n):
        total += tl.dot(tl.load(a + step * 4096 + i[:, None] * 64 + i), tl.load(b + step * 4096 + i[:, None] * 64 + i))
        left = tl.load(low + step * 1024 + j[:, None] * 64 + i)
        thin += tl.dot(left, tl.load(a + step * 4096 + i[:, None] * 64 + i))
    tl.store(out + i[:, None] * 64 + i, total)
    tl.store(out + (64 + j[:, None]) * 64 + i, thin)


@pytest.mark.slow
def test_producers_feed_a_short_dot_beside_a_tall_one(tw_target):
    a, low, b = (torch.randint(-1, 2, (5, rows, 64), device=tw_target.device).float() for rows in (64, 16, 64))
    out = torch.zeros(80, 64, device=a.device)
    compiled = with_an_adapter[(1,)](a.half(), low.half(), b.half(), out, 5)
    assert torch.equal(out, torch.cat([(a @ b).sum(0), (low @ a).sum(0)]))
    assert compiled.asm["layouts"].count("nv.tma_load") == 4
