"""fla-core: linear and sparse attention and the layers around them, forward and backward, at training sizes."""

from __future__ import annotations

import importlib.util
from types import ModuleType

import torch
import torch.nn.functional as F

from .common import DEVICE, Call, both_ways, rand, skip_init

_OPERATORS = "attn attnres common cp delta_rule gated_delta_rule generalized_delta_rule gla kda nsa rwkv6 rwkv7"
FILES = [
    *(f"fla/ops/{name}/*.py" for name in (*_OPERATORS.split(), "simple_gla", "utils")),
    *("fla/__init__.py", "fla/backends.py", "fla/ops/__init__.py", "fla/modules/*.py", "fla/utils/*.py", "einops/*.py"),
]
B, T, H, D = 4, 4096, 16, 128


def load(module: str) -> ModuleType:
    """Without the rest of `fla.ops`, which takes seconds to import."""
    skip_init("fla.ops")
    return importlib.import_module(module)


def unit(*shape: int) -> torch.Tensor:
    return F.normalize(rand(*shape), dim=-1)


def log_decay(*shape: int) -> torch.Tensor:
    return F.logsigmoid(rand(*shape, dtype=torch.float32)) / 16


def kda() -> Call:
    ops = load("fla.ops.kda")
    return both_ways(
        lambda *inputs: ops.chunk_kda(*inputs, use_qk_l2norm_in_kernel=True),
        rand(B, T, H, D),
        rand(B, T, H, D),
        rand(B, T, H, D),
        log_decay(B, T, H, D),
        rand(B, T, H).sigmoid(),
    )


def rwkv7() -> Call:
    shape = B, T, 2 * H, 64
    key = unit(*shape)
    return both_ways(
        load("fla.ops.rwkv7").chunk_rwkv7,
        rand(*shape),
        log_decay(*shape).bfloat16(),
        rand(*shape),
        rand(*shape),
        -key,
        key * rand(*shape).sigmoid(),
    )


def gated_delta_rule(packed: bool = False) -> Call:
    ops, (b, t) = load("fla.ops.gated_delta_rule"), (1, B * T) if packed else (B, T)
    bounds = (torch.tensor([0, 0.03, 0.2, 0.21, 0.45, 0.6, 0.83, 1], device=DEVICE) * t).long() if packed else None
    return both_ways(
        lambda *inputs: ops.chunk_gated_delta_rule(*inputs, cu_seqlens=bounds),
        unit(b, t, H, D),
        unit(b, t, H, D),
        rand(b, t, H, D),
        log_decay(b, t, H),
        rand(b, t, H).sigmoid(),
    )


def delta_rule() -> Call:
    return both_ways(
        load("fla.ops.delta_rule").chunk_delta_rule,
        unit(B, T, H, D),
        unit(B, T, H, D),
        rand(B, T, H, D),
        rand(B, T, H).sigmoid(),
    )


def gla() -> Call:
    return both_ways(
        load("fla.ops.gla").chunk_gla, rand(B, T, H, D), rand(B, T, H, D), rand(B, T, H, D), log_decay(B, T, H, D)
    )


def simple_gla() -> Call:
    """With a fixed decay for each head: on Hopper, fla refuses Triton 3.6 the backward pass of a learnt one."""
    ops, decay = load("fla.ops.simple_gla"), log_decay(H)
    return both_ways(lambda q, k, v: ops.chunk_simple_gla(q, k, v, g_gamma=decay), *(rand(B, T, H, D) for _ in "qkv"))


def attention() -> Call:
    return both_ways(load("fla.ops.attn").parallel_attn, *(rand(B, T, H, D) for _ in "qkv"))


def nsa() -> Call:
    ops, groups, t = load("fla.ops.nsa"), max(1, H // 8), 2 * T
    return both_ways(
        lambda *inputs: ops.parallel_nsa(*inputs, block_counts=16),
        rand(1, t, 16 * groups, D),
        rand(1, t, groups, D),
        rand(1, t, groups, D),
        *(rand(1, t, 16 * groups).sigmoid() for _ in "cs"),
    )


def recurrent_gated_delta_rule(b: int, t: int) -> Call:
    ops, state = load("fla.ops.gated_delta_rule"), rand(b, 2 * H, D, D, dtype=torch.float32)
    q, k, v = (rand(b, t, 2 * H, D) for _ in "qkv")
    g, beta = log_decay(b, t, 2 * H), rand(b, t, 2 * H).sigmoid()
    return torch.no_grad()(
        lambda: ops.fused_recurrent_gated_delta_rule(
            q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
    )


def l2norm() -> Call:
    l2norm = load("fla.modules.norm.l2norm").l2norm
    return both_ways(l2norm, rand(B, T, H, D))


def gated_rms_norm() -> Call:
    rms_norm_gated = load("fla.modules.norm.fused_norm_gate").rms_norm_gated
    return both_ways(lambda x, g, w: rms_norm_gated(x, g, w, None), rand(B, T, H, D), rand(B, T, H, D), rand(D))


def causal_conv() -> Call:
    causal_conv1d = load("fla.modules.causal_conv1d.ops").causal_conv1d
    return both_ways(lambda x, w: causal_conv1d(x, w, activation="silu"), rand(B, T, H * D), rand(H * D, 4))


def rotary() -> Call:
    rotary_embedding = load("fla.modules.rotary.ops").rotary_embedding
    angles = rand(T, D // 2)
    cos, sin = angles.cos(), angles.sin()
    return both_ways(lambda x: rotary_embedding(x, cos, sin), rand(B, T, H, D))


def cross_entropy() -> Call:
    cross_entropy_loss = load("fla.modules.fused_cross_entropy.ops").cross_entropy_loss
    labels = torch.randint(128256, (T // 2,), device=DEVICE)
    return both_ways(lambda logits: cross_entropy_loss(logits, labels), rand(T // 2, 128256))


CASES = {
    "fla chunk_kda": kda,
    "fla chunk_rwkv7": rwkv7,
    "fla chunk_gated_delta_rule": gated_delta_rule,
    "fla chunk_gla": gla,
    "fla chunk_gated_delta_rule varlen": lambda: gated_delta_rule(packed=True),
    "fla chunk_delta_rule": delta_rule,
    "fla parallel_nsa": nsa,
    "fla chunk_simple_gla": simple_gla,
    "fla parallel_attn": attention,
    "fla causal_conv1d": causal_conv,
    "fla gated rms_norm": gated_rms_norm,
    "fla l2norm": l2norm,
    "fla rotary": rotary,
    "fla cross_entropy 128256": cross_entropy,
    "fla recurrent gated_delta_rule 1 step": lambda: recurrent_gated_delta_rule(16 * B, 1),
    "fla recurrent gated_delta_rule 512 steps": lambda: recurrent_gated_delta_rule(B, T // 8),
}
