"""Kernels that fit in shared memory only with slower code."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

slow = pytest.mark.slow


def given_up(compiled):
    return " ".join(remark.text for remark in compiled.remarks if remark.topic == "fit")


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@tw.jit
def rearrange(x, index, out, HOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    m, n = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    tile = tl.load(x + m * N + n)
    if HOW == "flip":
        tl.store(out + m * N + n, tl.flip(tile, 0))
    elif HOW == "transpose":
        tl.store(out + m + n * M, tile)
    else:
        tl.store(out + m * N + n, tl.gather(tile, tl.load(index + m * N + n), HOW))


@pytest.mark.parametrize("how", ["flip", "transpose", pytest.param(0, marks=slow), 1])
@pytest.mark.parametrize("target", ["sm_86", pytest.param("gfx942", marks=slow)])
def test_a_tile_larger_than_shared_memory_crosses_it_in_parts(target, how):
    x, index = torch.arange(128 * 128.0, dtype=torch.float64).view(128, 128), torch.randint(128, (128, 128))
    with tw.target(target):
        compiled = rearrange[(1,)](x, index, out := torch.empty_like(x), how, 128, 128, num_warps=16)
    assert torch.equal(out, x.flip(0) if how == "flip" else x.T if how == "transpose" else x.gather(how, index))
    assert "whole-tiles" in given_up(compiled)


@tw.jit
def taps(x, weights, out, K, TAPS: tl.constexpr, PRECISION: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    m, n, k = tl.arange(0, 128), tl.arange(0, N), tl.arange(0, STEP)
    total = tl.zeros((128, N), tl.float32)
    for start in range(0, K, STEP):
        for tap in tl.static_range(TAPS):
            rows = tl.load(x + (m + tap)[:, None] * K + start + k[None, :])
            columns = tl.load(weights + (tap * STEP + k)[:, None] * N + n[None, :])
            total += tl.dot(rows, columns, input_precision=PRECISION)
    tl.store(out + m[:, None] * N + n[None, :], total)


@pytest.mark.parametrize(
    ("target", "dtype", "count", "precision", "width", "step", "last_resort"),
    [
        pytest.param("gfx942", torch.float16, 4, "ieee", 128, 64, "load-hoisting", marks=slow),
        pytest.param("gfx942", torch.float16, 1, "ieee", 256, 128, "whole-tiles", marks=slow),
        pytest.param("gfx1100", torch.float16, 1, "ieee", 256, 128, "whole-tiles", marks=slow),
        pytest.param("gfx942", torch.float32, 1, "bf16x6", 128, 64, "whole-tiles", marks=slow),
        pytest.param("sm_86", torch.float32, 1, "tf32x3", 128, 64, "whole-tiles", marks=slow),
    ],
)
def test_operands_that_do_not_fit_together_take_turns(target, dtype, count, precision, width, step, last_resort):
    x, weights = integers(128 + count, 2 * step, dtype=dtype), integers(count, step, width, dtype=dtype)
    with tw.target(target):
        out = torch.empty(128, width)
        compiled = taps[(1,)](x, weights, out, 2 * step, count, precision, width, step, num_warps=8)
    folded = x.float().view(-1, 2, step).sum(1)
    assert torch.equal(out, sum(folded[tap : tap + 128] @ weights[tap].float() for tap in range(count)))
    assert given_up(compiled).count("switched off") == 1 + (last_resort == "whole-tiles")


@pytest.mark.parametrize("tw_target", ["sm_80", "gfx942", "bmg"], indirect=True)
def test_a_small_product_is_right_with_its_operands_in_registers(tw_target):
    x, weights = integers(129, 64, dtype=torch.float16), integers(1, 32, 16, dtype=torch.float16)
    out = torch.empty(128, 16, device=tw_target.device)
    taps[(1,)](x.to(out.device), weights.to(out.device), out, 64, 1, "ieee", 16, 32, disable="whole-tiles,block-copies")
    assert torch.equal(out.cpu(), x[:128].float().view(-1, 2, 32).sum(1) @ weights[0].float())


@slow
def test_an_untimed_autotuner_prefers_what_fits_as_it_is():
    configs = [tw.Config({"M": size}, num_warps=16) for size in (128, 16)]
    tuned, x = tw.autotune(configs, key=[], cache_results=False)(rearrange), torch.zeros(128, 128, dtype=torch.float64)
    with tw.target("sm_86"):
        tuned[(1,)](x, None, torch.empty_like(x), HOW="transpose", N=128)
    assert tuned.best_config is configs[1]
