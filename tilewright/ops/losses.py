"""`cross_entropy`: shapes, launches and its gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import cdiv
from .arguments import FLOATS, accumulator_dtype, check_dtypes, check_numbers, check_tensors, result_dtype
from .configurations import for_rows, machine_of
from .loss_kernels import FIELDS, cross_entropy_backward, cross_entropy_forward, cross_entropy_total
from .registration import primitive, public, save_with_statistics
from .replay import check_on_host, launch
from .tiles import as_rows, dense

_REDUCTIONS = ("none", "mean", "sum")
_ARGUMENTS = "Tensor x, Tensor labels, Tensor? weight, int ignored, float smoothing, str reduction"


@primitive(
    f"_cross_entropy_backward(Tensor upstream, Tensor statistics, {_ARGUMENTS}) -> Tensor",
    lambda upstream, statistics, x, *_: x.new_empty(x.shape),
)
def _gradient(
    out: Tensor, upstream: Tensor, statistics: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, ignored: int,
    smoothing: float, reduction: str,
) -> None:  # fmt: skip
    height, n = x.shape
    tiling = for_rows(machine_of(x), n, 4)
    launch(
        cross_entropy_backward, (cdiv(height, tiling.rows) * cdiv(n, tiling.columns),),
        dense(upstream), as_rows(x, n), dense(labels), dense(weight), statistics, (out, n, 1), height, n, ignored,
        smoothing, SMOOTH=smoothing > 0, REDUCTION=reduction, ROWS=tiling.rows, BN=tiling.columns,
    )  # fmt: skip


def _allocate(x: Tensor, labels: Any, weight: Any, ignored: int, smoothing: float, reduction: str, dtype: Any) -> Any:
    out = x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=dtype)
    return out, x.new_empty(FIELDS * x.shape[0] + int(reduction != "none"), dtype=accumulator_dtype(x.dtype))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    save_with_statistics(ctx, output[1], *inputs[:3])
    ctx.options = inputs[3:6]


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if ctx.needs_input_grad[2]:
        raise NotImplementedError("cross_entropy has no gradient for weight")
    gradient = None if upstream is None else _gradient(upstream, *ctx.saved_tensors, *ctx.options)
    return gradient, *[None] * 6


def _check_labels(labels: Tensor, classes: int, ignored: int) -> None:
    wide = labels.numpy().astype("int64", copy=False)
    bad = wide[(wide != ignored) & ((wide < 0) | (wide >= classes))]
    if len(bad):
        raise IndexError(f"cross_entropy: target {bad[0]} is out of bounds for {classes} classes")


@primitive(f"_cross_entropy({_ARGUMENTS}, ScalarType dtype) -> (Tensor, Tensor)", _allocate, _save, _backward)
def _cross_entropy(
    outputs: Any, x: Tensor, labels: Tensor, weight: Any, ignored: int, smoothing: float, reduction: str, _: Any
) -> None:
    (out, statistics), (height, n) = outputs, x.shape
    if labels.is_cpu:
        check_on_host(_check_labels, labels, n, ignored)
    tiling = for_rows(machine_of(x), n, 4)
    launch(
        cross_entropy_forward, (cdiv(height, tiling.rows),),
        as_rows(x, n), dense(labels), dense(weight), statistics, out if reduction == "none" else None, height, n,
        ignored, smoothing, SMOOTH=smoothing > 0, ROWS=tiling.rows, BN=tiling.columns,
    )  # fmt: skip
    if reduction != "none":
        launch(cross_entropy_total, (1,), statistics, out, height, MEAN=reduction == "mean", BLOCK=2048)


@public(
    "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, bool? size_average=None, int ignore_index=-100, "
    "bool? reduce=None, str reduction='mean', float label_smoothing=0.0) -> Tensor"
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, for targets that are class indices."""
    check_tensors("cross_entropy", input=input, target=target, weight=weight, optional=("weight",))
    check_numbers("cross_entropy", ignore_index=ignore_index, label_smoothing=label_smoothing)
    check_dtypes("cross_entropy", FLOATS, input=input, weight=weight)
    if size_average is not None or reduce is not None:
        raise NotImplementedError("cross_entropy: size_average and reduce are not supported; use reduction")
    if target.is_floating_point():
        raise NotImplementedError(f"cross_entropy: target must hold class indices, not probabilities ({target.dtype})")
    check_dtypes("cross_entropy", (torch.int64, torch.int32, torch.uint8), target=target)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"cross_entropy: reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    if label_smoothing is None or not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be between 0 and 1, not {label_smoothing}")
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    if input.ndim == 0 or logits.shape[:-1] != target.shape:
        shapes = f"{tuple(target.shape)} does not fit input of shape {tuple(input.shape)}"
        raise ValueError(f"cross_entropy: target of shape {shapes}")
    n, height = logits.shape[-1], math.prod(target.shape)
    if n >= 2**31:
        raise ValueError(f"cross_entropy: there must be fewer than 2**31 classes, not {n}")
    if weight is not None and weight.shape != (n,):
        raise ValueError(f"cross_entropy: weight has shape {tuple(weight.shape)}, but there are {n} classes")
    options = (ignore_index, label_smoothing, reduction, result_dtype("nll_loss", input))
    if target.ndim == 1:
        return _cross_entropy(logits, target, weight, *options)[0]
    loss, _ = _cross_entropy(logits.reshape(height, n), target.reshape(height), weight, *options)
    return loss.view(target.shape) if reduction == "none" else loss
