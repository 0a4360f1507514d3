"""Loads kernels and launches them, through NVIDIA's cuda-bindings."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch

from ...compiler.ir.numbers import bits_of
from ...compiler.ir.types import DType
from ..bindings import checked, importing
from ..interface import Artifact, Launch
from ..packing import format_of, is_narrow_float, new_buffer
from .copies.tensor_maps import MAP_BYTES, TensorMap, pitch_source
from .targets import PLENTY_OF_BLOCKS, WARP

_CONFIG = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, and no attributes
_EX_VERSION = 11080  # of the driver API that brought cuLaunchKernelEx


@cache
def _api() -> Any:
    with importing("NVIDIA", "cuda-bindings", "cuda.bindings.driver"):
        from cuda.bindings import driver
    return driver


_call = checked(_api)


@cache
def _context(index: int) -> Any:
    """The one that PyTorch uses."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _current(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@cache
def _launch_kernel() -> Callable[..., int]:
    """cuLaunchKernelEx as a bare pointer: the binding's own wrapper spends microseconds on its arguments."""
    address = _call("cuGetProcAddress", b"cuLaunchKernelEx", _EX_VERSION, 0)
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = None  # type: ignore[assignment]
    return function


def _encoder(description: TensorMap, base: int, index: int) -> Callable[[int], bytes]:
    api = _api()
    element = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * description.itemsize}")
    swizzle = f"{description.swizzle}B" if description.swizzle > 16 else "NONE"

    @lru_cache(maxsize=64)
    @_current(index)
    def encode(pitch: int) -> bytes:
        encoded = _call(
            "cuTensorMapEncodeTiled",
            *(element, len(description.box), base),
            [api.cuuint64_t(extent) for extent in description.extents],
            [api.cuuint64_t(stride) for stride in description.strides(pitch)],
            [api.cuuint32_t(size) for size in description.box],
            [api.cuuint32_t(1)] * len(description.box),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), MAP_BYTES)

    return encode


def load(artifact: Artifact, device: torch.device, native: bool) -> Launch:
    """A cubin needs its own architecture and a driver as new as its assembler; failing that, the PTX is loaded."""
    api, metadata = _api(), artifact.metadata
    index = torch.cuda.current_device() if device.index is None else device.index
    attribute, threads, shared = api.CUfunction_attribute, metadata["threads"], metadata["shared"]
    names: dict[str, Any] = {}
    with _current(index):
        failed, module = api.cuModuleLoadData(artifact.binary) if native else (True, None)
        if failed:
            module = _call("cuModuleLoadData", artifact.asm["ptx"].encode() + b"\0")
        function = _call("cuModuleGetFunction", module, metadata["symbol"].encode())
        _call("cuFuncSetAttribute", function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        registers = _call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
        local_bytes = _call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function)
        if metadata["persistent"]:
            resident = _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)
            names["resident"] = max(1, resident) * torch.cuda.get_device_properties(index).multi_processor_count
        maps = [TensorMap(**fields) for fields in metadata["tensor_maps"]]
        base = int(_call("cuModuleGetGlobal", module, b"map_base")) if maps else 0
    names |= {f"map{n}": _encoder(description, base, index) for n, description in enumerate(maps)}
    launch = _launcher(metadata, maps, int(function), index, names)
    launch.n_regs, launch.n_spills = registers, local_bytes // 4
    return launch


def _launcher(metadata: dict[str, Any], maps: list[TensorMap], function: int, index: int, names: dict[str, Any]) -> Any:
    """Generates the function that packs the configuration and the arguments into one buffer, and calls the driver."""
    arguments, fields = [f"a{n}" for n in range(len(metadata["parameters"]))], []
    for argument, type in zip(arguments, metadata["parameters"]):
        if is_narrow_float(type):
            names[f"type_{argument}"] = DType(type)
        fields.append((format_of(type), f"bits_of({argument}, type_{argument})" if is_narrow_float(type) else argument))
    # Metadata may come from a bundle's file, and nothing of it but numbers may reach the source.
    threads, shared, cluster = (int(metadata[name]) for name in ("threads", "shared", "cluster"))
    grid, block, packing = "x, y, z", f"{threads}, 1, 1, {shared}", ""
    if metadata.get("packed"):
        most = threads // WARP
        packing = f"packed = min(x * y * z // {PLENTY_OF_BLOCKS} or 1, x, {most})"
        fields += [("i", "x"), ("i", "packed")]
        grid, block = "(x + packed - 1) // packed, y, z", f"{WARP} * packed, 1, 1, {shared // most} * packed"
    if metadata["persistent"]:
        fields += [("i", axis) for axis in "xyz"]
        grid = f"min(x * y * z + {cluster - 1}, resident) & -{cluster}, 1, 1"
    fields += [(f"{MAP_BYTES}s", f"map{n}({pitch_source(description.pitch)})") for n, description in enumerate(maps)]
    formats = [format for format, _ in fields]
    call, handle = _launch_kernel(), ctypes.c_void_p(function)

    def retry(buffer: Any, pointers: Any) -> None:
        """The usual reason for a failure is that this thread has another device's context, or none yet."""
        with _current(index):
            if status := call(buffer, handle, pointers, None):
                raise RuntimeError(f"the launch of {metadata['symbol']} failed with {_api().CUresult(status).name}")

    # Each call takes a buffer out of `idle`, so that threads never share one.
    source = f"""
def launch(x, y, z, {", ".join(arguments)}):
    try:
        taken = idle.pop()
    except IndexError:
        taken = new_buffer()
    buffer, pointers = taken
    {packing}
    pack(buffer, 0, {grid}, {block}, stream({index}), 0, 0,
         {", ".join(value for _, value in fields)})
    if call(buffer, handle, pointers, None):
        retry(buffer, pointers)
    idle.append(taken)
"""
    names |= {"idle": [], "new_buffer": partial(new_buffer, formats, _CONFIG), "call": call, "handle": handle}
    names["pack"] = struct.Struct(_CONFIG + "".join(formats)).pack_into
    names |= {"retry": retry, "stream": torch._C._cuda_getCurrentRawStream, "bits_of": bits_of}
    exec(source, names)
    return names["launch"]
