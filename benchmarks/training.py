"""A bf16 training step of a Llama-shaped model, on `tilewright.ops` and on PyTorch: `python -m benchmarks.training`.

Both sides run one model text, with the same weights, fused AdamW and embedding. PyTorch's side uses its fused
operators where it has them (RMS norm, attention), and takes the loss in float32, as transformers does.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright import ops


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


PYTORCH = SimpleNamespace(
    linear=F.linear,
    linear_and_add=lambda x, weight, skip: skip + F.linear(x, weight),
    rms_norm=F.rms_norm,
    rope=_rope,
    attention=F.scaled_dot_product_attention,
    swiglu=lambda gate, up: F.silu(gate) * up,
    loss=lambda logits, labels: F.cross_entropy(logits.float(), labels),
)


def _loss_in_float32(logits: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(logits.device.type):  # the kernel computes in float32; this keeps the result so
        return ops.cross_entropy(logits, labels)


TILEWRIGHT = SimpleNamespace(
    linear=ops.linear,
    linear_and_add=lambda x, weight, skip: ops.linear(
        x, weight, epilogue=ops.epilogues.residual, epilogue_args=(skip,)
    ),
    rms_norm=ops.rms_norm,
    rope=ops.rope,
    attention=ops.scaled_dot_product_attention,
    swiglu=ops.swiglu,
    loss=_loss_in_float32,
)


def _matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5)


class Layer(nn.Module):
    def __init__(self, size: argparse.Namespace) -> None:
        super().__init__()
        hidden, shared, self.head = size.hidden, size.key_heads * size.head, size.head
        self.q, self.k, self.v, self.out = (_matrix(width, hidden) for width in (hidden, shared, shared, hidden))
        self.gate, self.up = _matrix(size.inner, hidden), _matrix(size.inner, hidden)
        self.down = _matrix(hidden, size.inner)
        self.first_norm, self.second_norm = nn.Parameter(torch.ones(hidden)), nn.Parameter(torch.ones(hidden))

    def forward(self, f: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = f.rms_norm(x, x.shape[-1:], self.first_norm, 1e-5)
        q, k, v = (f.linear(h, w).unflatten(-1, (-1, self.head)).transpose(1, 2) for w in (self.q, self.k, self.v))
        h = f.attention(f.rope(q, cos, sin), f.rope(k, cos, sin), v, is_causal=True, enable_gqa=True)
        x = f.linear_and_add(h.transpose(1, 2).flatten(2), self.out, x)
        h = f.rms_norm(x, x.shape[-1:], self.second_norm, 1e-5)
        return f.linear_and_add(f.swiglu(f.linear(h, self.gate), f.linear(h, self.up)), self.down, x)


class Llama(nn.Module):
    def __init__(self, size: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.hidden)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
        self.norm, self.head = nn.Parameter(torch.ones(size.hidden)), _matrix(size.vocabulary, size.hidden)
        angles = torch.outer(torch.arange(size.length), 10000 ** -(torch.arange(0, size.head, 2) / size.head))
        self.cos, self.sin = nn.Buffer(angles.cos().repeat(1, 2)), nn.Buffer(angles.sin().repeat(1, 2))

    def forward(self, f: Any, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(f, x, self.cos, self.sin)
        logits = f.linear(f.rms_norm(x, x.shape[-1:], self.norm, 1e-5), self.head)
        return f.loss(logits.flatten(0, 1), labels.flatten())


def _check(model: Llama, losses: dict[str, Callable[[], Tensor]]) -> None:
    names, parameters = zip(*model.named_parameters())
    wanted = losses["eager"]()
    reference = torch.autograd.grad(wanted, parameters)
    for contender in list(losses)[1:]:
        began = time.perf_counter()
        loss = losses[contender]()
        gradients = torch.autograd.grad(loss, parameters)
        errors = [float((x.float() - y).norm() / y.float().norm()) for x, y in zip(gradients, reference)]
        worst = max(errors)
        print(
            f"{contender}: first step {time.perf_counter() - began:.1f} s, loss {loss:.4f} against {wanted:.4f}, "
            f"gradients within {worst:.2%} ({names[errors.index(worst)]})"
        )
        if not (all(error < 0.05 for error in errors) and abs(loss - wanted) < 0.01):
            raise SystemExit(f"{contender} is WRONG: {dict(zip(names, errors))}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    sizes = {"layers": 2, "batch": 4, "length": 4096, "hidden": 2048, "inner": 5632, "head": 128, "key-heads": 4}
    for name, default in {**sizes, "vocabulary": 32000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile of PyTorch's side")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step by time")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which checks the results without a GPU")
    size = parser.parse_args()
    if size.tiny:
        vars(size).update(batch=2, length=48, hidden=64, inner=96, head=16, key_heads=2, vocabulary=112)
    elif not torch.cuda.is_available():
        parser.error("this needs a GPU; --tiny checks the model without one")
    return size


def main() -> None:
    size = _arguments()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Llama(size).bfloat16()
        batch = torch.randint(size.vocabulary, (2, size.batch, size.length)).unbind()
    losses = {"eager": lambda: model(PYTORCH, *batch), "Tilewright": lambda: model(TILEWRIGHT, *batch)}
    if size.compile:
        losses["torch.compile"] = torch.compile(losses["eager"])
    _check(model, losses)
    if not torch.cuda.is_available():
        return
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(name: str) -> float:
        losses[name]().backward()
        optimiser.step()
        optimiser.zero_grad()
        return time.perf_counter()

    times, hosts, peaks = {name: [] for name in losses}, {}, {}
    for _ in range(5):
        for name in losses:
            time.sleep(0.1)  # so that nobody inherits a hot card
            step(name)
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            hosts[name] = step(name) - began
            step(name)
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - began) / 2)
            peaks[name] = torch.cuda.max_memory_allocated()
    print(torch.cuda.get_device_name(), {name: value for name, value in vars(size).items() if type(value) is int})
    for name in losses:
        seconds, eager = statistics.median(times[name]), statistics.median(times["eager"])
        print(
            f"{name:14}{seconds * 1e3:7.2f} ms a step (host {hosts[name] * 1e3:.1f}), {eager / seconds:.2f} times"
            f" eager's speed; peak {peaks[name] / 2**30:.2f} GiB, {peaks[name] / peaks['eager']:.2f} of eager's"
        )
    print("The goal is 1.1 times eager's speed, in no more memory.")
    for name in ("eager", "Tilewright") if size.profile else ():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(name)
            torch.cuda.synchronize()
        for event in sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)[:16]:
            print(f"{name:11}{event.self_device_time_total / 1e3:7.2f} ms {event.count:3} calls  {event.key[:80]}")


if __name__ == "__main__":
    main()
