"""softmax, the norms, cross entropy, swiglu and rope."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from tilewright import ops


def swiglu(gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return F.silu(gate) * up


def rope(x, cos, sin, interleaved=False):
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    if interleaved:
        return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def test_each_operator_and_its_gradients(device, agree):
    x, y, weight, bias = (randn(shape).bfloat16() for shape in [(5, 600), (5, 600), 600, 600])
    agree(ops.softmax, F.softmax, device, x, -1)
    agree(ops.layer_norm, F.layer_norm, device, x, (600,), weight, bias)
    agree(ops.cross_entropy, F.cross_entropy, device, x, torch.tensor([0, 599, -100, 7, 8]))
    agree(ops.swiglu, swiglu, device, x, y)
    heads = x.view(1, 5, 6, 100).transpose(1, 2)
    agree(ops.rope, rope, device, heads, randn(5, 100), randn(5, 100), differentiate=[])


@pytest.mark.parametrize(
    "shape, dim",
    [((), 0), ((1,), 0), ((3, 4, 5), 0), ((3, 4, 5), 1), ((2, 20001), -1), ((300, 17), 0), ((0, 4), 1), ((4, 0), 1)],
)
def test_softmax_shapes(shape, dim, sweep_device, agree):
    agree(ops.softmax, F.softmax, sweep_device, randn(shape) * 5, dim)


@pytest.mark.parametrize("n", [9, 17000])
def test_softmax_of_extreme_values(n, sweep_device, agree):
    x = randn(4, n)
    x[0, :-1], x[1], x[2, 3] = -math.inf, -math.inf, math.nan
    x[3] += 1e4
    agree(ops.softmax, F.softmax, sweep_device, x, 1, differentiate=[])


def test_softmax_dtype_and_implicit_dim(sweep_device):
    x = randn(3, 4, 5, device=sweep_device).half()
    torch.testing.assert_close(ops.softmax(x, 1, dtype=torch.float32), F.softmax(x, 1, dtype=torch.float32))
    with pytest.warns(UserWarning, match="Implicit dimension"):
        torch.testing.assert_close(ops.softmax(x), F.softmax(x, 0))


@pytest.mark.parametrize(
    "shape, axes",
    [((7,), 1), ((3, 4, 5), 2), ((1100, 33), 1), ((3, 9001), 1), ((2, 17001), 1), ((0, 8), 1), ((3, 0), 1)],
)
def test_norm_shapes(shape, axes, sweep_device, agree):
    x, end = randn(shape) + 3, shape[-axes:]
    agree(ops.layer_norm, F.layer_norm, sweep_device, x, end, randn(end), randn(end))
    agree(ops.rms_norm, F.rms_norm, sweep_device, x, end, randn(end), 1e-3)


def test_norms_without_parameters(sweep_device, agree):
    agree(ops.layer_norm, F.layer_norm, sweep_device, randn(3, 9), (9,))
    agree(ops.layer_norm, F.layer_norm, sweep_device, randn(3, 9), (9,), None, randn(9))
    for dtype in (torch.float32, torch.bfloat16):  # small enough for the default eps to matter
        x = (randn(3, 9, device=sweep_device) * 1e-4).to(dtype)
        torch.testing.assert_close(ops.rms_norm(x, (9,)), F.rms_norm(x, (9,)))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 2:], lambda x: x[:, ::2], lambda x: x[:1].expand(5, -1)]
)
def test_views_in_float64(view, sweep_device, agree):
    x = view(randn(6, 12, dtype=torch.float64))
    rows, n = x.shape
    agree(ops.softmax, F.softmax, sweep_device, x, 1)
    agree(ops.layer_norm, F.layer_norm, sweep_device, x, (n,), x[0], x[1])
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, x, randint(n, (2 * rows,))[::2], label_smoothing=0.1)
    agree(ops.swiglu, swiglu, sweep_device, x, x[0])
    agree(ops.rope, rope, sweep_device, x, x[0], x[1], differentiate=[0])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_options(reduction, smoothing, sweep_device, agree):
    x, labels = randn(6, 5001) * 3, torch.tensor([5000, 2, 0, 2, 4097, 1])
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, x, labels, **options)
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, x, labels, weight=torch.rand(5001), **options)


@pytest.mark.parametrize("shape, labels", [((5,), ()), ((2, 5, 3, 4), (2, 3, 4)), ((0, 5), (0,)), ((2100, 5), (2100,))])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy_shapes(shape, labels, reduction, sweep_device, agree):
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, randn(shape), randint(5, labels), reduction=reduction)


def test_cross_entropy_of_masked_logits_and_of_nothing(sweep_device, agree):
    x = randn(2, 5000)
    x[:, :4500] = -math.inf
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, x, torch.tensor([4600, 4999]))
    agree(ops.cross_entropy, F.cross_entropy, sweep_device, x, torch.tensor([-100, -100]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_bad_label_on_a_device_makes_the_loss_nan():
    losses = ops.cross_entropy(randn(3, 5).cuda(), torch.tensor([5, 1, -1]).cuda(), reduction="none")
    assert losses.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize("shape", [(2,), (3, 5, 14), (2, 5000), (0, 4)])
def test_swiglu_of_halves(shape, sweep_device, agree):
    agree(ops.swiglu, swiglu, sweep_device, randn(shape) * 4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "shape, angles",
    [((2, 3, 70, 24), (70, 24)), ((2, 5, 3, 8), (2, 5, 1, 4)), ((6,), (3,)), ((2, 1, 2, 3, 4), (3, 4)), ((0, 4), (4,))],
)
def test_rope_shapes(shape, angles, interleaved, sweep_device, agree):
    arguments = (randn(shape), randn(angles), randn(angles))
    agree(ops.rope, rope, sweep_device, *arguments, differentiate=[0], interleaved=interleaved)
