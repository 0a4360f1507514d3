"""Producer warps stay, and stay in order, where a lock, a counter or a store is outside their loop.

The simulator runs the partitions in a random order, so a producer that is free to read too early or too late does.
"""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

from .test_loop_forms import said, small_integers, square

STEPS = 4


def on_targets(*cases):
    """Hopper runs the first by default."""
    return [
        pytest.param(target, case, marks=() if target == "sm_90a" and case == cases[0] else pytest.mark.slow)
        for target in ("sm_90a", "sm_100", "sm_120")
        for case in cases
    ]


def is_fetched_by_producers(compiled):
    return sum("fetched by producer warps" in text for text in said(compiled)) >= 2 and "bulk" in compiled.asm["lanes"]


@tw.jit
def product(a, b, first, count):
    total = tl.zeros((64, 64), tl.float32)
    for step in range(count):
        left = tl.load(square(a, first + step))
        total += tl.dot(left, tl.load(square(b, step)))
    return total


@tw.jit
def in_turns(a, b, state, out, n, FORM: tl.constexpr):
    """Each program multiplies what the one before it has written, and writes `a` for the next."""
    me = tl.program_id(0)
    if FORM == "ticket":
        me = tl.atomic_add(state + 1, 1)
    if FORM == "volatile flag":
        while tl.load(state, volatile=True) != me:
            pass
    else:
        while tl.atomic_cas(state, me, me) != me:
            pass
    count = tl.load(state + 2) if FORM == "length under the lock" else n
    total = product(a, b, 0, count)
    tl.store(square(out, me), total)
    tl.store(square(a, 0), tl.clamp(total, -1, 1).to(tl.float16))
    tl.store(state + 2, count - 2)
    tl.debug_barrier()
    tl.atomic_xchg(state, me + 1)


@pytest.mark.parametrize(
    "tw_target, form", on_targets("ticket", "length under the lock", "lock", "volatile flag"), indirect=["tw_target"]
)
def test_nothing_is_fetched_before_its_lock_is_taken(tw_target, form):
    a, b = small_integers(2, STEPS, 64, 64, device=tw_target.device)
    state, out = torch.tensor([0, 0, STEPS], dtype=torch.int32, device=a.device), torch.ones(3, 64, 64, device=a.device)
    left, expected = a.float(), []
    for me in range(3):
        expected.append((left @ b.float())[: STEPS - 2 * me * (form == "length under the lock")].sum(0))
        left[0] = expected[-1].clamp(-1, 1)
    compiled = in_turns[(3,)](a, b, state, out, STEPS, form)
    assert torch.equal(out, torch.stack(expected)) and is_fetched_by_producers(compiled)


@tw.jit
def from_a_queue(a, b, counter, out, tiles, n):
    tile = tl.atomic_add(counter, 1)
    while tile < tiles:
        tl.store(square(out, tile), product(a, b, tile, n))
        tile = tl.atomic_add(counter, 1)


@pytest.mark.parametrize("tw_target, dtype", on_targets(torch.int64), indirect=["tw_target"])
def test_producers_follow_the_tiles_that_a_counter_deals_out(tw_target, dtype):
    a, b = small_integers(2, 7, 64, 64, device=tw_target.device)
    counter, out = torch.zeros(1, dtype=dtype, device=a.device), torch.ones(5, 64, 64, device=a.device)
    compiled = from_a_queue[(2,)](a, b, counter, out, 5, 3)
    assert torch.equal(out, torch.stack([(a[tile : tile + 3].float() @ b[:3].float()).sum(0) for tile in range(5)]))
    assert counter.item() == 7 and is_fetched_by_producers(compiled)


@tw.jit
def overwriting(a, b, out, n, FORM: tl.constexpr):
    ones = tl.full((64, 64), 1, tl.float16)
    if FORM == "before":
        tl.store(square(a, 0), ones)
        tl.debug_barrier()
    if FORM == "each round":
        for _ in range(n):
            total = product(a, b, 0, n)
            tl.store(square(a, 0), tl.clamp(total, -1, 1).to(tl.float16))
            tl.store(square(out, 0), total)
    else:
        total = product(a, b, 0, n)
        if FORM == "after":  # and before the sum is asked for, so only the MMA warp of sm_100 has waited for `a`
            tl.store(square(a, n - 1), ones)
        if FORM == "between two loops":
            tl.store(square(a, 0), tl.clamp(total, -1, 1).to(tl.float16))
            total = product(a, b, 0, n)
        tl.store(square(out, 0), total)


@pytest.mark.parametrize(
    "tw_target, form", on_targets("each round", "before", "after", "between two loops"), indirect=["tw_target"]
)
def test_no_fetch_passes_a_store_outside_its_loop(tw_target, form):
    a, b = small_integers(2, STEPS, 64, 64, device=tw_target.device)
    left, out = a.float(), torch.ones(64, 64, device=a.device)
    left[0] = 1 if form == "before" else left[0]
    for _ in range({"each round": STEPS, "between two loops": 2}.get(form, 1)):
        expected = (left @ b.float()).sum(0)
        left[0] = expected.clamp(-1, 1)
    compiled = overwriting[(1,)](a, b, out, STEPS, form)
    assert torch.equal(out, expected) and is_fetched_by_producers(compiled)


@tw.jit
def held_across(q, k, out, n):
    """The queries are read before the first loop's rendezvous, overwritten after it, and used only then."""
    tl.store(square(k, 0), tl.full((64, 64), 1, tl.float16))
    queries = tl.load(square(q, 0))
    total = product(k, k, 0, n - 4)
    tl.store(square(q, 0), tl.zeros((64, 64), tl.float16))
    for step in range(n):
        total += tl.dot(queries, tl.load(square(k, step)))
    tl.store(square(out, 0), total)


@pytest.mark.parametrize("tw_target, n", on_targets(4), indirect=["tw_target"])
def test_a_tile_from_before_a_rendezvous_has_landed_by_then(tw_target, n):
    q, k = small_integers(2, n, 64, 64, device=tw_target.device)
    queries, out = q[0].float(), torch.ones(64, 64, device=q.device)
    compiled = held_across[(1,)](q, k, out, n)
    assert torch.equal(out, (queries @ k.float()).sum(0)) and not any("not fetched" in t for t in said(compiled, "tma"))


@tw.jit
def counting_inside(a, b, counter, out, n):
    total = tl.zeros((64, 64), tl.float32)
    for step in range(n):
        total += tl.dot(tl.load(square(a, tl.atomic_add(counter, 1))), tl.load(square(b, step)))
    tl.store(square(out, 0), total)


def test_a_counter_inside_the_loop_leaves_nothing_to_run_ahead():
    compiled = counting_inside.compile(torch.float16, torch.float16, torch.int32, torch.float32, 4, target="sm_90a")
    assert "partitions" not in compiled.asm["layouts"] and all(text.startswith("not ") for text in said(compiled))


@tw.jit
def rescaled_each_round(a, b, scales, counter, out, n):
    """Other warps than the producer fetch the scales, and keep four iterations' worth at a time."""
    rows = tl.arange(0, 64)
    for _ in range(3):
        first, total = tl.atomic_add(counter, 1), tl.zeros((64, 64), tl.float32)
        for step in range(n):
            part = tl.dot(tl.load(square(a, first + step)), tl.load(square(b, step)))
            total += part * tl.load(scales + rows * 4 + step)[:, None]
        tl.store(square(out, first), total)
        tl.store(scales + tl.arange(0, 256), tl.load(scales + tl.arange(0, 256)) + 1)


@pytest.mark.parametrize("tw_target, n", on_targets(3), indirect=["tw_target"])
def test_the_warps_that_fetch_scales_come_to_each_rendezvous(tw_target, n):
    a, b = small_integers(2, 5, 64, 64, device=tw_target.device)
    scales, out = small_integers(64, 4, device=a.device, dtype=torch.float32), torch.ones(3, 64, 64, device=a.device)
    sums = [(a[r : r + n].float() @ b[:n].float() * (scales.T[:n, :, None] + r)).sum(0) for r in range(3)]
    compiled = rescaled_each_round[(1,)](a, b, scales, torch.zeros(1, dtype=torch.int32, device=a.device), out, n)
    assert torch.equal(out, torch.stack(sums)) and sum("by producer warps" in text for text in said(compiled)) == 3
    assert tw_target.name == "sm_100" or "subgroups=(4, 1, 1)" in compiled.asm["layouts"]


@tw.jit
def handing_back(a, b, state, out, n, FORM: tl.constexpr):
    """One program counts the tiles of `a` that it has read, and the other overwrites the last as soon as it may."""
    if tl.program_id(0) == 0:
        total = tl.zeros((64, 64), tl.float32)
        for step in range(n):
            if FORM == "after an inner loop":
                for inner in range(step, tl.minimum(step + 1, n)):
                    total += tl.dot(tl.load(square(a, inner)), tl.load(square(b, inner)))
                tl.atomic_store(state, step + 1)
            else:
                left, right = tl.load(square(a, step)), tl.load(square(b, step))
                if FORM == "before the dot":
                    tl.atomic_add(state, 1, sem="release")
                total += tl.dot(left, right)
                if FORM == "after the dot":
                    tl.atomic_add(state, 1, sem="release")
        tl.store(square(out, 0), total)
    else:
        while tl.atomic_load(state) < n:
            pass
        tl.store(square(a, n - 1), tl.zeros((64, 64), tl.float16))


@pytest.mark.parametrize(
    "tw_target, form",
    [("sm_100", "after the dot"), ("sm_100", "after an inner loop"), *on_targets("before the dot")],
    indirect=["tw_target"],
)
def test_a_tile_has_landed_before_a_release_lets_another_program_overwrite_it(tw_target, form):
    """The simulator seldom lets the second program win this race, so the plan is checked too."""
    a, b = small_integers(2, 8, 64, 64, device=tw_target.device)
    state, out = torch.zeros(1, dtype=torch.int32, device=a.device), torch.ones(64, 64, device=a.device)
    expected = (a.float() @ b.float()).sum(0)
    compiled = handing_back[(2,)](a, b, state, out, 8, form)
    assert torch.equal(out, expected)
    if form == "after an inner loop":
        before_the_release = compiled.asm["layouts"].partition("order='release'")[0]
        assert is_fetched_by_producers(compiled) and "rendezvous" in before_the_release
    else:
        assert any("a release in its loop" in text for text in said(compiled, "tma"))
