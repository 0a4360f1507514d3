from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import tilewright as tw
import tilewright.language as tl
from tilewright import ops
from tilewright.hardware import place
from tilewright.ops import product_kernel
from tilewright.ops.configurations import Tiling, machine_of
from tilewright.runtime import hooks


def test_linear_and_its_gradients(device, agree):
    x, weight, bias = (randn(*shape).bfloat16() for shape in [(2, 40, 144), (80, 144), (80,)])
    agree(ops.linear, F.linear, device, x, weight, bias)


def test_float32_products_are_not_rounded_to_tf32(device, agree):
    agree(ops.matmul, torch.matmul, device, randn(2, 19, 37), randn(2, 37, 21), differentiate=[])


@tw.jit
def mix(acc, alpha, beta, narrow, half, full):
    return alpha * acc + beta * narrow + half - full


def test_an_epilogue_reads_tiles_of_8_16_and_32_bits(device):
    a, b = torch.randint(-3, 4, (144, 64)).half(), torch.randint(-3, 4, (64, 80)).half()
    tiles = [torch.randint(-100, 100, (144, 80)).to(dtype) for dtype in (torch.int8, torch.bfloat16, torch.float32)]
    args = (0.5, 2.0, *[tile.to(device) for tile in tiles])
    found = ops.matmul(a.to(device), b.to(device), epilogue=mix, epilogue_args=args, out_dtype=torch.float32)
    assert torch.equal(found.cpu(), 0.5 * (a.float() @ b.float()) + 2.0 * tiles[0] + tiles[1] - tiles[2])


@pytest.mark.parametrize(
    "a, b",
    [
        *[((7,), (7,)), ((7,), (7, 5)), ((3, 7), (7,)), ((2, 3, 7), (7,)), ((7,), (2, 7, 5)), ((3, 7), (2, 7, 5))],
        *[((2, 1, 3, 7), (4, 7, 5)), ((1, 1), (1, 1)), ((131, 150), (150, 133))],
        *[((0, 7), (7, 5)), ((3, 0), (0, 5)), ((3, 7), (7, 0)), ((0, 3, 7), (1, 7, 5))],
    ],
)
def test_matmul_shapes(a, b, sweep_device, agree):
    agree(ops.matmul, torch.matmul, sweep_device, randn(a), randn(b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_views(dtype, sweep_device, agree):
    def make(*shape):
        return randn(shape, dtype=dtype)

    agree(ops.matmul, torch.matmul, sweep_device, make(20, 31).T[1:, ::2], make(1, 9).expand(10, 9))
    agree(ops.linear, F.linear, sweep_device, make(3, 5, 8).transpose(0, 1), make(8, 6).T, make(12)[::2])


@pytest.mark.parametrize(
    "x, weight, bias", [((7,), (5, 7), (5,)), ((3, 7), (5, 7), ()), ((3, 7), (5, 7), (3, 1)), ((0, 7), (5, 7), (5,))]
)
def test_linear_shapes(x, weight, bias, sweep_device, agree):
    agree(ops.linear, F.linear, sweep_device, randn(x), randn(weight), randn(bias))
    agree(ops.linear, F.linear, sweep_device, randn(x), randn(weight[1:]))


def test_a_tall_bias_gradient_takes_two_passes(sweep_device, agree):
    agree(ops.linear, F.linear, sweep_device, randn(2500, 3), randn(5, 3), randn(5))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_8_bit_operands_give_the_accumulator(dtype, sweep_device):
    a, b = torch.randint(-4, 5, (33, 70)).float(), torch.randint(-4, 5, (20, 70)).float()
    found = ops.linear(a.to(sweep_device, dtype), b.to(sweep_device, dtype))
    assert found.dtype == (torch.int32 if dtype == torch.int8 else torch.float32)
    assert torch.equal(found.cpu().float(), a @ b.T)


@pytest.mark.parametrize(
    "name, reference",
    [("relu", F.relu), ("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_activations_have_gradients(name, reference, sweep_device, agree):
    def ours(*args):
        return ops.linear(*args, epilogue=getattr(ops.epilogues, name))

    agree(ours, lambda *args: reference(F.linear(*args)), sweep_device, randn(2, 9, 7), randn(5, 7), randn(5))


@pytest.mark.parametrize("shape", [(2, 9, 5), (5,), (2, 1, 5), ()])
def test_tensors_in_epilogues_broadcast_and_have_gradients(shape, sweep_device, agree):
    def residual(a, b, c):
        return ops.matmul(a, b, epilogue=ops.epilogues.residual, epilogue_args=(c,))

    def scaled(a, b, c):
        return ops.matmul(a, b, epilogue=ops.epilogues.scale_and_add, epilogue_args=(0.5, -2, c))

    agree(residual, lambda a, b, c: a @ b + c, sweep_device, randn(2, 9, 7), randn(7, 5), randn(shape))
    agree(scaled, lambda a, b, c: 0.5 * a @ b - 2 * c, sweep_device, randn(2, 9, 7), randn(2, 7, 5), randn(shape))


def test_an_epilogue_of_ones_own_needs_a_gradient_to_be_given(sweep_device, agree):
    @tw.jit
    def gated(acc, gate):
        return acc * tl.sigmoid(gate)

    def ours(a, b, gate):
        return ops.matmul(a, b, epilogue=gated, epilogue_args=(gate,))

    arguments = (ours, lambda a, b, gate: a @ b * gate.sigmoid(), sweep_device, randn(9, 7), randn(7, 5), randn(9, 5))
    agree(*arguments, differentiate=[])
    with pytest.raises(NotImplementedError, match="gated has no gradient"):
        agree(*arguments)

    @ops.epilogues.gradient_of(gated)
    @tw.jit
    def _(upstream, acc, gate):
        s = tl.sigmoid(gate)
        return upstream * s, upstream * acc * s * (1 - s)

    agree(*arguments)


def test_a_weights_gradient_has_the_weights_layout(sweep_device):
    weight = randn(5, 7, device=sweep_device, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.linear(randn(3, 7, device=sweep_device), weight).sum(), weight)
    assert gradient.is_contiguous()


def test_matmul_has_a_second_derivative(sweep_device):
    a, b = (randn(shape, dtype=torch.float64, device=sweep_device, requires_grad=True) for shape in [(2, 3), (3, 2)])
    assert torch.autograd.gradgradcheck(ops.matmul, (a, b), fast_mode=True)


def test_a_thin_product_shares_out_a_long_k(monkeypatch):
    monkeypatch.setattr(product_kernel, "machine_of", lambda x: replace(machine_of(x), processors=132))
    x, weight, bias = randn(3, 8200).half(), randn(40, 8200).half() / 64, randn(40).half()
    grids, device = [], place("sm_90a").device
    with tw.target("sm_90a"), hooks.intercept(lambda launch, proceed: (grids.append(launch.grid), proceed())):
        found = ops.linear(x.to(device), weight.to(device), bias.to(device), epilogue=ops.epilogues.relu)
    wanted = F.linear(x.double(), weight.double(), bias.double()).relu()
    torch.testing.assert_close(found.cpu().double(), wanted, atol=4e-3, rtol=4e-3)
    assert len(grids) == 2 and grids[0][1] > 1


@pytest.mark.parametrize("parts, is_swapped", [(1, True), (3, False), (4, True)])
def test_split_and_swapped_products(parts, is_swapped, sweep_device, agree, monkeypatch):
    """With 4 parts of 3 steps, one part would be empty."""
    monkeypatch.setattr(product_kernel, "for_product", lambda *_: Tiling(16, 32, 32, 4, 2, parts, is_swapped))
    fused = partial(ops.matmul, epilogue=ops.epilogues.residual)
    a, b, skip = torch.randn(2, 19, 70), torch.randn(2, 35, 70).mT, torch.randn(19, 35)
    agree(lambda a, b, x: fused(a, b, epilogue_args=(x,)), lambda a, b, x: a @ b + x, sweep_device, a, b, skip)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(5, 70), (70, 35)])
    assert torch.equal(ops.matmul(a.to(sweep_device), b.to(sweep_device)).cpu(), a.int() @ b.int())
