"""`dot_scaled` on Blackwell's tensor cores, against PyTorch's reading of the formats. Every sum is exact."""

import re
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.executor.plugin import executing
from tests.language.test_dot_scaled import operand

slow = pytest.mark.slow
on_blackwell = pytest.mark.parametrize("tw_target", ["sm_100", "sm_120"], indirect=True)
on_sm_100 = pytest.mark.parametrize("tw_target", ["sm_100"], indirect=True)


@tw.jit
def tile_of(x, rows, count, step, length, DEPTH: tl.constexpr, ACROSS: tl.constexpr):
    """Of a matrix of `count` rows of `length`, which is stored transposed if `ACROSS`."""
    k = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    at = rows[:, None] + k * count if ACROSS else rows[:, None] * length + k
    return tl.load(x + at, (rows[:, None] < count) & (k < length), 0.0)


@tw.jit
def scales_of(x, rows, count, step, length, DEPTH: tl.constexpr, HOW: tl.constexpr):
    if HOW == "interleaved":  # as cuBLAS stores them: in chunks of 128 rows and 4 blocks
        first = tl.min(rows) // 128 * length * 128 + step * DEPTH * 128
        chunks = tl.load(x + first + tl.arange(0, DEPTH // 4)[:, None] * 512 + tl.arange(0, 512)[None, :])
        return chunks.reshape(DEPTH // 4, 32, 4, 4).trans(2, 1, 0, 3).reshape(128, DEPTH)
    elif HOW == "computed":
        return tile_of(x, rows, count, step, length, DEPTH, False) + 1
    elif HOW == "the same in each step":
        return tile_of(x, rows, count, 0, length, DEPTH, False)
    else:
        return tile_of(x, rows, count, step, length, DEPTH, HOW == "transposed")


@tw.jit
def product(
    a, a_scales, b, b_scales, c, M, N, K: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, HOW: tl.constexpr, FAST: tl.constexpr,
):  # fmt: skip
    IN_A: tl.constexpr = 2 if LEFT == "e2m1" else 1
    IN_B: tl.constexpr = 2 if RIGHT == "e2m1" else 1
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        x = tile_of(a, m, M, step, K // IN_A, BK // IN_A, HOW == "A across")
        y = tile_of(b, n, N, step, K // IN_B, BK // IN_B, HOW == "B across")
        of_x = None if HOW == "no scale for A" else scales_of(a_scales, m, M, step, K // BLOCK, BK // BLOCK, HOW)
        of_y = scales_of(b_scales, n, N, step, K // BLOCK, BK // BLOCK, HOW)
        total = tl.dot_scaled(x, of_x, LEFT, y.T, of_y, RIGHT, total, fast_math=FAST)
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


class Case(NamedTuple):
    left: str
    right: str
    tile: tuple = (128, 128, 128)
    block: int = 32
    how: str = "plain"
    warps: int = 4

    def __str__(self):
        return "-".join(map(str, self))


def matrix(case, side, rows, k, signed):
    """The numbers, the bits and the scales of one operand."""
    numbers, bits, _ = operand(case[side], rows, k)
    exponents = torch.randint(-1, 2, (rows, k // case.block))
    if case.how == "the same in each step":
        exponents = exponents[:, : case.tile[2] // case.block].repeat(1, k // case.tile[2])
    factors = 2.0**exponents
    if case.block == 16:
        factors = factors * torch.tensor([1, 1.5, -1 if signed else 1])[torch.randint(3, factors.shape)]
    scales = factors.to(torch.float8_e4m3fn) if case.block == 16 else (exponents + 127).byte()
    if case.how == "interleaved":
        scales = scales.view(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    scales = {"transposed": scales.mT, "computed": scales.view(torch.uint8) - 1}.get(case.how, scales)
    if (case.how, side) != ("no scale for A", 0):
        numbers = numbers * factors.repeat_interleave(case.block, 1)
    return numbers, (bits.T if case.how == f"{'AB'[side]} across" else bits).contiguous(), scales.contiguous()


def multiply(device, case, size=None, fast_math=True, **options):
    torch.manual_seed(0)
    m, n, k = size or (*case.tile[:2], 3 * case.tile[2])
    (x, *a), (y, *b) = (matrix(case, side, rows, k, not fast_math) for side, rows in enumerate((m, n)))
    c, tensors = torch.full((m, n), 7.0, device=device), (tensor.to(device) for tensor in (*a, *b))
    constants = k, case.left, case.right, *case.tile, case.block, case.how, fast_math
    grid = tw.cdiv(m, case.tile[0]), tw.cdiv(n, case.tile[1])
    compiled = product[grid](*tensors, c, m, n, *constants, num_warps=case.warps, **options)
    assert torch.equal(c.cpu().double(), x.double() @ y.double().T)
    return compiled


def products_in(compiled):
    return set(re.findall(r"(?:tcgen05\.mma|mma\.sync)\S*", compiled.asm["ptx"]))


def is_scaled_by_the_instruction(compiled):
    (instruction,) = products_in(compiled)
    return "block_scale" in instruction


def said_of_dots(compiled):
    return " ".join(remark.text for remark in compiled.remarks if remark.topic == "dot")


FORMATS = [
    Case("e4m3", "e5m2"),
    Case("e2m1", "e2m1", (128, 128, 256), warps=8),
    Case("e2m1", "e2m1", (128, 64, 256), 16),
    Case("e4m3", "e2m1", (128, 256, 128), warps=8),
    Case("e2m1", "e5m2", (256, 32, 64), warps=8),
]
UNUSUAL = [
    Case("e5m2", "e4m3", (128, 16, 32)),
    Case("e5m2", "e2m1", (128, 16, 32), warps=16),
    Case("e2m1", "e2m1", (128, 32, 64)),
    Case("e2m1", "e2m1", (256, 128, 128), 16, warps=16),
    Case("e4m3", "e4m3", (128, 32, 512)),
    Case("e2m1", "e2m1", (128, 128, 128), 16, "interleaved"),
    Case("e2m1", "e2m1", (128, 32, 64), 16, "no scale for A"),
    Case("e4m3", "e4m3", (128, 32, 128), how="transposed"),
    Case("e4m3", "e4m3", (128, 32, 128), how="computed"),
    Case("e4m3", "e2m1", (128, 32, 128), how="the same in each step"),
    Case("e4m3", "e2m1", (128, 32, 64), how="B across"),
    Case("e4m3", "e4m3", (128, 32, 64), how="A across"),
    Case("e2m1", "e2m1", (128, 32, 128), how="B across"),
]


@on_blackwell
@pytest.mark.parametrize("case", [UNUSUAL[0], *(pytest.param(c, marks=slow) for c in FORMATS + UNUSUAL[1:])], ids=str)
def test_the_instruction_scales(tw_target, case):
    assert "block_scaling" in tw_target.capabilities
    assert is_scaled_by_the_instruction(multiply(tw_target.device, case))


@slow
@on_blackwell
@pytest.mark.parametrize("case", FORMATS, ids=str)
def test_the_ptx_itself_is_right(tw_target, case):
    with executing() as launched:
        compiled = multiply(tw_target.device, case)
    assert is_scaled_by_the_instruction(compiled) and not compiled.n_spills and (launched or not tw_target.simulated)


@slow
@on_blackwell
@pytest.mark.parametrize("how", [nullcontext, executing])
def test_ragged_tiles_go_round_the_rings(tw_target, how):
    with how():
        compiled = multiply(tw_target.device, Case("e4m3", "e4m3"), (300, 144, 384), num_stages=2)
    assert is_scaled_by_the_instruction(compiled) and compiled.metadata.persistent


@slow
@on_sm_100
@pytest.mark.parametrize("case", [FORMATS[0], Case("e2m1", "e2m1", (128, 256, 256), 16, warps=8)], ids=str)
def test_plain_scales_reach_tensor_memory_without_the_consumers(tw_target, case):
    compiled = multiply(tw_target.device, case)
    assert "hand" not in said_of_dots(compiled) and "tcgen05.cp" in compiled.asm["ptx"]
    assert "cp.async.ca" in compiled.asm["ptx"]


@slow
@on_blackwell
def test_negative_scales_count_unless_fast_math_is_asked_for(tw_target):
    compiled = multiply(tw_target.device, Case("e2m1", "e2m1", (128, 32, 64), 16), fast_math=False)
    assert not is_scaled_by_the_instruction(compiled) and "pass fast_math=True" in said_of_dots(compiled)


@slow
@pytest.mark.parametrize(
    "tw_target, case, options, instruction",
    [
        ("sm_100", UNUSUAL[0], {"disable": "scaled-instructions"}, "tcgen05"),
        ("sm_120", UNUSUAL[0], {"disable": "scaled-instructions"}, "mma.sync"),
        ("sm_100", UNUSUAL[0], {"disable": "tensor-memory"}, "mma.sync"),
        ("sm_100", Case("e4m3", "e4m3", (64, 32, 64)), {}, "tcgen05"),
        ("sm_100", Case("e4m3", "e4m3", (256, 256, 32), warps=16), {}, "tcgen05"),
        ("sm_100", Case("e4m3", "e2m1", (128, 32, 64), 16), {}, "tcgen05"),
        ("sm_120", Case("e2m1", "e2m1", (32, 32, 32)), {}, "mma.sync"),
    ],
    indirect=["tw_target"],
    ids=str,
)
def test_other_products_are_decoded(tw_target, case, options, instruction):
    (found,) = products_in(multiply(tw_target.device, case, **options))
    assert found.startswith(instruction) and "block_scale" not in found


@slow
@pytest.mark.parametrize("tw_target", ["sm_120"], indirect=True)
@pytest.mark.parametrize("options", [{"num_stages": 1}, {"disable": "warp-specialisation"}], ids=str)
@pytest.mark.parametrize(
    "case", [Case("e4m3", "e2m1", (8, 8, 64)), Case("e2m1", "e2m1", (64, 32, 128), warps=2)], ids=str
)
def test_sm_120_scales_without_producer_warps_too(tw_target, case, options):
    assert is_scaled_by_the_instruction(multiply(tw_target.device, case, **options))


@slow
@pytest.mark.parametrize("tw_target", ["sm_120"], indirect=True)
@pytest.mark.parametrize("format, selectors", [("e4m3", "0123"), ("e2m1", "02")])
def test_steps_along_k_pick_their_scales_out_of_one_register(tw_target, format, selectors):
    """And the copies of both tiles of scales arrive as one."""
    ptx = multiply(tw_target.device, Case(format, format), (128, 128, 512)).asm["ptx"]
    assert set(re.findall(r"\{(\d), 0\}, %\w+, \{\1, 0\};", ptx)) == set(selectors)
    assert ptx.count("cp.async.mbarrier.arrive") == 1 < ptx.count("cp.async.ca")
