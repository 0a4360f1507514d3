"""Whichever path a stretch of a row takes, it reads and writes what NumPy's indexing does."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl

CELLS = 4096
LARGEST = 2**31 - 1


@tw.jit
def pattern(i, a, b, c, KIND: tl.constexpr):
    """An index and a mask."""
    if KIND == "window":
        return i + a, (i + a >= b) & (i < c)
    elif KIND == "wrapped":
        return (i + a) % b, i <= c
    elif KIND == "folded":
        return (i + a) // b * 3 + (i + a) % b, i != c
    elif KIND == "strided":
        return i * (a & 3), 3 * i < c
    elif KIND == "clamped":
        return tl.maximum(tl.minimum(i + a, b), 0), c - i > 0
    elif KIND == "selected":
        return tl.where(i < b, i + a, 0), c - 2 * i <= a
    elif KIND == "repeated":
        return (i + a) // b, (i.to(tl.int64) + a < c) | (i == b)
    elif KIND == "unsigned":
        return i.to(tl.uint32) + a.to(tl.uint32), i.to(tl.uint32) + a.to(tl.uint32) < c.to(tl.uint32)
    else:
        return 2000 - i, i + (2**31 - 1 - b) > a


def expected_pattern(i, a, b, c, kind):
    remainder = np.fmod(i + a, b)
    quotient = (i + a - remainder) // b
    return {
        "window": (i + a, (i + a >= b) & (i < c)),
        "wrapped": (remainder, i <= c),
        "folded": (quotient * 3 + remainder, i != c),
        "strided": (i * (a & 3), 3 * i < c),
        "clamped": (np.maximum(np.minimum(i + a, b), 0), c - i > 0),
        "selected": (np.where(i < b, i + a, 0), c - 2 * i <= a),
        "repeated": (quotient, (i + a < c) | (i == b)),
        "unsigned": (i + a, (i + a >= 0) & (i + a < c)),
        "overflowing": (2000 - i, (i + LARGEST - b).astype("i4") > a),
    }[kind]


@tw.jit
def read_and_write(source, read, total, written, numbers, KIND: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    index, mask = pattern(i, tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2), KIND)
    tl.store(total, tl.sum(tl.load(source + index, mask=mask, other=-1)))
    tl.store(read + i, tl.load(source + index, mask=mask, other=-1))
    tl.store(written + index, index.to(tl.int32), mask=mask)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *(
            (kind, 512)
            for kind in "window wrapped folded strided clamped selected repeated unsigned overflowing".split()
        ),
        *(("window", 64), ("wrapped", 64), ("window", 205), ("folded", 3)),
    ],
)
def test_masks_and_addresses_that_change_along_a_row(kind, size):
    rng, i, middle = np.random.default_rng(0), np.arange(size), CELLS // 4
    source = torch.arange(CELLS, dtype=torch.int32) * 7
    for _ in range(300):
        # Near multiples of a vector, where one path hands over to the next.
        a, b, c = (int(rng.integers(low, size // 8 + 3) * 8 + rng.integers(-1, 2)) for low in (-4, 1, 1))
        a = a if rng.random() < 0.7 else 0
        read, total, written = (torch.full((n,), -7, dtype=torch.int32) for n in (size, 1, CELLS))
        numbers = torch.tensor([a, b, c], dtype=torch.int32)
        read_and_write[(1,)](source[middle:], read, total, written[middle:], numbers, kind, size)
        index, mask = expected_pattern(i, a, b, c, kind)
        values, cells = np.where(mask, (index + middle) * 7, -1), np.full(CELLS, -7)
        cells[middle + index[mask]] = index[mask]
        assert (read.tolist(), total.item()) == (values.tolist(), values.sum()), (a, b, c)
        assert written.tolist() == cells.tolist(), (a, b, c)


@tw.jit
def scaled_copy(x, y, SHAPE: tl.constexpr, PITCH: tl.constexpr):
    at = tl.arange(0, SHAPE[0])[:, None] * PITCH + tl.arange(0, SHAPE[1])[None, :]
    tl.store(y + at, tl.load(x + at) * 2 + 1)


@pytest.mark.parametrize(("shape", "pitch"), [((1, 256), 0), ((8, 32), 40)])
def test_a_store_never_overwrites_what_its_own_load_has_yet_to_read(shape, pitch):
    for shift in (-400, -255, -40, -8, -1, 0, 1, 8, 31, 40, 255, 256, 400):
        memory = torch.randn(1200)
        expected = memory.clone()
        expected.as_strided(shape, (pitch, 1), 400 + shift).copy_(memory.as_strided(shape, (pitch, 1), 400) * 2 + 1)
        scaled_copy[(1,)](memory[400:], memory[400 + shift :], shape, pitch)
        assert torch.equal(memory, expected), shift


@tw.jit
def widen(x, y):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i))


def test_widening_in_place():
    wide = torch.zeros(256, dtype=torch.int32)
    narrow = wide.view(torch.int16)[:256].copy_(torch.arange(256))
    widen[(1,)](narrow, wide)
    assert wide.tolist() == list(range(256))


@tw.jit
def read_then_overwrite(x, same, out):
    i = tl.arange(0, 256)
    before = tl.load(x + i)
    tl.store(same + 5, -1.0)
    tl.store(out + i, before + tl.load(x + i))


def test_a_load_does_not_move_past_a_store_through_another_argument():
    x, out = torch.ones(256), torch.empty(256)
    read_then_overwrite[(1,)](x, x, out)
    assert out.tolist() == [2] * 5 + [0] + [2] * 250


@tw.jit
def extremes(x, out, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + j, mask=j < n, other=float("nan"))
    tl.store(out + tl.program_id(0) * 2, tl.max(row))
    tl.store(out + tl.program_id(0) * 2 + 1, tl.min(row))


def test_a_nan_loses_to_any_number_even_an_infinite_one():
    x, out = torch.full((5, 300), torch.nan), torch.empty(5, 2)
    x[1, 77], x[2, 299], x[3, 0], x[4, ::3] = -torch.inf, torch.inf, 3.0, torch.randn(100)
    extremes[(5,)](x, out, 300, 512)
    np.testing.assert_array_equal(out, np.stack([f.reduce(x.numpy(), 1) for f in (np.fmax, np.fmin)], 1))


@tw.jit
def centre(x, out, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + j, mask=j < n, other=3.0)
    tl.store(out + n, tl.sum(row))
    tl.store(out + n + 1, tl.sum(row * row))
    tl.store(out + j, row - tl.sum(tl.where(j < n, row, 1.0)), mask=j < n)


def test_the_dead_part_of_a_huge_tile_still_counts_in_reductions():
    block, n = 1 << 20, 12345
    x, out = torch.randint(-2, 3, (n,)).float(), torch.empty(n + 2)
    huge = centre[(1,)](x, out, n, block)
    dead = block - n
    assert out.tolist() == [*(x - x.sum() - dead).tolist(), x.sum() + 3 * dead, x.square().sum() + 9 * dead]
    small = centre.compile(x, out, n, 1 << 14, target="cpu")
    assert len(huge.asm["llvm"].splitlines()) <= len(small.asm["llvm"].splitlines())


@tw.jit
def pick(x, labels, out, n, SHAPE: tl.constexpr):
    i = tl.reshape(tl.arange(0, SHAPE[0]), SHAPE)
    label = tl.load(labels + i, mask=i < n)
    tl.store(out + i, tl.load(x + label, mask=(i < n) & (label >= 0), other=-1), mask=i < n)


@pytest.mark.parametrize("shape", [(1,), (1, 1), (11,), (9, 1)])
def test_loads_that_address_loads_in_rows_that_end_in_single_elements(shape):
    x, labels, out = torch.arange(10, 30), torch.randint(-5, 20, shape[:1]), torch.zeros(shape[0], dtype=torch.int64)
    pick[(1,)](x, labels, out, shape[0], shape)
    assert torch.equal(out, torch.where(labels >= 0, labels + 10, -1))


@tw.jit
def double(x, out, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)


@pytest.mark.parametrize("offset", [0, 4])
def test_an_output_too_large_for_the_cache(offset):
    n = 5_000_003
    x, out = torch.rand(n), torch.zeros(n + 8)
    double[(tw.cdiv(n, 1024),)](x, out[offset:], n)
    assert torch.equal(out, torch.nn.functional.pad(x * 2, (offset, 8 - offset)))


@tw.jit
def divide(x, y, out):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + 2 * i, tl.load(x + i) // tl.load(y + i))
    tl.store(out + 2 * i + 1, tl.load(x + i) % tl.load(y + i))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i1"])
def test_integer_division_is_exact_on_both_sides_of_a_multiple(dtype):
    rng, limits, n = np.random.default_rng(0), np.iinfo(dtype), 1 << 16
    y = rng.integers(limits.min, limits.max, n, endpoint=True) >> rng.integers(0, limits.bits, n)
    y[(y == 0) | (y == -1)] = 3
    x = rng.integers(limits.min, limits.max, n, endpoint=True)
    x = (x - np.fmod(x, y) + rng.integers(-1, 2, n)).clip(limits.min, limits.max)
    out = np.empty((n, 2), dtype)
    divide[(n // 64,)](*map(torch.from_numpy, (x.astype(dtype), y.astype(dtype), out)))
    np.testing.assert_array_equal(out, np.stack([(x - np.fmod(x, y)) // y, np.fmod(x, y)], 1))


@tw.jit
def half_rows(x, rows, out):
    i = tl.arange(0, 8)
    row = tl.load(rows + i)[:, None]
    values = tl.load(x + row * 8 + i[None, :], mask=(i[None, :] < 4) & (row < 6), other=0)
    tl.store(out + i[:, None] * 8 + i[None, :], values)
    tl.store(x + row * 8 + i[None, :], -1, mask=(i[None, :] >= 4) & (row < 6))


def test_a_masked_access_of_two_registers_of_which_one_is_known_to_be_dead():
    x, rows, out = torch.arange(1, 65).view(8, 8), torch.randperm(8).int(), torch.empty(8, 8, dtype=torch.int64)
    read, written = x.clone(), x.clone()
    read[6:], read[:, 4:], written[:6, 4:] = 0, 0, -1
    half_rows[(1,)](x, rows, out)
    assert torch.equal(out, read[rows]) and torch.equal(x, written)


@tw.jit(do_not_specialize=["n"])
def beyond_the_mask(x, out, totals, n, fill):
    """Loops stop where the mask does, but what lies beyond it still counts."""
    i, j = tl.arange(0, 2)[:, None], tl.arange(0, 256)[None, :]
    early = tl.exp2(tl.load(x + i * 256 + j))
    inside = j < n
    values = tl.exp2(tl.load(x + i * 256 + j, inside, fill))
    tl.store(totals + i, tl.sum(values, 1)[:, None])
    tl.store(totals + 2 + i, tl.max(values, 1)[:, None])
    tl.store(totals + 4 + i, tl.sum(tl.where(inside, values, 3.0).to(tl.int32), 1)[:, None].to(tl.float32))
    tl.store(totals + 6 + i, tl.sum(tl.where(inside, 1, j), 1)[:, None].to(tl.float32))
    shifted = tl.exp2(tl.load(x + i * 256 + j, inside, fill) + 1)
    tl.store(out + i * 256 + j, shifted + early, inside)
    tl.store(out + 512 + i * 256 + j, shifted + early, j < n + 40)


@pytest.mark.parametrize("fill", [5.0, -torch.inf, torch.inf])
def test_the_end_of_a_row_that_a_loop_leaves_out(fill):
    x, j = torch.randint(0, 4, (2, 256)).float(), torch.arange(256)
    for n in (-3, 0, 1, 7, 8, 31, 32, 33, 64, 100, 247, 248, 255, 256, 999):
        out, totals = torch.zeros(2, 2, 256), torch.zeros(4, 2)
        beyond_the_mask[(1,)](x, out, totals, n, fill)
        values = x.where(j < n, fill).exp2()
        sums = [values.sum(1), values.amax(1), values.where(j < n, 3).sum(1), j.where(j >= n, 1).sum().expand(2)]
        torch.testing.assert_close(totals, torch.stack(sums))
        torch.testing.assert_close(out, torch.stack([(2 * values + x.exp2()).where(j < n + m, 0) for m in (0, 40)]))
