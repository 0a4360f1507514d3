"""A launch as JSON, from which its kernel can be compiled again with no card.

A tensor keeps its dtype, shape, strides and place in its storage, so alignment and overlap are as they were.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch

import tilewright.language as tl
from tilewright.compiler.ir.types import DType
from tilewright.runtime.hooks import PendingLaunch
from tilewright.runtime.wrappers import TensorDescriptor, TensorWrapper


def _encode(value: Any, storages: dict[int, int]) -> Any:
    match value:
        case enum.Enum() | tl.constexpr():
            return _encode(value.value, storages)
        case None | bool() | int() | float() | str():
            return value
        case tuple() | list():
            return [_encode(item, storages) for item in value]
        case torch.Tensor():
            storage = value.untyped_storage()
            return {
                "tensor": str(value.dtype).removeprefix("torch."),
                "view": [value.storage_offset(), list(value.shape), list(value.stride())],
                "storage": [storages.setdefault(storage.data_ptr(), len(storages)), storage.nbytes()],
            }
        case torch.dtype():
            return {"torch": str(value).removeprefix("torch.")}
        case DType():
            return {"dtype": str(value)}
        case TensorWrapper():
            return {"reinterpreted": _encode([value.base, value.dtype], storages)}
        case TensorDescriptor():
            parts = value.base, value.shape, value.strides, value.block_shape, value.padding
            return {"descriptor": _encode(parts, storages)}
    if hasattr(value, "fn"):
        return {"kernel": f"{value.fn.__module__}.{value.fn.__name__}"}
    return {"unknown": repr(value)}


def _decode(value: Any, storages: dict[int, torch.UntypedStorage], kernels: Mapping[str, Any]) -> Any:
    match value:
        case list():
            return tuple(_decode(item, storages, kernels) for item in value)
        case {"tensor": dtype, "view": view, "storage": [number, size]}:
            storage = storages.setdefault(number, torch.UntypedStorage(size))  # never touched, so it costs no memory
            return torch.empty(0, dtype=getattr(torch, dtype)).set_(storage, *view)
        case {"torch": name}:
            return getattr(torch, name)
        case {"dtype": name}:
            return DType.by_name[name]
        case {"reinterpreted": parts}:
            return TensorWrapper(*_decode(parts, storages, kernels))
        case {"descriptor": parts}:
            base, shape, strides, block, padding = _decode(parts, storages, kernels)
            return TensorDescriptor(base, list(shape), list(strides), list(block), padding)
        case {"kernel": name}:
            return kernels[name]
        case {"unknown": text}:
            raise TypeError(f"the launch has an argument that could not be recorded: {text}")
    return value


def record(launch: PendingLaunch) -> dict[str, Any]:
    storages: dict[int, int] = {}
    return {
        "module": launch.kernel.fn.__module__,
        "name": launch.kernel.fn.__name__,
        "grid": list(launch.grid),
        "arguments": {name: _encode(value, storages) for name, value in launch.arguments.items()},
        "options": {name: _encode(value, storages) for name, value in launch.options.items()},
    }


def arguments(recorded: Mapping[str, Any], kernels: Mapping[str, Any]) -> dict[str, Any]:
    """The launch's arguments and options by name, with blank tensors on the CPU."""
    storages: dict[int, torch.UntypedStorage] = {}
    given = recorded["arguments"] | recorded["options"]
    return {name: _decode(value, storages, kernels) for name, value in given.items()}
