"""Small models for torch.compile. Each function gives one step, whose generated kernels are what gets timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .libraries.common import DEVICE, Call

BATCH, TOKENS, WIDTH = 4, 2048, 2048


def rand(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=True)


def training(function: Callable[..., Any], *inputs: torch.Tensor, **options: Any) -> Call:
    compiled = torch.compile(function, **options)

    def step() -> None:
        out = compiled(*inputs)
        out.backward(torch.randn_like(out))

    return step


def llama() -> Call:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 11 // 4,
        num_hidden_layers=1,
        vocab_size=32000,
        num_attention_heads=WIDTH // 64,
        num_key_value_heads=max(1, WIDTH // 256),
        use_cache=False,
    )
    with torch.device(DEVICE):
        model, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(32000, (BATCH, TOKENS))
    return training(lambda tokens: model(tokens, labels=tokens).loss, tokens)


def resnet() -> Call:
    """ResNet-50's stem, one bottleneck block and its head, under autocast."""

    def stage(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    stem = nn.Sequential(stage(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).to(DEVICE)
    block = nn.Sequential(stage(64, 64, 3), nn.ReLU(), stage(64, 256, 1)).to(DEVICE)
    shortcut, head = stage(64, 256, 1).to(DEVICE), nn.Linear(256, 1000).to(DEVICE)
    labels = torch.randint(1000, (16 * BATCH,), device=DEVICE)

    @torch.autocast(DEVICE, torch.bfloat16)
    def loss(images: torch.Tensor) -> torch.Tensor:
        x = stem(images)
        return F.cross_entropy(head(F.relu(block(x) + shortcut(x)).mean((2, 3))), labels)

    return training(loss, rand(16 * BATCH, 3, 224, 224, dtype=torch.float32).detach())


def gpt2() -> Call:
    """The layer norms, GELU and dropout of a GPT-2 block, with dynamic sizes."""
    width = WIDTH * 3 // 8
    block = nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width), nn.Dropout(0.1)
    ).to(DEVICE, torch.bfloat16)
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 50257, bias=False)).to(DEVICE, torch.bfloat16)
    labels = torch.randint(50257, (BATCH, TOKENS - 1), device=DEVICE)
    return training(
        lambda x, labels: F.cross_entropy(head(x + block(x)).flatten(0, 1).float(), labels.flatten()),
        rand(BATCH, TOKENS - 1, width),
        labels,
        dynamic=True,
    )


def router() -> Call:
    """A mixture of experts' routing: a sort, scans, gathers and scatters."""

    def route(x: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        weights, experts = (
            part[:, :4] for part in scores.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
        )
        chosen = (experts[..., None] == torch.arange(64, device=DEVICE)).sum(1)
        places = (
            chosen.cumsum(0).gather(1, experts) - 1 + (chosen.sum(0).cumsum(0) - chosen.sum(0))[experts]
        ).flatten()
        sent = x.new_zeros(4 * len(x), WIDTH).index_copy(0, places, x.repeat_interleave(4, 0))
        return (F.silu(sent)[places].view(-1, 4, WIDTH) * weights[..., None]).sum(1) + scores.argmax(-1, keepdim=True)

    return training(route, rand(BATCH * TOKENS, WIDTH), rand(BATCH * TOKENS, 64))


def adamw() -> Call:
    weights = [
        rand(*shape, dtype=torch.float32) for shape in [(WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH,), (5027, 768)]
    ]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, foreach=True)
    return torch.compile(lambda: (nn.utils.clip_grad_norm_(weights, 1.0), optimizer.step()))


def flex_attention(width: int) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 2 * TOKENS
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, length, length, device=DEVICE)
    return training(
        lambda *qkv: flex_attention(*qkv, block_mask=mask), *(rand(BATCH, 16, length, width) for _ in "qkv")
    )


def product_template() -> Call:
    x, w, bias = rand(BATCH * TOKENS, WIDTH), rand(2 * WIDTH, WIDTH), rand(2 * WIDTH)
    compiled = torch.compile(
        lambda: F.relu(x @ w.T + bias), options={"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    )
    return torch.no_grad()(compiled)


MODELS = {
    "inductor llama": llama,
    "inductor resnet": resnet,
    "inductor gpt2": gpt2,
    "inductor router": router,
    "inductor adamw": adamw,
    "inductor product_template": product_template,
    "inductor flex_attention_128": lambda: flex_attention(128),
    "inductor flex_attention_64": lambda: flex_attention(64),
}
