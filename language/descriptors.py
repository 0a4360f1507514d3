"""Tensor descriptors. They expand to masked pointer accesses, in which the compiler finds bulk copies by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..compiler.ir import types as t
from . import memory, reductions
from .block_pointers import block_indices, offsets_of, strided_tensor, window
from .dtypes import tensor_descriptor_type, type_of
from .operators import maximum, minimum, where
from .semantics.promotion import cast, to_tensor
from .semantics.source import jit
from .semantics.values import Composite, known_shape, one_of, show, tensor

MAX_DESCRIPTOR_RANK = 5


@jit
def _update_by_swapping(pointers: Any, value: Any, pending: Any, combine: Any) -> None:
    seen = memory.load(pointers, pending, volatile=True)  # so that threads which hold copies agree
    while reductions.max(pending):
        found = memory.compare_and_swap(pointers, pending, seen, combine(seen, value), "relaxed", None)
        pending &= found.to(t.int16, bitcast=True) != seen.to(t.int16, bitcast=True)
        seen = found


def _update(atomic: Callable[..., tensor], on_16_bit_floats: Any = None) -> Callable[..., None]:
    def update(self: tensor_descriptor, offsets: Any, value: Any) -> None:
        pointers, inside = self._block(offsets)
        if on_16_bit_floats and self.dtype in (t.float16, t.bfloat16):
            _update_by_swapping(pointers, cast(value, self.dtype), inside, on_16_bit_floats)
        else:
            atomic(pointers, value, inside, sem="relaxed")

    update.__name__ = update.__qualname__ = atomic.__name__
    return update


@dataclass(frozen=True, eq=False, repr=False)
class tensor_descriptor(Composite):
    """A strided tensor that is read and written in blocks. Reads past its edges give `padding`; writes are dropped."""

    base: Any  # a pointer
    shape: tuple[Any, ...]  # int32 scalars
    strides: tuple[Any, ...]  # int64 scalars, in elements
    block_shape: t.Shape
    padding: str = "zero"  # or "nan"
    round_f32_to_tf32: bool = False

    @property
    def dtype(self) -> Any:
        """The type of the tensor's elements."""
        return self.base.dtype.element_ty

    @property
    def block_type(self) -> t.Type:
        """The type of the tile that `load` gives."""
        return self.dtype.with_shape(self.block_shape)

    @property
    def type(self) -> tensor_descriptor_type:
        """The descriptor's own type."""
        return tensor_descriptor_type(self.block_type, type_of(self.shape), type_of(self.strides))

    def _window(self, indices: list[tensor]) -> tuple[tensor, tensor | None]:
        return window(self.base, self.shape, self.strides, indices, range(len(indices)))

    def _block(self, offsets: Any) -> tuple[tensor, tensor | None]:
        return self._window(block_indices(offsets_of(offsets, len(self.block_shape)), self.block_shape))

    def _rows(self, rows: Any, column: Any) -> tuple[tensor, tensor | None]:
        rows = to_tensor(rows)
        if len(self.block_shape) != 2 or self.block_shape[0] != 1:
            raise ValueError(f"gather and scatter need a block of shape [1, n], not {list(self.block_shape)}")
        if len(rows.shape) != 1 or not rows.dtype.is_int():
            raise TypeError(f"the rows must be a vector of integers, not {rows.type}")
        return self._window([cast(rows, t.int32), *block_indices(offsets_of(column, 1), self.block_shape[1:])])

    def _load(self, pointers: tensor, inside: tensor | None) -> tensor:
        values = memory.load(pointers, inside, memory.padding_value(self.padding, self.dtype))
        if not self.round_f32_to_tf32:
            return values
        if self.dtype is not t.float32:
            raise TypeError(f"round_f32_to_tf32 is for a descriptor of fp32, not of {self.dtype}")
        bits = cast(values, t.uint32, bitcast=True)
        nearest_even = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13 << 13
        return where(values == values, cast(nearest_even, t.float32, bitcast=True), values)

    def load(self, offsets: Any) -> tensor:
        """The block that starts at `offsets`, which are in elements, one for each axis."""
        return self._load(*self._block(offsets))

    def store(self, offsets: Any, value: Any) -> None:
        """Write `value` to the block that starts at `offsets`."""
        pointers, inside = self._block(offsets)
        memory.store(pointers, value, inside)

    def gather(self, x_offsets: Any, y_offset: Any) -> tensor:
        """One block from each of the rows `x_offsets`, starting at column `y_offset`."""
        return self._load(*self._rows(x_offsets, y_offset))

    def scatter(self, value: Any, x_offsets: Any, y_offset: Any) -> None:
        """Write each row of `value` to one of the rows `x_offsets`, starting at column `y_offset`."""
        pointers, inside = self._rows(x_offsets, y_offset)
        memory.store(pointers, value, inside)

    atomic_add = _update(memory.atomic_add)
    atomic_min, atomic_max = _update(memory.atomic_min, minimum), _update(memory.atomic_max, maximum)
    atomic_and, atomic_or, atomic_xor = map(_update, (memory.atomic_and, memory.atomic_or, memory.atomic_xor))

    def __repr__(self) -> str:
        return f"<tensor descriptor of {list(self.block_shape)} blocks>"


def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describe the tensor at `base`, to read and write it in blocks. `strides` are in elements."""
    block = known_shape(block_shape)
    if not 1 <= len(block) <= MAX_DESCRIPTOR_RANK:
        raise ValueError(f"a tensor descriptor has 1 to {MAX_DESCRIPTOR_RANK} axes, not {len(block)}")
    padding = one_of(padding_option, {"zero": "zero", "nan": "nan"}, "padding_option")
    descriptor = tensor_descriptor(*strided_tensor(base, shape, strides, len(block)), block, padding)
    memory.padding_value(padding, descriptor.dtype)
    return descriptor


def _descriptor(value: Any) -> tensor_descriptor:
    if not isinstance(value, tensor_descriptor):
        raise TypeError(f"expected a tensor descriptor, not {show(value)}")
    return value


def load_tensor_descriptor(desc: Any, offsets: Any) -> tensor:
    """The same as `desc.load(offsets)`."""
    return _descriptor(desc).load(offsets)


def store_tensor_descriptor(desc: Any, offsets: Any, value: Any) -> None:
    """The same as `desc.store(offsets, value)`."""
    _descriptor(desc).store(offsets, value)
