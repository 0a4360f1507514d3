"""Which addresses belong to a tensor, which may be a view of part of its storage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..ir.numbers import Array


@dataclass(frozen=True)
class View:
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, and never negative
    itemsize: int

    @cached_property
    def span(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (last + 1) * self.itemsize if all(self.shape) else 0

    @cached_property
    def _levels(self) -> list[tuple[int, int]]:
        """For each axis that leaves gaps, outermost first: its stride, and the bytes in use within one step of it."""
        levels, used = list[tuple[int, int]](), self.itemsize
        for stride, size in sorted((s * self.itemsize, n) for s, n in zip(self.strides, self.shape) if s and n > 1):
            if stride < used:  # windows that overlap: only the span is checked
                return []
            if levels or stride > used:
                levels.append((stride, used))
            used += (size - 1) * stride
        return levels[::-1]

    def holds(self, addresses: Array, size: int) -> Array:
        """For each address, whether an access of `size` bytes there stays within the tensor's elements."""
        offsets = (addresses - np.uint64(self.address)).view("i8")
        inside = (offsets >= 0) & (offsets <= self.span - size)
        for stride, used in self._levels:
            offsets = offsets % stride
            inside &= offsets <= used - size
        return inside

    def __str__(self) -> str:
        return f"shape {self.shape}" + (f" and strides {self.strides}" if self._levels else "")
