"""Operands that are wrapped, converted, scaled or stored the wrong way round, on small integers, so all is exact."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

on_both = pytest.mark.parametrize("tw_target", ["sm_80", "sm_90a"], indirect=True)
on_hopper = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)
T = tl.constexpr(64)
MARGIN = tl.constexpr(192)  # columns before column 0, for negative indices


def integers(*shape, dtype=torch.float16, bound=4):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-bound, bound, shape, generator=generator).float().to(dtype)


def says(compiled, words):
    return any(words in remark.text for remark in compiled.remarks)


@tw.jit(do_not_specialize=["first"])
def wrapping(a, b, c, M, N, K, pitch, first, stored_columns, HOW: tl.constexpr):
    m, n, k = tl.program_id(0) * T + tl.arange(0, T), (first + tl.program_id(1)) * T + tl.arange(0, T), tl.arange(0, T)
    b, c = b + MARGIN, c + MARGIN
    rows, columns = m % M, n % N
    if HOW == "where":
        rows, columns = tl.where(m < M, m, 0), tl.where(n < N, n, 0)
    if HOW == "hinted":
        columns = tl.max_contiguous(tl.multiple_of(columns, 16), 16).to(tl.int64)
    total = tl.zeros((T, T), tl.float32)
    for start in range(0, K, T):
        left = tl.load(a + rows[:, None] * K + start + k[None, :])
        total += tl.dot(left, tl.load(b + (start + k[:, None]) * pitch + columns[None, :]))
    if HOW == "summed":
        total += tl.sum(total, 1)[:, None]
    inside = (m[:, None] < M) & (n[None, :] < (stored_columns if HOW == "wider" else N))
    tl.store(c + m[:, None] * pitch + n[None, :], total, inside)


def check_wrapping(device, how, first):
    M, N, K, width = 80, 80, 128, 128
    a, b = integers(M, K), integers(K, MARGIN.value + width)
    c = torch.full((M, MARGIN.value + width), -777.0)
    moved = [tensor.to(device) for tensor in (a, b, c.clone())]
    compiled = wrapping[2, 2](*moved, M, N, K, b.stride(0), first, 112, how)
    n = first * 64 + torch.arange(width)
    product = a.float() @ b[:, MARGIN.value + (torch.where(n < N, n, 0) if how == "where" else n.fmod(N))].float()
    if how == "summed":
        product += product.view(M, 2, T).sum(2).repeat_interleave(T, 1)
    stored = n < (112 if how == "wider" else N)
    c[:, MARGIN.value + n[stored]] = product[:, stored]
    assert torch.equal(moved[2].cpu(), c)
    return compiled


@on_both
@pytest.mark.parametrize(
    "how", ["remainder", pytest.param("where", marks=pytest.mark.slow), pytest.param("hinted", marks=pytest.mark.slow)]
)
def test_a_wrap_that_the_store_masks_off_becomes_a_mask(tw_target, how):
    compiled = check_wrapping(tw_target.device, how, 0)
    assert not says(compiled, "prove at run time to be plain rectangles")
    if how != "hinted":  # a negative remainder would break that promise
        check_wrapping(tw_target.device, how, -2)


@on_hopper
@pytest.mark.parametrize("how", ["wider", "summed"])
def test_a_wrap_whose_columns_count_stays(tw_target, how):
    check_wrapping(tw_target.device, how, 0)


@tw.jit(do_not_specialize=["first"])
def wrapping_in_pairs(a, b, c, N, K, first):
    """Both operands' rows start in the middle of a sector."""
    m, n, k = (
        tl.program_id(0) * 128 + tl.arange(0, 128),
        (first + tl.program_id(1)) * 128 + tl.arange(0, 128),
        tl.arange(0, T),
    )
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, K, T):
        left = tl.load(a + m[:, None] * K + start + k[None, :], k[None, :] < K - start, 0.0)
        right = tl.load(b + (N + n % N)[None, :] * K + start + k[:, None], k[:, None] < K - start, 0.0)
        total += tl.dot(left, right)
    tl.store(c + m[:, None] * 384 + 128 + n[None, :], total, n[None, :] < N)


@on_hopper
def test_a_cluster_in_which_one_program_has_negative_indices(tw_target):
    a, b, c = integers(128, 72), integers(160, 72), torch.zeros(128, 384, device=tw_target.device)
    compiled = wrapping_in_pairs[1, 3](a.to(c.device), b.to(c.device), c, 80, 72, -1, num_warps=8)
    n = torch.arange(-128, 256)
    assert torch.equal(c.cpu(), a.float() @ b[80 + n.fmod(80)].float().T * (n < 80))
    assert compiled.metadata.cluster == 2


@tw.jit
def converting(a, b, scales, c, N, K, a_m, a_k, b_k, b_n, M: tl.constexpr, SCALED: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.program_id(0) * T + tl.arange(0, T), tl.arange(0, T)
    total = tl.zeros((M, T), tl.float32)
    for step in range(tl.cdiv(K, T)):
        at = step * T + k
        left = tl.load(a + m[:, None] * a_m + at[None, :] * a_k, at[None, :] < K, 0.0)
        right = tl.load(b + at[:, None] * b_k + n[None, :] * b_n, (at[:, None] < K) & (n[None, :] < N), 0.0)
        product = tl.dot(left, right.to(left.dtype))
        if SCALED:
            product *= tl.load(scales + m * 8 + step)[:, None]
            product *= tl.load(scales + 8 * M + step * N + n, n < N, 0.0)[None, :]
        total += product
    tl.store(c + m[:, None] * N + n[None, :], total, n[None, :] < N)


def check_converting(device, a, b, scaled=False):
    (M, K), N = a.shape, b.shape[1]
    scales, c = integers(8 * (M + N), dtype=torch.float32), torch.empty(M, N, device=device)
    moved = [tensor.to(device) for tensor in (a, b, scales)]
    compiled = converting[(tw.cdiv(N, 64),)](*moved, c, N, K, *a.stride(), *b.stride(), M, scaled)
    expected = torch.zeros(M, N)
    for step, (left, right) in enumerate(zip(a.float().split(64, 1), b.float().split(64, 0))):
        by_row, by_column = scales[: 8 * M].view(M, 8)[:, step], scales[8 * M :].view(8, N)[step]
        expected += left @ right * (by_row[:, None] * by_column if scaled else 1)
    assert torch.equal(c.cpu(), expected)
    return compiled


@on_hopper
@pytest.mark.parametrize(
    "left, right, rows",
    [
        (torch.bfloat16, torch.int8, 16),
        (torch.float32, torch.float32, 64),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, 64),
        pytest.param(torch.float16, torch.uint8, 128, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_right_operand_that_needs_registers_goes_on_the_left(tw_target, left, right, rows):
    b = integers(144, 80, dtype=right) if right.is_floating_point else torch.arange(144 * 80).view(144, 80).to(right)
    compiled = check_converting(tw_target.device, integers(rows, 144, dtype=left), b)
    assert says(compiled, "computed transposed") and not says(compiled, "is written to shared memory")


@on_hopper
def test_two_operands_that_both_need_transposing(tw_target):
    check_converting(tw_target.device, integers(144, 64, dtype=torch.float32).T, integers(144, 80, dtype=torch.float32))


@on_hopper
def test_scales_are_fetched_with_the_operands(tw_target):
    compiled = check_converting(tw_target.device, integers(64, 464), integers(464, 80), scaled=True)
    # The only loads into registers are those of the warps that gather the scales for the ring.
    assert "global.load" not in compiled.asm["lanes"] and says(compiled, "4 iterations at a time")


@tw.jit
def rescaling(a, scales, same_scales, out, iterations):
    i = tl.arange(0, T)
    tl.store(same_scales + i, tl.full((T,), 3.0, tl.float32))
    total = tl.zeros((T, T), tl.float32)
    for step in range(iterations):
        tile = tl.load(a + step * T * T + i[:, None] * T + i[None, :])
        total += tl.dot(tile, tile) * tl.load(scales + i)[:, None]
    tl.store(out + i[:, None] * T + i[None, :], total)


@on_hopper
def test_scales_are_not_fetched_past_a_store(tw_target):
    scales = torch.ones(64)
    compiled = rescaling.compile(integers(2, 64, 64), scales, scales, torch.empty(64, 64), 2, target=tw_target.name)
    assert "ld.global" in compiled.asm["ptx"] and "cp.async.bulk.tensor" in compiled.asm["ptx"]


@tw.jit
def two_held(left, right, out, iterations, DEPTH: tl.constexpr, COMPUTED: tl.constexpr):
    """As in attention's backward pass: two tiles serve every iteration, and a third dot takes what they give."""
    own, others = (tl.arange(0, rows)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :] for rows in (2 * T, T))
    first, second = tl.load(left + own), tl.load(left + 2 * T * DEPTH + own)
    if COMPUTED:
        first, second = -first, -second
    total = tl.zeros((2 * T, DEPTH), tl.float32)
    for iteration in range(iterations):
        x, y = (
            tl.load(right + 2 * iteration * T * DEPTH + others),
            tl.load(right + (2 * iteration + 1) * T * DEPTH + others),
        )
        signs = tl.clamp(tl.dot(first, x.T), -1, 1)
        total += tl.dot((signs * tl.dot(second, y.T)).to(x.dtype), x)
    tl.store(out + own, total)


@on_hopper
@pytest.mark.parametrize("depth", [64, *(pytest.param(depth, marks=pytest.mark.slow) for depth in (16, 32, 128))])
@pytest.mark.parametrize("computed", [False, True])
def test_left_operands_in_registers_last_through_the_loop(tw_target, depth, computed):
    left, right = integers(2, 128, depth, bound=2), integers(3, 2, 64, depth, bound=2)
    out = torch.empty(128, depth, device=tw_target.device)
    compiled = two_held[(1,)](left.to(out.device), right.to(out.device), out, 3, depth, computed, num_warps=8)
    first, second = left.float()
    expected = sum(((first @ x.T).sign() * (second @ y.T)) @ x for x, y in right.float())
    assert torch.equal(out.cpu(), expected)
    # Only a card shows what ptxas makes of them without this.
    assert depth != 64 or compiled.asm["lanes"].count("nv.renew") == 2


@tw.jit
def gram_of_padded_rows(x, out, OTHER: tl.constexpr):
    i = tl.arange(0, T)
    rows = tl.load(x + i[:, None] * T + i[None, :], i[:, None] < 60, OTHER)
    tl.store(out + i[:, None] * T + i[None, :], tl.dot(tl.trans(rows), rows))


@tw.jit
def gram_of_computed_rows(x, out):
    i = tl.arange(0, T)
    below = i[:, None] < 60 + (tl.exp2(i[:, None] * 0.0) > 2)
    rows = tl.load(x + i[:, None] * T + i[None, :], below, 1.0) * 2
    tl.store(out + i[:, None] * T + i[None, :], tl.dot(tl.trans(rows), rows))


@on_hopper
def test_a_left_operand_that_only_ptxas_finds_constant(tw_target):
    x, out = integers(64, 64, dtype=torch.float32), torch.empty(64, 64, device=tw_target.device)
    compiled = gram_of_computed_rows[(1,)](x.to(tw_target.device), out)
    x[60:] = 1
    assert torch.equal(out.cpu(), 4 * x.T @ x)
    assert "hidden" in compiled.asm["ptx"]


@tw.jit
def widens_padding(x, out, trips, FINDER: tl.constexpr):
    i = tl.arange(0, 2048)
    total = tl.zeros((2048,), tl.float32)
    # LLVM sees no further than an approximate `exp2`, which is assembly to it.
    never = (i << 8) % 256 > 0 if FINDER == "LLVM" else tl.exp2(i // 16 * 0.0) > 2
    for trip in range(trips):
        total += tl.load(x + trip * 2048 + i, never, -2.0).to(tl.float32) * (trip + 1)
    tl.store(out + i, total)


@on_hopper
@pytest.mark.parametrize("other", [0.0, 1.0])
def test_a_left_operand_with_constant_registers(tw_target, other):
    """The simulator never sees ptxas's fault, so without a card only the last line can."""
    x, out = integers(64, 64, dtype=torch.float32), torch.empty(64, 64, device=tw_target.device)
    compiled = gram_of_padded_rows[(1,)](x.to(tw_target.device), out, other)
    x[60:] = other
    assert torch.equal(out.cpu(), x.T @ x)
    assert "hidden" in compiled.asm["ptx"]


@on_hopper
@pytest.mark.parametrize("finder", ["LLVM", "ptxas"])
def test_constant_fp8_values_are_widened(tw_target, finder):
    x, out = integers(3, 2048, dtype=torch.float8_e4m3fn), torch.empty(2048, device=tw_target.device)
    compiled = widens_padding[(1,)](x.to(tw_target.device), out, 3, finder)
    assert (out == -12).all()
    assert "hidden" in compiled.asm["ptx"]
