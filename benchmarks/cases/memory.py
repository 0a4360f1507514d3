"""The rows that are bound by memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from tilewright import cdiv, next_power_of_2

from . import NO_SLOWER, Case, Config, Goal, Inputs, Launch, Row

ODD_ROWS = Goal({"Triton": 1.7, "copy": 0.85}, either=True)


def _case(
    make: Inputs,
    launch: Callable[[Config], Launch],
    outputs: Sequence[torch.Tensor],
    reference: Callable[[], Sequence[torch.Tensor]],
    moved: int,
) -> Case:
    source, copy = (make.empty(moved // 8, dtype=torch.float32) for _ in range(2))
    peers = {"PyTorch": [reference], "copy": [lambda: copy.copy_(source), lambda: torch.neg(source, out=copy)]}
    return Case(lambda config: [launch(config)], outputs, reference, peers, moved)


def add(kernel: str, n: int, make: Inputs) -> Case:
    x, y, out = (make.normal(n, dtype=torch.float32) for _ in range(3))

    def launch(config: Config) -> Launch:
        programs = cdiv(n, config["BLOCK"]) if kernel == "add" else 32 * make.multiprocessors
        return Launch(f"rows.{kernel}", (programs,), (x, y, out, n), config)

    return _case(make, launch, [out], lambda: [x + y], 3 * x.nbytes)


def softmax(spelling: str, rows: int, n: int, make: Inputs) -> Case:
    x, out = make.normal(rows, n), make.empty(rows, n)
    launch = partial(Launch, f"rows.softmax_{spelling}", (rows,), (x, out, n, n))
    return _case(make, launch, [out], lambda: [torch.softmax(x, -1)], 2 * x.nbytes)


def rms_norm(spelling: str, rows: int, n: int, make: Inputs) -> Case:
    x, weight, out = make.normal(rows, n), make.normal(n), make.empty(rows, n)
    launch = partial(Launch, f"rows.rms_norm_{spelling}", (rows,), (x, weight, out, n, n, 1e-5))
    return _case(make, launch, [out], lambda: [F.rms_norm(x, (n,), weight, 1e-5)], 2 * x.nbytes)


def cross_entropy(spelling: str, rows: int, n: int, make: Inputs) -> Case:
    x = make.normal(rows, n)
    labels = make.computed(lambda: torch.randint(n, (rows,)), rows, dtype=torch.int64)
    outputs = [make.empty(rows, dtype=torch.float32)] + [make.empty(rows, n)] * (spelling == "gradient")

    def reference() -> list[torch.Tensor]:
        logits = x.detach().requires_grad_(spelling == "gradient")
        losses = F.cross_entropy(logits, labels, reduction="none")
        return [losses.detach(), *(torch.autograd.grad(losses.sum(), logits) if spelling == "gradient" else [])]

    launch = partial(Launch, f"rows.cross_entropy_{spelling}", (rows,), (x, labels, *outputs, n, n))
    return _case(make, launch, outputs, reference, len(outputs) * x.nbytes)


def transpose(kernel: str, m: int, n: int, make: Inputs) -> Case:
    x, out = make.normal(m, n), make.empty(n, m)

    def launch(config: Config) -> Launch:
        return Launch(f"rows.{kernel}", (cdiv(m, config["BM"]), cdiv(n, config["BN"])), (x, out, m, n), config)

    return _case(make, launch, [out], lambda: [x.T.contiguous()], 2 * x.nbytes)


def _row_configs(spelling: str, n: int) -> list[Config]:
    if spelling != "whole":
        return [
            {"BLOCK": block, "num_warps": warps} for block, warps in [(2048, 4), (4096, 8), (8192, 16), (16384, 32)]
        ]
    block = next_power_of_2(n)
    warps = [4, 8, 16] if block <= 4096 else [8, 16, 32] if block <= 16384 else [16, 32]
    return [{"BLOCK": block, "num_warps": count} for count in warps]


def rows(tiny: bool) -> Iterator[Row]:
    configs = [{"BLOCK": 1024, "num_warps": 4}, {"BLOCK": 4096, "num_warps": 8}]
    for kernel in ("add", "add_strided_grid"):
        yield Row(f"{kernel} 2^27", partial(add, kernel, 5000 if tiny else 2**27), configs, NO_SLOWER, "GB/s", "add")
    for build in (softmax, rms_norm, cross_entropy):
        for count, n in [(32768, 4096), (16384, 12345), (4096, 50257)]:
            for spelling in ["whole", "looped"] + ["gradient"] * (build is cross_entropy):
                yield Row(
                    f"{build.__name__} {count}x{n} {spelling}",
                    partial(build, spelling, 3 if tiny else count, n),
                    _row_configs(spelling, n),
                    ODD_ROWS if n % 2 else NO_SLOWER,
                    "GB/s",
                    build.__name__.replace("_", " ") + (", odd rows" if n % 2 else ""),
                )
    configs = [{"BM": m, "BN": n, "num_warps": warps} for m, n, warps in [(64, 64, 4), (64, 128, 8), (128, 128, 8)]]
    for kernel in ("transpose", "transpose_by_strides"):
        build_case = partial(transpose, kernel, *((144, 80) if tiny else (8192, 16384)))
        yield Row(f"{kernel} 8192x16384", build_case, configs, NO_SLOWER, "GB/s", "transpose")
