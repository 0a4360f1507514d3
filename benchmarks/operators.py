"""`tilewright.ops` against PyTorch where a model is served: one query, a few rows, and the host's time for a call.

    python -m benchmarks.operators [REGEX]

Results are checked first. On the CPU a call's time includes its work, which in the `host` rows is next to none.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops

from .harness import ROUNDS, RUNS, timings

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
HOST_CALLS = 100  # few enough that the card's queue never fills

Row = tuple[str, Callable[..., Any], Callable[..., Any], Callable[[], tuple[Any, ...]]]  # ours, theirs, the arguments


def _rand(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def _tensors(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(_rand(*shape) for shape in shapes)


def _device_rows() -> Iterator[Row]:
    attention = [partial(module.scaled_dot_product_attention, enable_gqa=True) for module in (ops, F)]
    for batch, keys, key_heads, width in [
        (1, 32768, 8, 128), (32, 4096, 8, 128), (8, 2048, 8, 128), (1, 2000, 8, 128), (4, 4096, 32, 128),
        (6, 5000, 4, 64),
    ]:  # fmt: skip
        shapes = (batch, 32, 1, width), *[(batch, key_heads, keys, width)] * 2
        yield f"attention {batch}x{keys} h32/{key_heads} d{width}", *attention, partial(_tensors, *shapes)
    for columns, depth in (4096, 14336), (14336, 4096), (4096, 4096), (1024, 4096), (5120, 13824), (3584, 3584):
        for rows in 1, 16, 48, 128, 256:
            shapes = (rows, depth), (columns, depth)
            yield f"linear {rows}x{columns}x{depth}", ops.linear, F.linear, partial(_tensors, *shapes)


def _host_rows() -> Iterator[Row]:
    arguments = {
        "linear": lambda: _tensors((2, 8, 64), (64, 64)),
        "matmul": lambda: _tensors((16, 64), (64, 64)),
        "softmax": lambda: (_rand(16, 64), -1),
        "layer_norm": lambda: (_rand(16, 64), (64,), _rand(64), _rand(64)),
        "rms_norm": lambda: (_rand(16, 64), (64,), _rand(64)),
        "scaled_dot_product_attention": lambda: _tensors(*[(1, 1, 16, 64)] * 3),
        "cross_entropy": lambda: (_rand(16, 64), torch.arange(16, device=DEVICE)),
    }
    for name, make in arguments.items():
        for mode in "host", "host, with autograd,":
            yield f"{mode} {name}", getattr(ops, name), getattr(torch if name == "matmul" else F, name), make


def _host_seconds(call: Callable[[], Any]) -> list[float]:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(HOST_CALLS):
        call()
    return [(time.perf_counter() - start) / HOST_CALLS]


def _micros(name: str, calls: list[Callable[[], Any]]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS * (15 if name.startswith("host") else 1)):
        for found, call in zip(samples, calls):
            found += _host_seconds(call) if name.startswith("host") else timings(call, DEVICE, RUNS)
    return [statistics.median(found) * 1e6 for found in samples]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose names match")
    pattern, failed = parser.parse_args().pattern, False
    print(f"{'microseconds':52}{'PyTorch':>9}{'ops':>9}   speed over PyTorch's")
    for name, ours, theirs, make in (*_host_rows(), *_device_rows()):
        if not re.search(pattern, name):
            continue
        arguments = make()
        arguments[0].requires_grad_("autograd" in name)
        calls = [partial(function, *arguments) for function in (theirs, ours)]
        wanted = calls[0]().float()
        if not all((calls[1]() - wanted).norm() < 0.02 * wanted.norm() for _ in range(5)):  # the last are replays
            print(f"{name:52} WRONG")
            failed = True
            continue
        their_time, our_time = _micros(name, calls)
        print(f"{name:52}{their_time:9.1f}{our_time:9.1f}   {their_time / our_time:.2f}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
