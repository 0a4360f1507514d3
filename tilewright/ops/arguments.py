"""Checks on an operator's arguments, and what autocast does to them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOATS_TO_32_BITS = (torch.float16, torch.bfloat16, torch.float32)
NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
SEED_LIMIT = 2**62  # the seeds of attention's dropout are below it

# Which of its own operators PyTorch widens under autocast differs by device and by release, so ask it.
_WIDENED = frozenset(
    (operator, device.lower())
    for operator in ("softmax.int", "layer_norm", "rms_norm", "nll_loss")
    for device in ("CPU", "CUDA", "XPU")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", f"Autocast{device}")
)


def check_tensors(operator: str, optional: Collection[str] = (), **tensors: Any) -> None:
    """All must be dense and on one device. Those named in `optional` may be None."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operator}: {name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{operator}: {name} must be a dense tensor, not a sparse or nested one")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{operator}: {name} is on {tensor.device}, but {list(tensors)[0]} is on {device}")


def check_numbers(operator: str, /, **numbers: Any) -> None:
    """None passes. A tensor would reach the kernel as a pointer."""
    for name, number in numbers.items():
        if number is not None and not isinstance(number, NUMBERS) and not isinstance(number, Real):
            raise TypeError(f"{operator}: {name} must be a number, not {type(number).__name__}")


def check_dtypes(operator: str, allowed: Sequence[torch.dtype], /, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in allowed:
            choices = " or ".join([str(dtype) for dtype in allowed])
            raise TypeError(f"{operator}: the dtype of {name} must be {choices}, not {tensor.dtype}")


def broadcast(operator: str, name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    own = tensor.shape
    if own == tuple(shape):
        return tensor
    if len(own) > len(shape) or any([a != 1 and a != b for a, b in zip(own[::-1], shape[::-1])]):
        raise ValueError(f"{operator}: {name} has shape {tuple(own)}, which does not broadcast to {tuple(shape)}")
    return tensor.expand(shape)


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """What the shapes broadcast to, if they do: `broadcast` then names the one that does not."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
    return tuple(result)


def _autocasting(tensor: Tensor) -> bool:
    if not torch._C._is_any_autocast_enabled() or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type) and tensor.dtype in FLOATS_TO_32_BITS


def autocast(tensor: Tensor) -> Tensor:
    """An operand of a matrix product, in autocast's dtype."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _autocasting(tensor) else tensor


def result_dtype(like: str, tensor: Tensor) -> torch.dtype:
    """The dtype that PyTorch's operator would return. Kernels compute in float32 anyway, so nothing is cast first."""
    return torch.float32 if _autocasting(tensor) and (like, tensor.device.type) in _WIDENED else tensor.dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.int8:
        return torch.int32
    return torch.float64 if dtype == torch.float64 else torch.float32
