"""vLLM: its Triton kernels, through its own launchers and with the configurations that it ships for H100.

Only the modules in `NEEDED` are vLLM's. Every other module of the package is a stand-in, which says that the card is
an H100.
"""

from __future__ import annotations

import enum
import importlib.util
import itertools
import sys
from collections import namedtuple
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from .common import BF16, DEVICE, FP8, FP32, HAS_GPU, INT32, Call, bits, rand

ATTENTION, LAYERS, LORA = "vllm.v1.attention.ops.", "vllm.model_executor.layers.", "vllm.lora.ops.triton_ops."
MAMBA, QUANT, INVARIANT = (
    LAYERS + "mamba.ops.",
    LAYERS + "quantization.",
    "vllm.model_executor.determinism.batch_invariant",
)
NEEDED = [
    *(
        ATTENTION + name
        for name in (
            "triton_unified_attention",
            "triton_attention_helpers",
            "prefix_prefill",
            "triton_merge_attn_states",
            "triton_reshape_and_cache_flash",
        )
    ),
    *(
        MAMBA + name
        for name in (
            "mamba_ssm",
            "causal_conv1d",
            "triton_helpers",
            "ssd_combined",
            "ssd_bmm",
            "ssd_chunk_scan",
            "ssd_chunk_state",
            "ssd_state_passing",
        )
    ),
    *(QUANT + name for name in ("utils.fp8_utils", "awq_triton", "compressed_tensors.triton_scaled_mm")),
    *(LORA + name for name in ("lora_shrink_op", "lora_expand_op", "kernel_utils", "utils")),
    LAYERS + "fused_moe.fused_moe",
    LAYERS + "rotary_embedding.mrope",
    INVARIANT,
    INVARIANT + "_configs",
    "vllm.v1.sample.ops.topk_topp_triton",
    "vllm.triton_utils.allocation",
]
FILES = [
    *(f"{module.replace('.', '/')}.py" for module in NEEDED),
    "vllm/*/fused_moe/configs/E=128,N=384,*H100_80GB_HBM3*.json",
    "vllm/*/fused_moe/configs/E=256,N=128,*H100_80GB_HBM3*.json",
    "vllm/*/quantization/utils/configs/N=4608,K=7168,*H100_80GB_HBM3*.json",
    "vllm/*/mamba/*H100_80GB_HBM3*.json",
]


class StandIns:
    """Imports the `needed` modules of a package from their files. Its others hold `names`, and mocks for the rest."""

    def __init__(self, package: str, needed: Collection[str], names: Mapping[str, Any]) -> None:
        self.package, self.needed, self.names = package, needed, names
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name in self.needed:
            file = name.replace(".", "/") + ".py"
            if found := [path for folder in sys.path if (path := Path(folder, file)).exists()]:
                return importlib.util.spec_from_file_location(name, found[0])
            raise ModuleNotFoundError(f"{file} is not on PYTHONPATH")
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == self.package else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return self.names.get(name, MagicMock)

        module.__getattr__ = attribute


@cache
def _install_stand_ins() -> None:
    import triton
    import triton.language as tl

    no, yes, capability = (lambda *_: False), (lambda *_: True), namedtuple("Capability", "major minor")(9, 0)
    platform = SimpleNamespace(
        is_cuda=yes,
        is_cuda_alike=yes,
        is_rocm=no,
        is_xpu=no,
        is_cpu=no,
        is_arch_support_pdl=yes,
        fp8_dtype=lambda: FP8,
        get_device_capability=lambda: capability,
        has_device_capability=lambda wanted: wanted <= 90,
        is_device_capability=lambda wanted: wanted == 90,
        is_device_capability_family=lambda wanted: wanted == 90,
    )
    settings = dict(
        VLLM_BATCH_INVARIANT=False,
        VLLM_TUNED_CONFIG_FOLDER=None,
        VLLM_LORA_DISABLE_PDL=False,
        VLLM_LORA_ENABLE_DUAL_STREAM=False,
    )
    modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
    StandIns(
        "vllm",
        NEEDED,
        settings
        | dict(
            triton=triton,
            tl=tl,
            HAS_TRITON=True,
            current_platform=platform,
            envs=SimpleNamespace(**settings),
            init_logger=lambda name: MagicMock(),
            direct_register_custom_op=lambda **_: None,
            get_config=lambda: None,
            warn_if_moe_use_td_ineffective=lambda *_, **__: None,
            use_tensor_descriptor=no,
            resolve_moe_use_td=no,
            is_deep_gemm_e8m0_used=no,
            enable_swap_ab=lambda rows, columns: rows < 64 <= columns,
            get_device_name_as_file_name=lambda: "NVIDIA_H100_80GB_HBM3",
            num_compute_units=lambda *_: 132,
            get_max_shared_memory_bytes=lambda: 227 << 10,
            next_power_of_2=triton.next_power_of_2,
            FP8_DTYPE=FP8,
            get_fp8_min_max=lambda: (-448.0, 448.0),
            is_quantized_kv_cache=lambda name: name.startswith("fp8"),
            KVQuantMode=enum.IntEnum("KVQuantMode", modes, start=0),
            NULL_BLOCK_ID=0,
            PAD_SLOT_ID=-1,
            MoEActivation=MagicMock(),
            async_tensor_h2d=torch.tensor,
            triton_kernel_dispatcher_with_warmup=lambda **_: lambda function: function,
        ),
    )
    if not HAS_GPU:
        torch.cuda.get_device_capability = lambda *_: capability


def load(module: str) -> ModuleType:
    _install_stand_ins()
    return importlib.import_module(module)


def scales(*shape: int, dtype: torch.dtype = FP32) -> torch.Tensor:
    return (torch.rand(*shape, device=DEVICE) / 50 + 0.01).to(dtype)


def zeros(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.zeros(*shape, device=DEVICE, dtype=dtype)


def ints(values: Iterable[int], dtype: torch.dtype = INT32) -> torch.Tensor:
    return torch.tensor(list(values), device=DEVICE, dtype=dtype)


def starts(lengths: Iterable[int]) -> torch.Tensor:
    return ints(itertools.accumulate(lengths, initial=0))


def shuffled(count: int, dtype: torch.dtype = INT32) -> torch.Tensor:
    return torch.randperm(count, device=DEVICE).to(dtype)


def giving(outputs: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
    def call() -> Any:
        function(*args, **kwargs)
        return outputs

    return call


def route(tokens: int, experts: int, top_k: int, block: int) -> tuple[torch.Tensor, ...]:
    """Sends tokens to random experts. Gives the rows sorted by expert and padded, each block's expert, and a length."""
    chosen = torch.rand(tokens, experts).topk(top_k).indices.flatten()
    rows, owners = [], []
    for expert in range(experts):
        mine = (chosen == expert).nonzero().flatten().tolist()
        rows += mine + [len(chosen)] * (-len(mine) % block)
        owners += [expert] * -(-len(mine) // block)
    room = min(len(chosen) + experts * (block - 1), len(chosen) * block)
    return (
        ints(rows + [len(chosen)] * (room - len(rows))),
        ints(owners + [-1] * (-(-room // block) - len(owners))),
        ints([len(rows)]),
    )


def unified_attention(
    batch: int, new: int, context: int, heads: int = 32, width: int = 128, stored: torch.dtype = BF16, window: int = 0
) -> Call:
    module = load(ATTENTION + "triton_unified_attention")
    pages, q, one = batch * context // 16, rand(batch * new, heads, width), torch.ones(batch, 8, device=DEVICE)
    k, v = rand(pages, 2, 16, 8, width, dtype=stored).unbind(1)
    out = torch.zeros_like(q)
    return giving(
        out,
        module.unified_attention,
        q,
        k,
        v,
        out,
        starts([new] * batch),
        new,
        ints([context - 3] * batch),
        context,
        width**-0.5,
        True,
        (window - 1, 0) if window else (-1, -1),
        shuffled(pages).view(batch, -1),
        0,
        None,
        one,
        one,
        16,
        16,
        zeros(16, heads, 16, width, dtype=FP32),
        *zeros(2, 16, heads, 16, dtype=FP32),
        sinks=rand(heads) if window else None,
        kv_quant_mode=module.KVQuantMode(int(stored == FP8)),
    )


def prefix_prefill() -> Call:
    module = load(ATTENTION + "prefix_prefill")
    batch, new, old = (4, 1024, 2048)
    pages, one = batch * -(-(old + new) // 16), torch.ones((), device=DEVICE)
    q, k, v, out = *(rand(batch * new, heads, 128) for heads in (32, 8, 8)), zeros(batch * new, 32, 128)
    return giving(
        out,
        module.context_attention_fwd,
        q,
        k,
        v,
        out,
        "auto",
        rand(pages, 8, 16, 16, 8),
        rand(pages, 8, 128, 16),
        shuffled(pages).view(batch, -1),
        starts([new] * batch),
        ints([old + new] * batch),
        old + new,
        new,
        one,
        one,
    )


def merge_attn_states() -> Call:
    module, tokens = load(ATTENTION + "triton_merge_attn_states"), 4096
    out, lse = zeros(tokens, 32, 128), zeros(32, tokens, dtype=FP32)
    return giving(
        [out, lse],
        module.merge_attn_states,
        out,
        rand(tokens, 32, 128),
        rand(32, tokens, dtype=FP32),
        rand(tokens, 32, 128),
        rand(32, tokens, dtype=FP32),
        lse,
    )


def reshape_and_cache() -> Call:
    module, tokens = load(ATTENTION + "triton_reshape_and_cache_flash"), 8192
    pages, scale = zeros(tokens // 8, 2, 16, 8, 128, dtype=FP8), scales(1)
    return giving(
        pages,
        module.triton_reshape_and_cache_flash,
        rand(tokens, 8, 128),
        rand(tokens, 8, 128),
        *pages.unbind(1),
        shuffled(2 * tokens, torch.int64)[:tokens],
        "fp8",
        scale,
        scale,
    )


def fused_moe(tokens: int, kind: str | None) -> Call:
    """The gate and up projections of Qwen3-235B on 4 cards (bf16, int4), or of DeepSeek-V3 on 16 (fp8)."""
    module, fp8 = load(LAYERS + "fused_moe.fused_moe"), kind == "fp8_w8a8"
    experts, inner, hidden, block = (256, 128, 7168, [128, 128]) if fp8 else (128, 384, 4096, None)
    config = (
        dict(BLOCK_SIZE_M=64, GROUP_SIZE_M=1, SPLIT_K=1)
        if kind == "int4"
        else module.try_get_optimal_moe_config(
            (experts, 2 * inner, hidden), (experts, hidden, inner), 8, kind, tokens, block
        )
    )
    x, out = rand(tokens, hidden, dtype=FP8 if fp8 else BF16), zeros(tokens, 8, 2 * inner)
    common = None, *route(tokens, experts, 8, config["BLOCK_SIZE_M"]), False, 8, config, module.tl.bfloat16
    if kind == "int4":
        return giving(
            out,
            module.invoke_fused_moe_wna16_triton_kernel,
            x,
            bits(experts, 2 * inner, hidden // 2, dtype=torch.uint8),
            out,
            scales(experts, 2 * inner, hidden // 128, dtype=BF16),
            bits(experts, inner, hidden // 128, dtype=torch.uint8),
            *common,
            False,
            True,
            [0, 128],
        )
    factors = (scales(tokens, hidden // 128), scales(experts, 2 * inner // 128, hidden // 128)) if fp8 else (None, None)
    return giving(
        out,
        module.invoke_fused_moe_triton_kernel,
        x,
        rand(experts, 2 * inner, hidden, dtype=x.dtype),
        out,
        *factors,
        *common,
        fp8,
        False,
        False,
        False,
        False,
        block,
    )


def block_fp8_matmul(tokens: int) -> Call:
    module, (m, n, k) = load(QUANT + "utils.fp8_utils"), (tokens, 4608, 7168)
    inputs = rand(m, k, dtype=FP8), rand(n, k, dtype=FP8), scales(m, k // 128), scales(n // 128, k // 128)
    return lambda: module.w8a8_triton_block_scaled_mm(*inputs, [128, 128], BF16)


def group_quant() -> Call:
    """On rows with gaps between them, since vLLM gives contiguous ones to a CUDA kernel."""
    module, x = load(QUANT + "utils.fp8_utils"), rand(4096, 8192)[:, :7168]
    return lambda: module.per_token_group_quant_fp8(x, 128)


def scaled_mm() -> Call:
    module, (m, n, k) = load(QUANT + "compressed_tensors.triton_scaled_mm"), (2048, 6144, 4096)
    inputs = bits(m, k, dtype=torch.int8), bits(n, k, dtype=torch.int8).T, scales(m, 1), scales(n, 1)
    return lambda: module.triton_scaled_mm(*inputs, BF16)


def awq(tokens: int) -> Call:
    module, (n, k) = load(QUANT + "awq_triton"), (14336, 4096)
    weights = (
        bits(k, n // 8, dtype=INT32),
        scales(k // 128, n, dtype=torch.float16),
        bits(k // 128, n // 8, dtype=INT32),
    )
    x = rand(tokens, k, dtype=torch.float16)
    return lambda: module.awq_gemm_triton(x, *weights, 8) if tokens else module.awq_dequantize_triton(*weights)


def lora(step: str) -> Call:
    """Eight adapters of rank 16 on the query, key and value projections of Llama-8B."""
    module, (tokens, hidden) = load(f"{LORA}lora_{step}_op"), (4096, 4096)
    owners = shuffled(tokens) % 8
    batch = (
        owners,
        owners.argsort(stable=True).int(),
        ints([tokens // 8] * 8 + [0]),
        starts([tokens // 8] * 8 + [0]),
        ints([*range(8), -1]),
        torch.tensor([False]),
        torch.tensor([9]),
    )
    if step == "shrink":
        out = zeros(3, tokens, 16, dtype=FP32)
        return giving(
            out, module._lora_shrink, rand(tokens, hidden), [rand(8, 1, 16, hidden) for _ in "qkv"], out, *batch, 0.5
        )
    out, weights = (
        rand(tokens, hidden * 3 // 2),
        [rand(8, 1, width, 16) for width in (hidden, hidden // 4, hidden // 4)],
    )
    return giving(out, module._lora_expand, rand(3, tokens, 16, dtype=FP32), weights, out, *batch, add_inputs=True)


def persistent_matmul() -> Call:
    module, (m, n, k) = load(INVARIANT), (4096, 6144, 4096)
    a, b = rand(m, k), rand(n, k).T
    return lambda: module.matmul_persistent(a, b)


def mrope() -> Call:
    module, tokens = load(LAYERS + "rotary_embedding.mrope"), 8192
    q, k, angles = rand(tokens, 28 * 128), rand(tokens, 4 * 128), rand(3, tokens, 64)
    cos, sin = angles.cos(), angles.sin()
    return lambda: module.triton_mrope(q, k, cos, sin, [16, 24, 24], 128, 128, False, True)


def selective_state_update() -> Call:
    module, (batch, heads) = load(MAMBA + "mamba_ssm"), (64, 128)
    state, out = rand(batch + 1, heads, 64, 128, dtype=FP32), zeros(batch, heads, 64)

    def per_head(x: torch.Tensor, *more: int) -> torch.Tensor:
        return x.view(*x.shape, *[1] * len(more)).expand(*x.shape, *more)

    return giving(
        [out, state],
        module.selective_state_update,
        state,
        rand(batch, heads, 64),
        per_head(rand(batch, heads), 64),
        per_head(-50 * scales(heads), 64, 128),
        rand(batch, 8, 128),
        rand(batch, 8, 128),
        per_head(rand(heads), 64),
        per_head(rand(heads), 64),
        dt_softplus=True,
        state_batch_indices=shuffled(batch) + 1,
        out=out,
    )


def causal_conv1d() -> Call:
    module, (length, width) = load(MAMBA + "causal_conv1d"), (2048, 10240)
    inputs = (
        rand(4 * length, width).T,
        rand(width, 4),
        rand(width),
        rand(5, 3, width).mT,
        starts([length] * 4),
        shuffled(4) + 1,
    )
    has_state = ints([1, 0, 1, 0], torch.bool)
    return lambda: module.causal_conv1d_fn(*inputs, has_state)


def ssd() -> Call:
    module, (chunks, heads) = load(MAMBA + "ssd_combined"), (8, 128)
    tokens = 2 * chunks * 256
    out = zeros(tokens, heads, 64)
    return giving(
        out,
        module.mamba_chunk_scan_combined_varlen,
        rand(tokens, heads, 64),
        rand(tokens, heads) - 4,
        -50 * scales(heads),
        rand(tokens, 8, 128),
        rand(tokens, 8, 128),
        256,
        starts([tokens // 2] * 2),
        starts([256] * 2 * chunks),
        ints([chunks - 1, 2 * chunks - 1]),
        ints([0] * chunks + [1] * chunks),
        out,
        D=rand(heads),
        dt_bias=scales(heads),
        dt_softplus=True,
    )


def top_k_top_p() -> Call:
    module, batch, vocabulary = load("vllm.v1.sample.ops.topk_topp_triton"), 128, 128256
    logits, k, p = rand(batch, vocabulary, dtype=FP32) * 3, ints([50] * batch), torch.full((batch,), 0.9, device=DEVICE)
    tables = [
        logits.new_tensor(table) for table in (module._PERCENTILE_TO_STD_TABLE, module._NORMAL_CDF_TO_SIGMA_TABLE)
    ]
    scratch = torch.zeros_like(logits)

    def call() -> Any:
        out = logits.clone()
        module._topk_topp_kernel[batch,](
            out,
            vocabulary,
            scratch,
            *tables,
            k,
            p,
            batch,
            vocabulary,
            -float("inf"),
            TOPK_ENABLED=True,
            TOPP_ENABLED=True,
            SPLIT_COVERS_PONLY=False,
        )
        return out.softmax(1).topk(64).values

    return call


CASES = {
    "vllm top_k_top_p": top_k_top_p,
    "vllm mamba ssd": ssd,
    "vllm prefix_prefill": prefix_prefill,
    "vllm unified prefill": lambda: unified_attention(2, 2045, 2048),
    "vllm unified prefill window": lambda: unified_attention(2, 4093, 4096, heads=64, width=64, window=128),
    "vllm unified decode 2d": lambda: unified_attention(64, 1, 2048),
    "vllm unified decode 3d": lambda: unified_attention(8, 1, 8192, heads=64),
    "vllm unified decode fp8": lambda: unified_attention(64, 1, 2048, stored=FP8),
    "vllm merge_attn_states": merge_attn_states,
    "vllm reshape_and_cache fp8": reshape_and_cache,
    **{
        f"vllm fused_moe {name} {tokens}": partial(fused_moe, tokens, kind)
        for name, kind in (("bf16", None), ("fp8", "fp8_w8a8"))
        for tokens in (16, 256, 4096)
    },
    "vllm fused_moe int4 256": lambda: fused_moe(256, "int4"),
    "vllm block_fp8_matmul 64": lambda: block_fp8_matmul(64),
    "vllm block_fp8_matmul 4096": lambda: block_fp8_matmul(4096),
    "vllm group_quant fp8": group_quant,
    "vllm scaled_mm int8": scaled_mm,
    "vllm awq gemm 32": lambda: awq(32),
    "vllm awq dequantize": lambda: awq(0),
    "vllm lora shrink": lambda: lora("shrink"),
    "vllm lora expand": lambda: lora("expand"),
    "vllm persistent_matmul": persistent_matmul,
    "vllm mrope": mrope,
    "vllm mamba state_update": selective_state_update,
    "vllm mamba causal_conv1d": causal_conv1d,
}
