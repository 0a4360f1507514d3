"""Kernels aimed at what the optimisations assume of integers and addresses. The references are PyTorch's."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

TOP = 2**31


def wrapped(numbers):
    return numbers.to(torch.int32)


@tw.jit
def masked_scores(a, b, out, first, factor, bound, steps, WIDEN: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, 16)
    total = tl.zeros((64, 64), tl.float32)
    for t in range(steps):
        scores = tl.dot(tl.load(a + i[:, None] * 16 + k[None, :]), tl.load(b + (t * 16 + k[:, None]) * 64 + i[None, :]))
        key = (first + t * 64 + i[None, :]) * factor
        total += tl.where((key.to(tl.int64) if WIDEN else key) >= bound, scores, 0.0)
    tl.store(out + i[:, None] * 64 + i[None, :], total)


@pytest.mark.parametrize("first, factor, widen", [(7, -1640531535, False), (TOP - 93, 1, False), (TOP - 93, 1, True)])
def test_a_mask_that_wraps_is_applied(tw_target, first, factor, widen):
    a, b = (torch.ones(shape, dtype=torch.half, device=tw_target.device) for shape in ((64, 16), (32, 64)))
    out = torch.zeros(64, 64, device=tw_target.device)
    masked_scores[(1,)](a, b, out, first, factor, 5, 2, widen)
    kept = wrapped((first + torch.arange(128)) * factor) >= 5
    assert torch.equal(out.cpu(), (16.0 * kept.view(2, 64).sum(0)).expand(64, 64))


@tw.jit
def copy_where(keys, x, out, n, first, HOW: tl.constexpr):
    i = tl.arange(0, 1024)
    if HOW == "low half":
        wanted = ((tl.load(keys + i, i < n) & 0xFFFFFFFF).to(tl.int32) >= 0) & (i < n)
    else:
        wanted = first + i < first + n
    tl.store(out + i, tl.load(x + i, wanted), wanted)


def test_the_low_half_of_an_int64_may_be_negative(tw_target):
    valid = torch.arange(1001) % 3 != 0
    keys = (torch.where(valid, 5, 0xFFFFFFFF) | 7 << 32).to(tw_target.device)
    x, out = torch.ones(1001, device=tw_target.device), torch.zeros(1001, device=tw_target.device)
    copy_where[(1,)](keys, x, out, 1001, 0, "low half")
    assert torch.equal(out.cpu(), valid.float())


@pytest.mark.parametrize("first", [3, TOP - 501])
def test_a_bound_on_a_row_may_wrap_back_to_true(tw_target, first):
    x, out = torch.ones(1024, device=tw_target.device), torch.zeros(1024, device=tw_target.device)
    copy_where[(1,)](x, x, out, 301, first, "bound")
    assert torch.equal(out.cpu(), (wrapped(first + torch.arange(1024)) < first + 301).float())


@tw.jit
def cyclic(x, out, STEP: tl.constexpr, first):
    i = tl.arange(0, 512)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(out + i, tl.load(x + 64 + (first + tl.program_id(0) * STEP + i) % 64))


@pytest.mark.parametrize("first, programs", [(0, 2), (TOP - 256, 1), (-128, 1)])
def test_a_remainder_of_a_wrapped_index_is_negative(tw_target, first, programs):
    x, out = torch.arange(128.0, device=tw_target.device), torch.zeros(512, device=tw_target.device)
    cyclic[(programs,)](x, out, 512, first)
    index = wrapped(first + (programs - 1) * 512 + torch.arange(512))
    assert torch.equal(out.cpu(), 64.0 + torch.fmod(index, 64))


def test_a_grid_that_makes_an_index_wrap_gets_its_own_binary():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, out = torch.arange(128.0, device=device), torch.zeros(512, device=device)
    binaries = []
    for programs in (2, 2, 2**16 + 1, 2**16 + 1):
        binaries.append(cyclic[(programs,)](x, out, 2**15, 0).function.most_programs)
        index = wrapped((programs - 1) * 2**15 + torch.arange(512))
        assert torch.equal(out.cpu(), 64.0 + torch.fmod(index, 64))
    assert binaries[0] == binaries[1] < 2**16 < binaries[2] == binaries[3]


@tw.jit
def shuffled_rows(a, b, out, M):
    start, i, k = tl.program_id(0) * 64, tl.arange(0, 64), tl.arange(0, 16)
    left = tl.load(a + ((start + i) % M)[:, None] * 16 + k[None, :])
    places = start + tl.reshape(tl.trans(tl.reshape(i, (8, 8))), (64,))
    product = tl.dot(left, tl.load(b + k[:, None] * 16 + k[None, :]))
    tl.store(out + places[:, None] * 16 + k[None, :], product, places[:, None] < M)


def test_a_mask_over_shuffled_rows_does_not_cover_wrapped_ones(tw_target):
    a, b = (torch.ones(shape, dtype=torch.half, device=tw_target.device) for shape in ((40, 16), (16, 16)))
    out = torch.zeros(40, 16, device=tw_target.device)
    shuffled_rows[(1,)](a, b, out, 40)
    assert (out == 16).all()


@tw.jit
def count_and_read(table, keys, out, stride, HOW: tl.constexpr):
    i = tl.arange(0, 256)
    slots = table + (tl.load(keys + i) if HOW == "gathered" else i // 64 if HOW == "divided" else i * stride)
    before = tl.load(slots)
    tl.atomic_add(slots, 1, sem="relaxed")
    tl.store(out + i, tl.load(slots) - before)


@pytest.mark.parametrize("how, repeats", [("gathered", 64), ("divided", 64), ("strided", 256)])
def test_accesses_keep_their_order_where_addresses_repeat(tw_target, how, repeats):
    table, out = (torch.zeros(size, dtype=torch.int32, device=tw_target.device) for size in (4, 256))
    count_and_read[(1,)](table, torch.arange(256, device=tw_target.device) % 4, out, 0, how)
    assert (out == repeats).all()


@tw.jit
def one_row(a, b, out, M, K, stride, scale):
    i = tl.arange(0, 64)
    rows, total = i[:, None].to(tl.int64) * (stride * scale), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        left = tl.load(a + rows + start + i[None, :], i[:, None] < M, 0.0)
        total = tl.dot(left, tl.load(b + (start + i[:, None]) * 64 + i[None, :]), total)
    tl.store(out + rows + i[None, :], total, i[:, None] < M)


@pytest.mark.parametrize("stride, scale", [(2**41, 1), (2**20, 2**11 + 1), (2**20, 2**12 + 1)])
def test_one_row_may_have_any_stride(tw_target, stride, scale):
    a, b = (torch.randint(-2, 3, shape, device=tw_target.device).half() for shape in ((1, 128), (128, 64)))
    out = torch.zeros(1, 64, device=tw_target.device)
    one_row[(1,)](a, b, out, 1, 128, stride, scale)
    assert torch.equal(out, a.float() @ b.float())


@tw.jit
def through_a_hinted_remainder(counts, packed, out, N):
    """`max_contiguous` allows indices that fall back to 0, so it shows neither that they differ nor that they go on."""
    i = tl.arange(0, 256)
    n = tl.max_contiguous(i % N, 256)
    tl.store(counts + n, tl.load(counts + n) + 1)
    tl.store(out + i, tl.load(packed + tl.multiple_of(n, 256) // 2))


@pytest.mark.parametrize("tw_target", ["sm_80", "gfx942"], indirect=True)
@pytest.mark.parametrize("count", [61, 62])
def test_indices_that_wrap_under_a_hint_repeat_and_stay_in_range(tw_target, count):
    storage = torch.arange(count + 1.0, device=tw_target.device)
    counts, packed, out = storage[1:], storage[:31].clone(), torch.empty(256, device=tw_target.device)
    through_a_hinted_remainder[(1,)](counts, packed, out, count, disable=("program-packing", "fewer-warps"))
    assert torch.equal(counts.cpu(), torch.arange(count) + 2.0)
    assert torch.equal(out.cpu(), torch.arange(256.0) % count // 2)


@tw.jit
def below_promised_rows(x, out, start, size, HOW: tl.constexpr):
    i = tl.arange(0, 64)
    if HOW == "remainder":
        rows = tl.multiple_of((tl.load(start) + i) % size, 16)[:, None]
    elif HOW == "unsigned":
        rows = tl.multiple_of(tl.load(start).to(tl.uint32) + i.to(tl.uint32), 16).to(tl.int32)[:, None]
    elif HOW == "both axes":
        rows = tl.multiple_of((tl.load(start) + i)[:, None], [16, 16])
    else:
        rows = tl.max_contiguous(tl.multiple_of(tl.load(start + i), 16), 16)[:, None]
    tile = i[:, None] * 64 + i[None, :]
    pointers = x + (tile // 8 if HOW == "loaded" else tile)
    tl.store(out + tile, tl.load(pointers, i[None, :] < rows, -1.0))


@pytest.mark.parametrize("how", ["remainder", "unsigned", "both axes", "loaded"])
def test_multiple_of_speaks_only_of_where_runs_start(tw_target, how):
    """Were every row a multiple of 16, one test of the mask would serve a whole vector."""
    x, rows = torch.arange(4096.0, device=tw_target.device), 16 + torch.arange(64, dtype=torch.int32)
    below_promised_rows[(1,)](x, out := torch.empty_like(x), rows.to(x.device), 256, how)
    loaded = torch.arange(4096).view(64, 64) // (8 if how == "loaded" else 1)
    assert torch.equal(out.cpu().view(64, 64), torch.where(torch.arange(64) < rows[:, None], loaded, -1.0))


@tw.jit
def counts_in_long_steps(x, bounds, out, STEP: tl.constexpr):
    i, k, trips = tl.arange(0, 128), tl.load(bounds), 0
    total = tl.zeros_like(i)
    while k < tl.load(bounds + 1):
        total = total * 3 + tl.load(x + trips * 128 + i)
        trips += 1
        k += STEP
    tl.store(out + i, total)


@pytest.mark.parametrize(
    ("start", "end", "step"), [(0, 2**31 - 2**28, 1500000001), (0, 10**9, 1500000001), (-(2**31), 9, 200000001)]
)
def test_a_counter_or_its_distance_from_the_bound_may_wrap(tw_target, start, end, step):
    bounds = torch.tensor([start, end], dtype=torch.int32, device=tw_target.device)
    x, total = torch.ones(16, 128, dtype=torch.int32, device=tw_target.device), 0
    out = torch.empty_like(x[0])
    counts_in_long_steps[(1,)](x, bounds, out, step)
    while start < end:
        total, start = total * 3 + 1, (start + step + 2**31) % 2**32 - 2**31
    assert out.tolist() == [total] * 128


def test_a_while_loop_with_a_stride_is_kept_from_the_unroller_of_ptxas():
    assert "nounroll" in counts_in_long_steps.compile(*[torch.int32] * 3, 3, target="sm_90a").asm["ptx"]


@pytest.mark.parametrize("operation", ["abs", "neg"])
def test_the_least_int16_is_its_own_opposite(tw_target, operation):
    """ptxas forgets to narrow these, so without a card only the last line can see that."""

    @tw.jit
    def opposite(x, out, OPERATION: tl.constexpr):
        i = tl.arange(0, 4)
        y = tl.abs(tl.load(x + i)) if OPERATION == "abs" else -tl.load(x + i)
        tl.store(out + i, y.to(tl.int32) + (y >> 7) + (y < 0))

    x = torch.tensor([-32768, -32767, 32767, 0], dtype=torch.int16)
    out, y = torch.empty(4, dtype=torch.int32, device=tw_target.device), getattr(torch, operation)(x)
    compiled = opposite[(1,)](x.to(out.device), out, operation)
    assert torch.equal(out.cpu(), y.int() + (y >> 7) + (y < 0))
    assert f"{operation}.s16" not in compiled.asm.get("ptx", "")
