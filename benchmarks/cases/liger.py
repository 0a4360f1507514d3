"""Liger-Kernel's operators, each beside its definition in PyTorch. The benchmark and the tests share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

EPS = 1e-6
HEAD = 64
GROUPS = 4
# The error allowed in an element, relative to its own size plus the typical size in its row and its tensor.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Case:
    inputs: str  # names from `make_inputs`; a name that ends in "!" takes no gradient
    liger: Callable[..., Any]  # takes the module liger_kernel.transformers.functional first
    reference: Callable[..., Any]
    dtype: torch.dtype = torch.bfloat16  # what a model would use


def make_inputs(case: Case, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def labels() -> torch.Tensor:
        chosen = torch.randint(width, (rows,), generator=generator, device=device)
        return chosen.masked_fill(torch.arange(rows, device=device) % 5 == 1, -100)

    angles = normal(1, rows // 2, HEAD // 2).repeat(1, 1, 2)
    makers: dict[str, Callable[[], torch.Tensor]] = {
        "x": lambda: normal(rows, width),
        "weight": lambda: normal(width),
        "three": lambda: normal(3),
        "one": lambda: normal(1),
        "scalar": lambda: normal(),
        "images": lambda: normal(rows // 2, 2 * GROUPS, width // GROUPS),
        "channels": lambda: normal(2 * GROUPS),
        "q": lambda: normal(2, rows // 2, width // HEAD, HEAD).transpose(1, 2),
        "k": lambda: normal(2, rows // 2, max(1, width // HEAD // 4), HEAD).transpose(1, 2),
        "cos": angles.cos,
        "sin": angles.sin,
        "labels": labels,
        "p": lambda: normal(rows, width).softmax(-1),
        "log_p": lambda: normal(rows, width).log_softmax(-1),
        "hidden": lambda: normal(rows, HEAD),
        "head": lambda: normal(width, HEAD) / 8,
    }
    tensors = []
    for name in case.inputs.split():
        tensor = makers[name.rstrip("!")]()
        tensors.append(tensor.to(dtype).requires_grad_(name[-1] != "!") if tensor.is_floating_point() else tensor)
    return tensors


def forward_and_backward(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], keep: bool = True
) -> list[torch.Tensor]:
    """The outputs, then the gradients. Liger overwrites what it is done with; `keep` saves the outputs from that."""
    result = function(*inputs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    kept = [output.detach().clone() for output in outputs] if keep else []
    upstream = [_upstream(output) if keep else torch.empty_like(output) for output in outputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*kept, *(torch.autograd.grad(outputs, leaves, upstream) if leaves else ())]


def _upstream(output: torch.Tensor) -> torch.Tensor:
    """Eighths, which every dtype holds exactly."""
    generator = torch.Generator(output.device).manual_seed(1)
    eighths = torch.randint(-8, 8, output.shape, generator=generator, device=output.device, dtype=torch.int8)
    return (2 * eighths + 1).to(output.dtype) / 8


def check(case: Case, liger: Any, inputs: Sequence[torch.Tensor]) -> None:
    """Raises AssertionError unless Liger's outputs and gradients are those of the definition, computed in fp32."""
    wide = [t.detach().float().clone().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs]
    expected = forward_and_backward(case.reference, wide)
    found = forward_and_backward(lambda *tensors: case.liger(liger, *tensors), inputs)
    tolerance = TOLERANCE[inputs[0].dtype]
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        typical = (theirs.square().mean(-1, keepdim=True) + theirs.square().mean()).sqrt()
        message = f"result {index}, over its typical size: {{}}".format
        torch.testing.assert_close(ours / typical, theirs / typical, rtol=tolerance, atol=tolerance, msg=message)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def _rope(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin for x in (q, k))


def _sparsemax(x: torch.Tensor) -> torch.Tensor:
    """The threshold is the largest, over k, of (the sum of the k largest - 1) / k."""
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    thresholds = (x.sort(descending=True).values.cumsum(-1) - 1) / counts
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def _jsd(log_q: torch.Tensor, log_p: torch.Tensor) -> torch.Tensor:
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    return sum(F.kl_div(log_mean, side, log_target=True, reduction="batchmean") for side in (log_p, log_q)) / 2


CASES = {
    "rms_norm": Case("x weight", lambda L, x, w: L.liger_rms_norm(x, w, EPS), lambda x, w: _rms(x) * w),
    "gemma_rms_norm": Case(
        "x weight", lambda L, x, w: L.liger_rms_norm(x, w, EPS, 1.0, "gemma", False), lambda x, w: _rms(x) * (1 + w)
    ),
    "fused_add_rms_norm": Case(
        "x x weight",
        lambda L, x, r, w: L.liger_fused_add_rms_norm(x, r, w, EPS),
        lambda x, r, w: (_rms(x + r) * w, x + r),
    ),
    "layer_norm": Case(
        "x weight weight",
        lambda L, x, w, b: L.liger_layer_norm(x, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    ),
    "group_norm": Case(
        "images channels channels",
        lambda L, x, w, b: L.liger_group_norm(x, w, b, 2 * GROUPS, GROUPS, EPS),
        lambda x, w, b: F.group_norm(x, GROUPS, w, b, EPS),
    ),
    "poly_norm": Case(
        "x three scalar",
        lambda L, x, w, b: L.liger_poly_norm(x, w, b, EPS),
        lambda x, w, b: w[0] * _rms(x**3) + w[1] * _rms(x**2) + w[2] * _rms(x) + b,
    ),
    # Liger's own Python for the backward pass of DyT fails where there is no GPU.
    "dyt_forward": Case(
        "x! one! weight! weight!",
        lambda L, x, a, w, b: L.liger_dyt(x, a, w, b),
        lambda x, a, w, b: (a * x).tanh() * w + b,
    ),
    "swiglu": Case("x x", lambda L, a, b: L.liger_swiglu(a, b), lambda a, b: F.silu(a) * b),
    "geglu": Case("x x", lambda L, a, b: L.liger_geglu(a, b), lambda a, b: F.gelu(a, approximate="tanh") * b),
    "relu_squared": Case("x", lambda L, x: L.liger_relu_squared(x), lambda x: x.relu().square()),
    "rope": Case("q k cos! sin!", lambda L, *tensors: L.liger_rope(*tensors), _rope),
    "softmax": Case("x", lambda L, x: L.liger_softmax(x), lambda x: x.softmax(-1)),
    # In bf16 some elements tie with the threshold, where the gradient has no one value.
    "sparsemax": Case("x", lambda L, x: L.liger_sparsemax(x), _sparsemax, torch.float32),
    "cross_entropy": Case("x labels", lambda L, x, y: L.liger_cross_entropy(x, y), F.cross_entropy),
    "capped_cross_entropy": Case(
        "x labels",
        lambda L, x, y: L.liger_cross_entropy(x, y, reduction="none", label_smoothing=0.1, softcap=3.0),
        lambda x, y: F.cross_entropy(3 * (x / 3).tanh(), y, reduction="none", label_smoothing=0.1),
    ),
    "fused_linear_cross_entropy": Case(
        "hidden head labels",
        lambda L, x, w, y: L.liger_fused_linear_cross_entropy(x, w, y),
        lambda x, w, y: F.cross_entropy(x @ w.T, y),
    ),
    "kl_div": Case(
        "log_p p!",
        lambda L, log_q, p: L.liger_kl_div(log_q, p, reduction="batchmean"),
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
    ),
    "jsd": Case("log_p log_p!", lambda L, log_q, log_p: L.liger_jsd(log_q, log_p), _jsd),
    "tvd": Case(
        "p p!",
        lambda L, p, q: L.liger_tvd(p, q, reduction="batchmean"),
        lambda p, q: (p - q).abs().sum() / 2 / len(p),
    ),
}
