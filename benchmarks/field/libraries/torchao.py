"""torchao: the quantisers and matrix products of its fp8 and int8 training recipes."""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import Any

import torch

from .common import Call, bits, rand, skip_init

BLOCKWISE = "torchao.prototype.blockwise_fp8_training.kernels"
INT8 = "torchao.prototype.quantized_training.int8_mm"
FILES = [f"{module.replace('.', '/')}.py" for module in (BLOCKWISE, INT8, "torchao.float8.config", "torchao.utils")]
M, N, K = 8192, 4096, 4096


def load(module: str) -> ModuleType:
    """Without the `__init__` files, which import most of torchao, and with kernels launched directly."""
    torch.library.wrap_triton = lambda kernel: kernel
    skip_init("torchao", "torchao.float8", "torchao.prototype", module.rpartition(".")[0])
    return importlib.import_module(module)


def fp8_forward() -> Call:
    ops, x, w = load(BLOCKWISE), rand(M, K), rand(N, K)

    def call() -> Any:
        x8, x_scale = ops.triton_fp8_blockwise_act_quant_lhs(x)
        w8, w_scale = ops.triton_fp8_blockwise_weight_quant_transposed_rhs(w)
        return ops.triton_fp8_gemm_1x128_128x128(x8, w8, x_scale, w_scale, out_dtype=torch.bfloat16)

    return call


def fp8_weight_gradient() -> Call:
    ops, x, upstream = load(BLOCKWISE), rand(M, K), rand(M, N)

    def call() -> Any:
        g8, g_scale = ops.triton_fp8_blockwise_act_quant_transposed_lhs(upstream)
        x8, x_scale = ops.triton_fp8_blockwise_act_quant_rhs(x)
        return ops.triton_fp8_gemm_1x128_128x1(g8, x8, g_scale, x_scale, out_dtype=torch.bfloat16)

    return call


def int8_product() -> Call:
    ops = load(INT8)
    x, w = (bits(rows, K, dtype=torch.int8) for rows in (M, N))
    x_scale, w_scale = rand(M), rand(N)
    return lambda: ops.scaled_int8_mm_cuda(x, w.T, x_scale, w_scale)


CASES = {
    "torchao blockwise fp8 forward": fp8_forward,
    "torchao blockwise fp8 weight gradient": fp8_weight_gradient,
    "torchao scaled int8 product": int8_product,
}
