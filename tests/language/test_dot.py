"""Matrix products of every dtype and precision, against PyTorch in fp64."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.compiler.passes.dot_operands import decompose_scaled_dots

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def small(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@tw.jit
def product(a, b, c):
    return (tl.dot(a, b, c, out_dtype=c.dtype),)


@pytest.mark.parametrize(
    "batch, m, n, k, operand, result, num_warps",
    [
        ((), 16, 16, 16, torch.float16, torch.float32, 4),
        ((), 64, 64, 32, torch.bfloat16, torch.float32, 4),
        ((), 128, 32, 16, torch.float16, torch.float16, 8),
        ((), 32, 16, 16, torch.float32, torch.float32, 2),
        ((), 16, 8, 8, torch.float64, torch.float64, 1),
        ((), 64, 16, 64, torch.int8, torch.int32, 4),
        ((), 64, 16, 32, E4M3, torch.float32, 4),
        ((), 1, 1, 1, torch.float32, torch.float32, 4),
        ((), 1, 32, 16, torch.float16, torch.float32, 4),
        ((), 4, 2, 4, torch.int8, torch.int32, 2),
        ((), 48, 24, 80, torch.float16, torch.float32, 4),
        ((4,), 16, 16, 16, torch.float16, torch.float32, 4),
        ((3,), 5, 6, 7, torch.float32, torch.float32, 1),
    ],
    ids=str,
)
def test_exact_on_small_integers(check, batch, m, n, k, operand, result, num_warps):
    a, b, c = small(*batch, m, k, dtype=operand), small(*batch, k, n, dtype=operand), small(*batch, m, n, dtype=result)
    check(product, [a, b, c], [(a.double() @ b.double() + c).to(result)], num_warps=num_warps)


def test_fp8_kinds_may_mix(check):
    a, b, c = small(16, 32, dtype=E4M3), small(32, 16, dtype=E5M2), small(16, 16)
    check(product, [a, b, c], [a.float() @ b.float() + c])


@tw.jit
def transposed_and_reduced(a, b):
    scores = tl.dot(a.T, tl.trans(b))
    return scores.T, tl.max(scores, 1), tl.cumsum(scores, 1)


def test_operands_and_results_feed_other_operations(check):
    a, b = small(16, 64, dtype=torch.float16), small(32, 16, dtype=torch.float16)
    scores = a.float().T @ b.float().T
    check(transposed_and_reduced, [a, b], [scores.T, scores.amax(1), scores.cumsum(1)])


@tw.jit
def infinite_outside(a, b):
    # Where a padded tile has no elements, these hold 1 / 0.
    return (tl.dot((1 / a).to(tl.float16), (1 / b).to(tl.float16)),)


def test_nothing_beyond_an_odd_size_reaches_the_sum(check):
    a, b = 2 ** small(20, 24), 2 ** small(24, 12)
    check(infinite_outside, [a, b], [(1 / a) @ (1 / b)])


@tw.jit
def at_precision(a, b, precision: tl.constexpr):
    return (tl.dot(a, b, input_precision=precision),)


@pytest.mark.parametrize(
    "precision, error", [("ieee", 5e-6), ("tf32", 3e-2), ("tf32x3", 1e-5), ("bf16x3", 3e-4), ("bf16x6", 1e-5)]
)
def test_each_input_precision(check, precision, error):
    a, b = torch.randn(16, 16), torch.randn(16, 16)
    a[3, 5] = float("inf")
    check(at_precision, [a, b], [(a.double() @ b.double()).float()], precision, atol=error)


@pytest.mark.parametrize("precision, error", [("tf32x3", 2e-6), ("bf16x3", 1e-4)])
def test_a_split_keeps_the_low_bits_of_floats_that_would_round_to_infinity(check, precision, error):
    a, b = torch.finfo(torch.float32).max * (1 - torch.rand(16, 16) * 2**-12), torch.eye(16) * 2.0**-126
    a[1], a[2, 3] = -a[1], float("nan")
    check(at_precision, [a, b], [(a.double() @ b.double()).float()], precision, atol=4 * error)


def test_the_environment_sets_the_default_precision(check, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    a = torch.rand(16, 16)
    check(at_precision, [a, torch.eye(16)], [a], None)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def operand(format, rows, k, pack_k):
    """Numbers of shape [rows, k], and their encoding."""
    if format != "e2m1":
        x = small(rows, k, dtype={"e4m3": E4M3, "e5m2": E5M2, "bf16": torch.bfloat16, "fp16": torch.float16}[format])
        return x.float(), x.view(torch.uint8) if format == "e5m2" else x
    codes = torch.randint(16, (rows, k))
    low, high = (codes[:, 0::2], codes[:, 1::2]) if pack_k else (codes[0::2], codes[1::2])
    return E2M1[codes], (low | high << 4).byte()


@tw.jit
def scaled(a, a_scale, b, b_scale, c, left: tl.constexpr, right: tl.constexpr, pack_k: tl.constexpr):
    b_scale = None if right == "fp16" or right == "bf16" else b_scale
    return (tl.dot_scaled(a, a_scale, left, b, b_scale, right, c, lhs_k_pack=pack_k),)


@pytest.mark.parametrize(
    "left, right, pack_k", [("e4m3", "e2m1", True), ("e2m1", "e5m2", False), ("e2m1", "fp16", True)]
)
def test_dot_scaled(check, left, right, pack_k):
    (a, a_bits), (b, b_bits), c = operand(left, 16, 64, pack_k), operand(right, 32, 64, True), small(16, 32)
    a_scale, b_scale = (torch.randint(125, 130, (rows, 2), dtype=torch.uint8) for rows in (16, 32))
    a_scale[7, 1] = 255
    a_factor, b_factor = (s.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1) for s in (a_scale, b_scale))
    expected = (a * a_factor) @ (b if right == "fp16" else b * b_factor).T + c
    check(scaled, [a_bits, a_scale, b_bits.T, b_scale, c], [expected], left, right, pack_k)


def test_dot_scaled_multiplies_an_fp16_operand_as_fp16():
    @tw.jit
    def kernel(a, b, scales, out):
        m, k = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
        scale = tl.load(scales + m * 2 + tl.arange(0, 2)[None, :])
        product = tl.dot_scaled(tl.load(a + m * 64 + k), None, "fp16", tl.load(b + m * 64 + k), scale, "e5m2")
        tl.store(out + m * 64 + k, product)

    compiled = kernel.compile(torch.float16, E5M2, torch.uint8, torch.float32, target="interpreter")
    dots = [op for op in decompose_scaled_dots(compiled.function).body.walk() if op.name == "dot"]
    assert [(op.operands[0].dtype, op.operands[1].dtype) for op in dots] == [(tl.float16, tl.float16)]
