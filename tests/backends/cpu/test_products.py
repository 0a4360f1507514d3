"""A dot skips its ragged edge only where nobody could tell."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def product(a, b, c, sizes, USE: tl.constexpr, FILL: tl.constexpr, TRANSPOSED: tl.constexpr):
    M, N, K = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
    i, k = tl.arange(0, 64), tl.arange(0, 16)
    acc = tl.full((64, 64), 1.0, tl.float32)
    for start in range(0, K, 16):
        inside = start + k < K
        x = tl.load(a + i[:, None] * 64 + (start + k)[None, :], mask=inside[None, :], other=FILL)
        steps = (1, 64) if TRANSPOSED else (64, 1)
        y = tl.load(b + (start + k)[:, None] * steps[0] + i[None, :] * steps[1], mask=inside[:, None], other=FILL)
        acc = tl.dot(x, y, acc)
    at = c + i[:, None] * 64 + i[None, :]
    if USE == "transposed":
        acc = acc - 2 * tl.trans(acc)
    elif USE == "summed":
        acc += tl.sum(acc, 1)[:, None]
    elif USE == "chained":
        acc = tl.dot(acc, tl.load(b + i[:, None] * 64 + i[None, :]))
    elif USE == "stored twice":
        tl.store(at, acc, mask=i[:, None] < N)
    tl.store(at, acc, mask=(i[:, None] < M) & (i[None, :] < N))


@pytest.mark.parametrize(
    ("use", "fill", "transposed"),
    [
        ("plain", 0, True),
        ("transposed", 1, False),
        ("summed", 0, False),
        ("chained", 0, False),
        ("stored twice", 0, True),
    ],
)
def test_ragged_edges(use, fill, transposed):
    a, b = torch.randint(-2, 3, (2, 64, 64)).float()
    for M, N, K in [(64, 64, 64), (0, 5, 3), (1, 1, 1), *torch.randint(1, 65, (40, 3)).tolist()]:
        c, expected = torch.full((2, 64, 64), -0.5)
        product[(1,)](a, b, c, torch.tensor([M, N, K], dtype=torch.int32), use, fill, transposed)
        full = a[:, :K] @ (b.T if transposed else b)[:K] + 1 + fill * (-K % 16)
        full = {"transposed": full - 2 * full.T, "summed": full + full.sum(1, True), "chained": full @ b}.get(use, full)
        expected[:M, :N] = full[:M, :N]
        if use == "stored twice":
            expected[:N] = full[:N]
        assert torch.equal(c, expected), (M, N, K)


@tw.jit
def growing_mask(a, c, iterations):
    i = tl.arange(0, 32)
    at = i[:, None] * 32 + i[None, :]
    x, acc = tl.load(a + at), tl.zeros((32, 32), tl.float32)
    for iteration in range(iterations):
        acc = tl.dot(x, x, acc)
        tl.store(c + at, acc, mask=i[:, None] < iteration * 16)


def test_rows_that_only_a_later_iteration_stores_are_still_computed():
    a, c = torch.randint(-2, 3, (2, 32, 32)).float()
    growing_mask[(1,)](a, c, 3)
    assert torch.equal(c, 3 * a @ a)


@tw.jit
def one_sided(a, b, c, K):
    i = tl.arange(0, 16)
    at = i[:, None] * 16 + i[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at, mask=i[None, :] < K, other=0.0), tl.load(b + at)))


def test_zero_times_infinity_is_not_skipped():
    a, b, c = torch.ones(3, 16, 16)
    b[15, 2] = torch.inf
    one_sided[(1,)](a, b, c, 3)
    assert c[:, 2].isnan().all() and (c[:, 3:] == 3).all()


@tw.jit
def overwritten(a, b, pitch, CLOBBER: tl.constexpr):
    i = tl.arange(0, 16)
    at = i[:, None] * pitch + i[None, :]
    x, y = tl.load(a + at), tl.load(b + at)
    if CLOBBER:
        tl.store(a + at, 0.0)
    tl.store(a + at, tl.dot(x, tl.trans(y)))


@pytest.mark.parametrize("clobber", [False, True])
def test_operands_that_are_read_where_they_lie_are_those_that_were_loaded(clobber):
    a, b = torch.randint(-2, 3, (2, 16, 20)).float()
    expected = a[:, :16] @ b[:, :16].T
    overwritten[(1,)](a[15:], b[15:], -20, clobber)
    assert torch.equal(a[:, :16], expected.flip(1))


@tw.jit(do_not_specialize=["pitch", "step", "rows"])
def strided(a, b, c, pitch: tl.int64, step, rows):
    i = tl.arange(0, 16)
    at, dense = i[:, None] * pitch + i[None, :] * step, i[:, None] * 16 + i[None, :]
    x, y = tl.load(a + at, i[:, None] < rows, 0.0), tl.load(b + at, i[:, None] < rows, 0.0)
    tl.store(c + tl.program_id(0) * 256 + dense, tl.dot(x, tl.trans(y)))


@pytest.mark.parametrize("disable", ["", "packed-operand-cache"])
def test_operands_with_any_strides(disable):
    (a, b), c, i = torch.randint(-2, 3, (2, 1024)).float(), torch.empty(3, 16, 16), torch.arange(16)
    for pitch, step, rows in [(0, 1, 16), (16, 0, 16), (-16, -1, 16), (1, 16, 16), (3, 1, 16), (1 << 61, 1, 1)]:
        at, live = 512 + i[:, None] % rows * pitch + i * step, i[:, None] < rows
        strided[(3,)](a[512:], b[512:], c, pitch, step, rows, disable=disable)
        assert (c == (a[at] * live) @ (b[at] * live).T).all(), (pitch, step)
