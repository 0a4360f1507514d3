"""Loads that start early, leave their loop or are made once still read what the source reads, and nothing else."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.frontend import loops


def remarks(kernel, *args, **options):
    compiled = kernel.compile(*args, **options, target="sm_90a")
    return [remark.text for remark in compiled.remarks if remark.topic == "pipeline"]


@tw.jit
def gathered_sum(table, rows, out, count, HOW: tl.constexpr):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    if HOW == "for":
        for step in range(count):
            total += tl.load(table + tl.load(rows + step) * 128 + i)
    elif HOW == "while":
        step = 0
        while step < count:
            total += tl.load(table + tl.load(rows + step) * 128 + i)
            step += 1
    else:
        step = 0
        while tl.load(rows + step) >= 0:
            total += tl.load(table + tl.load(rows + step) * 128 + i)
            step += 1
    tl.store(out + i, total)


@pytest.mark.parametrize("how", ["for", "while", "sentinel"])
def test_a_chain_of_loads_reads_no_iteration_that_does_not_exist(tw_target, how):
    """The simulators and the checker refuse a read past the end of `rows`."""
    table, out = torch.randint(9, (7, 128), device=tw_target.device).float(), torch.ones(128, device=tw_target.device)
    for rows in ([], [4, 0, 6]):
        listed = torch.tensor(rows + [-1] * (how == "sentinel" or not rows), dtype=torch.int32, device=tw_target.device)
        gathered_sum[(1,)](table, listed, out, len(rows), how)
        assert torch.equal(out, table[rows].sum(0))


def test_each_link_of_a_chain_is_fetched_ahead():
    found = remarks(gathered_sum, torch.float32, torch.int32, torch.float32, 3, "while", disable="counted-loops")
    assert found == ["pipelined through 2 stages, in registers"] * 2


@tw.jit
def gathered_by_ragged_rows(table, indices, out, count, length, HOW: tl.constexpr):
    i, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for step in range(count):
        if HOW == "rewritten":
            at = tl.load(indices + step * 1024 + i, i < length, 0)
            total += tl.load(table + at)
            tl.store(indices + (step + 1) * 1024 + i, at // 2, i < length)
        elif HOW == "all" or step < count - 1:
            total += tl.load(table + tl.load(indices + step * length + i, i < length, 0))
    tl.store(out + i, total, i < length)


@pytest.mark.parametrize("how", ["all", "all but the last", "rewritten"])
def test_a_ragged_row_of_indices_is_not_read_early(how):
    table, out = torch.randint(9, (50,)).float(), torch.empty(1001)
    indices = torch.randint(50, (4, 1024) if how == "rewritten" else (3, 1001), dtype=torch.int32)
    rows = torch.stack([indices[0, :1001] >> n for n in range(3)]) if how == "rewritten" else indices
    with tw.target("sm_80"):
        compiled = gathered_by_ragged_rows[(1,)](table, indices, out, 3 + (how == "all but the last"), 1001, how)
    assert "row.load" in compiled.asm["layouts"] and torch.equal(out, table[rows.long()].sum(0))


@tw.jit
def gathered_by_assembly(table, rows, out, count):
    i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
    for step in range(count):
        row = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [rows + step], tl.int32, True, 1)
        total += tl.load(table + row * 128 + i)
    tl.store(out + i, total)


def test_assembly_that_may_read_runs_for_no_iteration_that_does_not_exist():
    compiled = gathered_by_assembly.compile(torch.float32, torch.int32, torch.float32, 3, target="sm_90a")
    assert compiled.asm["layouts"].count("inline_asm") == 1


@tw.jit
def recurrence(source, target, first, count):
    i = tl.arange(0, 128)
    for step in range(count):
        tl.store(target + (step + 1) * 128 + i, tl.load(source + step * 128 + (i ^ 64)) + tl.load(first + i))


@pytest.mark.parametrize("first_row", [0, 1])
def test_no_load_overtakes_a_store_through_another_argument(tw_target, first_row):
    x = torch.randint(9, (5, 128), device=tw_target.device).float()
    expected, swapped = x.clone(), torch.arange(128) ^ 64
    for step in range(4):
        expected[step + 1] = expected[step, swapped] + expected[first_row]
    recurrence[(1,)](x, x, x[first_row], 4)
    assert torch.equal(x, expected)


def test_every_load_in_a_loop_says_how_it_is_fetched():
    assert remarks(recurrence, torch.float32, torch.float32, torch.float32, 4, disable="load-batching") == [
        "loaded once, before its loop",
        "pipelined through 2 stages, in registers",
        "prefetched into the cache 8 iterations ahead, in a grid of up to 2048 programs",
    ]
    x = torch.zeros(5, 128)
    with tw.target("sm_90a"):
        found = [remark.text for remark in recurrence[(1,)](x, x, x, 4).remarks if remark.topic == "pipeline"]
    assert len(found) == 4 and all("writes the same memory" in text for text in found[:2])
    assert all("into the cache" in text for text in found[2:])


def test_a_hoisted_load_reads_nothing_if_its_loop_never_runs(tw_target):
    x, short = torch.zeros(128, device=tw_target.device), torch.zeros(4, device=tw_target.device)
    recurrence[(1,)](short, x, short.clone(), 0)
    assert not x.any()


@tw.jit
def first_and_rest(x, out, start, end, FACTOR: tl.constexpr):
    i, total = tl.arange(0, 128), tl.full((128,), -1, tl.int32)
    for at in tl.range(start, end, 2, loop_unroll_factor=FACTOR):
        if at == start:
            total = tl.load(x + at * 128 + i)
        else:
            total = 3 * total + tl.load(x + at * 128 + i)
    tl.store(out + i, total)


@pytest.mark.parametrize("factor", [1, 3])
def test_peeled_and_unrolled_loops_run_each_iteration_once(tw_target, factor):
    x, out = (torch.randint(9, shape, dtype=torch.int32, device=tw_target.device) for shape in ((20, 128), (128,)))
    for start, end in ((3, 3), (5, 3), (3, 5), (3, 9), (3, 19)):
        expected = torch.full_like(out, -1)
        for at in range(start, end, 2):
            expected = x[at] + (3 * expected if at != start else 0)
        first_and_rest[(1,)](x, out, start, end, factor)
        assert torch.equal(out, expected)


@tw.jit
def unpacked(packed, scales, out, first, count, GROUP: tl.constexpr):
    k, n = first + tl.arange(0, 64)[:, None], tl.arange(0, 16)[None, :]
    inside = k < count
    byte = tl.load(packed + 64 + k // 2 + n * 128, inside, other=7)
    scale = tl.load(scales + 64 + k // GROUP + n * 128, inside, other=k + n)
    tl.store(out + (k - first) * 16 + n, byte * scale)


@pytest.mark.parametrize("first, count", [(0, 64), (16, 53), (-32, 5)])
def test_repeated_elements_keep_their_masks_and_signs(tw_target, first, count):
    packed, scales = torch.randint(9, (2, 16, 128), dtype=torch.int32, device=tw_target.device)
    out = torch.empty(64, 16, dtype=torch.int32, device=tw_target.device)
    unpacked[(1,)](packed, scales, out, first, count, 16)
    k, n = first + torch.arange(64)[:, None], torch.arange(16)
    byte, scale = (tile.cpu()[n, 64 + k.div(by, rounding_mode="trunc")] for tile, by in ((packed, 2), (scales, 16)))
    assert torch.equal(out.cpu().long(), torch.where(k < count, byte * scale, 7 * (k + n)))


@tw.jit
def unrolled_taps(x, w, out, channels, TAPS: tl.constexpr):
    r, k = tl.arange(0, 128), tl.arange(0, 64)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, channels, 64):
        for tap in tl.static_range(TAPS):
            left = tl.load(x + (r + tap)[:, None] * channels + start + k[None, :])
            total += tl.dot(left, tl.load(w + (tap * channels + start + k)[:, None] * 128 + r[None, :]))
    tl.store(out + r[:, None] * 128 + r[None, :], total)


@pytest.mark.parametrize("target, taps, stages", [("sm_90a", 1, 16), ("sm_90a", 8, None), ("gfx942", 3, None)])
def test_depth_is_given_up_before_a_kernel_is_refused(target, taps, stages):
    x, w = torch.randint(-2, 3, (128 + taps, 64)).half(), torch.randint(-2, 3, (taps, 64, 128)).half()
    out = torch.empty(128, 128)
    with tw.target(target):
        unrolled_taps[(1,)](x, w, out, 64, taps, num_warps=8, num_stages=stages)
    assert torch.equal(out, sum(x[tap : tap + 128].float() @ w[tap].float() for tap in range(taps)))


@tw.jit
def long_loop(tiles, rows, out, end):
    square, total = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)[None, :], tl.zeros((16, 16), tl.float32)
    for step in range(1, end):
        tile = tl.load(tiles + (step - 1) * 512 + square)
        total += tl.dot(tile, tl.trans(tile)) + tl.load(rows + (step - 1) * 16 + tl.arange(0, 16))[None, :]
    tl.store(out + tl.arange(0, 16), tl.max(total, 0))


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "bmg"])
def test_the_index_ahead_of_the_longest_loop_does_not_wrap(target, monkeypatch, tmp_path):
    """A trip count of 8 bits stands in for one of 32, whose longest loop no simulator would finish."""
    trip_count = loops.trip_count
    monkeypatch.setattr(loops, "trip_count", lambda b, *bounds: b.cast(trip_count(b, *bounds), tl.int8))
    monkeypatch.setattr(loops, "_LEAST_SAFE_STEP", 0)  # or the stand-in would be taken for an int32, and widened
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    with tw.target(target):
        long_loop[(1,)](torch.ones(127, 512).half(), torch.ones(127, 16), out := torch.zeros(16), 128, num_warps=1)
    assert (out == 127 * 33).all()


@tw.jit
def read_again(x, out, n, FORM: tl.constexpr):
    i = tl.arange(0, 128)
    total = tl.load(x + i)
    tl.atomic_add(out + 128, 1)
    total += tl.load(x + i)
    for _ in range(n):
        total += tl.load(x + i)
        if FORM == "written":
            tl.store(x + i, total)
    tl.store(out + i, total + tl.load(x + i))


@pytest.mark.parametrize("form, loads", [("read", 2), ("written", 4)])
def test_equal_loads_are_one_until_something_may_change_them(form, loads):
    x, out = torch.ones(128, dtype=torch.int32), torch.zeros(129, dtype=torch.int32)
    with tw.target("gfx942"):
        compiled = read_again[(1,)](x, out, 2, form, disable="load-hoisting")
    assert (out[:128] == (5 if form == "read" else 12)).all() and compiled.asm["layouts"].count("= load") == loads


@tw.jit
def nested_scaling(scale, out, rounds, limit):
    i, total = tl.arange(0, 128), tl.full((128,), 1, tl.int32)
    for _ in range(rounds):
        step = 1
        while step < limit:
            total *= tl.load(scale + i)
            step *= 2
    tl.store(out + i, total)


def test_a_load_leaves_every_loop_that_it_can_and_reads_nothing_if_one_never_runs():
    scale, out = torch.full((128,), 3, dtype=torch.int32), torch.zeros(128, dtype=torch.int32)
    with tw.target("sm_80"):
        for rounds, limit, expected in ((0, 4, 1), (2, 0, 1), (2, 4, 81)):
            compiled = nested_scaling[(1,)](scale if expected > 1 else scale[:4].clone(), out, rounds, limit)
            assert (out == expected).all()
    text = compiled.asm["layouts"]
    assert text.count("= load") == 1 and text.index("= load") < text.index("= for")
