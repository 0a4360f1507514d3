"""mamba-ssm: the Triton kernels of Mamba-2 and Mamba-3, forward and backward."""

from __future__ import annotations

import contextlib
import importlib.util
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

from .common import HAS_GPU, Call, both_ways, rand, skip_init

KERNELS = "mamba_ssm.ops.triton."
FILES = ["mamba_ssm/__init__.py", "mamba_ssm/ops/__init__.py", "mamba_ssm/ops/triton/*.py", "mamba_ssm/utils/*.py"]
B, T, H, P, N = 4, 4096, 32, 64, 128


def load(module: str) -> ModuleType:
    """Without the package's `__init__`, which needs its CUDA extension."""
    skip_init("mamba_ssm")
    if not HAS_GPU:
        torch.cuda.device = lambda _: contextlib.nullcontext()
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=132)
    return importlib.import_module(module)


def mamba2() -> Call:
    scan, single = load(KERNELS + "ssd_combined").mamba_chunk_scan_combined, torch.float32
    return both_ways(
        lambda x, dt, a, b, c, d, bias: scan(x, dt, a, b, c, 256, D=d, dt_bias=bias, dt_softplus=True),
        rand(B, T, H, P),
        rand(B, T, H),
        -rand(H, dtype=single).exp(),
        rand(B, T, 1, N),
        rand(B, T, 1, N),
        rand(H, dtype=single),
        rand(H, dtype=single) - 4,
    )


def mamba3() -> Call:
    """Needs an NVIDIA card: it has inline assembly, and its host code asks for CUDA tensors."""
    scan, single = load(KERNELS + "mamba3.mamba3_siso_combined").mamba3_siso_combined, torch.float32
    step = F.softplus(rand(B, H, T, dtype=single) - 3)
    return both_ways(
        scan,
        rand(B, T, 1, N),
        rand(B, T, 1, N),
        rand(B, T, H, P),
        -step,
        step,
        rand(B, H, T),
        rand(H, N, dtype=single),
        rand(H, N, dtype=single),
        rand(B, T, H, N // 4, dtype=single),
        rand(H, dtype=single),
        rand(B, T, H, P),
    )


def gated_rms_norm() -> Call:
    norm, width = load(KERNELS + "layernorm_gated").rmsnorm_fn, 80 * P
    return both_ways(
        lambda x, w, z: norm(x, w, None, z, norm_before_gate=False), rand(B * T, width), rand(width), rand(B * T, width)
    )


CASES = {"mamba2 ssd": mamba2, "mamba3 siso": mamba3, "mamba gated rms_norm 5120": gated_rms_norm}
