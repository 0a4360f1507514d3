"""Kernels aimed at what the CPU's optimisations assume of integers, against PyTorch, whose integers wrap too."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

TOP = (1 << 31) - 1
TOP_OF_INT32 = tl.constexpr(TOP)


def lanes(n):
    return torch.arange(n, dtype=torch.int32)


@tw.jit(do_not_specialize=["n"])
def merged(out, n, HOW: tl.constexpr):
    start, j = tl.program_id(0) * 32, tl.arange(0, 32)
    if HOW == "product":
        value = start.to(tl.int64) * (1 << 22) + j * (1 << 22)
    elif HOW == "widened scalar":
        value = (start + n).to(tl.int64) + j
    elif HOW == "widened tile":
        value = (j + n).to(tl.int64) + start
    elif HOW == "comparison":
        value = j < n - start
    elif HOW == "wide comparison":
        value = j + ((n.to(tl.int64) << 32) + 0xFFFFFF00) < -start.to(tl.int64)
    tl.store(out + start + j, value)


@pytest.mark.parametrize("how", ["product", "widened scalar", "widened tile", "comparison", "wide comparison"])
def test_merged_programs_wrap_as_each_would_alone(how):
    start, j, out = lanes(128)[:, None] * 32, lanes(32), torch.zeros(128, 32, dtype=torch.int64)
    for n in (1000, TOP - 1000, TOP - 10, TOP, -TOP + 1000):
        expected = {
            "product": (start + j).long() << 22,
            "widened scalar": (start + n).long() + j,
            "widened tile": (j + n).long() + start,
            "comparison": j < n - start,
            "wide comparison": j.long() + ((n << 32) + 0xFFFFFF00) < -start.long(),
        }[how]
        merged[(128,)](out, n, how)
        assert torch.equal(out, expected.long()), n


@tw.jit(do_not_specialize=["n"])
def far_offsets(x, out, n):
    start, j = tl.program_id(0) * 32, tl.arange(0, 32)
    tl.store(out + start + j, tl.load(x + (2 * start - n.to(tl.int64)) + (2 * j + n)))


def test_merging_makes_no_offset_overflow():
    x, out = torch.randn(8192), torch.zeros(4096)
    far_offsets[(128,)](x, out, TOP - 62)
    assert torch.equal(out, x[::2])


@tw.jit(do_not_specialize=["n"])
def masked(x, out, sums, n, HOW: tl.constexpr):
    j = tl.arange(0, 256)
    if HOW == "bound":
        live = j + n < TOP_OF_INT32 - 7
    elif HOW == "widened":
        live = (j + n).to(tl.int64) > 0
    elif HOW == "difference":
        live = ((j + n).to(tl.int64) - j) >> 31 == 0
    elif HOW == "remainder":
        live = (j + n).to(tl.int64) % 1000 >= 0
    elif HOW == "hash":
        live = j * 0x61C88647 + n < 0
    elif HOW == "narrowed":
        live = (j.to(tl.int64) + n).to(tl.int32) <= TOP_OF_INT32 - 7
    values = tl.load(x + j, live, 2)
    tl.store(sums, tl.sum(values))
    tl.store(out + j, values, live)


@pytest.mark.parametrize("how", ["bound", "widened", "difference", "remainder", "hash", "narrowed"])
def test_masks_whose_indices_wrap(how):
    x, j, sums = lanes(256) + 5, lanes(256), lanes(1)
    for n in (TOP - 1000, TOP - 100, TOP - 3, -TOP, -100):
        live = {
            "bound": j + n < TOP - 7,
            "widened": j + n > 0,
            "difference": ((j + n).long() - j) >> 31 == 0,
            "remainder": torch.fmod((j + n).long(), 1000) >= 0,
            "hash": j * 0x61C88647 + n < 0,
            "narrowed": j + n <= TOP - 7,
        }[how]
        out = torch.zeros_like(x)
        masked[(1,)](x, out, sums, n, how)
        assert torch.equal(out, x * live) and sums == torch.where(live, x, 2).sum(), n


@tw.jit(do_not_specialize=["out", "far"])
def shifted(x, out, table, far, HOW: tl.constexpr):
    i, j = tl.arange(0, 4)[:, None], tl.arange(0, 256)[None, :]
    if HOW == "large numbers cancel":
        rows, live = tl.load(table + i) - far, i < 4
    else:
        rows, live = i.to(tl.int64) * far, i < 1
    tl.store(out + i * 256 + j, tl.load(x + rows + j, live, 0) + 1)


@pytest.mark.parametrize("how", ["large numbers cancel", "dead rows overflow"])
def test_overlap_is_seen_whatever_the_size_of_the_indices(how):
    for far in (1 << 54, 1 << 59, 1 << 60, -(1 << 62)):
        memory = torch.arange(1100)
        expected = memory.clone()
        expected[8:1032] = memory[:1024] * (lanes(1024) < (1024 if how == "large numbers cancel" else 256)) + 1
        shifted[(1,)](memory, memory[8:], torch.arange(4) * 256 + far, far, how)
        assert torch.equal(memory, expected), far


@tw.jit(do_not_specialize=["n"])
def product(a, b, out, n):
    i = tl.arange(0, 32)
    at, live = i[:, None] * 32 + i[None, :], i + n < TOP_OF_INT32 - 7
    left, right = tl.load(a + at, live[None, :], 0.0), tl.load(b + at, live[:, None], 0.0)
    tl.store(out + at, tl.dot(left, right), live[:, None])


def test_a_product_skips_nothing_that_a_wrapped_mask_lets_in():
    a, b = torch.randint(-9, 9, (2, 32, 32)).float()
    for n in (0, TOP - 15, TOP - 35):
        out, live = torch.zeros(32, 32), lanes(32) + n < TOP - 7
        product[(1,)](a, b, out, n)
        assert torch.equal(out, (a * live) @ b * live[:, None]), n


@tw.jit(do_not_specialize=["n"])
def narrowed(x, n, HOW: tl.constexpr):
    j = tl.arange(0, 256)
    at = (j.to(tl.int64) * (1 << 30) + n).to(tl.int32) if HOW == "int64" else (j.to(tl.uint32) << 30).to(tl.int32)
    tl.store(x + at, tl.load(x + at, at == 0) + 1, at == 0)


@pytest.mark.parametrize("how", ["int64", "uint32"])
def test_offsets_that_repeat_once_they_are_narrowed_are_all_read_first(how):
    x = torch.zeros(1)
    narrowed[(1,)](x, 0, how)
    assert x == 1


@tw.jit(do_not_specialize=["n"])
def across_the_sign(x, out, n, VIA: tl.constexpr):
    j = tl.arange(0, 256)
    at = (j.to(VIA) + n.to(VIA)).to(tl.int32)
    tl.store(out + j, tl.load(x + (1 << 31) + at, at < 0, -1))


@pytest.mark.parametrize("via", [tl.int64, tl.uint32, tl.uint64], ids=str)
def test_an_offset_may_wrap_as_it_is_narrowed(via):
    x, out = lanes(256), lanes(256)
    for dead in (0, 3, 100):
        across_the_sign[(1,)](x, out, TOP + 1 - dead if dead else -TOP - 1, via)
        assert torch.equal(out, (x - dead).clamp(min=-1)), dead
