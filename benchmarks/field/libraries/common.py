"""What the libraries' cases share. With no GPU, inputs have their real sizes but are blank, and no kernel runs."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]

HAS_GPU = torch.cuda.device_count() > 0  # which, unlike `is_available`, still allows a fork
DEVICE = "cuda" if HAS_GPU else "cpu"
BF16, FP8, FP32, INT32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int32


def rand(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    if not HAS_GPU:
        return torch.empty(shape, dtype=dtype)
    return torch.randn(shape, device=DEVICE, dtype=BF16 if dtype == FP8 else dtype).to(dtype)


def bits(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    if not HAS_GPU:
        return torch.empty(shape, dtype=dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, device=DEVICE, dtype=dtype)


def both_ways(function: Callable[..., Any], *inputs: torch.Tensor) -> Call:
    """A call that gives the function's first result, and the gradients of its inputs."""
    leaves, upstream = [x.requires_grad_() for x in inputs], []

    def call() -> list[torch.Tensor]:
        result = function(*leaves)
        out = result[0] if isinstance(result, tuple) else result
        if not upstream:
            upstream.append(rand(*out.shape, dtype=out.dtype))
        return [out, *torch.autograd.grad(out, leaves, upstream)]

    return call


def skip_init(*packages: str) -> None:
    """Lets these packages' modules be imported without running the packages' `__init__` files."""
    for package in packages:
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(f"{package} is not on PYTHONPATH: see `make bench-field`")
            sys.modules[package] = importlib.util.module_from_spec(spec)
