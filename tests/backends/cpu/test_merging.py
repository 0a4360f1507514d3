"""Neighbouring programs of an elementwise kernel may run as one, and nobody can tell."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


def same_as_interpreter(kernel, grid, memory, offsets, *args):
    ours, expected = memory.clone(), memory.clone()
    for data, target in ((ours, "cpu"), (expected, "interpreter")):
        with tw.target(target):
            kernel[grid](*(data[offset:] for offset in offsets), *args)
    assert torch.equal(ours, expected), (grid, offsets, args)


@tw.jit(do_not_specialize=["n"])
def line(x, out, n, HOW: tl.constexpr):
    program, j = tl.program_id(0), tl.arange(0, 32)
    i = program * 32 + j
    if HOW == "moved pointers":
        x, out = x + program.to(tl.int64) * 32, out + program * 32
        tl.store(out + j, tl.load(x + j, j < n - program * 32) + 1, j < n - program * 32)
    elif HOW == "shifted":
        i = (program << 5) + j
        tl.store(out + i, tl.load(x + i, i < n) + i, i < n)
    elif HOW == "unmasked":
        tl.store(out + i, tl.load(x + i) * tl.num_programs(0))
    elif HOW == "rows":
        i = program // (n % 9) * 240 + program % (n % 9) * 32 + j
        tl.store(out + i, tl.load(x + i, i < n) + program // (n % 9), (i < n) & (i % 240 < 200))
    elif HOW == "own number":
        tl.store(out + i, tl.load(x + i, i < n) + program, i < n)
    elif HOW == "own column":
        tl.store(out + i, tl.load(x + i, i < n) + tl.load(x + j), i < n)
    elif HOW == "gaps":
        tl.store(out + i + program, tl.load(x + i, i < n), i < n)
    elif HOW == "two stores":
        value = tl.load(x + i // 7 * 9 + i % 7, i < n)
        tl.store(out + 2 * i, value * value, i < n)
        tl.store(out + 2 * i + 1, value, i < n)


@pytest.mark.parametrize(
    "how", ["moved pointers", "shifted", "unmasked", "rows", "own number", "own column", "gaps", "two stores"]
)
def test_one_axis(how):
    memory = torch.randint(-99, 99, (16000,), dtype=torch.int32)
    for programs, n in ((1, 5), (3, 4001), (67, 2140), (65, 2049)):
        for offsets in [(0, 8000)] + [(0, 0)] * (how not in ("own column", "gaps", "two stores")):
            same_as_interpreter(line, (programs,), memory, offsets, n, how)


@tw.jit(do_not_specialize=["M", "N", "pitch"])
def plane(x, vector, out, M, N, pitch, COLUMNS: tl.constexpr):
    r = tl.arange(0, 8)
    i, j = tl.program_id((COLUMNS + 1) % 3) * 8 + r, tl.program_id(COLUMNS) * 8 + r
    at = (tl.program_id((COLUMNS + 2) % 3) * M + i[:, None]) * pitch + j[None, :]
    inside = (i[:, None] < M) & (j[None, :] < N)
    scaled = tl.load(x + at, inside) * tl.load(vector + i, i < M)[:, None]
    tl.store(out + at, scaled + tl.load(vector + j, j < N)[None, :], inside)


@pytest.mark.parametrize("columns", [0, 1, 2])
def test_two_axes_in_any_order(columns):
    memory = torch.randint(-99, 99, (30000,), dtype=torch.int32)
    for M, N, pitch in ((19, 43, 43), (3, 2061, 2063), (9, 3, 5), (9, 9, 9)):
        sizes = [tw.cdiv(N, 8), tw.cdiv(M, 8), 2]
        grid = tuple(sizes[(axis - columns) % 3] for axis in range(3))
        for offsets in ((0, 26000, 13000), (0, 26000, 0)):
            same_as_interpreter(plane, grid, memory, offsets, M, N, pitch, columns)


@tw.jit(do_not_specialize=["out"])
def shuffled(x, out, table, N, HOW: tl.constexpr):
    i, j = tl.arange(0, 4)[:, None], tl.arange(0, 64)[None, :]
    live = i < 4
    if HOW == "divided":
        at = (i * 64 + j - 3) // N * -5 + (i * 64 + j - 3) % N
    elif HOW == "clamped":
        at = tl.maximum(tl.minimum(i * N + j, 170), 20)
    elif HOW == "backwards":
        at = -i * N - j
    else:
        rows = tl.load(table.to(tl.pointer_type(tl.int64)) + i)
        at, live = rows * N + j, rows < 9
    tl.store(out + i * 64 + j, tl.load(x + at, live, 0) + 1)


@pytest.mark.parametrize("how", ["divided", "clamped", "backwards", "gathered"])
def test_a_store_waits_for_loads_that_it_overlaps(how):
    memory = torch.randint(-99, 99, (2000,), dtype=torch.int32)
    memory[:8].view(torch.int64).copy_(torch.tensor([3, (1 << 62) + 5, -2, 0]))
    for target in range(400, 1400, 61):
        same_as_interpreter(shuffled, (1,), memory, (1000, target, 0), 50, how)


@tw.jit(do_not_specialize=["pitch"])
def increment(x, out, pitch):
    at = tl.arange(0, 4)[:, None] * pitch + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.load(x + at) + 1)


def test_rows_that_overlap_one_another_in_place():
    for pitch in (0, 15, -15, 16, -16):
        same_as_interpreter(increment, (1,), torch.arange(200), (100, 100), pitch)


@tw.jit
def turn(x, out):
    i, j = tl.program_id(1) * 8 + tl.arange(0, 8), tl.program_id(0) * 8 + tl.arange(0, 8)
    # Rows past the grid's would lie far outside any tensor.
    tile = tl.load(x + (j * 16 + (j // 24 << 24))[:, None] + i[None, :])
    tl.store(out + i[:, None] * 24 + j[None, :], tl.trans(tile))


def test_a_transposition_reads_no_rows_but_its_own():
    x, out = torch.randn(24, 16), torch.empty(16, 24)
    turn[(3, 2)](x, out)
    assert torch.equal(out, x.T)


@tw.jit(do_not_specialize=["x", "out", "N"])
def add_bias(x, bias, out, n, N):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(bias + i % N, i < n), (i < n) & (i % N < N - 3))


def test_stretches_that_start_and_end_anywhere():
    memory = torch.randint(-99, 99, (12000,), dtype=torch.int32)
    for N in (5, 31, 36, 67, 300, 781, 2047, 2100):
        for offsets in ((0, 9000, 4500), (3, 9000, 4503), (1, 9000, 4511), (7, 9000, 7)):
            same_as_interpreter(add_bias, (5,), memory, offsets, 4400 - N, N)


def test_uneven_stretches_of_an_output_that_bypasses_the_cache():
    (x, out), bias = torch.zeros(2, 4200, 1040), torch.randn(1040)
    add_bias[(4266,)](x, bias, out, x.numel(), 1040)
    assert (out[:, :-3] == bias[:-3]).all() and not out[:, -3:].any()
