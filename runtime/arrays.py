"""Other libraries' arrays, seen as tensors over the same memory, so that the rest of the runtime knows only tensors.

An array describes itself in one of three ways: it is NumPy's, or it offers DLPack, or `__cuda_array_interface__`.
PyTorch's own importers will not do, because they drop or refuse the flag that says an array is read-only.
"""

from __future__ import annotations

import ctypes
import math
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

_HOST = torch.device("cpu")
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib")  # their DLPack exports do not say so
_MASKED = "a kernel cannot take a masked array: pass its data and its mask apart"

# From dlpack.h: DLDeviceType, DLDataTypeCode with the number of bits, and the flags of DLManagedTensorVersioned.
_DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "cuda", 11: "cpu", 13: "cuda"}
_DTYPE_NAMES = {(code, bits): f"{name}{bits}" for code, name in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)}
_DTYPE_NAMES |= {(2, 16): "float16", (2, 32): "float32", (2, 64): "float64", (4, 16): "bfloat16", (6, 8): "bool"}
_DTYPE_NAMES |= {(10, 8): "float8_e4m3fn", (11, 8): "float8_e4m3fnuz", (12, 8): "float8_e5m2"}
_DTYPE_NAMES |= {(13, 8): "float8_e5m2fnuz"}
_READ_ONLY, _IS_COPIED = 1, 2
_LEGACY_DEFAULT_STREAM = 1  # as both protocols number it; to PyTorch it is 0

_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.values()}  # NumPy and ml_dtypes use the same names


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class Export:
    """What an array says of itself."""

    owner: Any  # keeps the memory alive
    address: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int] | None  # in bytes; None if the array is contiguous
    device: torch.device
    is_read_only: bool
    stream: int | None = None  # the one on which its library queues work on it, if it says
    allocation: tuple[int, int] | None = None  # the first byte and the end of what it is a view of, if that is known


def is_array(value: Any) -> bool:
    """Whether this is an array that is not PyTorch's."""
    if value is None or isinstance(value, (int, float, torch.Tensor, np.generic, type)):
        return False
    return hasattr(type(value), "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _dtype_of(dtype: np.dtype[Any]) -> torch.dtype:
    found = _DTYPES.get(dtype.type.__name__) or _DTYPES.get(dtype.name)  # `name` is slow
    if found is None or not dtype.isnative:
        raise TypeError(f"kernels have no type for {dtype}: convert the array, or pass a `.view()` of it as integers")
    return found


def _from_numpy(array: np.ndarray) -> Export:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise TypeError(_MASKED)
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    address, is_read_only = array.ctypes.data, not array.flags.writeable
    export = Export(array, address, _dtype_of(array.dtype), array.shape, array.strides, _HOST, is_read_only)
    if whole is not array and whole.flags.forc:
        export.allocation = whole.ctypes.data, whole.ctypes.data + whole.nbytes
    return export


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream or (0 if torch.version.hip else _LEGACY_DEFAULT_STREAM)


def _require_a_gpu() -> None:
    if not torch.cuda.is_available():
        raise ValueError("this array is on a GPU, but PyTorch sees none: install a build of PyTorch for that GPU")


def _from_dlpack(array: Any, own_stream: int | None) -> Export:
    kind, index = array.__dlpack_device__()
    if kind not in _DEVICE_TYPES:
        raise ValueError(f"arrays on DLPack's device type {int(kind)} are not supported: use torch.from_dlpack")
    device, request = _HOST, {}
    if _DEVICE_TYPES[kind] != "cpu":
        _require_a_gpu()
        device = torch.device("cuda", index)
        request["stream"] = own_stream or _current_stream(device)  # its library makes this one wait for the data
    try:
        try:
            capsule = array.__dlpack__(**request, max_version=(1, 1), copy=False)
        except TypeError:  # it is older than DLPack 1.0
            capsule = array.__dlpack__(**request)
    except BufferError as error:
        raise TypeError(f"this {type(array).__name__} does not share its memory: {error}") from None
    # The capsule is left unconsumed, so it releases the array when it is itself released.
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
        if managed.version[0] != 1:
            raise TypeError(f"this array uses DLPack {managed.version[0]}, and only version 1 is supported")
        found, is_read_only = managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))
    else:
        found, is_read_only = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    if found.lanes != 1 or (found.code, found.bits) not in _DTYPE_NAMES:
        dtype = getattr(array, "dtype", f"DLPack's type {found.code} of {found.bits} bits")
        raise TypeError(f"kernels have no type for {dtype}: convert the array, or pass a view of it as integers")
    dtype = _DTYPES[_DTYPE_NAMES[found.code, found.bits]]
    strides = [stride * dtype.itemsize for stride in found.strides[: found.ndim]] if found.strides else None
    address = (found.data or 0) + found.byte_offset
    return Export((array, capsule), address, dtype, found.shape[: found.ndim], strides, device, is_read_only)


def _gpu_holding(address: int) -> torch.device:
    _require_a_gpu()
    if not address:
        return torch.device("cuda", torch.cuda.current_device())
    one_byte = {"shape": (1,), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch._C.DisableTorchFunction():  # or a default device would get a copy
        return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=one_byte)).device


def _from_cuda_interface(array: Any, interface: Mapping[str, Any]) -> Export:
    if interface.get("mask") is not None:
        raise TypeError(_MASKED)
    address, dtype = interface["data"][0] or 0, _dtype_of(np.dtype(interface["typestr"]))
    return Export(array, address, dtype, interface["shape"], interface.get("strides"), _gpu_holding(address), False)


def _export(array: Any) -> Export:
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    # DLPack has more types, and only the other protocol names a stream.
    interface = getattr(array, "__cuda_array_interface__", {})
    stream = interface.get("stream")
    export = _from_dlpack(array, stream) if hasattr(array, "__dlpack__") else _from_cuda_interface(array, interface)
    is_immutable = _library(array) in _IMMUTABLE_LIBRARIES or bool(interface and interface["data"][1])
    return replace(export, stream=stream, is_read_only=export.is_read_only or is_immutable)


def _library(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _element_strides(export: Export) -> list[int]:
    shape, itemsize = export.shape, export.dtype.itemsize
    if export.strides is None or not all(shape):
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if any(size > 1 and (stride < 0 or stride % itemsize) for size, stride in zip(shape, export.strides)):
        raise ValueError(
            f"an array's strides must be whole elements and not negative, but these are {tuple(export.strides)} bytes "
            f"for elements of {itemsize}: pass a contiguous copy"
        )
    return [abs(stride) // itemsize for stride in export.strides]


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor over the array's memory, which it keeps alive. `export_of` gives the rest of what the array said."""
    export = _export(array)
    strides, itemsize = _element_strides(export), export.dtype.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(export.shape, strides)) if all(export.shape) else 0
    start, end = export.address, export.address + span * itemsize
    first, last = export.allocation or (start, end)
    offset = max(0, start - first) // itemsize
    start -= offset * itemsize
    storage = torch._C._construct_storage_from_data_pointer(start, export.device, max(end, last) - start)
    tensor = torch.empty(0, dtype=export.dtype, device=export.device).set_(storage, offset, export.shape, strides)
    vars(tensor)["_tilewright_export"] = export
    return tensor


def export_of(tensor: torch.Tensor) -> Export | None:
    """None for a tensor that is PyTorch's own."""
    return vars(tensor).get("_tilewright_export")


def is_read_only(tensor: torch.Tensor) -> bool:
    export = export_of(tensor)
    return export is not None and export.is_read_only


def as_array_like(original: Any, tensor: torch.Tensor) -> Any:
    """`tensor` as an array of the library that `original` is from, where that can be done. A user's grid, heuristic or
    hook then finds the attributes that it expects on an autotuner's copies."""
    if tensor.is_meta:
        return tensor
    if isinstance(original, np.ndarray):
        return tensor.view(_DTYPES[f"int{8 * tensor.itemsize}"]).numpy().view(original.dtype)
    from_dlpack = getattr(sys.modules.get(_library(original)), "from_dlpack", None)
    return from_dlpack(tensor) if from_dlpack else tensor
