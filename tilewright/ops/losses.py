"""`cross_entropy`, which reads the logits once each way and keeps no copy of them.

With label smoothing s over C classes of weights w, a row whose label is y loses the sum over c of
-share[c] * log p[c], where share[c] = (1 - s) * w[y] * (c == y) + s / C * w[c]. Its gradient is
p * sum(share) - share.
"""

from __future__ import annotations

import math
from typing import Any, no_type_check

import torch
from torch import Tensor

from .. import language as tl
from ..runtime.jit import jit
from ..runtime.sizes import cdiv
from .arguments import FLOATS, accumulator_dtype, check_dtypes, check_tensors, result_dtype
from .configurations import for_rows, machine_of
from .registration import primitive, public
from .softmaxes import absorb, load_logits
from .tiles import as_rows, load_tile, load_vector, rows_of, store_tile, widened

# The fields of `statistics`. Each has an entry for every sample, and after the last comes the sum of the weights.
_LOSS, _PEAK, _LOG_TOTAL, _MASS, _WEIGHT = range(5)
_REDUCTIONS = ("none", "mean", "sum")


@jit
def _field(statistics, which, height):
    return statistics + which * height.to(tl.int64)


@jit
def _class_weights(weight, j, n, dtype: tl.constexpr):
    return (j < n).to(dtype) if weight is None else load_vector(weight, j, n).to(dtype)


@jit
@no_type_check
def cross_entropy_forward(
    x, labels, weight, statistics, out, height, n, ignored, smoothing: tl.float64, SMOOTH: tl.constexpr,
    ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = statistics.dtype.element_ty
    i = rows_of(tl.program_id(0), ROWS)
    total = weighted_logits = all_weights = tl.zeros((ROWS,), dtype)
    peak = total - float("inf")
    for start in range(0, n, BN):
        j = start + tl.arange(0, BN)
        logits = load_logits(x, i, j, height, n)
        peak, total = absorb(peak, total, logits)
        if SMOOTH:
            weights = _class_weights(weight, j, n, dtype)
            weighted_logits += tl.sum(tl.where(j[None, :] < n, logits * weights[None, :], 0), 1)
            all_weights += tl.sum(weights)
    log_total = tl.log(total)

    label = tl.load(labels + i, mask=i < height, other=0).to(tl.int64)
    counted = (i < height) & (label != ignored)
    valid = counted & (label >= 0) & (label < n)
    own = valid.to(dtype) if weight is None else tl.load(weight + label, mask=valid, other=0).to(dtype)
    own = tl.where(counted & ~valid, float("nan"), own)  # a device cannot raise, so a bad label must show in the loss
    chosen = widened(tl.load(x[0] + i * x[1] + label * x[2], mask=valid, other=0))
    loss, mass = own * (peak - chosen + log_total), own
    if SMOOTH:
        kept, spread = (1 - smoothing).to(dtype), smoothing.to(dtype) / n
        loss = kept * loss + spread * (all_weights * (peak + log_total) - weighted_logits)
        mass = kept * own + spread * all_weights
    loss = tl.where(counted, loss, 0)
    for which, value in ((_LOSS, loss), (_PEAK, peak), (_LOG_TOTAL, log_total), (_MASS, mass), (_WEIGHT, own)):
        tl.store(_field(statistics, which, height) + i, value, mask=i < height)
    if out is not None:
        tl.store(out + i, loss, mask=i < height)


@jit
@no_type_check
def cross_entropy_total(statistics, out, height, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    losses = weights = tl.zeros((BLOCK,), statistics.dtype.element_ty)
    for start in range(0, height, BLOCK):
        losses += load_vector(_field(statistics, _LOSS, height), start + tl.arange(0, BLOCK), height)
        weights += load_vector(_field(statistics, _WEIGHT, height), start + tl.arange(0, BLOCK), height)
    tl.store(_field(statistics, _WEIGHT, height) + height, tl.sum(weights))
    tl.store(out, tl.sum(losses) / tl.sum(weights) if MEAN else tl.sum(losses))


@jit
@no_type_check
def cross_entropy_backward(
    upstream, x, labels, weight, statistics, out, height, n, ignored, smoothing: tl.float64, SMOOTH: tl.constexpr,
    REDUCTION: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = statistics.dtype.element_ty
    strips = tl.cdiv(n, BN)
    i = rows_of(tl.program_id(0) // strips, ROWS)
    j = tl.program_id(0) % strips * BN + tl.arange(0, BN)
    peak, log_total, mass, own = [
        load_vector(_field(statistics, which, height), i, height)[:, None]
        for which in (_PEAK, _LOG_TOTAL, _MASS, _WEIGHT)
    ]
    label = tl.load(labels + i, mask=i < height, other=0).to(tl.int64)[:, None]
    scale = load_vector(upstream, i, height)[:, None] if REDUCTION == "none" else widened(tl.load(upstream))
    if REDUCTION == "mean":
        scale /= tl.load(_field(statistics, _WEIGHT, height) + height)
    share = tl.where(j[None, :] == label.to(j.dtype), own, 0)
    if SMOOTH:
        share = (1 - smoothing).to(dtype) * share + smoothing.to(dtype) / n * _class_weights(weight, j, n, dtype)[
            None, :
        ]
    chance = tl.exp(widened(load_tile(x, i, j, height, n)) - peak - log_total)
    store_tile(out, tl.where(label == ignored, 0, (chance * mass - share) * scale), i, j, height, n)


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
    cross_entropy_backward[(cdiv(height, tiling.rows) * cdiv(n, tiling.columns),)](
        *(upstream.contiguous(), as_rows(x, n), labels.contiguous(), weight if weight is None else weight.contiguous()),
        *(statistics, (out, n, 1), height, n, ignored, smoothing, smoothing > 0, reduction),
        *(tiling.rows, tiling.columns),
    )


def _allocate(x: Tensor, labels: Any, weight: Any, ignored: int, smoothing: float, reduction: str, dtype: Any) -> Any:
    out = x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=dtype)
    return out, x.new_empty(5 * x.shape[0] + int(reduction != "none"), dtype=accumulator_dtype(x.dtype))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:3])
    ctx.options = inputs[3:6]


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
    if ctx.needs_input_grad[2]:
        raise NotImplementedError("cross_entropy has no gradient for weight")
    return None if upstream is None else _gradient(upstream, *ctx.saved_tensors, *ctx.options), *[None] * 6


@primitive(f"_cross_entropy({_ARGUMENTS}, ScalarType dtype) -> (Tensor, Tensor)", _allocate, _save, _backward)
def _cross_entropy(
    outputs: Any, x: Tensor, labels: Tensor, weight: Any, ignored: int, smoothing: float, reduction: str, _: Any
) -> None:
    (out, statistics), (height, n) = outputs, x.shape
    if labels.is_cpu:
        wide = labels.numpy().astype("int64", copy=False)
        if len(bad := wide[(wide != ignored) & ((wide < 0) | (wide >= n))]):
            raise IndexError(f"cross_entropy: target {bad[0]} is out of bounds for {n} classes")
    tiling = for_rows(machine_of(x), n, 4)
    cross_entropy_forward[(cdiv(height, tiling.rows),)](
        *(as_rows(x, n), labels.contiguous(), weight if weight is None else weight.contiguous(), statistics),
        *(out if reduction == "none" else None, height, n, ignored, smoothing, smoothing > 0),
        *(tiling.rows, tiling.columns),
    )
    if reduction != "none":
        cross_entropy_total[(1,)](statistics, out, height, reduction == "mean", 2048)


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
    check_tensors("cross_entropy", input=input)
    check_tensors("cross_entropy", target=target, input=input, weight=weight)
    check_dtypes("cross_entropy", FLOATS, input=input, weight=weight)
    if size_average is not None or reduce is not None:
        raise NotImplementedError("cross_entropy: size_average and reduce are not supported; use reduction")
    if target.is_floating_point():
        raise NotImplementedError(f"cross_entropy: target must hold class indices, not probabilities ({target.dtype})")
    check_dtypes("cross_entropy", (torch.int64, torch.int32, torch.uint8), target=target)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"cross_entropy: reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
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
    loss, _ = _cross_entropy(logits.reshape(height, n), target.reshape(height), weight, *options)
    return loss.view(target.shape) if reduction == "none" else loss
