"""Advice that has the user rewrite a product or an atomic: it is given first, it is safe, and near misses get none."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.advice.cases import Launch, Pair, Tensors

pytestmark = pytest.mark.slow


@tw.jit
def similarities(a, b, out, N, D: tl.constexpr, B: tl.constexpr, STEP: tl.constexpr, HOW: tl.constexpr):
    m, n = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B)
    total = tl.zeros((B, B), tl.float32)
    for start in range(0, D, STEP):
        d = start + tl.arange(0, STEP)
        left, right = tl.load(a + m[:, None] * D + d[None, :]), tl.load(b + n[:, None] * D + d[None, :])
        if HOW == "by hand":
            total += tl.sum(left[:, None, :].to(tl.float32) * right[None, :, :], 2)
        elif HOW == "largest":
            total += tl.max(left[:, None, :].to(tl.float32) * right[None, :, :], 2)
        elif HOW == "rounded":
            total += tl.sum((left[:, None, :].to(tl.float32) * right[None, :, :]).to(tl.float8e5).to(tl.float32), 2)
        elif HOW == "in fp64":
            total += tl.sum((left[:, None, :].to(tl.float32) * right[None, :, :]).to(tl.float64), 2).to(tl.float32)
        elif HOW == "widened":
            total += tl.dot(left.to(tl.float32), right.to(tl.float32).T)
        elif HOW == "scaled":
            total += tl.dot(left.to(tl.float32) * 1e6, right.to(tl.float32).T)
        elif HOW == "ieee":
            total += tl.dot(left.to(tl.float32) * 2, right.to(tl.float32).T, input_precision="ieee")
        else:
            total += tl.dot(left, right.T)
    tl.store(out + m[:, None] * N + n[None, :], total)


@tw.jit
def count_bins(x, counts, BLOCK: tl.constexpr, HOW: tl.constexpr):
    bins = (tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * 16).to(tl.int32)
    if HOW == "each":
        tl.atomic_add(counts + bins, 1)
    else:
        tl.atomic_add(counts + tl.arange(0, 16), tl.histogram(bins, 16))


@tw.jit
def bags(table, ids, out, length, D: tl.constexpr, HOW: tl.constexpr):
    bag, d, total = tl.program_id(0), tl.arange(0, D), tl.zeros((D,), tl.float32)
    for j in range(length):
        row = tl.load(table + tl.load(ids + bag * length + j) * D + d)
        if HOW == "once":
            total += row
        else:
            tl.atomic_add(out + (bag if HOW == "each" else bag ^ j) * D + d, row)
    if HOW == "once":
        tl.atomic_add(out + bag * D + d, total)


@tw.jit
def running_sums(x, out, other, length, D: tl.constexpr, HOW: tl.constexpr):
    row, d = tl.program_id(0), tl.arange(0, D)
    for j in range(length):
        sem: tl.constexpr = "release" if HOW == "released" else None
        scope: tl.constexpr = "sys" if HOW == "for the host" else None
        before = tl.atomic_add(out + row * D + d, tl.load(x + j * D + d), sem=sem, scope=scope)
        if HOW == "result used":
            tl.store(other + row * D + d, before, mask=j == 40)
        elif HOW == "reset":
            tl.store(out + row * D + d, 0, mask=j == 40)
        elif HOW == "clamped":
            tl.atomic_min(out + row * D + d, 100, mask=j == 40)
        elif HOW == "read by another name":
            tl.store(x + d, tl.load(other + row * D + d), mask=j == 40)
        elif HOW == "read by one program":
            if (row == 4321) & (j == 40):
                tl.store(other + d, tl.load(out + d))


@tw.jit
def scale_slots(x, slots, width, BLOCK: tl.constexpr):
    slot, i = tl.load(slots + tl.program_id(0)), tl.arange(0, BLOCK)
    mask = (i < width) & (slot >= 0)
    tl.store(x + slot * width + i, tl.sin(tl.load(x + slot * width + i, mask=mask)), mask=mask)


def _similarities(t, how, side, step):
    n = t.size(4096, side)
    a, b, out = t.normal(n, 1024, dtype=torch.half), t.normal(n, 1024, dtype=torch.half), t.empty(n, n)
    slow, mended = (Launch(similarities, (n // side,) * 2, a, b, out, n, 1024, side, step, each) for each in (how, ""))
    return Pair(slow, mended, out, lambda: a.float() @ b.float().T)


def _bins(t):
    x, counts = torch.rand(t.size(1 << 22, 4096)), t.empty(16, dtype=torch.int32)
    slow, mended = (Launch(count_bins, (len(x) // 1024,), x, counts, 1024, how) for how in ("each", "histogram"))
    return Pair(slow, mended, counts, lambda: (x * 16).long().bincount(), tolerance=0)


def _bags(t, how="each"):
    table, ids = t.normal(2000, 128), torch.randint(2000, (t.size(8192, 64), 64))
    out = t.empty(len(ids), 128)
    slow, mended = (Launch(bags, (len(ids),), table, ids, out, 64, 128, each) for each in (how, "once"))
    return Pair(slow, mended, out, lambda: table[ids].sum(1))


FAULTS = {
    "product by hand": (lambda t: _similarities(t, "by hand", 32, 16), "Pass them as fp16"),
    "widened operands": (lambda t: _similarities(t, "widened", 128, 32), "to `tl.dot` as fp16"),
    "contended atomic": (_bins, "`tl.histogram`"),
    "atomic in a loop": (_bags, "after the loop"),
}


def report_on(launch):
    (report,) = tw.explain(launch.kernel, *launch.args, grid=launch.grid, target="sm_90a").kernels
    assert report.verdict.microseconds
    return report


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_finding_names_it_and_its_advice_keeps_the_result(fault):
    make, words = FAULTS[fault]
    small, real = make(Tensors(small=True)), make(Tensors(blank=True))
    small.check(small.slow)
    small.check(small.mended)
    slow, mended = report_on(real.slow), report_on(real.mended)
    assert slow.findings[0].kind == fault and words in slow.findings[0].advice
    assert fault not in [finding.kind for finding in mended.findings]
    gain = 1 - mended.verdict.microseconds / slow.verdict.microseconds
    assert gain / 2 < slow.findings[0].share < gain * 2
    assert mended.verdict.microseconds < 0.85 * slow.verdict.microseconds


@pytest.mark.parametrize(("how", "side", "fault"), [("ieee", 64, "dot on FMA"), ("", 16, "small dot")])
def test_a_dot_is_blamed_though_it_has_merged_with_its_addition(how, side, fault):
    assert report_on(_similarities(Tensors(blank=True), how, side, 32).slow).findings[0].kind == fault


def _padded_batch(t):
    slots = torch.where(torch.arange(65536) % 16 == 0, torch.arange(65536), -1).int()
    return Launch(scale_slots, (len(slots),), t.empty(len(slots), 2048), slots, 2048, 2048)


NEAR_MISSES = {
    "product by hand": lambda t: _similarities(t, "largest", 32, 16).slow,
    "widened operands": lambda t: _similarities(t, "scaled", 128, 32).slow,  # fp16 would overflow
    "atomic in a loop": lambda t: _bags(t, "elsewhere").slow,
    "masked tile": _padded_batch,
}


@pytest.mark.parametrize("fault", NEAR_MISSES)
def test_advice_that_would_change_the_result_or_gain_nothing_is_not_given(fault):
    assert fault not in [finding.kind for finding in report_on(NEAR_MISSES[fault](Tensors(blank=True))).findings]


WATCHED = ["result used", "reset", "clamped", "read by another name", "read by one program", "released", "for the host"]


@pytest.mark.parametrize("how", ["alone", *WATCHED])
def test_an_atomic_is_left_in_its_loop_if_anything_may_see_each_update(how):
    x, out, other = (torch.empty(rows, 128, dtype=torch.int32) for rows in (64, 8192, 8192))
    launch = Launch(running_sums, (8192,), x, out, out if how == "read by another name" else other, 64, 128, how)
    assert ("atomic in a loop" in [finding.kind for finding in report_on(launch).findings]) == (how == "alone")


@pytest.mark.parametrize("how", ["by hand", "rounded", "in fp64"])
def test_a_sum_is_a_dot_only_if_its_terms_are_the_products_in_fp32(how):
    findings = report_on(_similarities(Tensors(blank=True), how, 16, 16).slow).findings
    assert ("product by hand" in [finding.kind for finding in findings]) == (how == "by hand")


@pytest.mark.parametrize(("dtype", "step", "target"), [(torch.half, 4, "sm_90a"), (torch.bfloat16, 16, "sm_75")])
def test_widening_is_not_blamed_where_16_bits_have_no_matrix_instruction_either(dtype, step, target):
    a, out = torch.empty(4096, 1024, dtype=dtype), torch.empty(4096, 4096)
    arguments = a, a, out, 4096, 1024, 64, step, "widened"
    (report,) = tw.explain(similarities, *arguments, grid=(64, 64), target=target).kernels
    kinds = [finding.kind for finding in report.findings]
    assert "dot on FMA" in kinds and "widened operands" not in kinds
