"""The bits of a row-major index. A "bit" here is its value (1, 2, 4, ...), and 0 stands for none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..ir.types import Shape


def log2(size: int) -> int:
    return size.bit_length() - 1


def powers_below(size: int) -> list[int]:
    return [1 << n for n in range(log2(size))]


def stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis:][1:])


@lru_cache(maxsize=4096)
def axis_bits(shape: Shape, axis: int) -> tuple[int, ...]:
    return tuple(stride(shape, axis) * step for step in powers_below(shape[axis]))


def coordinate(shape: Shape, axis: int, index: int) -> int:
    return index // stride(shape, axis) % shape[axis]


def span(bases: Iterable[int]) -> list[int]:
    """The image of 0, 1, 2, ... under the linear map with these bases."""
    images = [0]
    for basis in bases:
        images += [image ^ basis for image in images]
    return images


def image(bases: Sequence[int], index: int) -> int:
    result = 0
    for position, basis in enumerate(bases):
        if index >> position & 1:
            result ^= basis
    return result


def moved_bits(old: Shape, new: Shape, sources: Sequence[int]) -> dict[int, int]:
    """Where each bit goes when axis n of `new` is axis `sources[n]` of `old`. Bits that `new` lacks are absent."""
    return {was: now for n, axis in enumerate(sources) for was, now in zip(axis_bits(old, axis), axis_bits(new, n))}
