"""Flash attention, forward and backward, without atomics.

Tensors are (batch, head, position, feature) tuples with dense features. Scores are kept in units of log2, so that a
weight is one `exp2`. Each loop over the other sequence has two parts: tiles that are seen whole, and those on an EDGE
(the diagonal or the end), which alone pay for a mask.
"""

from __future__ import annotations

import math
from typing import no_type_check

from .. import language as tl
from ..runtime.jit import jit
from .softmaxes import finite_or_zero
from .tiles import index, load_tile, load_vector, widened

_LOG2_E = math.log2(math.e)
_MIXERS = 0x61C88647, 0x7FEB352D, 0x2C1B3C6D  # odd multipliers with well-spread bits


@jit
def _head(x, z, head, WIDE: tl.constexpr):
    return None if x is None else (x[0] + z * x[1] + head * x[2], index(x[3], WIDE), index(x[4], WIDE))


@jit
@no_type_check
def _addresses(x, i, length, D: tl.constexpr):
    PADDED: tl.constexpr = 16 if D <= 16 else 1 << (D - 1).bit_length()
    d = tl.arange(0, PADDED)[None, :]
    return x[0] + i[:, None] * x[1] + d, i[:, None] < length if D == PADDED else (i[:, None] < length) & (d < D)


@jit
def _load(x, i, length, D: tl.constexpr):
    pointers, inside = _addresses(x, i, length, D)
    return tl.load(pointers, mask=inside, other=0)


@jit
def _store(x, tile, i, length, D: tl.constexpr):
    pointers, inside = _addresses(x, i, length, D)
    tl.store(pointers, tile.to(x[0].dtype.element_ty), mask=inside)


@jit
def _zeros_for(x, i, D: tl.constexpr):
    return widened(tl.zeros(_addresses(x, i, 0, D)[0].shape, x[0].dtype.element_ty))


@jit
def _place(heads, length, OWN: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's batch, head and first position. Under a causal mask, the longest programs should start first."""
    tiles = tl.cdiv(length, OWN)
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    return (rest // heads).to(tl.int64), (rest % heads).to(tl.int64), (tiles - 1 - tile if LAST_FIRST else tile) * OWN


@jit
def _masked(scores, mask, i, j, height, width):
    """Applies the user's mask. The most negative float must stay finite in units of log2, as it is in PyTorch."""
    if mask is None:
        return scores
    tile = load_tile(mask, i, j, height, width)
    if tile.dtype == tl.int1:
        return tl.where(tile, scores, -float("inf"))
    tile = tile.to(scores.dtype)
    return scores + tl.where((tile < -1e38) & (tile > -float("inf")), -1e38, tile) * _LOG2_E


@jit
@no_type_check
def _capped(scores, CAP: tl.constexpr):
    """The soft cap `CAP * tanh(scores / CAP)`, and its derivative. A CAP of 0 stands for none."""
    if CAP == 0:
        return scores, None
    ratio = tl.math.tanh(scores * (1 / (CAP * _LOG2_E)))
    return ratio * (CAP * _LOG2_E), 1 - ratio * ratio


@jit
def _through_cap(d_scores, slope):
    return d_scores if slope is None else d_scores * slope


@jit
def _visible(m, n, Lk, CAUSAL: tl.constexpr):
    return n[None, :] <= tl.minimum(m, Lk - 1)[:, None] if CAUSAL else n[None, :] < Lk


@jit
def _key_ranges(top, Lk, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr):
    """The keys that all of a tile of queries see, then those that some do."""
    whole = (tl.minimum(top, Lk) if CAUSAL else Lk) // STEP * STEP
    return (0, whole), (whole, tl.minimum(top + OWN, Lk) if CAUSAL else Lk)


@jit
def _load_seeds(seeds, first, m, Lq):
    """With dropout, each query has a random int64."""
    return None if seeds is None else tl.load(seeds + first + m, mask=m < Lq, other=0)


@jit
@no_type_check
def _dropped(tile, rate, seeds, n, TRANSPOSED: tl.constexpr = False):
    """Drops a weight if a hash of its key's position, keyed by its query's seed, is under `rate`. So the forward and
    backward kernels agree whatever their tiles, for three multiplications a weight where Philox takes twenty."""
    if seeds is None:
        return tile
    seeds, n = (seeds[None, :], n[:, None]) if TRANSPOSED else (seeds[:, None], n[None, :])
    word = (n.to(tl.uint32) + seeds.to(tl.uint32)) * _MIXERS[0]
    word = (word ^ (word >> 16) ^ (seeds >> 32).to(tl.uint32)) * _MIXERS[1]
    word = (word ^ (word >> 15)) * _MIXERS[2]
    threshold, factor = tl.minimum(rate * 2.0**32, 2**32 - 1), tl.where(rate < 1, 1 / (1 - rate), 0)
    return tl.where(word >= threshold.to(tl.uint32), tile * factor.to(tile.dtype), 0)


@jit
@no_type_check
def attention_forward(
    q, k, v, mask, out, lse, seeds, heads, group, Lq, Lk, scale: tl.float64, rate: tl.float64, share,
    POSITIVE: tl.constexpr, PACKED: tl.constexpr, CAUSAL: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    PRECISION: tl.constexpr, WIDE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, CAP: tl.constexpr = 0,
):  # fmt: skip
    """Two ways to serve a few queries, neither of them CAUSAL. With PACKED, the queries of all heads in a group are the
    rows of one tile, so their keys are read once. With a `share` of the keys, the grid's second axis counts the parts,
    and `out` and `lse` have an entry in the batch for each, which `attention_merge` then joins."""
    if PACKED:
        z, key_head, top = _place(heads // group, group * Lq, OWN, False)
        row = top + tl.arange(0, OWN)
        head, m = key_head * group + row // Lq, tl.where(row < group * Lq, row % Lq, Lq)
    else:
        z, head, top = _place(heads, Lq, OWN, CAUSAL)
        key_head, m = head // group, top + tl.arange(0, OWN)
    ranges, entry = _key_ranges(top, Lk, CAUSAL, OWN, STEP), z
    if share is not None:
        first, entry = tl.program_id(1) * share, z * tl.num_programs(1) + tl.program_id(1)
        end = first + tl.minimum(share, Lk - first)
        ranges = (first, end // STEP * STEP), (end // STEP * STEP, end)
    by_row = head[:, None] if PACKED else head
    q, mask, out = _head(q, z, by_row, WIDE), _head(mask, z, by_row, WIDE), _head(out, entry, by_row, WIDE)
    k, v = [_head(x, z, key_head, WIDE) for x in (k, v)]
    seeds = _load_seeds(seeds, (z * heads + head) * Lq, m, Lq)
    queries, acc = _load(q, m, Lq, D), _zeros_for(out, m, DV)
    scale = (scale * _LOG2_E).to(acc.dtype)
    peak, total = tl.full((OWN,), -float("inf"), acc.dtype), tl.zeros((OWN,), acc.dtype)
    for EDGE in tl.static_range(2):
        for start in range(ranges[EDGE][0], ranges[EDGE][1], STEP):
            n = start + tl.arange(0, STEP)
            scores = tl.dot(queries, tl.trans(_load(k, n, Lk, D)), input_precision=PRECISION)
            # Scaling keeps the order, so it can wait and join the subtraction in an FMA.
            if POSITIVE and mask is None and CAP == 0:
                factor = scale
            else:
                scores, factor = _masked(_capped(scores * scale, CAP)[0], mask, m, n, Lq, Lk), 1
            if EDGE:
                scores = tl.where(_visible(m, n, Lk, CAUSAL), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * factor)
            shift = higher if mask is None else finite_or_zero(higher)
            weights, decay = tl.exp2(scores * factor - shift[:, None]), tl.exp2(peak - shift)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            weights, values = _dropped(weights, rate, seeds, n), _load(v, n, Lk, DV)
            acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision=PRECISION)
    # A query that sees no key gives zeros, and its weights come out as zero in the backward pass.
    _store(out, acc * tl.where(total == 0, 0, 1 / total)[:, None], m, Lq, DV)
    log_total = tl.where(total == 0, float("inf"), peak + tl.log2(total))
    tl.store(lse + (entry * heads + head) * Lq + m, log_total, mask=m < Lq)


@jit
@no_type_check
def attention_merge(partial, partial_lse, out, lse, heads, Lq, parts, DV: tl.constexpr, PARTS: tl.constexpr):
    """One query's result: the mean of those over each part of the keys, weighted by the parts' totals."""
    z, head, m = _place(heads, Lq, 1, False)
    part = tl.arange(0, PARTS)
    rows = ((z * parts + part) * heads + head) * Lq + m
    logs = tl.load(partial_lse + rows, mask=part < parts, other=float("inf"))
    logs = tl.where(logs == float("inf"), -float("inf"), logs)
    peak = finite_or_zero(tl.max(logs, 0))
    weights = tl.exp2(logs - peak)
    total = tl.sum(weights, 0)
    results = _load((partial + rows[:, None] * DV, 0), part, parts, DV)
    mean = tl.sum(results * weights[:, None], 0) * tl.where(total == 0, 0, 1 / total)
    _store(_head(out, z, head, True), mean[None, :], m + tl.arange(0, 1), Lq, DV)
    tl.store(lse + (z * heads + head) * Lq + m, tl.where(total == 0, float("inf"), peak + tl.log2(total)))


@jit
@no_type_check
def attention_row_sums(out, upstream, sums, heads, Lq, DV: tl.constexpr, WIDE: tl.constexpr, OWN: tl.constexpr):
    """For each query, the mean over its weights of their gradients, which equals out . upstream."""
    z, head, top = _place(heads, Lq, OWN, False)
    m = top + tl.arange(0, OWN)
    results, gradients = [widened(_load(_head(x, z, head, WIDE), m, Lq, DV)) for x in (out, upstream)]
    tl.store(sums + (z * heads + head) * Lq + m, tl.sum(results * gradients, 1), mask=m < Lq)


@jit
@no_type_check
def attention_backward_queries(
    q, k, v, mask, upstream, lse, sums, d_q, seeds, heads, group, Lq, Lk, scale: tl.float64, rate: tl.float64,
    CAUSAL: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, CAP: tl.constexpr = 0,
):  # fmt: skip
    z, head, top = _place(heads, Lq, OWN, CAUSAL)
    q, mask, upstream, d_q = [_head(x, z, head, WIDE) for x in (q, mask, upstream, d_q)]
    k, v = [_head(x, z, head // group, WIDE) for x in (k, v)]
    m = top + tl.arange(0, OWN)
    queries, gradients, acc = _load(q, m, Lq, D), _load(upstream, m, Lq, DV), _zeros_for(q, m, D)
    normalisers, means = [load_vector(x + (z * heads + head) * Lq, m, Lq)[:, None] for x in (lse, sums)]
    factor, seeds = (scale * _LOG2_E).to(acc.dtype), _load_seeds(seeds, (z * heads + head) * Lq, m, Lq)
    ranges = _key_ranges(top, Lk, CAUSAL, OWN, STEP)
    for EDGE in tl.static_range(2):
        for start in range(ranges[EDGE][0], ranges[EDGE][1], STEP):
            n = start + tl.arange(0, STEP)
            keys, values = _load(k, n, Lk, D), _load(v, n, Lk, DV)
            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            d_weights = tl.dot(gradients, tl.trans(values), input_precision=PRECISION)
            scores, slope = _capped(scores * factor, CAP)
            weights = tl.exp2(_masked(scores, mask, m, n, Lq, Lk) - normalisers)
            if EDGE:
                weights = tl.where(_visible(m, n, Lk, CAUSAL), weights, 0)
            d_scores = _through_cap(weights * (_dropped(d_weights, rate, seeds, n) - means), slope)
            acc = tl.dot(d_scores.to(keys.dtype), keys, acc, input_precision=PRECISION)
    _store(d_q, acc * scale.to(acc.dtype), m, Lq, D)


@jit
@no_type_check
def attention_backward_keys(
    q, k, v, mask, upstream, lse, sums, d_k, d_v, seeds, heads, group, Lq, Lk, scale: tl.float64, rate: tl.float64,
    CAUSAL: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, CAP: tl.constexpr = 0,
):  # fmt: skip
    """Scores are held transposed. Queries past the end load as zeros and so add nothing: only the diagonal is an edge.

    There is a program for each head of queries, so the gradients of a group's shared keys are added up afterwards.
    """
    z, head, top = _place(heads, Lk, OWN, False)
    q, mask, upstream, d_k, d_v = [_head(x, z, head, WIDE) for x in (q, mask, upstream, d_k, d_v)]
    k, v = [_head(x, z, head // group, WIDE) for x in (k, v)]
    mask = None if mask is None else (mask[0], mask[2], mask[1])
    lse, sums = [x + (z * heads + head) * Lq for x in (lse, sums)]
    n = top + tl.arange(0, OWN)
    keys, values = _load(k, n, Lk, D), _load(v, n, Lk, DV)
    for_keys, for_values = _zeros_for(k, n, D), _zeros_for(v, n, DV)
    factor = (scale * _LOG2_E).to(for_keys.dtype)
    past_diagonal = top + max(OWN, STEP)
    ranges = (past_diagonal if CAUSAL else 0, Lq), (top, tl.minimum(past_diagonal, Lq))
    for EDGE in tl.static_range(1 if CAUSAL else 0, -1, -1):
        for start in range(ranges[EDGE][0], ranges[EDGE][1], STEP):
            m = start + tl.arange(0, STEP)
            queries, gradients = _load(q, m, Lq, D), _load(upstream, m, Lq, DV)
            scores = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            d_weights = tl.dot(values, tl.trans(gradients), input_precision=PRECISION)
            scores, slope = _capped(scores * factor, CAP)
            weights = tl.exp2(_masked(scores, mask, n, m, Lk, Lq) - load_vector(lse, m, Lq)[None, :])
            if EDGE:
                weights = tl.where(n[:, None] <= m[None, :], weights, 0)
            own_seeds = _load_seeds(seeds, (z * heads + head) * Lq, m, Lq)
            kept, d_weights = [_dropped(x, rate, own_seeds, n, TRANSPOSED=True) for x in (weights, d_weights)]
            for_values = tl.dot(kept.to(gradients.dtype), gradients, for_values, input_precision=PRECISION)
            d_scores = _through_cap(weights * (d_weights - load_vector(sums, m, Lq)[None, :]), slope)
            for_keys = tl.dot(d_scores.to(queries.dtype), queries, for_keys, input_precision=PRECISION)
    _store(d_k, for_keys * scale.to(for_keys.dtype), n, Lk, D)
    _store(d_v, for_values, n, Lk, DV)


@jit
@no_type_check
def attention_group_sums(x, out, heads, group, Lk, D: tl.constexpr, WIDE: tl.constexpr, OWN: tl.constexpr):
    z, head, top = _place(heads, Lk, OWN, False)
    n = top + tl.arange(0, OWN)
    out = _head(out, z, head, WIDE)
    total = _zeros_for(out, n, D)
    for member in range(group):
        total += widened(_load(_head(x, z, head * group + member, WIDE), n, Lk, D))
    _store(out, total, n, Lk, D)
