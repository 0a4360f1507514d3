"""What the cost model counts in a launch, against what the kernels plainly do."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from benchmarks.advice.kernels import ancestor
from tilewright.compiler.cost.chip import Pipe
from tilewright.compiler.cost.prediction import Bound
from tilewright.runtime.launch.prediction import predict


def predicted(kernel, grid, *args, reads_integers=True, figures=None, **meta):
    return predict(kernel, grid, args, meta, "sm_90a", figures or {}, reads_integers)


@tw.jit
def gather_rows(x, out, width, step, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + (tl.program_id(0) * width + j) * step, j < width)
    tl.store(out + tl.program_id(0) * width + j, row, j < width)


@pytest.mark.parametrize(("step", "read"), [(1, 4), (2, 8), (16, 32)])
def test_bytes_are_those_of_the_sectors_that_live_lanes_touch(step, read):
    rows, width = 1 << 14, 2560
    x, out = torch.empty(rows * width * step), torch.empty(rows * width)
    prediction = predicted(gather_rows, (rows,), x, out, width, step, BLOCK=4096)
    assert prediction.cache_bytes == rows * width * (read + 4)
    assert prediction.memory_bytes == pytest.approx(prediction.cache_bytes, rel=0.05)
    assert prediction.bound is Bound.MEMORY


@pytest.mark.parametrize("width", [8, 128])
def test_tiny_programs_move_their_bytes_however_they_are_packed(width):
    x, out = torch.empty(width << 18), torch.empty(width << 18)
    prediction = predicted(gather_rows, (1 << 18,), x, out, width, 1, BLOCK=width)
    assert prediction.workgroups < 1 << 16
    assert prediction.cache_bytes == 2 * x.nbytes


def test_a_card_with_slower_memory_takes_longer_for_a_copy():
    x, out = torch.empty(1 << 27), torch.empty(1 << 27)
    prediction = predicted(gather_rows, (1 << 15,), x, out, 4096, 1, BLOCK=4096, figures={"memory_rate": 1e6})
    assert prediction.microseconds == pytest.approx(2 * x.nbytes / 1e6, rel=0.03)


@tw.jit
def sum_prefix(x, lengths, out, SPELLING: tl.constexpr):
    j, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    length = tl.program_id(0) * 1024 if SPELLING == "triangle" else tl.load(lengths + tl.program_id(0))
    if SPELLING == "while":
        start = 0
        while start < length:
            total += tl.exp2(tl.load(x + start + j))
            start += 1024
    else:
        for start in range(0, length, 1024):
            total += tl.exp2(tl.load(x + start + j))
    tl.store(out + tl.program_id(0) * 1024 + j, total)


@pytest.mark.parametrize("spelling", ["triangle", "table", "while"])
def test_trip_counts_follow_the_program_and_the_tensors(spelling):
    x, out, lengths = torch.empty(1 << 20), torch.empty(1 << 20), torch.arange(1000, dtype=torch.int32) * 1024
    prediction = predicted(sum_prefix, (1000,), x, lengths, out, SPELLING=spelling)
    assert prediction.total(Pipe.SPECIAL) == pytest.approx(int(lengths.sum()) / 32, rel=0.02)
    assert prediction.cache_bytes == pytest.approx(4 * int(lengths.sum()), rel=0.02)
    assert prediction.memory_bytes < 4 * x.nbytes  # the programs share what they read
    assert not prediction.guesses


def test_a_trip_count_from_a_blank_tensor_is_reported_as_a_guess():
    x, lengths = torch.empty(1 << 20), torch.empty(1000, dtype=torch.int32)
    prediction = predicted(sum_prefix, (1000,), x, lengths, x.clone(), SPELLING="table", reads_integers=False)
    assert len(prediction.guesses) == 1


@tw.jit
def product(a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr):
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    k, total = tl.arange(0, 64), tl.zeros((BM, BN), tl.float32)
    a, b = a + m[:, None] * K + k[None, :], b + n[None, :] * K + k[:, None]
    for _ in range(K // 64):
        total += tl.dot(tl.load(a), tl.load(b))
        a, b = a + 64, b + 64
    tl.store(c + m[:, None] * N + n[None, :], total.to(tl.float16))


@pytest.mark.parametrize(
    ("size", "tall", "wide", "bound"),
    [(4096, 128, 256, Bound.MATRIX_UNITS), (4096, 32, 32, Bound.INSTRUCTIONS), (512, 128, 128, None)],
    ids=["persistent", "without producers", "split"],
)
def test_a_product_does_its_multiplications_once_however_its_grid_is_shaped(size, tall, wide, bound):
    depth = 8192
    a, b, c = (torch.empty(size, columns, dtype=torch.float16) for columns in (depth, depth, size))
    prediction = predicted(product, (size // tall, size // wide), a, b, c, size, depth, BM=tall, BN=wide, num_warps=8)
    by_mma_sync = 0.62 if tall < 64 else 1
    assert prediction.total(Pipe.MATRIX) * by_mma_sync == pytest.approx(size * size * depth, rel=0.02)
    assert prediction.cache_bytes == pytest.approx(a.nbytes * (size / tall + size / wide) + c.nbytes, rel=0.03)
    assert prediction.bound is bound if bound else prediction.workgroups > (size // tall) * (size // wide)


def test_dependent_loads_wait_for_one_another():
    links, out = torch.empty(1 << 26, dtype=torch.int32), torch.empty(8, dtype=torch.int32)
    prediction = predicted(ancestor, (8,), links, out, 1000, figures={"memory_latency": 2.0})
    assert prediction.bound is Bound.WAITING
    assert prediction.microseconds == pytest.approx(2000, rel=0.05)


@tw.jit
def outer_exponentials(x, out):
    i = tl.arange(0, 64)
    column = tl.load(x + tl.program_id(0) * 64 + i)
    tile = tl.exp2(column[:, None] * column[None, :])
    for _ in tl.static_range(7):
        tile = tl.exp2(tile)
    tl.store(out + tl.program_id(0) * 64 + i, tl.sum(tile, 1))


def test_special_functions_are_other_instructions():
    prediction = predicted(outer_exponentials, (1 << 14,), torch.empty(1 << 20), torch.empty(1 << 20))
    assert prediction.total(Pipe.SPECIAL) == (1 << 14) * 64 * 64 * 8 / 32
    assert prediction.bound is Bound.INSTRUCTIONS


def test_there_is_no_prediction_for_an_empty_grid_or_a_card_that_was_never_measured():
    args = torch.empty(64), torch.empty(64)
    assert predicted(outer_exponentials, (0,), *args) is None
    assert predict(outer_exponentials, (1,), args, {}, "sm_80") is None


@tw.jit
def some_rounds(x, flags, rounds, BY_PROGRAM: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + at)
    for n in range(rounds):
        if tl.load(flags + (tl.program_id(0) if BY_PROGRAM else n)) != 0:
            value = tl.sin(value)
    tl.store(x + at, value)


def test_only_a_branch_that_differs_between_programs_makes_some_longer():
    """Either way a quarter of all rounds are done. One wave lasts as long as its longest program."""
    x, flags = torch.empty(64 * 1024), (torch.arange(64) % 4 == 0).int()
    even, uneven, full = (
        predicted(some_rounds, (64,), x, table, 64, BY_PROGRAM=by_program).bounds[Bound.INSTRUCTIONS]
        for table, by_program in ((flags, False), (flags, True), (torch.ones_like(flags), False))
    )
    assert even == pytest.approx(full / 4, rel=0.3) and uneven == pytest.approx(full, rel=0.1)
