"""Cross entropy, which reads the logits once each way and keeps no copy of them.

With label smoothing s over C classes of weights w, a row whose label is y loses the sum over c of
-share[c] * log p[c], where share[c] = (1 - s) * w[y] * (c == y) + s / C * w[c]. Its gradient is
p * sum(share) - share.
"""

from __future__ import annotations

from typing import no_type_check

from .. import language as tl
from ..runtime.jit import jit
from .softmaxes import absorb, load_logits
from .tiles import load_tile, load_vector, rows_of, store_tile, widened

# The fields of `statistics`. Each has an entry for every sample, and after the last comes the sum of the weights.
FIELDS = 5
_LOSS, _PEAK, _LOG_TOTAL, _MASS, _WEIGHT = range(FIELDS)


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
        kept, spread = (1 - smoothing).to(dtype), smoothing.to(dtype) / n
        share = kept * share + spread * _class_weights(weight, j, n, dtype)[None, :]
    chance = tl.exp(widened(load_tile(x, i, j, height, n)) - peak - log_total)
    store_tile(out, tl.where(label == ignored, 0, (chance * mass - share) * scale), i, j, height, n)
