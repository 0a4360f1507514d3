"""The rows of attention, at batch 2 with 16 heads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import cdiv

from . import Case, Config, Goal, Inputs, Launch, Row

FORWARD, BACKWARD = Goal({"cuDNN": 0.9, "Triton": 1.15}), Goal({"Triton": 1.05})
LOG2_E = math.log2(math.e)


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _product_flops(heads: int, length: int, d: int, causal: bool) -> int:
    return 2 * 2 * heads * length * length * d // (2 if causal else 1)


def forward(kernel: str, heads: int, length: int, d: int, causal: bool, make: Inputs) -> Case:
    q, k, v, out = (make.normal(2, heads, length, d) for _ in range(4))
    args = (q, k, v, out, length * d, d, length, d**-0.5 * LOG2_E)

    def launches(config: Config) -> list[Launch]:
        meta = {**config, "D": d, "CAUSAL": causal}
        return [Launch(f"attention.{kernel}", (cdiv(length, config["BM"]), 2 * heads), args, meta)]

    peers = {"cuDNN": [partial(_cudnn, q, k, v, causal)]}
    work = 2 * _product_flops(heads, length, d, causal)
    return Case(launches, [out], lambda: [_flash(q, k, v, causal)], peers, work, tolerance=0.04)


def backward(heads: int, length: int, d: int, causal: bool, make: Inputs) -> Case:
    shape = (2, heads, length, d)
    q, k, v, d_out, d_q, d_k, d_v = (make.normal(*shape) for _ in range(7))
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]

    def log2_normalisers() -> torch.Tensor:
        hidden = q.new_full((length, length), -math.inf if causal else 0).triu(1)
        pairs = zip(q.flatten(0, 1).float(), k.flatten(0, 1).float())
        return torch.stack([(x @ y.T * d**-0.5 + hidden).logsumexp(1) for x, y in pairs]) * LOG2_E

    out = make.computed(partial(_flash, q, k, v, causal), *shape, dtype=q.dtype)
    lse = make.computed(log2_normalisers, 2 * heads, length, dtype=torch.float32)
    sums, sizes = torch.empty_like(lse), (length * d, d, length)
    given, rest = (q, k, v, d_out, lse, sums), (*sizes, d**-0.5 * LOG2_E)

    def launches(config: Config) -> list[Launch]:
        grid, meta = (cdiv(length, config["OWN"]), 2 * heads), {**config, "D": d, "CAUSAL": causal}
        return [
            Launch(
                "attention.backward_sums", (cdiv(length, 64), 2 * heads), (out, d_out, sums, *sizes), {"D": d, "BM": 64}
            ),
            Launch("attention.backward_keys", grid, (*given, d_k, d_v, *rest), meta),
            Launch("attention.backward_queries", grid, (*given, d_q, *rest), meta),
        ]

    def expected() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(_flash(*leaves, causal), leaves, d_out)

    graph = cache(partial(_cudnn, *leaves, causal))
    peers = {"cuDNN": [lambda: torch.autograd.grad(graph(), leaves, d_out, retain_graph=True)]}
    work = 5 * _product_flops(heads, length, d, causal)  # by convention; these kernels do seven products
    return Case(launches, [d_q, d_k, d_v], expected, peers, work, tolerance=0.08)


def rows(tiny: bool) -> Iterator[Row]:
    def problem(length: int, d: int, causal: bool) -> tuple[str, tuple[int, int, int, bool]]:
        return f"{length} d{d}" + " causal" * causal, (1, 208, d, causal) if tiny else (16, length, d, causal)

    choices = [(128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)]
    configs = [dict(zip(("BM", "BN", "num_warps", "num_stages"), choice)) for choice in choices]
    for length, d in [(8192, 128), (4096, 64)]:
        for causal in (False, True):
            name, sizes = problem(length, d, causal)
            for kernel in ["two_loops", "one_loop"] + ["block_pointers"] * (causal and d == 128):
                build = partial(forward, kernel, *sizes)
                yield Row(f"attention {name} {kernel}", build, configs, FORWARD, group="attention forward")
    choices = [(128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2)]
    configs = [dict(zip(("OWN", "STEP", "num_warps", "num_stages"), choice)) for choice in choices]
    for d, causal in [(128, False), (128, True), (64, True)]:
        name, sizes = problem(4096, d, causal)
        yield Row(f"backward {name}", partial(backward, *sizes), configs, BACKWARD, group="attention backward")
