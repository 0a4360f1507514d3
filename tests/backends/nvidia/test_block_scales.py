"""Products with a scale for each block along K: folded scales, dots in pairs and dots in waves, against PyTorch."""

import itertools
import runpy

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["sm_90a"], indirect=True)

FP8, K = torch.float8_e4m3fn, 32
FOLDED, PAIRED, IN_WAVES = "multiplied together first", "two iterations' dots", "waves"


def says(compiled, words):
    return any(words in remark.text for remark in compiled.remarks)


@tw.jit(do_not_specialize=["steps", "group"])
def scaled(a, b, row_scales, column_scales, c, steps, group, M: tl.constexpr, N: tl.constexpr, START: tl.constexpr = 0):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, 32)
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        x = tl.load(a + step * M * 32 + m[:, None] * 32 + k[None, :])
        y = tl.load(b + step * N * 32 + n[None, :] * 32 + k[:, None])
        part = tl.dot(x, y, tl.full((M, N), START, tl.float32)) if START else tl.dot(x, y)
        of_rows, of_columns = tl.load(row_scales + step * M + m), tl.load(column_scales + step * N + n // group)
        total += part * of_rows[:, None] * of_columns[None, :]
    tl.store(c + m[:, None] * N + n[None, :], total)


def operands(steps, m, n, dtype=FP8):
    """Small whole numbers, so that every order of adding gives the same bits."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-2, 3, (steps, size, K), generator=generator).to(dtype) for size in (m, n))
    rows, columns = (torch.randint(1, 9, (steps, size), generator=generator).float() for size in (m, n))
    return a, b, rows, columns


def launch(target, a, b, rows, columns, steps, group, **options):
    c = torch.empty(a.shape[1], b.shape[1], device=target.device)
    inputs = [each.to(c.device) for each in (a, b, rows, columns)]
    return scaled[(1,)](*inputs, c, steps, group, *c.shape, **options), c.cpu()


def expected(a, b, rows, columns, steps, group):
    terms = a.float() @ b.float().mT * rows[:, :, None] * columns[:, None, torch.arange(b.shape[1]) // group]
    return terms[:steps].sum(0)


@pytest.mark.parametrize(
    ("m", "n", "warps", "words"),
    [
        (128, 128, 8, PAIRED),
        pytest.param(256, 128, 8, IN_WAVES, marks=pytest.mark.slow),
        pytest.param(64, 128, 4, FOLDED, marks=pytest.mark.slow),
        pytest.param(512, 64, 8, IN_WAVES, marks=pytest.mark.slow),
    ],
)
def test_each_part_meets_its_own_scales(tw_target, m, n, warps, words):
    """Counts that are odd, even, none and more than the ring holds; and tiles that have one scale, or several."""
    inputs = operands(9, m, n)
    for steps, group in [(-3, 144), (2, 144), (9, 144), (3, 48)]:
        compiled, found = launch(tw_target, *inputs, steps, group, num_warps=warps)
        assert torch.equal(found, expected(*inputs, max(steps, 0), group))
        assert says(compiled, words) and says(compiled, FOLDED)
    assert not any(remark.topic == "ptxas" for remark in compiled.remarks)


@pytest.mark.slow
def test_a_shallow_ring_gives_up_one_slot_before_it_takes_the_next(tw_target):
    inputs = operands(5, 64, 64)
    compiled, found = launch(tw_target, *inputs, 5, 64, num_stages=2)
    assert torch.equal(found, expected(*inputs, 5, 64)) and not says(compiled, PAIRED)


EXPONENTS = [-149, -127, -120, -100, -64, -63, 0, 63, 64, 100, 120, 127]
EXTREMES = torch.tensor([*(2.0**n for n in EXPONENTS), 0.0, -0.0, torch.inf, torch.nan])


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float8_e5m2, marks=pytest.mark.slow)], ids=str)
def test_overflow_underflow_and_nan_come_out_as_in_the_source(tw_target, dtype):
    """Everything is a power of two, so no product rounds unless it leaves the range. The columns have the largest and
    the smallest dots that there are, and in each warp one row has an extreme scale."""
    a, b, rows, columns = operands(1, 64, 64, torch.float32)
    tiniest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    a[0, 0::2], a[0, 1::2], b[0, 0::4], b[0, 1::4], b[0, 2::4], b[0, 3::4] = 2**15, 0, -(2**15), 0, 0, 1
    a[0, 1::2, 0], b[0, 1::4, 0] = tiniest, tiniest
    a, b = a.to(dtype), b.to(dtype)
    for column_scale, row_scales in itertools.product(EXTREMES, EXTREMES.view(4, 4)):
        rows[:], columns[:] = 1, column_scale
        rows.view(4, 16)[:, 12:14] = row_scales[:, None]
        compiled, found = launch(tw_target, a, b, rows, columns, 1, 64, num_stages=2)
        torch.testing.assert_close(found, expected(a, b, rows, columns, 1, 64), rtol=0, atol=0, equal_nan=True)
        assert says(compiled, FOLDED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (FP8, {"START": 2.0**100}), (FP8, {"enable_fp_fusion": False})],
    ids=["bf16", "started", "unfused"],
)
def test_scales_stay_apart_where_the_range_is_unknown_or_fusion_is_off(tw_target, dtype, options):
    a, b, rows, columns = operands(2, 64, 64, dtype)
    a = a.abs() * 2.0**100 if dtype is torch.bfloat16 else a
    rows[:], columns[:] = 2.0**40, 2.0**-40
    compiled, found = launch(tw_target, a, b, rows, columns, 2, 64, num_stages=2, **options)
    assert not says(compiled, FOLDED) and found.isfinite().all() == ("enable_fp_fusion" in options)


SPELLINGS = {  # text that means the same in a kernel and in PyTorch, and whether its scales can be folded
    "total + part * rows[:, None] * one": True,  # vLLM's experts
    "total + part.to(t.float32) * rows[:, None] * shared[None, :]": True,  # SGLang's and vLLM's int8
    "total + part * rows[:, None] * shared": True,  # torchao
    "total + part * shared[None, :] * rows[:, None]": True,
    "total - 0.5 * (one * (rows[:, None] * part))": True,
    "total + part * rows[:, None] * columns[None, :]": False,  # their product is as large as the tile
    "total + t.abs(part * rows[:, None] * one)": False,
    "total + part * rows[:, None] * one + part * rows[:, None]": False,
}
KERNEL = """
import tilewright as tw
import tilewright.language as t

@tw.jit
def product(a, b, row_scales, column_scales, c, steps, N):
    i, k = t.arange(0, 64), t.arange(0, 32)
    total, tile = t.zeros((64, 64), t.float32), i[:, None] * 32 + k[None, :]
    for step in range(steps):
        part = t.dot(t.load(a + step * 2048 + tile), t.load(b + step * 2048 + tile).T)
        rows, columns = t.load(row_scales + step * 64 + i), t.load(column_scales + step * 64 + i)
        one, shared = t.load(column_scales + step * 64), t.load(column_scales + step * 64 + i % N // 128)
        total = {}
    t.store(c + i[:, None] * 64 + i[None, :], total)
"""


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        pytest.param(text, dtype, marks=[pytest.mark.slow] * ((n, dtype) not in [(1, torch.int8)]))
        for n, text in enumerate(SPELLINGS)
        for dtype in (FP8, torch.int8)
    ],
)
def test_spellings(tw_target, text, dtype, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(text))
    inputs, c = operands(3, 64, 64, dtype), torch.empty(64, 64, device=tw_target.device)
    kernel = runpy.run_path(str(tmp_path / "kernel.py"))["product"]
    compiled, total = kernel[(1,)](*(each.to(c.device) for each in inputs), c, 3, 100), torch.zeros(64, 64)
    for a, b, rows, columns in zip(*inputs):
        scales = {"rows": rows, "columns": columns, "one": columns[0], "shared": columns[0].expand(64)}
        total = eval(text, {"total": total, "part": a.float() @ b.float().T, "t": torch, **scales})
    assert torch.equal(c.cpu(), total) and says(compiled, FOLDED) == SPELLINGS[text]


@tw.jit(do_not_specialize=["steps", "pitch", "live", "speed"])
def walking(a, b, scales, c, steps, pitch, live, speed, M: tl.constexpr, WAY: tl.constexpr):
    m, n, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, 16), tl.arange(0, 32)
    total, rows = tl.zeros((M, 16), tl.float32), scales + m * pitch
    for step in range(steps):
        x = tl.load(a + step * 32 + (m ^ 1 if WAY == "gathered" else m)[:, None] * 320 + k[None, :])
        y = tl.load(b + step * 32 + n[None, :] * 320 + k[:, None])
        if WAY == "advancing":
            scale = tl.load(rows, m < live, 0.0)
            rows += 1
        else:
            is_live = m < live + step * 50 if WAY == "unmasking" else m < live
            scale = tl.load(rows + (step * 6 // speed if WAY == "divided" else step), is_live, 0.0)
        total += tl.dot(x, y) * scale[:, None]
    tl.store(c + m[:, None] * 16 + n[None, :], total)


@pytest.mark.parametrize(
    ("way", "m"),
    [
        ("divided", 64),
        pytest.param("gathered", 64, marks=pytest.mark.slow),  # the producers' own threads copy A
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("advancing", 128), ("unmasking", 64), ("at", 256)]),
    ],
)
def test_scales_that_are_loaded_four_at_a_time_are_the_right_ones(tw_target, way, m):
    """Rows start anywhere in 16 bytes, and the last ends where the tensor does. A divisor makes the walk stand still,
    leap, or go backwards. Three programs share two blocks, so one finds what another has left."""
    generator, rows = torch.Generator().manual_seed(0), 3 * m
    a, b = (torch.randint(-2, 3, (size, 320), generator=generator).to(FP8) for size in (rows, 16))
    parts = a.float().view(rows, 10, 32).transpose(0, 1) @ b.float().view(16, 10, 32).permute(1, 2, 0)
    parts = parts[:, torch.arange(rows) ^ (way == "gathered")]
    cases = [
        (10, 12, rows, 6),
        (7, 7, rows, 6),
        (10, 0, rows - 9, 15),
        (5, 13, 70, 1),
        (6, 9, rows, 2),
        (6, 9, rows, -6),
    ]
    for steps, pitch, live, speed in cases:
        columns = (
            torch.arange(steps).mul(6).div(speed, rounding_mode="trunc") if way == "divided" else torch.arange(steps)
        )
        places = 5 + torch.arange(rows) * pitch + columns[:, None]
        scales = torch.randint(1, 99, (int(places.max()) + 1,), generator=generator).float()
        is_live = torch.arange(rows) < live + torch.arange(steps)[:, None] * 50 * (way == "unmasking")
        c = torch.empty(rows, 16, device=tw_target.device)
        inputs = a.to(c.device), b.to(c.device), scales.to(c.device)[5:]
        compiled = walking[(3,)](*inputs, c, steps, pitch, live, speed, m, way)
        assert torch.equal(c.cpu(), (parts[:steps] * (scales[places] * is_live)[:, :, None]).sum(0))
        assert says(compiled, "4 iterations at a time") == (way != "unmasking")


@tw.jit
def by_columns(a, b, row_scales, column_scales, c, steps):
    i, total = tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
    tile = i[:, None] * 128 + i[None, :]
    for step in range(steps):
        part = tl.dot(tl.load(a + step * 16384 + tile), tl.load(b + step * 16384 + tile).T)
        total += part * tl.load(row_scales + step * 128 + i)[:, None] * tl.load(column_scales + step * 128 + i)[None, :]
    tl.store(c + tile, total)


@pytest.mark.slow
def test_scales_for_each_column_leave_no_registers_for_a_second_dot(tw_target):
    types = [FP8, FP8, torch.float32, torch.float32, torch.float32]
    compiled = by_columns.compile(*types, 56, num_warps=8, target=tw_target.name)
    assert not says(compiled, PAIRED) and compiled.n_spills == 0
