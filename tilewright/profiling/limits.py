"""Measures what a device can reach, with PyTorch's own kernels: copies, sums and matrix products."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from ..runtime.autotuning.timing import Stopwatch
from .work import free_bytes

HOST_BYTES, GPU_BYTES = 256 << 20, 1 << 30  # in each of two buffers: several times the largest cache
# The sides of the products that are tried, each with the seconds past which no larger one is. A small product that is
# slow more likely met a busy machine than the device's limit.
SIDES = {256: 0.05, 512: 0.05, 1024: 0.004, 2048: 0.004, 4096: 0.004, 8192: 0}
_TRIALS = 3
_DTYPES = {"fp64": torch.float64, "fp16": torch.float16, "bf16": torch.bfloat16}
# Where a device has no faster way with a type, a kernel widens it to this one.
_WIDER = {"fp8": "fp16", "int8": "fp32", "fp16": "fp32", "bf16": "fp32", "tf32": "fp32"}


@dataclass(frozen=True)
class Limits:
    device: str
    bandwidth: float | None  # bytes a second
    flops: dict[str, float]  # a second, by kind


def _best_seconds(call: Callable[[], Any], device: torch.device) -> float:
    return min(Stopwatch(call, device).times(1 + _TRIALS)) / 1e3


def _bandwidth(device: torch.device) -> float:
    size = int(min(HOST_BYTES if device.type == "cpu" else GPU_BYTES, free_bytes(device) / 4))
    source, target = (torch.ones(size // 4, dtype=torch.float32, device=device) for _ in range(2))
    copying = _best_seconds(partial(target.copy_, source), device) / 2  # for each of its buffers
    reading, writing = _best_seconds(source.sum, device), _best_seconds(partial(target.fill_, 2.0), device)
    return source.nbytes / min(copying, reading, writing)


@contextlib.contextmanager
def _precision(name: str) -> Iterator[None]:
    before = "highest"
    with contextlib.suppress(RuntimeError):  # it refuses to answer a script that has used the newer settings
        before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _product(type: str, side: int, device: torch.device) -> Callable[[], Any]:
    """On random numbers, since zeros draw less power and so keep a higher clock."""
    numbers = torch.randn(side, side, dtype=torch.float32, device=device)
    if type == "int8":
        a = (40 * numbers).to(torch.int8)
        return partial(torch._int_mm, a, a.T)
    if type == "fp8":
        a, one = numbers.to(torch.float8_e4m3fn), numbers.new_ones(())
        return partial(torch._scaled_mm, a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    a = numbers.to(_DTYPES.get(type, torch.float32))
    return partial(torch.mm, a, a.T, out=torch.empty_like(a))


def _product_rate(type: str, device: torch.device) -> float:
    """0 if PyTorch has no such product here."""
    best = 0.0
    with contextlib.suppress(RuntimeError, ValueError), _precision("high" if type == "tf32" else "highest"):
        for side, long_enough in SIDES.items():
            seconds = _best_seconds(_product(type, side, device), device)
            best = max(best, 2 * side**3 / seconds)
            if seconds > long_enough:
                break
    return best


def name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({(threads := torch.get_num_threads())} thread{'s' * (threads > 1)})"
    return f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def measure_limits(device: torch.device, kinds: Iterable[str]) -> Limits:
    """Arithmetic outside dots is held against a product in its own type, which is nothing but multiply-adds."""

    @cache
    def rate(type: str) -> float:
        return max(_product_rate(type, device), rate(_WIDER[type]) if type in _WIDER else 0)

    bandwidth = None
    with contextlib.suppress(RuntimeError):  # the script has left no memory, or a fault has ended the GPU's context
        bandwidth = _bandwidth(device)
    rates = {kind: rate(kind.removesuffix(" dots")) for kind in sorted(kinds)}
    return Limits(name_of(device), bandwidth, {kind: found for kind, found in rates.items() if found})
