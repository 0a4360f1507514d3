"""Rewrites that spare elementwise kernels work: each is tried where it applies, and where it nearly does."""

import itertools
import math
import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def _random(*shape, dtype=torch.int32):
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def _layouts(kernel, *args, **options):
    return kernel.compile(*args, target="sm_90a", **options).asm["layouts"]


@tw.jit
def taken_apart(out, start, width, BY: tl.constexpr):
    i = start + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    inside = (i % BY >= 0) & (i // BY % 7 < 7) & (i < width)
    tl.store(out + i - start, (i // BY * 3 + i // width % 5 + (i >> 2) + (i & -8)) * 2 + inside)


@pytest.mark.parametrize(
    ("start", "width", "by"), [(0, 1120, 24), (32, 1001, 28), (3, 1120, 64), (-1024, 48, 64), (2**31 - 1024, 48, 24)]
)
def test_neighbours_share_a_quotient_only_where_it_is_equal(tw_target, start, width, by):
    out = torch.zeros(2048, dtype=torch.int32, device=tw_target.device)
    programs = 1 if start > 2**30 else 2
    taken_apart[(programs,)](out, start, width, by)
    i = torch.arange(start, start + 1024 * programs)
    rows, planes = i.div(by, rounding_mode="trunc"), i.div(width, rounding_mode="trunc")
    inside = (i.fmod(by) >= 0) & (i < width)
    assert torch.equal(out[: len(i)].cpu(), ((rows * 3 + planes.fmod(5) + (i >> 2) + (i & -8)) * 2 + inside).int())


def test_a_thread_divides_once_for_each_vector():
    @tw.jit
    def rows(out, width):
        i = tl.program_id(0) * 2048 + tl.arange(0, 2048)
        tl.store(out + i, (i // width).to(tl.int16))

    def divisions(**options):
        return len(re.findall(r"div\.[su]32", rows.compile(torch.int16, 48, target="sm_90a", **options).asm["ptx"]))

    assert (divisions(), divisions(disable="index-folding")) == (2, 16)


@tw.jit
def rotated(angles, x, out, start, FORM: tl.constexpr):
    place = tl.program_id(0) * 512 + tl.arange(0, 512)
    i = place + start
    at, mask = i % 128 % 32, i % 64 < 48
    if FORM == "one position a program":
        at = (i & 31) + 32 * (place // 512)
    if FORM == "two positions a program":
        at += 32 * (place // 256 % 2)
    if FORM == "another period":
        at = i % 48 % 32
    if FORM == "a mask with no period":
        mask = place < 700
    angle = tl.load(angles + 32 + at, mask, 0.5)
    if FORM == "overwritten":
        tl.store(angles + 32 + tl.arange(0, 32), 0.0, tl.program_id(0) == 1)
    tl.store(out + place, tl.load(x + place) * tl.cos(angle) + tl.sin(angle) + angle * 1e-9)


PERIODIC = [("plain", 0), ("plain", 1024), ("one position a program", 0), ("overwritten", 0)]
APERIODIC = [("two positions a program", 0), ("another period", 0), ("a mask with no period", 0), ("plain", -48)]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "start"), [*PERIODIC, *APERIODIC, ("plain", 5)])
def test_one_period_stands_for_a_tile_only_if_it_repeats(tw_target, form, start):
    angles, x = _random(96, dtype=torch.float32), _random(1024, dtype=torch.float32) / 99
    angles[37] = 3e7  # which takes the maths library's branch
    out, programs = torch.zeros(1024, device=tw_target.device), 1 if form == "overwritten" else 2
    rotated[(programs,)](angles.to(out.device, copy=True), x.to(out.device), out, start, form)
    place = torch.arange(512 * programs)
    i = place + start
    at = {
        "one position a program": i % 32 + place // 512 * 32,
        "two positions a program": i % 32 + place // 256 % 2 * 32,
        "another period": i % 48 % 32,
    }.get(form, i.fmod(32))
    angle = torch.where(place < 700 if "mask" in form else i.fmod(64) < 48, angles[32 + at], 0.5).double()
    expected = x[place] * angle.cos() + angle.sin() + angle * 1e-9
    torch.testing.assert_close(out[place].cpu(), expected.float(), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "start"), PERIODIC + APERIODIC)
def test_a_period_is_shared_out_among_lanes(form, start):
    planned = _layouts(rotated, *[torch.float32] * 3, tl.constexpr(start), form)
    loads = re.findall(r"fp32\[64\] in <lanes ([^|]*)\| .* = load", planned)
    assert ["-" in lanes for lanes in loads] == [False] * ((form, start) in PERIODIC)


@tw.jit
def picked(x, out, DISTANCE: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, HOW: tl.constexpr):
    i = tl.arange(0, 512)
    pairs = tl.reshape(tl.load(x + i), (256 // DISTANCE, 2, DISTANCE))
    factors = (FIRST + tl.arange(0, 2) * (SECOND - FIRST))[None, :, None].to(pairs.dtype)
    total = tl.sum(pairs * factors, 1) if HOW == "sum" else tl.max(pairs * factors, 1)
    tl.store(out + i, tl.reshape(tl.broadcast_to(total[:, None, :], pairs.shape), (512,)))


PICKS = [(1, 1, 0, "sum", torch.int32), (16, 0, 1, "sum", torch.int16), (256, 1, 0, "sum", torch.int64)]
NO_PICKS = [(8, 1, 1, "sum", torch.int32), (8, 2, -1, "sum", torch.int32), (8, 1, 0, "max", torch.int32)]
NO_PICKS += [(8, 1, 0, "sum", torch.float32)]


@pytest.mark.slow
@pytest.mark.parametrize("case", PICKS + NO_PICKS)
def test_a_sum_becomes_an_exchange_only_if_it_picks_one_integer(tw_target, case):
    (distance, *factors, how, dtype), x = case, _random(512, dtype=case[-1])
    if dtype.is_floating_point:
        x[8] = math.inf
    out = torch.zeros_like(x, device=tw_target.device)
    picked[(1,)](x.to(out.device), out, distance, *factors, how)
    terms = x.view(-1, 2, distance) * torch.tensor(factors)[:, None]
    total = terms.sum(1, keepdim=True) if how == "sum" else terms.amax(1, keepdim=True)
    torch.testing.assert_close(out.cpu(), total.expand_as(terms).flatten().to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", PICKS + NO_PICKS)
def test_a_pick_needs_no_reduction(case):
    assert ("= reduce" in _layouts(picked, case[-1], case[-1], *case[:-1])) == (case in NO_PICKS)


@tw.jit
def related(x, y, flags, out, TABLES: tl.constexpr):
    """Each pair of tables has a bit for each relation: one where the flag is false, and one where it is true."""
    i = tl.arange(0, 128)
    a, b, flag = tl.load(x + i), tl.load(y + i), tl.load(flags + i) != 0
    an, bn = a != a, b != b
    relations = a < b, a == b, a > b, an > bn, an < bn, an & bn
    for n in tl.static_range(len(TABLES)):
        holds = tl.zeros((128,), tl.int1)
        for bit in tl.static_range(6):
            without, beside = TABLES[n][0] >> bit & 1, TABLES[n][1] >> bit & 1
            if without or beside:
                holds |= relations[bit] & (True if without and beside else flag if beside else ~flag)
        tl.store(out + n * 128 + i, holds.to(tl.int8))


@pytest.mark.slow
@pytest.mark.parametrize("tie_break", [0, 0b100010, 0b010011])
def test_every_truth_table_of_two_floats_keeps_its_meaning(tw_target, tie_break):
    numbers = [-math.inf, -1.0, -0.0, 0.0, 1e-45, math.inf, math.nan, -math.nan]
    a, b, flag = torch.tensor(list(itertools.product(numbers, numbers, (0, 1)))).T.contiguous()
    tables = tuple((table, table ^ tie_break) for table in range(64))
    out = torch.zeros(64, 128, dtype=torch.int8, device=tw_target.device)
    related[(1,)](a.to(out.device), b.to(out.device), flag.to(out.device), out, tables)
    an, bn = a.isnan(), b.isnan()
    relation = torch.stack([a < b, a == b, a > b, an & ~bn, bn & ~an, an & bn]).int().argmax(0)
    assert torch.equal(out.cpu(), (torch.tensor(tables)[:, flag.long()] >> relation & 1).to(torch.int8))


def test_floats_of_two_types_are_not_compared_with_each_other(tw_target):
    @tw.jit
    def neither_is_nan(x, y, out):
        i = tl.arange(0, 4)
        a, b = tl.load(x + i), tl.load(y + i)
        tl.store(out + i, ~((a != a) & (b != b) | (a != a) ^ (b != b)))

    x, y = torch.tensor([[1, 2, math.nan, math.nan], [3, math.nan, 4, math.nan]], device=tw_target.device)
    out = torch.zeros(4, dtype=torch.bool, device=tw_target.device)
    neither_is_nan[(1,)](x.half(), y, out)
    assert out.tolist() == [True, False, False, False]


def test_an_order_for_nan_takes_two_comparisons():
    at_least_or_nan = (0b101110, 0b101110)
    planned = _layouts(related, torch.float32, torch.float32, torch.int32, torch.int8, (at_least_or_nan,))
    assert len(re.findall(r"= (lt|le|eq|ne) ", planned)) == 2


@tw.jit
def fields(x, out, n, PITCH: tl.constexpr, FIELDS: tl.constexpr, TWIST: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    total = tl.zeros((256,), tl.int32)
    for k in tl.static_range(len(FIELDS)):
        mask = i < n - k if TWIST == "masks differ" else i < n
        total = total * 7 + tl.load(x + i * PITCH + FIELDS[k], mask, k if TWIST == "fills differ" else 1)
        if TWIST == "a store between" and k == 0:
            tl.store(x + i * PITCH + FIELDS[1], 5, i < n)
    tl.store(out + i, total)


# With the number of loads that are left.
RECORDS = {
    (2, (0, 1), None): 1,
    (8, (5, 4, 7, 6), None): 1,
    (8, (3, 1, 2, 0, 7, 6, 5, 4), None): 1,
    (4, (0, 1, 2), None): 2,
    (4, (1, 2), None): 2,
    (3, (0, 1), None): 2,
    (2, (0, 1), "masks differ"): 2,
    (2, (0, 1), "fills differ"): 2,
    (2, (0, 1), "a store between"): 2,
}


@pytest.mark.slow
@pytest.mark.parametrize(("pitch", "places", "twist"), RECORDS)
def test_merged_loads_read_what_each_would_have(tw_target, pitch, places, twist):
    n, x = 300, _random(512, pitch, dtype=torch.int16)
    out = torch.zeros(512, dtype=torch.int32, device=tw_target.device)
    fields[(2,)](
        x.flatten()[: (n - 1) * pitch + max(places) + 1].to(out.device, copy=True), out, n, pitch, places, twist
    )
    total = torch.zeros(512, dtype=torch.int32)
    for k, place in enumerate(places):
        field = 5 if twist == "a store between" and k else x[:, place]
        is_live = torch.arange(512) < n - k * (twist == "masks differ")
        total = total * 7 + torch.where(is_live, field, k if twist == "fills differ" else 1)
    assert torch.equal(out.cpu(), total.int())


@pytest.mark.slow
@pytest.mark.parametrize(("case", "loads"), RECORDS.items())
def test_only_whole_aligned_records_are_merged(case, loads):
    assert _layouts(fields, torch.int16, torch.int32, 300, *case).count("= load ") == loads


@tw.jit
def row_sum(x, out, first, end, STEP: tl.constexpr, SHIFT: tl.constexpr, SHORTER: tl.constexpr):
    i, total = tl.arange(0, 1024), tl.zeros((1024,), tl.int32)
    for start in range(first, end, STEP):
        j = start + (i + SHIFT)
        total += tl.load(x + j, j < end - SHORTER, 1000)
    tl.store(out + i, total)


PEELED, KEPT = [(1024, 0, 0), (2048, 1024, 0)], [(512, 0, 0), (1024, 16, 0), (1024, 0, 1500)]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "shift", "shorter"), PEELED + KEPT)
def test_a_mask_is_dropped_only_from_iterations_in_which_it_is_true(tw_target, step, shift, shorter):
    x, out = _random(4100), torch.zeros(1024, dtype=torch.int32, device=tw_target.device)
    for first, end in (16, 4099), (16, 3089), (32, 35), (48, 35):
        row_sum[(1,)](x[:end].to(out.device), out, first, end, step, shift, shorter)
        padded = torch.cat([x[: max(end - shorter, 0)], torch.full((8192,), 1000)])
        expected = sum((padded[start + shift :][:1024] for start in range(first, end, step)), torch.zeros(1024))
        assert torch.equal(out.cpu(), expected.int())


@pytest.mark.parametrize("case", PEELED + KEPT)
def test_a_loop_without_its_last_iteration_is_pipelined(case):
    planned = _layouts(row_sum, torch.int32, torch.int32, 16, 4099, *case)
    assert ("ahead=True, axis=0, width=4" in planned) == (case in PEELED)


def test_a_sine_and_a_cosine_share_their_branch():
    @tw.jit
    def circle(x, SHIFT: tl.constexpr):
        angle = tl.load(x + tl.arange(0, 512))
        tl.store(x + tl.arange(0, 512), tl.sin(angle) + tl.cos(angle + SHIFT if SHIFT else angle))

    assert [_layouts(circle, torch.float32, shift).count("= if ") for shift in (0, 1)] == [1, 2]


@tw.jit
def two_bands(out, PITCH: tl.constexpr, SHIFT: tl.constexpr, STEP: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * PITCH + tl.arange(0, 64)[None, :]
    for n in range(tl.num_programs(0) + 1 if STEP else 1):
        tl.store(out + n * STEP + at, at + n)
        tl.store(out + n * STEP + SHIFT + at, -at - n)


APART = [(128, 64, 0), (256, 192, 0), (384, 64, 0)]
OVERLAPPING = [(128, 32, 0), (128, 96, 0), (128, 128, 0), (192, 160, 0), (128, 64, 64)]


@pytest.mark.slow
@pytest.mark.parametrize(("pitch", "shift", "step"), APART + OVERLAPPING)
def test_stores_to_bands_of_a_matrix_keep_their_order(tw_target, pitch, shift, step):
    out, expected = (torch.zeros(34 * pitch, dtype=torch.int32, device=place) for place in (tw_target.device, "cpu"))
    two_bands[(1,)](out, pitch, shift, step)
    at = torch.arange(32, dtype=torch.int32)[:, None] * pitch + torch.arange(64, dtype=torch.int32)
    for n in range(2 if step else 1):
        expected[n * step + at] = at + n
        expected[n * step + shift + at] = -at - n
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("case", APART + OVERLAPPING)
def test_bands_that_cannot_meet_need_no_barrier(case):
    lanes = two_bands.compile(torch.int32, *case, target="sm_90a").asm["lanes"]
    assert bool(re.search(r"\bbarrier\b", lanes)) == (case in OVERLAPPING)
