"""Attention on Hopper, whose loop is rotated and whose masks and scale are skipped where they can be."""

import math
import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import attention

pytestmark = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
RARER = [(4, True), (8, False), (16, False), (16, True)]


def check(device, queries, keys, scale, warps, causal):
    # With a small head, two programs of eight warps share a multiprocessor, and have no registers to rotate with.
    generator, rows, head = torch.Generator().manual_seed(keys), 16 * warps, 128 if warps == 8 else 64
    q, k, v = (torch.randn(n, head, generator=generator).half().to(device) for n in (queries, keys + 1, keys + 1))
    out = torch.full_like(q, math.nan)
    grid = (tw.cdiv(queries, rows),)
    compiled = attention[grid](q, k, v, out, scale, queries, keys, rows, 64, head, causal, num_warps=warps)
    scores = q.double() @ k[:keys].double().T * scale * math.log(2)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    torch.testing.assert_close(out.double(), scores.softmax(1) @ v[:keys].double(), atol=4e-3, rtol=4e-3)
    return compiled


@pytest.mark.parametrize(
    "warps, causal",
    [(4, False), (8, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in RARER)],
)
def test_any_number_of_iterations_and_any_scale(tw_target, warps, causal):
    queries = 16 * warps + 5 if tw_target.simulated else 40_001
    # With a scale of -8, taking the maximum before scaling would overflow.
    for keys, scale in (0, 0.2), (1, 0.2), (64, 0.2), (128, -8.0), (70, 0.0), (300, 0.2):
        compiled = check(tw_target.device, queries, keys, scale, warps, causal)
    if warps < 16:  # sixteen have too few registers to hold two iterations' tiles
        assert len(re.findall(r"wgmma\.commit_group", compiled.asm["ptx"])) == 4  # a dot before, two in, one after
    assert ("nv.ping_pong_wait" in compiled.asm["lanes"]) == (warps == 8)


@pytest.mark.slow
@pytest.mark.parametrize("warps", [4, 8])
def test_many_programs_take_turns(tw_target, warps):
    check(tw_target.device, 5 * 16 * warps, 200, 0.2, warps, causal=False)


@pytest.mark.parametrize("head, is_late", [(64, True), pytest.param(128, False, marks=pytest.mark.slow)])
def test_a_turn_is_passed_late_where_the_exponentials_take_as_long_as_the_dots(tw_target, head, is_late):
    generator, queries = torch.Generator().manual_seed(0), 128 if tw_target.simulated else 40_000
    q, k, v = (torch.randn(n, head, generator=generator).half().to(tw_target.device) for n in (queries, 500, 500))
    out, scores = torch.empty_like(q), q.double() @ k.double().T * 0.2 * math.log(2)
    compiled = attention[(tw.cdiv(queries, 128),)](q, k, v, out, 0.2, queries, 500, 128, 128, head, False, num_warps=8)
    torch.testing.assert_close(out.double(), scores.softmax(1) @ v.double(), atol=4e-3, rtol=4e-3)
    assert ("nv.ping_pong_pass pinned=True" in compiled.asm["lanes"]) == is_late


@tw.jit
def two_dots(q, k, v, kept, out, n, HOW: tl.constexpr):
    """Loops shaped like attention's, in which the second dot takes or gives something that attention's does not."""
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    queries = tl.load(q + tile)
    total = queries
    for i in range(n):
        keys, values = tl.load(k + i * 4096 + tile).T, tl.load(v + i * 4096 + tile).T
        scores = tl.dot(total if HOW == "fed back" else queries, keys)
        if HOW == "chained":
            total = tl.dot(scores, values, total)
        elif HOW == "added":
            total = tl.dot(tl.clamp(total, -1, 1), values, scores)
        elif HOW == "fed back":
            total = tl.dot(tl.clamp(scores, -1, 1), values)
        else:
            earlier = tl.load(kept + tile)
            tl.store(kept + tile, scores)
            total = tl.dot(earlier, values, total)
    tl.store(out + tile, total)


@pytest.mark.parametrize("how", ["chained", "fed back", "overwritten", pytest.param("added", marks=pytest.mark.slow)])
def test_each_dot_of_a_rotated_loop_gets_the_operands_of_its_own_iteration(tw_target, how):
    tiles = torch.randint(-1, 2, (8, 64, 64), generator=torch.Generator().manual_seed(0)).float().to(tw_target.device)
    q, kept, k, v, out = tiles[0], tiles[1], tiles[2:5], tiles[5:], torch.empty_like(tiles[0])
    two_dots[(1,)](q, k, v, kept.clone(), out, 3, how)
    total = q
    for keys, values in zip(k.mT, v.mT):
        scores = (total if how == "fed back" else q) @ keys
        weights = {"chained": scores, "added": total.clamp(-1, 1), "fed back": scores.clamp(-1, 1)}.get(how, kept)
        total, kept = weights @ values + {"added": scores, "fed back": 0}.get(how, total), scores
    assert torch.equal(out, total)


@tw.jit
def alternating_sum(a, b, out, n):
    """Its mask is found to be true only after the slots' releases are placed, and the sum then meets the dot."""
    columns = tl.arange(0, 64)[None, :]
    tile, total = tl.arange(0, 64)[:, None] * 64 + columns, tl.zeros((64, 64), tl.float32)
    for i in range(n):
        product = tl.dot(tl.load(a + i * 4096 + tile), tl.load(b + i * 4096 + tile))
        total = -total + tl.where(columns < 64, product, 0.0)
    tl.store(out + tile, total)


def test_a_dot_stays_ahead_of_the_release_of_its_slot(tw_target):
    a, b = torch.randint(-3, 4, (2, 8, 64, 64), generator=torch.Generator().manual_seed(0)).to(tw_target.device).half()
    out, products = torch.empty(64, 64, device=a.device), a.float() @ b.float()
    alternating_sum[(1,)](a, b, out, 8, num_stages=2)
    assert torch.equal(out, (products[1::2] - products[::2]).sum(0))


@tw.jit
def distances_from_the_peak(q, k, out, n, scale):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    for i in range(n):
        scores = tl.dot(tl.load(q + tile), tl.load(k + i * 4096 + tile)) * scale
        tl.store(out + i * 4096 + tile, tl.sqrt(tl.max(scores, 1)[:, None] - scores))


def test_a_scaled_score_is_exactly_its_own_maximum_unless_only_an_exponential_could_tell(tw_target):
    tiles = torch.randint(-2, 3, (3, 64, 64), generator=torch.Generator().manual_seed(0)).to(tw_target.device).half()
    out, scores = torch.empty(2, 64, 64, device=tiles.device), tiles[0].float() @ tiles[1:].float() * 0.3
    distances_from_the_peak[(1,)](tiles[0], tiles[1:], out, 2, 0.3)
    torch.testing.assert_close(out, (scores.amax(2, keepdim=True) - scores).sqrt(), atol=0, rtol=1e-5)
