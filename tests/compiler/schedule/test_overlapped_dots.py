"""Loops with several dots overlap them with other work, however they are written."""

import itertools
import math
import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.compiler.schedule.test_loop_forms import said, square

OVERLAPS = {
    "sm_90a": "each iteration's last dots overlap the next one's work",
    "sm_100": "the next iteration's first dots start early",
}
ROWS, STEP, HEAD = 128, 64, 128


@tw.jit
def attention(q, k, v, scales, out, n, FORM: tl.constexpr):
    rows, keys, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 128)
    queries, block = tl.load(q + rows[:, None] * 128 + columns), keys[:, None] * 128 + columns
    peak, total = tl.full((128,), -1e9, tl.float32), tl.zeros((128, 128), tl.float32)
    for i in tl.range(n, loop_unroll_factor=2 if FORM == "unrolled" else 1):
        if FORM != "sparse" or tl.load(scales + i * 128) > 0:
            left = tl.load(k + i * 8192 + block).to(tl.float16)
            scores = tl.dot(queries, left.T)
            if FORM == "last masked":
                if i == n - 1:
                    scores = tl.where(keys < 40, scores, -1e9)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - higher[:, None]).to(tl.float16)
            total, peak = total * tl.exp2(peak - higher)[:, None], higher
            right = left if FORM == "keys as values" else tl.load(v + i * 8192 + block).to(tl.float16)
            if FORM == "scaled":
                total += tl.dot(weights, right) * tl.load(scales + i * 128)
            elif FORM == "scaled by column":
                total += tl.dot(weights, right) * tl.load(scales + i * 128 + columns)
            elif FORM == "stored":
                total += tl.dot(weights, right) * 2
                tl.store(out + rows[:, None] * 128 + columns, total)
            else:
                total = tl.dot(weights, right, total)
    tl.store(out + rows[:, None] * 128 + columns, total)


def expected(q, k, v, scales, n, form):
    q, k, v = q.double(), k[:n].double(), (k if form == "keys as values" else v)[:n].double()
    if n == 0:
        return torch.zeros_like(q)
    scores = torch.einsum("md,nkd->mnk", q, k)
    if form == "last masked":
        scores[:, -1, 40:] = -math.inf
    if form == "sparse":
        scores[:, scales[:n, 0] <= 0] = -math.inf
    factors = {"scaled": scales[:n, None, :1], "scaled by column": scales[:n, None], "stored": 2}.get(form, 1)
    return torch.einsum("mnk,nkd->md", (scores - scores.amax((1, 2), keepdim=True)).exp2(), v * factors)


def launched(device, form, trips, programs=1, **options):
    generator, cache = torch.Generator().manual_seed(0), torch.float8_e4m3fn if form == "fp8 cache" else torch.float16
    q = (torch.randn(programs * ROWS, HEAD, generator=generator) / 4).to(device, torch.float16)
    k, v = torch.randn(2, max(trips), STEP, HEAD, generator=generator).to(device).to(cache)
    scales = torch.randn(max(trips), HEAD, generator=generator).to(device)
    scales[:2, 0] = torch.tensor([0.5, -1.5])
    for n in trips:
        out = torch.full(q.shape, math.nan, device=device)
        compiled = attention[(programs,)](q, k, v, scales, out, n, form, num_warps=8, **options)
        torch.testing.assert_close(out.double(), expected(q, k, v, scales, n, form), atol=1e-2, rtol=1e-2)
    return said(compiled)


def cases(forms, quick):
    marks = {True: (), False: pytest.mark.slow}
    return [pytest.param(target, form, marks=marks[(target, form) in quick]) for target in OVERLAPS for form in forms]


QUICK = {("sm_90a", "last masked"), ("sm_90a", "scaled"), ("sm_100", "keys as values"), ("sm_100", "fp8 cache")}
OVERLAPPED = ["plain", "last masked", "keys as values", "fp8 cache", "scaled", "scaled by column"]


@pytest.mark.parametrize("tw_target, form", cases(OVERLAPPED, QUICK), indirect=["tw_target"])
def test_dots_overlap_the_next_iteration(tw_target, form):
    assert OVERLAPS[tw_target.name] in launched(tw_target.device, form, (0, 2, 5), num_stages=3)


@pytest.mark.parametrize("tw_target, form", cases(OVERLAPPED, ()), indirect=["tw_target"])
def test_one_iteration_and_shallow_rings_and_programs_that_follow_each_other(tw_target, form):
    remarks = launched(tw_target.device, form, (1, 3), programs=5, num_stages=2)
    assert any(text == OVERLAPS[tw_target.name] or "do not overlap" in text for text in remarks)


@pytest.mark.parametrize(
    "tw_target, form, stages, why",
    [
        ("sm_90a", "stored", 3, "needs a later one's result"),
        pytest.param("sm_90a", "sparse", 3, "under a condition", marks=pytest.mark.slow),
        pytest.param("sm_90a", "unrolled", 3, "needs a later one's result", marks=pytest.mark.slow),
        pytest.param("sm_90a", "keys as values", 2, "needs 3 stages", marks=pytest.mark.slow),
        pytest.param("sm_100", "keys as values", 2, "no room", marks=pytest.mark.slow),
    ],
    indirect=["tw_target"],
)
def test_a_loop_whose_dots_do_not_overlap_says_why(tw_target, form, stages, why):
    remarks = launched(tw_target.device, form, (5,), num_stages=stages)
    assert any(text.startswith("its dots do not overlap") and why in text for text in remarks)


@tw.jit
def gated(x, gate, up, out, n):
    rows, depths, columns = tl.arange(0, 16)[:, None], tl.arange(0, 64), tl.arange(0, 128)[None, :]
    first, second = tl.zeros((16, 128), tl.float32), tl.zeros((16, 128), tl.float32)
    for i in range(n):
        tile, weights = tl.load(x + rows * 320 + i * 64 + depths), columns * 320 + i * 64 + depths[:, None]
        first += tl.dot(tile, tl.load(gate + weights).to(tl.float16))
        second += tl.dot(tile, tl.load(up + weights).to(tl.float16))
    tl.store(out + rows * 128 + columns, first * second)


@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
def test_the_second_weights_are_unpacked_under_the_first_dot(tw_target):
    numbers = torch.randint(-2, 3, (272, 320), generator=torch.Generator().manual_seed(0)).to(tw_target.device)
    (x, gate, up), out = numbers.float().split([16, 128, 128]), torch.empty(16, 128, device=numbers.device)
    compiled = gated[(1,)](x.half(), gate.char(), up.char(), out, 5, num_warps=8)
    assert torch.equal(out, (x @ gate.T) * (x @ up.T))
    order = re.findall(r"= (dot\.wait|dot|nv\.digit) ", compiled.asm["layouts"])
    assert [name for name, _ in itertools.groupby(order)] == ["nv.digit", "dot", "nv.digit", "dot", "dot.wait"]


@tw.jit
def until_large(q, k, v, out, steps, limit, ADDS_TO_THE_OLDER: tl.constexpr):
    """The test reads the total of the iteration before, which rotation does not delay."""
    queries, total = tl.load(square(q, 0)), tl.zeros((64, 64), tl.float32)
    older, count = total, 0
    for i in range(limit):
        keys, values = tl.load(square(k, i)), tl.load(square(v, i))
        while tl.max(older) < 100 * (i + 1):
            weights, old = tl.minimum(tl.dot(queries, keys), 1.0).to(tl.float16), total
            total = tl.dot(weights, values, older if ADDS_TO_THE_OLDER else total)
            older, count = old, count + 1
    tl.store(square(out, 0), total)
    tl.store(steps, count)


@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("adds_to_the_older", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_rotated_while_tests_the_values_of_its_own_iteration(tw_target, adds_to_the_older):
    total = older = count = 0
    while older < 200:
        total, older, count = 64 + (older if adds_to_the_older else total), total, count + 1
    ones = torch.ones(2, 64, 64, dtype=torch.float16, device=tw_target.device)
    out, steps = torch.empty(64, 64, device=ones.device), torch.zeros(1, dtype=torch.int32, device=ones.device)
    compiled = until_large[(1,)](ones, ones, ones, out, steps, 2, adds_to_the_older)
    assert steps.item() == count and (out == total).all() and OVERLAPS["sm_90a"] in said(compiled)


@tw.jit
def either(left, right):
    return left


@tw.jit
def less_any_score(q, k, v, out, n):
    queries, total = tl.load(square(q, 0)), tl.zeros((64, 64), tl.float32)
    for i in range(n):
        scores = tl.dot(queries, tl.load(square(k, i)))
        weights = scores - tl.reduce(scores, 1, either)[:, None] + 1
        total = tl.dot(weights.to(tl.float16), tl.load(square(v, i)), total)
    tl.store(square(out, 0), total)


@pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
def test_a_rotated_loop_takes_a_reduction_that_computes_nothing(tw_target):
    ones, out = torch.ones(3, 64, 64, device=tw_target.device).half(), torch.empty(64, 64, device=tw_target.device)
    compiled = less_any_score[(1,)](ones, ones, ones, out, 3)
    assert (out == 3 * 64).all() and OVERLAPS["sm_90a"] in said(compiled)
