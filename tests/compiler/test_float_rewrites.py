"""Rewrites of floats keep NaN and infinity where the source has them, and sums keep the precision that it asks for."""

import math

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def gated_sum(x, gates, out, steps):
    total = 5.0
    for t in range(steps):
        total = total * tl.exp(tl.load(gates + t)) + tl.sum(tl.load(x + t * 256 + tl.arange(0, 256)))
    tl.store(out, total)


def test_a_gate_that_overflows_gives_infinity(tw_target):
    x, out = torch.ones(2, 256, device=tw_target.device), torch.zeros(1, device=tw_target.device)
    gated_sum[(1,)](x, torch.tensor([100.0, 0.0], device=tw_target.device), out, 2)
    assert out.item() == math.inf


@tw.jit
def attend(queries, keys, values, out, n, scale, MASKED: tl.constexpr):
    r = tl.arange(0, 64)
    square = r[:, None] * 64 + r[None, :]
    q = tl.load(queries + square)
    peak, total, acc = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32), tl.zeros((64, 64), tl.float32)
    for s in range(0, n, 64):
        x = tl.dot(q, tl.trans(tl.load(keys + s * 64 + square))) * scale
        if MASKED:
            x = tl.where((s + r)[None, :] < n, x, -float("inf"))
        top = tl.maximum(peak, tl.max(x, 1))
        weights, decay = tl.exp2(x - top[:, None]), tl.exp2(peak - top)
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.dot(weights.to(tl.float16), tl.load(values + s * 64 + square))
        peak = top
    tl.store(out + square, acc / total[:, None])


@pytest.mark.parametrize("masked", [True, False])
def test_attention_with_huge_scores_stays_finite(tw_target, masked):
    torch.manual_seed(0)
    q, k = (torch.randint(-2, 3, (n, 64), device=tw_target.device).half() for n in (64, 128))
    v, out = torch.randn(128, 64, device=tw_target.device).half(), torch.empty(64, 64, device=tw_target.device)
    for scale in (0.03, 3.0003e8):
        attend[(1,)](q, k, v, out, 128, scale, masked)
        expected = (q.double() @ k.double().T * scale * math.log(2)).softmax(1) @ v.double()
        torch.testing.assert_close(out.double(), expected, atol=1e-2, rtol=0)


@tw.jit
def scaled_peaks(a, b, out, steps, scale):
    r = tl.arange(0, 64)
    square = r[:, None] * 64 + r[None, :]
    for t in range(steps):
        x = tl.dot(tl.load(a + square), tl.load(b + t * 4096 + square)) * scale
        tl.store(out + t * 64 + r, tl.max(x, 1))


def test_an_infinite_scale_is_applied_before_the_maximum(tw_target):
    """Each row is zeros and minus ones, which become NaN and minus infinity, and a maximum ignores NaN."""
    a, out = torch.eye(64, device=tw_target.device).half(), torch.zeros(2, 64, device=tw_target.device)
    scaled_peaks[(1,)](a, -a.repeat(2, 1), out, 2, math.inf)
    assert (out == -math.inf).all()


@tw.jit
def multiply_add(x, out):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(x + i) * tl.load(x + i) - 1.0)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "bmg"])
def test_the_simulator_fuses_where_the_binary_does(target):
    x, out = torch.full((128,), 1 + 2.0**-13), torch.empty(128)
    for fuses, expected in ((True, 2.0**-12 + 2.0**-26), (False, 2.0**-12)):
        with tw.target(target):
            compiled = multiply_add[(1,)](x, out, enable_fp_fusion=fuses)
        assert (out == expected).all() and ("llvm.fma" in compiled.asm["llir"]) == fuses


@tw.jit
def fp8_product(a, b, out, K, HOW: tl.constexpr, LIMIT: tl.constexpr):
    m, n, k = tl.arange(0, 64), tl.arange(0, 16), tl.arange(0, 128)
    total = tl.zeros((64, 16), tl.float32)
    for t in range(0, K, 128):
        left, right = tl.load(a + m[:, None] * K + t + k[None, :]), tl.load(b + n[None, :] * K + t + k[:, None])
        if HOW == "added":
            total += tl.dot(left, right, max_num_imprecise_acc=LIMIT)
        else:
            total = tl.dot(left, right, total, max_num_imprecise_acc=LIMIT)
    tl.store(out + m[:, None] * 16 + n[None, :], total)


@pytest.mark.parametrize(
    "how, limit, large_terms, expected",
    [
        ("added", None, 128, 2**23 + 128),
        ("passed", 128, 128, 2**23 + 128),
        ("passed", 32, 32, 2**21 + 224),
        ("passed", 0, 32, 2**21 + 224),
        ("passed", None, 128, 2**23),  # the matrix unit's own sum, which loses the ones
    ],
)
def test_fp8_products_are_added_in_fp32_where_the_source_asks(how, limit, large_terms, expected):
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    row = torch.where(torch.arange(256) < large_terms, 256.0, 1.0).to("cuda" if on_hopper else "cpu")
    a, b = (row.repeat(count, 1).to(torch.float8_e4m3fn) for count in (64, 16))
    out = torch.empty(64, 16, device=row.device)
    with tw.target("sm_90a"):
        fp8_product[(1,)](a, b, out, 256, how, limit)
    assert (out == expected).all()


@tw.jit
def outer_softmax(rows, columns, out):
    """The maximum and the transposed store each want the product in a layout of their own."""
    i = tl.arange(0, 64)
    x = tl.load(rows + i)[:, None] * tl.load(columns + i)[None, :]
    tl.store(out + i[:, None] + i[None, :] * 64, tl.exp2(x - tl.max(x, 1)[:, None]))


@tw.jit
def pairwise_decays(out, slope):
    i = tl.arange(0, 32)
    gates = i.to(tl.float32) * slope
    tl.store(out + i[:, None] * 32 + i[None, :], tl.exp2(gates[:, None] - gates[None, :]))


def test_a_product_that_is_built_in_two_layouts_cancels_itself(tw_target):
    rows, out = torch.linspace(1e5, 1e6, 64, device=tw_target.device), torch.empty(64, 64, device=tw_target.device)
    outer_softmax[(1,)](rows, rows, out)
    assert (out[-1] == 1).all() and (out[:-1] == 0).all()
    pairwise_decays[(1,)](out, 1.2345678e11)
    assert (out.flatten()[:1024].view(32, 32).diagonal() == 1).all()


@tw.jit
def resample(table, out, scale, steps):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    start = (i + 1).to(tl.float32) * scale
    for step in range(steps):
        place = start + (step - 20).to(tl.float32)
        total += tl.load(table + 32 + tl.floor(place).to(tl.int32)) + (place - tl.floor(place))
    tl.store(out + i, total)


def test_a_load_that_runs_ahead_rounds_its_address_as_the_loop_does(tw_target):
    """The table is a straight line, so an index and a fraction that disagree are off by 1."""
    table, out = torch.arange(-32.0, 100, device=tw_target.device), torch.empty(128, device=tw_target.device)
    resample[(1,)](table, out, 0.7, 3, num_stages=3)
    torch.testing.assert_close(out.cpu(), 3 * (0.7 * torch.arange(1, 129) - 19), atol=1e-3, rtol=0)


@tw.jit
def sine_of_peaks(x, out):
    i, j = tl.arange(0, 128), tl.arange(0, 32)
    peaks = tl.max(tl.load(x + i[:, None] + j[None, :] * 128), 1, keep_dims=True)
    tl.store(out + i[:, None] * 32 + j[None, :], tl.sin(tl.broadcast_to(peaks, (128, 32))))


def test_the_sine_of_a_broadcast_column_may_be_slow_in_one_subgroup(tw_target):
    x, out = torch.rand(32, 128, device=tw_target.device), torch.empty(128, 32, device=tw_target.device)
    x[5, 125] = 2.0**40
    sine_of_peaks[(1,)](x, out)
    torch.testing.assert_close(out, x.amax(0).double().sin().float()[:, None].expand(128, 32))


@tw.jit
def split_product(a, b, out, PRECISION: tl.constexpr):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + square, tl.dot(tl.load(a + square), tl.load(b + square), input_precision=PRECISION))


@pytest.mark.parametrize("tw_target", ["sm_80"], indirect=True)
@pytest.mark.parametrize("precision", ["tf32x3", "bf16x3", "bf16x6"])
def test_the_pieces_of_the_largest_floats_stay_finite(tw_target, precision):
    largest = torch.finfo(torch.float32).max
    edges = torch.tensor([largest, -largest, 2.0**128 - 2.0**116, 2.0**128 - 2.0**119, math.inf, math.nan, 1.0, 0.0])
    a, b = edges.repeat(2).diag().to(tw_target.device), torch.full((16, 16), 1e-10, device=tw_target.device)
    split_product[(1,)](a, b, out := torch.empty_like(a), precision)
    torch.testing.assert_close(out, a.diagonal()[:, None] * b, rtol=2e-3, atol=0, equal_nan=True)
