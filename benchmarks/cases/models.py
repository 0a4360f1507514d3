"""The models that `compiled_models.py` times, and that the tests of `backend="tilewright"` check at their smallest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = ("tiny", "cpu", "gpu")


@dataclass(frozen=True)
class Training:
    forward: Callable[[], Tensor]  # this is what is compiled
    weights: Sequence[Tensor]
    reference: Callable[[], Tensor] | None = None  # if `forward` will not do in eager mode

    def step(self, forward: Callable[[], Tensor]) -> list[Tensor]:
        """The output, and then the gradients."""
        output = forward()
        seed = output.detach() if output.dim() else None
        return [output.detach(), *torch.autograd.grad(output, self.weights, seed)]


def _language_model(model: nn.Module, size: str, vocabulary: int, device: str) -> Training:
    shape = {"tiny": (2, 8), "cpu": (4, 128), "gpu": (8, 1024)}[size]
    tokens = torch.randint(vocabulary, shape, device=device)

    def loss() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=size == "gpu"):
            return model(tokens, labels=tokens).loss

    return Training(loss, list(model.parameters()))


def gpt2(size: str, device: str) -> Training:
    from transformers import GPT2Config, GPT2LMHeadModel

    width, layers, vocabulary = {"tiny": (64, 1, 101), "cpu": (256, 2, 5003), "gpu": (768, 2, 50257)}[size]
    settings: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    settings |= {"n_embd": width, "n_head": width // 64, "n_layer": layers, "vocab_size": vocabulary}
    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(**settings, use_cache=False, bos_token_id=0, eos_token_id=0))
    return _language_model(model, size, vocabulary, device)


def llama(size: str, device: str) -> Training:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, vocabulary = {"tiny": (64, 1, 96), "cpu": (256, 2, 4096), "gpu": (2048, 2, 32000)}[size]
    heads = max(2, width // 128)
    settings: dict[str, Any] = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": vocabulary}
    settings |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": max(1, heads // 4)}
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**settings, use_cache=False))
    return _language_model(model, size, vocabulary, device)


def convolutional(size: str, device: str) -> Training:
    """A stem, a residual block and a head, as in a ResNet."""
    batch, side, width = {"tiny": (2, 16, 8), "cpu": (16, 64, 32), "gpu": (128, 224, 64)}[size]

    def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))

    with torch.device(device):
        stem = nn.Sequential(stage(3, width, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        block = nn.Sequential(stage(width, width), nn.ReLU(), stage(width, width))
        head = nn.Linear(width, 10)
        images, labels = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))

    def loss() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=size == "gpu"):
            x = stem(images)
            return F.cross_entropy(head(F.relu(x + block(x)).mean((2, 3))), labels)

    return Training(loss, list(nn.ModuleList([stem, block, head]).parameters()))


def _flex_attention(width: int) -> Callable[[str, str], Training]:
    def case(size: str, device: str) -> Training:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        length = 4096
        mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, length, length, device=device)
        shape = 4, 16, length, width
        q, k, v = (torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv")
        return Training(
            lambda: flex_attention(q, k, v, block_mask=mask),  # type: ignore[arg-type,return-value]
            [q, k, v],
            lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        )

    return case


MODELS = {"gpt2": gpt2, "llama": llama, "convolutional": convolutional}
# PyTorch has no backward pass for it on the CPU.
GPU_MODELS = MODELS | {f"flex_attention_{width}": _flex_attention(width) for width in (64, 128)}
