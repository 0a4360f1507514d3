import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tilewright import ops
from tilewright.ops import attention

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


def test_one_query_shares_its_keys_out_and_its_group_shares_a_program(device):
    q, k, v = (randn(1, heads, length, 32).half() for heads, length in [(3, 1), (1, 530), (1, 530)])
    found = ops.scaled_dot_product_attention(*(x.to(device) for x in (q, k, v)))
    torch.testing.assert_close(found.cpu(), BOTH[1](q.float(), k.float(), v.float()).half(), atol=1e-3, rtol=4e-3)


@pytest.mark.parametrize("queries, heads, key_heads", [(1, 1, 1), (3, 6, 2), (50, 4, 1)])
def test_parts_of_the_keys_may_be_hidden_or_ragged(queries, heads, key_heads, sweep_device, agree, monkeypatch):
    monkeypatch.setattr(attention, "share_of_keys", lambda machine, tiling, programs, keys: tiling.columns)
    q, k, v = randn(2, queries, heads, 8).transpose(1, 2), randn(2, key_heads, 300, 8), randn(2, key_heads, 300, 24)
    visible = torch.rand(2, heads, queries, 300) < 0.7
    visible[..., :130] = False
    visible[0, 0, 0] = False
    agree(*BOTH, sweep_device, q, k, v, attn_mask=visible, enable_gqa=True)


def kept_weights(shape, keys, p, device):
    """Equal scores and an identity for values show each weight."""
    q, k = torch.zeros(*shape, 8, device=device), torch.zeros(keys, 8, device=device)
    return ops.scaled_dot_product_attention(q, k, torch.eye(keys, device=device), dropout_p=p).cpu() != 0


@pytest.mark.parametrize("causal, queries", [(True, 70), (False, 3)])
def test_dropout_drops_the_same_weights_in_both_passes(causal, queries, sweep_device, agree):
    q, k, v = randn(1, 2, queries, 16), randn(1, 1, 90, 16), randn(1, 1, 90, 16)
    torch.manual_seed(1)
    kept = kept_weights(q.shape[:3], 90, 0.3, sweep_device)

    def ours(q, k, v):
        torch.manual_seed(1)
        return ops.scaled_dot_product_attention(q, k, v, None, 0.3, causal)

    def theirs(q, k, v):
        scores = (q @ k.mT / 4).masked_fill(torch.ones_like(kept).triu(1) & causal, -torch.inf)
        return (scores.softmax(-1) * kept / 0.7) @ v

    agree(ours, theirs, sweep_device, q, k, v)


def test_dropout_is_independent_across_keys_queries_heads_and_calls(sweep_device):
    kept = torch.stack([kept_weights((2, 128), 256, 0.25, sweep_device) for _ in range(2)])
    centred = (kept.double() - 0.75) / (0.25 * 0.75) ** 0.5
    noise = 4.5 / kept.numel() ** 0.5
    assert abs(centred.mean()) < noise
    for axis, lag in [(0, 1), (1, 1), (2, 1), *((3, lag) for lag in (1, 2, 3, 4, 8, 16, 32, 64))]:
        assert abs((centred * centred.roll(lag, axis)).mean()) < 1.5 * noise
    assert 0.75 < centred.sum(3).var() / 256 < 1.25
    assert not kept_weights((4,), 16, 1.0, sweep_device).any()


@pytest.mark.slow
def test_dropout_on_every_target(device):
    x = randn(1, 1, 16, 16, device=device).half().requires_grad_()
    identity = torch.eye(16, device=device).half().requires_grad_()
    weights = ops.scaled_dot_product_attention(x * 0.3, x * 0.3, identity, dropout_p=0.5)
    assert 90 < weights.count_nonzero() < 166
    (gradient,) = torch.autograd.grad(weights[0, 0], identity, identity)
    torch.testing.assert_close(gradient, weights[0, 0].T, atol=2e-3, rtol=0)
