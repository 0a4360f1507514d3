import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tilewright import ops

BOTH = (ops.scaled_dot_product_attention, F.scaled_dot_product_attention)


def test_causal_grouped_attention_and_its_gradients(device, agree):
    q, k, v = (randn(1, 150, heads, 64).bfloat16().transpose(1, 2) for heads in (2, 1, 1))
    agree(*BOTH, device, q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(1, 1), (1, 200), (200, 70), (70, 200), (128, 128), (0, 5), (5, 0)])
def test_lengths(queries, keys, causal, sweep_device, agree):
    q, k, v = randn(1, 2, queries, 16), randn(1, 2, keys, 16), randn(1, 2, keys, 16)
    agree(*BOTH, sweep_device, q.half(), k.half(), v.half(), is_causal=causal)


@pytest.mark.parametrize(
    "q, k, v",
    [
        ((5, 3), (7, 3), (7, 40)),
        ((2, 5, 80), (2, 7, 80), (2, 7, 80)),
        ((2, 2, 3, 5, 8), (2, 1, 3, 7, 8), (3, 7, 8)),
        ((2, 4, 5, 8), (2, 1, 7, 8), (2, 4, 7, 8)),
        ((1, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
        ((0, 2, 5, 8), (0, 2, 7, 8), (0, 2, 7, 8)),
        ((1, 1, 40, 256), (1, 1, 40, 256), (1, 1, 40, 256)),
    ],
)
def test_shapes(q, k, v, sweep_device, agree):
    agree(*BOTH, sweep_device, randn(q), randn(k), randn(v))


def test_groups_of_three_in_float64(sweep_device, agree):
    q, k, v = (randn(2, heads, 8, 9, dtype=torch.float64).mT for heads in (6, 2, 2))
    agree(*BOTH, sweep_device, q, k, v, enable_gqa=True, scale=0.3)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_scales_that_are_not_positive(scale, sweep_device, agree):
    agree(*BOTH, sweep_device, randn(2, 5, 8), randn(2, 7, 8), randn(2, 7, 8), scale=scale)


@pytest.mark.parametrize("shape", [(70, 150), (2, 1, 1, 150), (2, 2, 70, 150)])
def test_masks(shape, sweep_device, agree):
    q, k, v = randn(2, 2, 70, 16), randn(2, 2, 150, 16), randn(2, 2, 150, 16)
    visible = torch.rand(shape) < 0.7
    visible[..., :130] = False  # the first tile is wholly hidden
    visible[0] = False
    agree(*BOTH, sweep_device, q, k, v, attn_mask=visible)
    agree(*BOTH, sweep_device, q, k, v, attn_mask=torch.where(visible, randn(shape), -torch.inf))
    hidden = torch.where(visible, 0, torch.finfo(torch.float32).min)
    agree(*BOTH, sweep_device, q, k, v, attn_mask=hidden, differentiate=[])


def test_heads_stay_innermost(sweep_device):
    x = randn(2, 5, 3, 8, device=sweep_device).transpose(1, 2)
    assert ops.scaled_dot_product_attention(x, x, x).transpose(1, 2).is_contiguous()


def capped_attention(q, k, v, attn_mask=None, is_causal=False, softcap=None):
    scores = softcap * torch.tanh(q @ k.mT / q.shape[-1] ** 0.5 / softcap)
    if is_causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ v


@pytest.mark.parametrize("dtype, masked", [(torch.float16, False), (torch.float64, True)])
def test_soft_cap(dtype, masked, sweep_device, agree):
    q, k, v = (randn(1, 2, 70, 16, dtype=dtype) for _ in range(3))
    options = {"attn_mask": 3 * randn(70, 70, dtype=dtype)} if masked else {"is_causal": True}
    agree(BOTH[0], capped_attention, sweep_device, 2 * q, k, v, softcap=1.3, **options)
