"""Runs an operator on DTensors, by running it on each rank's shards.

An operator's rule labels the axes of its arguments and its result, as einsum does, with None for an axis that must stay
whole. Along each dimension of the mesh one label is split, or none: whichever moves the fewest bytes. An argument
without that label is replicated, and its gradient is a partial sum. A result without it is a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Label = int | str | None


class Operand(NamedTuple):
    tensor: Any  # anything but a tensor is passed on as it is
    labels: Sequence[Label]  # of the last axes. Any before them are labelled as `_axis_labels` says.
    is_added: bool = False  # to the result, so that each term of a partial sum must get only its share


def _axis_labels(rank: int, last: Sequence[Label]) -> list[Label]:
    """Leading axes broadcast, so they count back from the labelled ones. Surplus labels are dropped."""
    return [*range(len(last) - rank, 0), *last[max(0, len(last) - rank) :]]


def _placement(labels: Sequence[Label], split: Label, otherwise: Placement) -> Placement:
    return Shard(labels.index(split)) if split is not None and split in labels else otherwise


def _sizes(label: Label, tensors: Sequence[DTensor], labels: Sequence[list[Label]]) -> list[int]:
    return [x.shape[own.index(label)] for x, own in zip(tensors, labels) if label in own]


def _choose_splits(tensors: Sequence[DTensor], labels: Sequence[list[Label]]) -> list[Label]:
    mesh = tensors[0].device_mesh
    splits: list[Label] = []
    for dim in range(mesh.ndim):
        placed = [x.placements[dim] for x in tensors]
        candidates = [own[p.dim] for own, p in zip(labels, placed) if isinstance(p, Shard)]
        best, least = None, math.inf
        for label in [*candidates, None]:
            sizes = [] if label is None else _sizes(label, tensors, labels)
            shards = mesh.size(dim) * math.prod([mesh.size(d) for d, split in enumerate(splits) if split == label])
            # Sizes differ where heads share their keys. Each rank must then get whole groups.
            if any([size != sizes[0] for size in sizes]) and any([size % shards != 0 for size in sizes]):
                continue
            wanted = [_placement(own, label, Replicate()) for own in labels]
            moved = [x for x, p, to in zip(tensors, placed, wanted) if p != to and not p.is_replicate()]
            if (cost := sum([x.numel() * x.element_size() for x in moved])) < least:
                best, least = label, cost
        splits.append(best)
    return splits


def _strides_in_order_of(local: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * local.ndim, 1
    for axis in range(local.ndim)[::-1] if local.is_contiguous() else local.dim_order()[::-1]:
        strides[axis], step = step, step * max(1, shape[axis])
    return tuple(strides)


class _PartialSum(torch.autograd.Function):
    """Each term's gradient is the whole of the sum's. Before PyTorch 2.13, `from_local` may pass on a partial one."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> Tensor:
        ctx.placements = [Replicate() if p.is_partial() else p for p in placements]
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Any, ...]:
        return upstream.redistribute(placements=ctx.placements).to_local(), None, None, None, None


def on_shards(function: Callable[..., Tensor], operands: Sequence[Operand], result: Sequence[Label]) -> Any:
    """`function(*operands)`. A plain tensor among them is taken to be the same on every rank."""
    meshes = [x.tensor.device_mesh for x in operands if isinstance(x.tensor, DTensor)]
    mesh = meshes[0]
    if any([other != mesh for other in meshes]):
        raise ValueError(f"an operator's DTensors must be on one device mesh, but these are on {meshes}")
    places = [n for n, x in enumerate(operands) if isinstance(x.tensor, Tensor)]
    arguments = [x.tensor for x in operands]
    tensors = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in [arguments[n] for n in places]]
    labels = [
        [None if size == 1 else label for size, label in zip(x.shape, _axis_labels(x.ndim, operands[n].labels))]
        for n, x in zip(places, tensors)
    ]
    splits = _choose_splits(tensors, labels)
    terms = math.prod(
        [mesh.size(d) for d, split in enumerate(splits) if isinstance(split, str) and split not in result]
    )
    for n, x, own in zip(places, tensors, labels):
        wanted = tuple([_placement(own, split, Replicate()) for split in splits])
        of_gradient = [_placement(own, split, Replicate() if split is None else Partial()) for split in splits]
        local = (x if x.placements == wanted else x.redistribute(mesh, wanted)).to_local(grad_placements=of_gradient)
        arguments[n] = local / terms if operands[n].is_added and terms > 1 else local

    local = function(*arguments)
    own = _axis_labels(local.ndim, result)
    placements = tuple([_placement(own, split, Replicate() if split is None else Partial()) for split in splits])
    shape = torch.Size(
        [
            max(_sizes(label, tensors, labels)) if label is not None and label in splits else size
            for size, label in zip(local.shape, own)
        ]
    )
    if terms > 1:
        return _PartialSum.apply(local, mesh, placements, shape, _strides_in_order_of(local, shape))
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=_strides_in_order_of(local, shape))
