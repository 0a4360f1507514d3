"""Pairs of blocks that share a program on sm_100. Small integers make every product exact."""

from contextlib import nullcontext

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.blackwell.test_tcgen05 import integers, multiply
from tests.executor.plugin import executing

pytestmark = [pytest.mark.parametrize("tw_target", ["sm_100"], indirect=True), pytest.mark.slow]


def is_paired(compiled):
    ptx = compiled.asm["ptx"]
    assert "tcgen05.mma" in ptx and ("cta_group::2" in ptx) != ("cta_group::1" in ptx) and not compiled.n_spills
    return "cta_group::2" in ptx


@pytest.mark.parametrize("how", [nullcontext, executing])
@pytest.mark.parametrize(
    "size, tile, options",
    [
        ((600, 80, 112), (256, 64, 32), {"num_stages": 2}),
        ((256, 256, 128), (256, 256, 64), {"num_warps": 8}),
        ((100, 48, 0), (256, 32, 32), {}),
        ((520, 32, 128), (512, 32, 64), {"dtype": torch.float8_e4m3fn}),
        ((300, 64, 48), (256, 64, 16), {"dtype": torch.float32}),
        ((300, 64, 112), (256, 64, 32), {"disable": "tma", "num_stages": 2}),
        ((300, 33, 70), (256, 32, 16), {"num_stages": 2}),
    ],
    ids=str,
)
def test_two_blocks_multiply_together(tw_target, size, tile, options, how):
    with how():
        compiled = multiply(tw_target.device, *size, tile, **options)
    assert is_paired(compiled) and compiled.metadata.cluster == 2


@pytest.mark.parametrize("tile, options", [((256, 32, 32), {"disable": "paired-dots"}), ((256, 16, 32), {})], ids=str)
def test_one_block_multiplies_alone(tw_target, tile, options):
    assert not is_paired(multiply(tw_target.device, 300, 32, 64, tile, **options))


@tw.jit
def with_an_epilogue(a, b, side, out, other, steps, HOW: tl.constexpr, N: tl.constexpr):
    m, n, k = tl.program_id(0) * 256 + tl.arange(0, 256), tl.arange(0, N), tl.arange(0, 16)
    at = m[:, None] * N + n[None, :]
    total, gate = tl.zeros((256, N), tl.float32), tl.zeros((256, N), tl.float32)
    if HOW == "starts from a bias":
        total += tl.load(side + n)[None, :]
    rows = tl.load(side + m).to(tl.int32) + m + 2 if HOW == "gathered rows" else m
    for step in range(steps):
        x = tl.load(a + step * 16 + rows[:, None] * 64 + k[None, :])
        y = tl.load(b + (step * 16 + k[:, None]) * N + n[None, :])
        if HOW == "scaled in each step":
            total += tl.dot(x, y) * tl.load(side + step * 16 + m)[:, None]
        elif HOW == "under a condition":
            if step != 1:
                total = tl.dot(x, y, total)
        else:
            total = tl.dot(x + 1 if HOW == "computed operand" else x, y, total)
        if HOW == "two products":
            gate = tl.dot(x, tl.load(b + 4096 + (step * 16 + k[:, None]) * N + n[None, :]), gate)
        if HOW == "stored in each step":
            tl.store(other + at + step * N, total)
    if HOW == "sums of rows":
        total -= tl.max(total, 1)[:, None]
        tl.store(other + m, tl.sum(total, 1))
    if HOW == "sums of columns":
        total -= tl.max(total, 0)[None, :]
    if HOW == "added to its transpose":
        total += total.T
    if HOW == "a scalar stored too":
        tl.store(other, 1.0)
    if HOW == "reads what it overwrites":
        total += tl.load(out + (m ^ 255)[:, None] * N + n[None, :])
    if HOW == "stored transposed":
        tl.store(out + n[:, None] * 512 + m[None, :], total.T)
    else:
        tl.store(out + at, total + gate * 3 + m[:, None] * 2 - n[None, :])


@pytest.mark.parametrize(
    "how, n, paired",
    [
        ("plain", 256, True),
        ("starts from a bias", 32, True),
        ("gathered rows", 32, True),
        ("scaled in each step", 32, True),
        ("under a condition", 32, True),
        ("two products", 32, True),
        ("sums of rows", 32, True),
        ("stored transposed", 32, True),
        ("computed operand", 32, False),
        ("stored in each step", 32, False),
        ("sums of columns", 32, False),
        ("added to its transpose", 256, False),
        ("a scalar stored too", 32, False),
        ("reads what it overwrites", 32, False),
    ],
)
def test_a_program_is_shared_only_if_its_rows_are_independent(tw_target, how, n, paired):
    programs = 1 if how == "stored in each step" or n == 256 else 2
    inputs = integers(520, 64).half(), integers(96, 256).half(), integers(1024), integers(512 * n), integers(520 * n)
    expected, found = [each.clone() for each in inputs], [each.clone().to(tw_target.device) for each in inputs]
    with tw.target("interpreter"):
        with_an_epilogue[(programs,)](*expected, 3, how, n)
    compiled = with_an_epilogue[(programs,)](*found, 3, how, n, num_warps=16 if n == 256 else 8)
    assert all(torch.equal(one.cpu(), other) for one, other in zip(found, expected))
    assert ("cta_group::2" in compiled.asm["ptx"]) == paired
