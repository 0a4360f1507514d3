"""Block-scaled products of the sizes that matrix instructions take, against PyTorch's reading of the formats."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import registry

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@tw.jit
def scaled_matmul(
    a, a_scale, b, b_scale, c, K, LEFT: tl.constexpr, RIGHT: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """Both operands have their rows along K."""
    IN_A: tl.constexpr = 2 if LEFT == "e2m1" else 1
    IN_B: tl.constexpr = 2 if RIGHT == "e2m1" else 1
    m, n, blocks = tl.arange(0, M), tl.arange(0, N), tl.arange(0, BK // 32)
    total = tl.zeros((M, N), tl.float32)
    for step in range(K // BK):
        x = tl.load(a + m[:, None] * (K // IN_A) + step * (BK // IN_A) + tl.arange(0, BK // IN_A))
        y = tl.load(b + n * (K // IN_B) + step * (BK // IN_B) + tl.arange(0, BK // IN_B)[:, None])
        x_scale = None if a_scale is None else tl.load(a_scale + m[:, None] * (K // 32) + step * (BK // 32) + blocks)
        y_scale = tl.load(b_scale + n[:, None] * (K // 32) + step * (BK // 32) + blocks)
        total += tl.dot_scaled(x, x_scale, LEFT, y, y_scale, RIGHT)
    tl.store(c + m[:, None] * N + n, total)


def operand(format, rows, k):
    """Its scaled numbers, which keep every sum exact, its bits, and its scales."""
    codes, scales = torch.randint(16, (rows, k)), torch.randint(126, 129, (rows, k // 32), dtype=torch.uint8)
    bits = (codes[:, 0::2] | codes[:, 1::2] << 4).byte() if format == "e2m1" else E2M1[codes].to(FP8[format])
    return E2M1[codes], bits.view(torch.uint8) if format == "e5m2" else bits, scales


def times(numbers, scales):
    return numbers if scales is None else numbers * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)


def run(left, right, m, n, block_k, with_a_scale=True, **options):
    torch.manual_seed(0)
    k, c = 2 * block_k, torch.empty(m, n)
    (x, a, a_scale), (y, b, b_scale) = operand(left, m, k), operand(right, n, k)
    a_scale, b_scale[3, 1] = a_scale if with_a_scale else None, 255
    compiled = scaled_matmul[(1,)](a, a_scale, b, b_scale, c, k, left, right, m, n, block_k, **options)
    torch.testing.assert_close(c, times(x, a_scale) @ times(y, b_scale).T, rtol=0, atol=0, equal_nan=True)
    return compiled


@pytest.mark.parametrize(
    ("left", "right", "m", "n", "block_k", "with_a_scale"),
    [
        ("e4m3", "e2m1", 32, 64, 128, True),
        pytest.param("e2m1", "e2m1", 128, 128, 256, True, marks=pytest.mark.slow),
        pytest.param("e2m1", "e5m2", 64, 16, 64, True, marks=pytest.mark.slow),
        pytest.param("e5m2", "e4m3", 128, 64, 128, False, marks=pytest.mark.slow),
        pytest.param("e4m3", "e4m3", 8, 8, 128, True, marks=pytest.mark.slow),
        pytest.param("e4m3", "e2m1", 24, 40, 96, True, marks=pytest.mark.slow),
    ],
)
def test_a_loop_of_scaled_products_is_exact(tw_target, left, right, m, n, block_k, with_a_scale):
    run(left, right, m, n, block_k, with_a_scale)


@pytest.mark.parametrize("tw_target", ["gfx950"], indirect=True)
@pytest.mark.parametrize(
    ("left", "right", "size", "block_k"),
    [("e4m3", "e2m1", 16, 256), ("e2m1", "e5m2", 32, 64), ("e2m1", "e2m1", 16, 128)],
)
def test_cdna4_scales_in_the_matrix_unit(tw_target, left, right, size, block_k):
    assert "block_scaling" in registry.by_name("gfx950")[1].capabilities
    compiled = run(left, right, 64, 64, block_k, matrix_instr_nonkdim=size)
    assert f"v_mfma_scale_f32_{size}x{size}x{2048 // size}_f8f6f4" in compiled.asm["amdgcn"]


@pytest.mark.parametrize("tw_target", ["gfx950"], indirect=True)
def test_without_scaled_instructions_the_operands_are_decoded(tw_target):
    assert "v_mfma_scale" not in run("e4m3", "e2m1", 16, 16, 128, disable="scaled-instructions").asm["amdgcn"]
