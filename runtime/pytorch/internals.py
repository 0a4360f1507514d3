"""The private names of PyTorch that `backend="tilewright"` and `wrap_triton` rest on, and the only way to them.

`internals.Name` imports one on first use. A release of PyTorch that has moved it gets an error that says so.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

TESTED_RELEASES = "2.11 and 2.13"

_FOR_OPERATORS = {
    "wrap_triton": "torch._library.triton:wrap_triton",
    "is_wrap_triton_enabled": "torch._library.triton:is_wrap_triton_enabled",
    "TracingContext": "torch._guards:TracingContext",
    "save_autograd_graphs": "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save",
    "find_written_inputs": "torch._higher_order_ops.utils:check_input_alias_and_mutation_return_outputs",
}
FOR_INDUCTOR = {
    # Compiling a graph
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "config": "torch._inductor:config",
    "register_backend": "torch._dynamo:register_backend",
    "InductorOptions": "torch:_TorchCompileInductorWrapper",
    "reset_cudagraph_trees": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    "InductorChoices": "torch._inductor.choices:InductorChoices",
    "V": "torch._inductor.virtualized:V",
    "Pointwise": "torch._inductor.ir:Pointwise",
    "mark_reuse": "torch._inductor.ir:StorageBox.mark_reuse",
    # Loading the code that it generates
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "PyCodeCache": "torch._inductor.codecache:PyCodeCache",
    "triton_helpers": "torch._inductor.runtime:triton_helpers",
    "grid_types": "torch._inductor.runtime:triton_heuristics",
    "LARGEST_BLOCKS": "torch._inductor.runtime.hints:TRITON_MAX_BLOCK",
    "AutotuneHint": "torch._inductor.runtime.hints:AutotuneHint",
    "DeviceProperties": "torch._inductor.runtime.hints:DeviceProperties",
    "ReductionHint": "torch._inductor.runtime.hints:ReductionHint",
    "TileHint": "torch._inductor.runtime.hints:TileHint",
    "find_benchmarked_kernel": "torch._inductor.wrapper_benchmark:get_triton_kernel",
    # Where Inductor names Triton, asks whether it is there, or imports it
    "kernel_imports": "torch._inductor.codegen.triton:TritonKernel.gen_common_triton_imports",
    "write_wrapper_imports": "torch._inductor.codegen.wrapper:PythonWrapperCodegen.write_triton_header_once",
    "compiler_hash": "torch.utils._triton:triton_hash_with_backend",
    "scheduler_has_triton": "torch._inductor.scheduler:has_triton",
    "padding_has_triton": "torch._inductor.fx_passes.pad_mm:has_triton",
    "TemplateConfig": "torch._inductor.template_heuristics.triton:TritonConfig",
    "default_stages": "torch._inductor.template_heuristics.triton:get_backend_num_stages",
    "gpu_timer": "torch._inductor.runtime.benchmarking:TritonBenchmarker.triton_do_bench",
    "write_split_scan": "torch._inductor.codegen.triton_split_scan:TritonSplitScanKernel.scan",
    "time_fusion": "torch._inductor.scheduler:Scheduler.speedup_by_fusion",
    "time_combination": "torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel",
    "lower_flex_attention": "torch._inductor.kernel.flex.flex_attention:flex_attention",
    "split_flex_decoding": "torch._inductor.kernel.flex.flex_decoding:get_split_k",
    "lower_flex_attention_to_cpp": "torch._inductor.kernel.flex.flex_attention:lower_cpu",
    # What we correct in its kernels
    "index_dtype": "torch._inductor.codegen.simd_kernel_features:SIMDKernelFeatures.select_index_dtype",
    "fits_32_bits": "torch._inductor.codegen.simd:SIMDScheduling.can_use_32bit_indexing",
    "divide_sizes": "torch._inductor.codegen.triton:TritonPrinter._print_IntTrueDiv",
    "sign_bit": "torch._inductor.codegen.triton:TritonOverrides.signbit",
    "suits_flex_decoding": "torch._inductor.kernel.flex.flex_attention:_use_flex_decoding",
    "negate": "torch._inductor.codegen.triton:TritonOverrides.neg",
    "bitcast": "torch._inductor.codegen.triton:TritonOverrides.to_dtype_bitcast",
    "lacks_atomic_add": "torch._inductor.lowering:needs_fallback_due_to_atomic_add_limitations",
    "cpu_stream": "torch._inductor.codegen.cpu_device_op_overrides:CpuDeviceOpOverrides.import_get_raw_stream_as",
    "cpu_guard": "torch._inductor.codegen.cpu_device_op_overrides:CpuDeviceOpOverrides.device_guard",
    "is_scattered_by_pytorch": "torch._inductor.lowering:use_scatter_fallback",
}
_PLACES = _FOR_OPERATORS | FOR_INDUCTOR


class UnsupportedPyTorch(RuntimeError):
    def __init__(self, missing: str) -> None:
        super().__init__(
            f"PyTorch {torch.__version__} does not have {missing}, which Tilewright needs for this. "
            f"Tilewright is tested with PyTorch {TESTED_RELEASES}: install one of those, or a newer Tilewright"
        )


def _owner(name: str) -> tuple[Any, str]:
    """The module or class that has it, and what it is called there."""
    module, _, path = _PLACES[name].partition(":")
    *parents, last = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(module))
        if not hasattr(owner, last):
            importlib.import_module(f"{module}.{path}")
    except (ImportError, AttributeError) as error:
        raise UnsupportedPyTorch(f"{module}.{path}") from error
    return owner, last


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    return getattr(*_owner(name))


def replace(name: str, make: Callable[[Any], Any]) -> None:
    """Put `make(original)` in its place, for the rest of the process. A class's member is passed unbound."""
    owner, attribute = _owner(name)
    setattr(owner, attribute, make(inspect.getattr_static(owner, attribute)))


def rewrite(name: str, make: Callable[[Any], Any]) -> None:
    """As `replace`, for a function that others already hold: it stays the same object, and gets other code."""
    function = getattr(*_owner(name))
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def forward(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
        return _replacement(*args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__.replace(co_name=function.__name__), None
    function.__kwdefaults__ = {"_replacement": make(original)}
