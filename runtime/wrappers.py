"""What a launch accepts in place of a plain tensor, and how to reach the tensors inside any argument."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler.ir.types import DType
from ..language.descriptors import MAX_DESCRIPTOR_RANK
from ..language.semantics.values import like
from .arrays import as_array_like, as_tensor, is_array

_OF_THE_BASE = frozenset("data data_ptr device element_size is_contiguous nbytes numel shape size stride".split())


class TensorWrapper:
    """A tensor's memory, which the kernel sees as elements of `dtype`."""

    def __init__(self, base: torch.Tensor, dtype: DType | torch.dtype) -> None:
        self.base, self.dtype = base, dtype

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_BASE:
            return getattr(self.base, name)
        raise AttributeError(f"a reinterpreted tensor has no attribute {name!r}; its tensor is `.base`")

    def clone(self) -> TensorWrapper:
        """A copy of the memory, seen as the same dtype."""
        return TensorWrapper(self.base.clone(), self.dtype)

    def new_empty(self, sizes: Sequence[int]) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(sizes), self.dtype)

    def cpu(self) -> TensorWrapper:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def to(self, device: Any) -> TensorWrapper:
        """The tensor on another device, seen as the same dtype."""
        return TensorWrapper(self.base.to(device), self.dtype)

    def copy_(self, other: TensorWrapper) -> None:
        """Overwrite the memory with another's."""
        self.base.copy_(other.base)

    def zero_(self) -> None:
        """Fill the memory with zeros."""
        self.base.zero_()

    def __repr__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"


def reinterpret(tensor: Any, dtype: DType | torch.dtype) -> TensorWrapper:
    """Pass `tensor` as a pointer to `dtype`, such as an 8-bit float that PyTorch lacks."""
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if not (isinstance(base, torch.Tensor) or is_array(base)) or not isinstance(dtype, DType | torch.dtype):
        raise TypeError(f"reinterpret takes a tensor and a dtype, not a {type(base).__name__} and {dtype!r}")
    return TensorWrapper(base, dtype)


@dataclass(frozen=True)
class MockTensor:
    """Stands for an aligned tensor in `compile` and `warmup`, as a bare `torch.dtype` does."""

    dtype: DType | torch.dtype
    shape: Sequence[int] = (1,)

    @staticmethod
    def data_ptr() -> int:
        """An address that has every alignment."""
        return 0

    @staticmethod
    def wrap_dtype(value: Any) -> Any:
        """A MockTensor for a `torch.dtype`, and any other value as it is."""
        return MockTensor(value) if isinstance(value, torch.dtype) else value


@dataclass
class TensorDescriptor:
    """A strided tensor that a kernel reads and writes in blocks, with `.load(offsets)` and `.store(offsets, x)`."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    block_shape: Sequence[int]
    padding: str = "zero"  # what a read past the edges gives; or "nan"
    round_f32_to_tf32: bool = False  # whether a load rounds to the nearest tf32

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Raise a ValueError if the fields do not agree with one another."""
        rank = len(self.shape)
        if not 1 <= rank <= MAX_DESCRIPTOR_RANK or len(self.strides) != rank or len(self.block_shape) != rank:
            raise ValueError(
                f"a descriptor's shape, strides and block_shape need one length, from 1 to {MAX_DESCRIPTOR_RANK}; "
                f"they are {list(self.shape)}, {list(self.strides)} and {list(self.block_shape)}"
            )
        if self.padding not in ("zero", "nan"):
            raise ValueError(f"a descriptor's padding must be 'zero' or 'nan', not {self.padding!r}")

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> TensorDescriptor:
        """A descriptor with the shape and strides of a tensor or an array."""
        layout = with_tensors(tensor)
        return TensorDescriptor(tensor, layout.shape, layout.stride(), block_shape, padding, round_f32_to_tf32)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, TensorWrapper | TensorDescriptor):
        mapped = copy.copy(value)
        mapped.base = _map_leaves(function, value.base)
        return mapped
    if isinstance(value, tuple):
        return like(value, [_map_leaves(function, item) for item in value])
    return function(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """An argument like `value`, with `function` applied to each tensor in it. An array stays an array."""

    def apply(leaf: Any) -> Any:
        if not is_array(leaf):
            return function(leaf) if isinstance(leaf, torch.Tensor) else leaf
        tensor = as_tensor(leaf)
        result = function(tensor)
        return leaf if result is tensor else as_array_like(leaf, result)

    return _map_leaves(apply, value)


def with_tensors(value: Any) -> Any:
    """An argument like `value`, with a tensor in place of each of other libraries' arrays."""
    return _map_leaves(lambda leaf: as_tensor(leaf) if is_array(leaf) else leaf, value)


def leaves(value: Any) -> list[Any]:
    """The tensors, numbers and constants that an argument is made of."""
    if isinstance(value, TensorWrapper | TensorDescriptor):
        return leaves(value.base)
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple) else [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """With a tensor for each array."""
    found = [as_tensor(leaf) if is_array(leaf) else leaf for leaf in leaves(value)]
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def named_tensors(arguments: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(name, tensor) for name, value in arguments.items() for tensor in tensors_in(value)]


def storage_bytes(value: Any) -> int:
    """The size of the largest storage behind an argument, or 0 if it has none."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return max(map(storage_bytes, tensors_in(value)), default=0)
