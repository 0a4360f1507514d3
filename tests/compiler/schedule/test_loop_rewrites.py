"""Counting a `while`, peeling, unrolling and rotating keep every iteration, in spellings that try to break them."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

from .test_loop_forms import ROTATED, said, small_integers, square

LARGEST = 2**31 - 1
UNMASKED = "the iterations that need no masks run without them"


def on(*targets):
    """Only the first runs by default."""
    marked = [targets[0], *(pytest.param(target, marks=pytest.mark.slow) for target in targets[1:])]
    return pytest.mark.parametrize("tw_target", marked, indirect=True)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def wrapped(number):
    return (number + 2**31) % 2**32 - 2**31


@tw.jit
def counting(bounds, out, STEP: tl.constexpr, INCLUSIVE: tl.constexpr):
    at, end, seen = tl.load(bounds), tl.load(bounds + 1), 0
    if STEP < 0:
        while at >= end if INCLUSIVE else at > end:
            seen = seen * 3 + at
            at -= -STEP
    else:
        while at <= end if INCLUSIVE else end > at:
            at = STEP + at
            seen = seen * 3 + at
    tl.store(out, seen)
    tl.store(out + 1, at)


@on("sm_80", "gfx942")
@pytest.mark.parametrize(
    "step, inclusive", [(1, False), (4, False), (-4, True), (2**29, True), (3 << 28, False), (-3 << 28, False)]
)
def test_a_counted_while_keeps_its_iterations_even_if_it_wraps(tw_target, step, inclusive):
    out, sign = integers([0, 0], tw_target.device), 1 if step > 0 else -1
    ends = [(0, 0), (5, 3), (-7, 9), (-7, 10), (LARGEST - 16, LARGEST - 5), (1 - LARGEST, 9 - LARGEST)]
    if abs(step) > 4:  # the last makes a step of 3 << 28 jump over the bound, and go round
        ends = [(0, 0), (-LARGEST, 2**30), *[(0, 7 << 28)] * (step % 3 == 0)]
    for start, end in ends:
        at, seen = sign * start, 0
        while sign * at < end + inclusive:
            seen, at = wrapped(seen * 3 + at + max(step, 0)), wrapped(at + step)
        compiled = counting[(1,)](integers([sign * start, sign * end], out.device), out, step, inclusive)
        assert out.tolist() == [seen, at]
    assert ("while" in compiled.asm["layouts"]) == (step % 3 == 0)


@tw.jit
def attention_while(q, k, table, out, n, FORM: tl.constexpr):
    queries, total, step = tl.load(square(q, 0)), tl.zeros((64, 64), tl.float32), 0
    while tl.load(table + step) >= 0 if FORM == "sentinel" else step * step < n if FORM == "square" else step < n:
        weights = tl.clamp(tl.dot(queries, tl.load(square(k, step)).T), -1, 1).to(tl.float16)
        total = tl.dot(weights, tl.load(square(k, step + 1)), total)
        step += 1
        if FORM == "break":
            if tl.load(table + step) < 0:
                break
    tl.store(square(out, 0), total + step)


@on("sm_90a", "sm_100")
@pytest.mark.parametrize(
    "form", ["sentinel", *(pytest.param(f, marks=pytest.mark.slow) for f in ("counted", "square", "break"))]
)
def test_attention_written_with_while_overlaps_its_dots(tw_target, form):
    q, k = small_integers(2, 6, 64, 64, device=tw_target.device)
    terms, out = (q[0].float() @ k[:5].float().mT).clamp(-1, 1) @ k[1:].float(), torch.ones(64, 64, device=q.device)
    for n in (0, 2, 5):
        limit = {"square": n * n, "break": 9 * n}.get(form, n)
        compiled = attention_while[(1,)](q, k, integers([0] * n + [-1], q.device), out, limit, form)
        assert torch.equal(out, terms[:n].sum(0) + n)
    if tw_target.name == "sm_90a":
        assert ROTATED in said(compiled)
    elif form in ("counted", "square"):
        assert "the next iteration's first dots start early" in said(compiled)


@tw.jit
def first_product_differs(a, b, out, start, end, FORM: tl.constexpr):
    total, is_first = tl.full((64, 64), 7, tl.float32), True
    for step in range(start, end):
        left = tl.load(square(a, step))
        right = tl.load(square(b, step))
        if is_first if FORM == "flag" else step <= start if FORM == "order" else step == start:
            total = -tl.dot(left, right)
        else:
            total = tl.dot(left, right, total)
        is_first = False
    tl.store(square(out, 0), total)


@on("sm_90a", "sm_80", "sm_100", "gfx942", "gfx950", "bmg")
@pytest.mark.parametrize("form", ["flag", *(pytest.param(form, marks=pytest.mark.slow) for form in ("order", "equal"))])
def test_the_first_iteration_of_a_loop_with_dots_is_peeled_and_still_fetched(tw_target, form):
    a, b = small_integers(2, 7, 64, 64, device=tw_target.device)
    products, out = a.float() @ b.float(), torch.ones(64, 64, device=a.device)
    for end in (0, 3, 7):
        compiled = first_product_differs[(1,)](a, b, out, 2, end, form)
        assert torch.equal(out, products[3:end].sum(0) - products[2] if end else torch.full_like(out, 7))
    assert "its first iteration is peeled" in said(compiled)
    assert not any(text.startswith("not ") for text in said(compiled))


def test_large_operands_keep_their_stages_and_are_not_peeled():
    @tw.jit
    def started_by_the_first(a, b, out, n):
        total = tl.zeros((128, 256), tl.float32)
        for step in range(n):
            left, right = tl.load(square(a, step, 128)), tl.load(square(b, step, 256)).T
            total = tl.dot(left, right) if step == 0 else tl.dot(left, right, total)
        tl.store(out + tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256), total)

    compiled = started_by_the_first.compile(*[torch.float16] * 3, 64, num_warps=8, target="sm_90a")
    assert set(said(compiled)) == {"fetched by producer warps, in 4 stages"}


@on("sm_90a")
def test_a_test_beside_a_dot_is_not_peeled_and_the_dot_ends_before_its_slot_is_refilled(tw_target):
    @tw.jit
    def two_steps(a, b, out):
        total = tl.zeros((64, 64), tl.float32)
        for step in tl.range(2, num_stages=2):
            if step == 0:
                total += 1
            total = tl.dot(tl.load(square(a, step)), tl.load(square(b, step)), total)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 2, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=a.device)
    compiled = two_steps[(1,)](a, b, out, disable="warp-specialisation")
    assert torch.equal(out, (a.float() @ b.float()).sum(0) + 1)
    steps = re.findall(r"= (dot|dot.wait|ring.wait) ", compiled.asm["layouts"])
    assert steps == ["ring.wait", "dot", "dot.wait"] and "its first iteration is peeled" not in said(compiled)


@on("sm_90a", "sm_100")
def test_branches_that_peeling_merges_get_a_ring_each_and_overlap(tw_target):
    @tw.jit
    def all_but_the_first(q, k, v, out, n):
        total, queries = tl.zeros((64, 64), tl.float32), tl.load(square(q, 0))
        for step in range(n):
            scores = tl.zeros((64, 64), tl.float32)
            if step > 0:
                scores = tl.dot(queries, tl.load(square(k, step)))
            weights = (scores > 0).to(tl.float16)
            if step > 0:
                total = tl.dot(weights, tl.load(square(v, step)), total)
        tl.store(square(out, 0), total)

    q, k, v = small_integers(3, 4, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=q.device)
    compiled = all_but_the_first[(1,)](q, k, v, out, 4, num_stages=3)
    assert torch.equal(out, ((q[0].float() @ k[1:].float() > 0).float() @ v[1:].float()).sum(0))
    assert "its first iteration is peeled" in said(compiled)
    assert any("last dots overlap" in text or "first dots start early" in text for text in said(compiled))


@on("sm_90a", "sm_100")
def test_short_loops_that_share_a_ring_do_not_hold_all_of_its_slots(tw_target):
    @tw.jit
    def two_short_loops(a, b, out, marks):
        total = tl.zeros((64, 64), tl.float32)
        for half in tl.static_range(2):
            for step in tl.range(2):
                if step == 0:
                    tl.store(marks + half, 1)
                total = tl.dot(tl.load(square(a, 2 * half + step)), tl.load(square(b, 2 * half + step)), total)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 4, 64, 64, device=tw_target.device)
    out, marks = torch.empty(64, 64, device=a.device), integers([0, 0], a.device)
    two_short_loops[(1,)](a, b, out, marks, num_stages=2)
    assert torch.equal(out, (a.float() @ b.float()).sum(0)) and marks.tolist() == [1, 1]


@on("sm_90a", "sm_100")
def test_a_dot_does_not_read_a_released_slot_behind_a_where(tw_target):
    @tw.jit
    def first_negated(a, b, out, n):
        total, left = tl.zeros((64, 64), tl.float32), tl.load(square(a, 0))
        for step in range(n):
            right = tl.load(square(b, step))
            total = tl.dot(left + step.to(tl.float16), tl.where(step == 0, -right, right), total)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 6, 64, 64, device=tw_target.device)
    products, out = [(a[0].float() + n) @ b[n].float() for n in range(6)], torch.empty(64, 64, device=a.device)
    first_negated[(1,)](a, b, out, 6, num_stages=2)
    assert torch.equal(out, sum(products[1:]) - products[0])


@on("sm_90a", "sm_80", "gfx950")
def test_a_carried_operand_is_not_read_from_a_refilled_slot_in_a_loop_of_two(tw_target):
    @tw.jit
    def one_behind(a, b, out):
        total, before = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float16)
        for step in tl.range(2, num_stages=2):
            if step == 0:
                total += 1
            left, right = tl.load(square(a, step)), tl.load(square(b, step))
            total, before = tl.dot(left, before, tl.dot(left, right, total)), right
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 2, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=a.device)
    one_behind[(1,)](a, b, out, disable="warp-specialisation")
    assert torch.equal(out, (a.float() @ b.float()).sum(0) + a[1].float() @ b[0].float() + 1)


@on("sm_90a")
@pytest.mark.parametrize("trips", [3, *(pytest.param(trips, marks=pytest.mark.slow) for trips in (1, 2, 4))])
def test_no_slot_is_awaited_early_where_peeling_and_rotation_leave_no_loop(tw_target, trips):
    @tw.jit
    def short_attention(q, k, v, out, TRIPS: tl.constexpr):
        queries, total = tl.load(square(q, 0)), tl.zeros((64, 64), tl.float32)
        for step in tl.range(TRIPS, num_stages=2):
            if step == 0:
                total += 1
            scores = tl.dot(queries, tl.load(square(k, step)))
            total = tl.dot(scores.to(queries.dtype), tl.load(square(v, step)), total)
        tl.store(square(out, 0), total)

    q, k, v = small_integers(3, trips, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=q.device)
    short_attention[(1,)](q, k, v, out, trips)
    assert torch.equal(out, (q[0].float() @ k.float() @ v.float()).sum(0) + 1)


@on("sm_80", "sm_90a", "gfx950")
def test_an_operand_that_only_the_first_iteration_loads_outlives_its_slot(tw_target):
    @tw.jit
    def loaded_once(a, b, out, n):
        total, right = tl.zeros((64, 64), tl.float32), tl.load(square(b, 0))
        for step in range(n):
            if step == 0:
                right = tl.load(square(b, 1))
                total = tl.dot(right, right)
            total += tl.dot(tl.load(square(a, step)), right)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 5, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=a.device)
    loaded_once[(1,)](a, b, out, 5)
    assert torch.equal(out, (a.float().sum(0) + b[1]) @ b[1].float())


@on("sm_90a", "sm_100")
def test_a_slot_is_not_transposed_after_its_release_behind_a_where(tw_target):
    @tw.jit
    def first_left_out(a, b, out, n):
        total, left = tl.zeros((64, 64), tl.float32), tl.load(square(a, 0))
        for step in range(n):
            right = tl.where(step == 0, tl.zeros((64, 64), tl.float16), tl.load(square(b, step)))
            total += tl.dot(left, right.T * 2)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 12, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=a.device)
    first_left_out[(1,)](a, b, out, 12, num_stages=3)
    assert torch.equal(out, 2 * a[0].float() @ b[1:].float().sum(0).T)


@on("gfx950", "sm_80", "sm_90a")
def test_only_the_first_iteration_transposes_its_tile(tw_target):
    @tw.jit
    def first_transposed(a, b, out, n):
        total, left = tl.zeros((64, 64), tl.float32), tl.load(square(a, 0))
        for step in range(n):
            right = tl.load(square(b, step))
            total = tl.dot(left, right.T, total) if step == 0 else tl.dot(left, right, total)
        tl.store(square(out, 0), total)

    a, b = small_integers(2, 4, 64, 64, device=tw_target.device)
    out = torch.empty(64, 64, device=a.device)
    first_transposed[(1,)](a, b, out, 4)
    assert torch.equal(out, a[0].float() @ (b[0].T + b[1:].sum(0)).float())


@on("sm_80", "sm_90a")
def test_an_inner_loop_of_two_iterations_is_done_with_its_slots_when_it_starts_again(tw_target):
    @tw.jit
    def in_pairs(a, b, out, n):
        total, left = tl.zeros((128, 64), tl.float32), tl.load(square(a, 0, 128))
        for pair in range(n):
            right = tl.zeros((64, 64), tl.float16)
            for step in range(2):
                right = tl.load(square(b, 2 * pair + step))
                if step > 0:
                    total = tl.dot(left, right, total)
                total = tl.dot(left, right, total)
            total = tl.dot(left, right, total)
        tl.store(square(out, 0, 128), total)

    a, b = small_integers(2, 4, 64, 64, device=tw_target.device)
    out = torch.empty(128, 64, device=a.device)
    in_pairs[(1,)](a, b, out, 2, num_warps=8, num_stages=3, disable="warp-specialisation")
    assert torch.equal(out, a[:2].flatten(0, 1).float() @ (b[::2] + 3 * b[1::2]).sum(0).float())


@on("sm_80")
def test_a_variable_that_an_inner_loop_leaves_is_not_taken_for_the_outer_ones(tw_target):
    @tw.jit
    def from_each_start(x, out, n, stride):
        i, total = tl.arange(0, 64), tl.zeros((64,), tl.float32)
        for row in range(n):
            for place in range(row * stride, n):
                if place == row * stride:
                    if place == 0:
                        total += tl.load(x + row * 64 + i)
        tl.store(out + i, total)

    x, out = torch.ones(5, 64, device=tw_target.device), torch.empty(64, device=tw_target.device)
    from_each_start[(1,)](x, out, 5, 0)
    assert (out == 5).all()


@on("sm_90a", "sm_100", "sm_80")
@pytest.mark.parametrize("branches", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_float_sum_that_steers_a_load_is_taken_once(tw_target, branches):
    @tw.jit
    def by_the_sign(gates, tiles, out, signs, n, BRANCHES: tl.constexpr):
        identity = (tl.arange(0, 64)[:, None] == tl.arange(0, 64)).to(tl.float16)
        for step in range(n):
            sign = (tl.sum(tl.load(gates + step * 512 + tl.arange(0, 512))) > 0).to(tl.int32)
            tl.store(signs + step, sign)
            if not BRANCHES or sign > 0:
                tl.store(square(out, step), tl.dot(identity, tl.load(square(tiles, sign))))

    gates, device = torch.randn(12, 512, generator=torch.Generator().manual_seed(0)), tw_target.device
    gates = (gates - gates.mean(1, keepdim=True)).to(device)  # so that rounding decides each sign
    tiles = torch.arange(2, device=device).half().repeat_interleave(64 * 64)
    out, signs = torch.zeros(12, 64 * 64, device=device), torch.zeros(12, 1, dtype=torch.int32, device=device)
    by_the_sign[(1,)](gates, tiles, out, signs, 12, branches)
    assert (out == signs).all() and 0 < signs.sum() < 12


@tw.jit
def larger_with_its_place(a, i, b, j):
    return tl.where(a > b, a, b), tl.where(a > b, i, j)


@on("sm_90a", "sm_100")
def test_a_tie_that_steers_a_load_is_broken_once(tw_target):
    @tw.jit
    def by_the_largest(gates, tiles, out, choices, n):
        identity, places = (tl.arange(0, 64)[:, None] == tl.arange(0, 64)).to(tl.float16), tl.arange(0, 512)
        for step in range(n):
            choice = tl.reduce((tl.load(gates + step * 512 + places), places), 0, larger_with_its_place)[1] % 7
            tl.store(choices + step, choice)
            tl.store(square(out, step), tl.dot(identity, tl.load(square(tiles, choice))))

    gates, device = torch.rand(8, 512, generator=torch.Generator().manual_seed(0)) < 0.05, tw_target.device
    tiles = torch.arange(7, device=device).half().repeat_interleave(64 * 64)
    out, choices = torch.zeros(8, 64 * 64, device=device), torch.zeros(8, 1, dtype=torch.int32, device=device)
    by_the_largest[(1,)](gates.float().to(device), tiles, out, choices, 8)
    assert (out == choices).all() and len(choices.unique()) > 1


@on("sm_100", "sm_80", "sm_90a")
@pytest.mark.parametrize("steers", ["if", "dot", pytest.param("for", marks=pytest.mark.slow)])
def test_a_product_that_steers_control_flow_is_rounded_in_every_copy(tw_target, steers):
    @tw.jit
    def by_the_sign(terms, tiles, out, products, n, STEERS: tl.constexpr):
        for step in range(n):
            product, choice = tl.load(terms + 3 * step) * tl.load(terms + 3 * step + 1), 0
            tl.store(products + step, product)
            is_positive = product + tl.load(terms + 3 * step + 2) > 0
            if STEERS == "if":
                if is_positive:
                    tl.store(products + n, 1.0)
                    choice = 1
            elif STEERS == "for":
                for _ in range(is_positive.to(tl.int32)):
                    choice = 2 * choice + 1
            tile = tl.load(square(tiles, 2 * step + choice))
            if STEERS != "dot" or is_positive:
                tl.store(square(out, step), tl.dot(tile, tile))

    terms, device = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), tw_target.device
    terms[:, 2] = -terms[:, 0] * terms[:, 1]  # so that only a fused sum is not 0
    tiles = (torch.arange(16, device=device) % 2).half().repeat_interleave(64 * 64)
    out = torch.zeros(8, 64 * 64, device=device)
    by_the_sign[(1,)](terms.to(device), tiles, out, torch.zeros(9, device=device), 8, steers)
    assert not out.any()


@tw.jit
def second_differs(x, out, n):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.int32)
    for at in range(4, n, 2):
        total = tl.where(at < 7, 2, 3) * total + tl.where(at >= 5, 1, 5) * tl.load(x + at * 128 + i)
    tl.store(out + i, total)


@on("sm_80")
def test_a_test_that_holds_for_two_iterations_stays_in_the_loop(tw_target):
    x, out = (torch.randint(9, shape, dtype=torch.int32, device=tw_target.device) for shape in ((11, 128), (128,)))
    compiled = second_differs[(1,)](x, out, 11)
    assert torch.equal(out, ((5 * x[4] * 2 + x[6]) * 3 + x[8]) * 3 + x[10])
    assert "its first iteration is peeled" in said(compiled)


@tw.jit
def masked_maximum(x, bounds, out, n, FORM: tl.constexpr):
    i, top, count = tl.arange(0, 512), tl.full((512,), -1, tl.int32), tl.zeros((512,), tl.int32)
    first, limit = tl.load(bounds), tl.load(bounds + 1)
    for step in range(n):
        live = i <= limit - step * 512 - first if FORM == "shrinking" else first + step * 512 + i <= limit
        top = tl.where(live, tl.maximum(top, tl.load(x + step * 512 + i, live)), top)
        count = tl.where(live, count + 1, count)
    tl.store(out + i, top * 8 + count)


@on("sm_80", "sm_90a", "gfx942", "bmg")
@pytest.mark.parametrize("form", ["growing", "shrinking"])
def test_masks_stay_on_every_iteration_that_needs_them(tw_target, form):
    x, out = (torch.randint(99, shape, dtype=torch.int32, device=tw_target.device) for shape in ((5, 512), (512,)))
    step, i = torch.arange(5, device=x.device)[:, None], torch.arange(512, device=x.device)
    edges = [(0, limit) for limit in (-1, 510, 511, 512, 1535, 9999)]
    for first, limit in [*edges, (LARGEST - 700, LARGEST - 9), (-LARGEST, LARGEST), (LARGEST, -LARGEST), (-600, 0)]:
        shrunk, grown = wrapped(limit - step * 512 - first), wrapped(first + step * 512 + i)
        live = i <= shrunk if form == "shrinking" else grown <= limit
        compiled = masked_maximum[(1,)](x, integers([first, limit], x.device), out, 5, form)
        assert torch.equal(out.long(), torch.where(live, x, -1).amax(0) * 8 + live.sum(0))
    assert UNMASKED in said(compiled)


@tw.jit
def rows_of_products(a, b, scales, out, rows, n, FACTOR: tl.constexpr):
    for row in tl.range(rows, loop_unroll_factor=FACTOR):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(n):
            total += tl.dot(tl.load(square(a, row + step)), tl.load(square(b, step)))
        tl.store(square(out, row), total * tl.load(scales + row))


@on("sm_80", "sm_90a", "sm_100", "gfx942", "bmg")
def test_an_outer_loop_is_unrolled_and_its_loads_go_ahead(tw_target):
    a, b = small_integers(2, 4, 64, 64, device=tw_target.device)
    scales, out = torch.tensor([2.0, 3, 5], device=a.device), torch.ones(3, 64, 64, device=a.device)
    compiled = rows_of_products[(1,)](a, b, scales, out, 3, 2, 2)
    assert torch.equal(out, torch.stack([(a[r : r + 2].float() @ b[:2].float()).sum(0) * scales[r] for r in range(3)]))
    assert "unrolled 2 times" in said(compiled)
    assert tw_target.name == "bmg" or not any(text.startswith("not ") for text in said(compiled))


@tw.jit
def unrollable(x, n, FORM: tl.constexpr):
    for outer in tl.range(n, loop_unroll_factor=2 if FORM == "break" else 4096):
        if FORM == "break":
            if tl.load(x + outer) == 0:
                break
        for inner in range(n):
            for k in tl.static_range(20):
                tl.store(x + outer + inner * k, k)


@pytest.mark.parametrize("form, cause", [("break", "it may leave early"), ("huge", "the kernel would pass")])
def test_a_loop_that_is_not_unrolled_says_why(form, cause):
    compiled = unrollable.compile(torch.int32, 5, form, target="sm_80")
    assert any(text.startswith(f"not unrolled: {cause}") for text in said(compiled))


@tw.jit
def ragged_sums(x, out, rows, length, FORM: tl.constexpr):
    i, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for row in range(rows):
        if FORM == "all" or row % 2 == 0:
            total = 2 * total + tl.load(x + row * length + i, i < length, 0)
    tl.store(out + i, total, i < length)


@on("sm_90a", "sm_80")
@pytest.mark.parametrize("form", ["all", pytest.param("even", marks=pytest.mark.slow)])
def test_a_ragged_row_is_prefetched_and_none_is_read_beyond_the_last(tw_target, form):
    x, out = (
        small_integers(3, 1001, device=tw_target.device, dtype=torch.float32),
        torch.ones(1001, device=tw_target.device),
    )
    compiled = ragged_sums[(1,)](x, out, 3 + (form == "even"), 1001, form, num_warps=8)
    assert torch.equal(out, 4 * x[0] + 2 * x[1] + x[2] if form == "all" else 2 * x[0] + x[2])
    assert "row.load" in compiled.asm["layouts"] and "global.prefetch" in compiled.asm["lanes"]


@pytest.mark.parametrize("passes, width, prefetches", [(1, 1024, True), (2, 128, True), (2, 1024, False)])
def test_a_wide_row_that_is_read_twice_is_not_prefetched(passes, width, prefetches):
    @tw.jit
    def sums(x, out, n, PASSES: tl.constexpr, WIDTH: tl.constexpr):
        i, total = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.bfloat16)
        for _ in tl.static_range(PASSES):
            for start in range(0, n, WIDTH):
                total = 2 * total + tl.load(x + start + i)
        tl.store(out + i, total)

    compiled = sums.compile(
        torch.bfloat16, torch.bfloat16, 4096, passes, width, target="sm_90a", disable="load-batching"
    )
    assert ("global.prefetch" in compiled.asm["lanes"]) == prefetches
