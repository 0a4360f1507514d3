"""Finds the pointer arguments of a launch that share memory, so that the kernel can be specialised on them.

The compiler takes different pointer parameters to be apart. Where one that the kernel writes overlaps another, the
launch gets a variant in which the two are in one alias group. Arguments that are only read may overlap freely.
Pointers are numbered by their place among the kernel's run-time parameters. A back end whose code is right for any
overlap says so with `needs_alias_groups`, and its launches skip all this.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import torch

from ..wrappers import TensorDescriptor, TensorWrapper
from .arguments import Kind, passed

Extent = tuple[int, int]  # the address of a tensor's first byte, and the address after its last
AliasGroups = tuple[tuple[int, ...], ...]


@lru_cache(maxsize=1024)
def _elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0


def bytes_spanned(tensor: torch.Tensor | TensorWrapper) -> int:
    """From a tensor's first byte to its last, with any gaps between. PyTorch has no negative strides."""
    return _elements_spanned(tensor.shape, tensor.stride()) * tensor.element_size()


def tensor_at(argument: Any, path: Sequence[int]) -> Any:
    """The tensor behind a pointer, from the indices that `passed` gives for it."""
    for index in path:
        argument = argument.base if isinstance(argument, TensorDescriptor) else argument[index]
    return argument


def pointer_extents(arguments: Sequence[Any], numbers: Sequence[Any], kinds: Sequence[Kind]) -> dict[int, Extent]:
    """`numbers` and `kinds` are what `read` made of the arguments. A stand-in for a tensor has no extent."""
    places = [(n, path, part) for n, kind in enumerate(kinds) for path, part in passed(kind)]
    extents = {}
    for place, (n, path, part) in enumerate(places):
        if part[0] != "pointer" or part[3] is None or part[3].type == "meta":
            continue
        address = reduce(operator.getitem, path, numbers[n])
        extents[place] = address, address + bytes_spanned(tensor_at(arguments[n], path))
    return extents


def overlap(first: Extent, second: Extent) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def alias_groups(extents: Mapping[int, Extent], written: Collection[int]) -> AliasGroups:
    """The pointers that are joined, directly or through others, by overlapping one that is written."""
    groups: dict[int, frozenset[int]] = {}
    reaching: list[int] = []  # the pointers that start no later than this one, and end after its start
    for place in sorted(extents, key=extents.__getitem__):
        reaching = [other for other in reaching if overlap(extents[other], extents[place])]
        for other in reaching:
            if place in written or other in written:
                joined = frozenset({place, other}).union(groups.get(place, ()), groups.get(other, ()))
                groups.update(dict.fromkeys(joined, joined))
        reaching.append(place)
    return tuple(sorted(tuple(sorted(group)) for group in set(groups.values())))
