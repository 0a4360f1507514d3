"""Loads kernels and launches them, through NVIDIA's cuda-bindings."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import CodeType
from typing import Any

import torch

from ...compiler.ir.numbers import bits_of
from ...compiler.ir.types import DType
from ..bindings import checked, importing
from ..interface import Artifact, Launch
from ..packing import format_of, is_narrow_float, new_buffer
from .copies.tensor_maps import MAP_BYTES, TensorMap, pitch_source
from .grid import shapes

_CONFIG = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count
_STREAM_WORD = 4  # the stream's place in it, in words of 8 bytes
_EX_VERSION = 11080  # of the driver API that brought cuLaunchKernelEx
_DEPENDENT_VERSION = 12030  # from which a CUDA graph can hold a dependent launch
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute: what it is, and up to three numbers
_COOPERATIVE, _CLUSTER_SIZE, _MAY_START_EARLY = 2, 4, 6  # of CUlaunchAttributeID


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


@cache
def _attributes(cooperative: bool, dependent: bool, shares: int = 1) -> tuple[int, int, Any]:
    """The address of a launch's attributes, their count, and the memory, which the cache keeps alive."""
    dependent = dependent and _call("cuDriverGetVersion") >= _DEPENDENT_VERSION
    wanted = [(_COOPERATIVE, 1, 0, 0)] * cooperative + [(_MAY_START_EARLY, 1, 0, 0)] * dependent
    wanted += [(_CLUSTER_SIZE, shares, 1, 1)] * (shares > 1)
    memory = (ctypes.c_uint64 * (len(wanted) * _ATTRIBUTE.size // 8))()
    for n, attribute in enumerate(wanted):
        _ATTRIBUTE.pack_into(memory, n * _ATTRIBUTE.size, *attribute)
    return ctypes.addressof(memory) if wanted else 0, len(wanted), memory


def _clusters_at_once(function: Any, threads: int, shared: int, blocks: int) -> int:
    api = _api()
    size, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    size.id = api.CUlaunchAttributeID(_CLUSTER_SIZE)
    size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = blocks, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared, [size], 1
    failed, count = api.cuOccupancyMaxActiveClusters(function, config)
    return 0 if failed else count  # a small partition of a card has no room for such a cluster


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
        multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
        if metadata.get("split"):
            at_once = partial(_clusters_at_once, function, threads, shared)
            room = {shares: min(at_once(shares), multiprocessors // shares) for shares in shapes.SHARES}
            names["shares_for"] = partial(shapes.shares_for, room)
        if metadata["persistent"]:
            resident = _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)
            names["resident"] = max(1, resident) * multiprocessors
        maps = [TensorMap(**fields) for fields in metadata["tensor_maps"]]
        base = int(_call("cuModuleGetGlobal", module, b"map_base")) if maps else 0
    names |= {f"map{n}": _encoder(description, base, index) for n, description in enumerate(maps)}
    launch = _launcher(metadata, maps, int(function), index, names)
    launch.n_regs, launch.n_spills = registers, local_bytes // 4
    return launch


def _launch_source(parameters: Sequence[str], parts: str, filling: str) -> str:
    """Each call takes a buffer out of `idle`, so that threads never share one. `parts` names what `new_buffer` gives,
    with `buffer` and `pointers` among them, and `filling` is the statements that write this launch into it."""
    return f"""
def launch({", ".join(parameters)}):
    try:
        taken = idle.pop()
    except IndexError:
        taken = new_buffer()
    {parts} = taken{filling}
    if call(buffer, handle, pointers, None):
        retry(buffer, pointers)
    idle.append(taken)
"""


def _launcher(metadata: dict[str, Any], maps: list[TensorMap], function: int, index: int, names: dict[str, Any]) -> Any:
    """Generates the function that packs the configuration and the arguments into one buffer, and calls the driver."""
    arguments, fields = [f"a{n}" for n in range(len(metadata["parameters"]))], []
    for argument, type in zip(arguments, metadata["parameters"]):
        if is_narrow_float(type):
            names[f"type_{argument}"] = DType(type)
        fields.append((format_of(type), f"bits_of({argument}, type_{argument})" if is_narrow_float(type) else argument))
    shape, check = shapes.shaping(metadata, arguments), ""
    fields += [("i", value) for value in shape.added]
    kind = bool(metadata.get("cooperative")), bool(metadata.get("dependent"))
    attributes = "{:d}, {:d}".format(*_attributes(*kind))
    if metadata["persistent"]:
        check = f"if programs > {shapes.MOST_PERSISTENT_PROGRAMS}: refuse(programs)"
    if metadata.get("split"):
        names["attributes"] = {shares: _attributes(*kind, shares)[:2] for shares in (1, *shapes.SHARES)}
        attributes = f"*attributes[{shape.cluster}]"
    passed = [value for _, value in fields]  # a pitch may follow from the grid's size too
    fields += [(f"{MAP_BYTES}s", f"map{n}({pitch_source(each.pitch, passed)})") for n, each in enumerate(maps)]
    formats = [format for format, _ in fields]
    call, handle = _launch_kernel(), ctypes.c_void_p(function)

    def retry(buffer: Any, pointers: Any) -> None:
        """The usual reason for a failure is that this thread has another device's context, or none yet."""
        with _current(index):
            if status := call(buffer, handle, pointers, None):
                raise RuntimeError(f"the launch of {metadata['symbol']} failed with {_api().CUresult(status).name}")

    def refuse(programs: int) -> None:
        advice = 'launch it in parts, or with disable="persistent-programs"'
        raise ValueError(f"{programs} programs are too many for one launch of {metadata['symbol']}: {advice}")

    packing = f"""
    {shape.first}
    {check}
    pack(buffer, 0, {shape.grid}, {shape.threads}, 1, 1, {shape.shared}, stream({index}), {attributes},
         {", ".join(value for _, value in fields)})"""
    parameters = ["x", "y", "z", *arguments]
    source = f"def fill(buffer, {', '.join(parameters)}):{packing}\n"
    source += _launch_source(parameters, "buffer, pointers", packing)
    names |= {"idle": [], "new_buffer": partial(new_buffer, formats, _CONFIG), "call": call, "handle": handle}
    names["pack"] = struct.Struct(_CONFIG + "".join(formats)).pack_into
    names |= {"retry": retry, "refuse": refuse, "stream": torch._C._cuda_getCurrentRawStream, "bits_of": bits_of}
    exec(source, names)
    names["launch"].prepare = partial(_prepared_launch, names, index)
    return names["launch"]


def _prepared_launch(names: dict[str, Any], index: int, grid: Sequence[int], numbers: Sequence[Any]) -> Launch:
    """See `interface.Launch`. A buffer is filled once, and a launch writes only the stream and the open addresses."""
    open_places = [n for n, number in enumerate(numbers) if number is None]

    def new_buffer() -> tuple[Any, ...]:
        buffer, pointers = names["new_buffer"]()
        names["fill"](buffer, *grid, *(0 if number is None else number for number in numbers))
        return memoryview(buffer).cast("B").cast("Q"), ctypes.byref(buffer), ctypes.byref(pointers), pointers

    words, *_, pointers = first = new_buffer()
    start = ctypes.addressof(words.obj)
    patching = f"""
    words[{_STREAM_WORD}] = stream({index})
    {"; ".join(f"words[{(pointers[n] - start) // 8}] = a{n}" for n in open_places)}"""
    source = _launch_source([f"a{n}" for n in open_places], "words, buffer, pointers, _", patching)
    scope: dict[str, Any] = {"idle": [first], "new_buffer": new_buffer}
    scope |= {name: names[name] for name in ("call", "retry", "stream")}
    scope["handle"] = ctypes.c_void_p.from_param(names["handle"].value)
    exec(_compiled(source), scope)
    return scope["launch"]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tilewright launch>", "exec")
