"""sm_75: its own matrix instructions, operands that pass through registers, and the types that it lacks."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tests.backends.nvidia.kernels import matmul

pytestmark = pytest.mark.parametrize("tw_target", ["sm_75"], indirect=True)


@pytest.mark.parametrize(
    "dtype, total, instruction",
    [
        (torch.float16, torch.float32, "m16n8k8.row.col.f32.f16.f16.f32"),
        (torch.int8, torch.int32, "m8n8k16.row.col.s32.s8.s8.s32"),
        (torch.float8_e5m2, torch.float32, "m16n8k8.row.col.f32.f16.f16.f32"),
        (torch.bfloat16, torch.float32, None),
        pytest.param(torch.float32, torch.float32, None, marks=pytest.mark.slow),
        pytest.param(torch.float64, torch.float64, None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_product_is_exact_and_fetches_ahead_into_registers(tw_target, dtype, total, instruction):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, (n, 80), generator=generator).double() for n in (40, 24))
    a *= 2.0**40 if dtype is torch.bfloat16 else 1  # beyond fp16
    c = torch.zeros(40, 24, dtype=total, device=tw_target.device)
    compiled = matmul[(2, 1)](a.to(c.device, dtype), b.to(c.device, dtype), c, 40, 24, 80, 32, 32, 32)
    assert torch.equal(c.cpu().double(), a @ b.T)
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", compiled.asm["ptx"])) == {instruction} - {None}
    assert "cp.async" not in compiled.asm["ptx"]
    assert any("2 stages, in registers" in remark.text for remark in compiled.remarks)


@tw.jit
def narrow(x, y):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_floats_round_as_pytorchs_do_without_the_instruction_for_pairs(tw_target, dtype):
    ties = 1 + torch.arange(248) * torch.finfo(dtype).eps / 2
    x = torch.cat([ties, torch.tensor([0, -0.0, 1e-7, 1e-40, 7e4, 3.4e38, -torch.inf, torch.nan])]).to(tw_target.device)
    ptx = narrow[(1,)](x, y := torch.zeros_like(x, dtype=dtype)).asm["ptx"]
    torch.testing.assert_close(y, x.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert "x2.f32" not in ptx and "bf16" not in ptx


@tw.jit
def wrapping(a, b, c, first, N, K):
    m, n = tl.arange(0, 32), (first + tl.arange(0, 64)) % N
    total = tl.zeros((32, 64), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        total += tl.dot(tl.load(a + m[:, None] * K + k), tl.load(b + k[:, None] * N + n))
    tl.store(c + m[:, None] * 64 + tl.arange(0, 64), total)


@pytest.mark.parametrize("first", [32, -16])
def test_wrapped_columns_are_right_for_either_sign(tw_target, first):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-4, 5, shape, generator=generator).to(tw_target.device).half() for shape in [(32, 64), (65, 48)]
    )
    wrapping[(1,)](a, b[1:], c := torch.zeros(32, 64, device=a.device), first, 48, 64)
    places = 48 * torch.arange(1, 65)[:, None] + torch.arange(first, first + 64).fmod(48)
    assert torch.equal(c, a.float() @ b.flatten()[places].float())
