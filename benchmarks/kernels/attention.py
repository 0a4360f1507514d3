"""Flash attention spelt three ways. Tensors are (heads, L, D) with strides `head` and `row`; `scale` has log2(e)."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def load_rows(x, i, L, row, D: tl.constexpr):
    return tl.load(x + i[:, None] * row + tl.arange(0, D)[None, :], mask=i[:, None] < L, other=0.0)


@tw.jit
def store_rows(x, tile, i, L, row, D: tl.constexpr):
    tl.store(x + i[:, None] * row + tl.arange(0, D)[None, :], tile.to(x.dtype.element_ty), mask=i[:, None] < L)


@tw.jit
def fresh_state(BM: tl.constexpr, D: tl.constexpr):
    return tl.zeros((BM, D), tl.float32), tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)


@tw.jit
def absorb(acc, peak, total, scores, values):
    """One step of the online softmax."""
    higher = tl.maximum(peak, tl.max(scores, axis=1))
    weights = tl.exp2(scores - higher[:, None])
    decay = tl.exp2(peak - higher)
    total = total * decay + tl.sum(weights, axis=1)
    return tl.dot(weights.to(values.dtype), values, acc * decay[:, None]), higher, total


@tw.jit
def one_loop(q, k, v, out, head, row, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr,
             BN: tl.constexpr):  # fmt: skip
    """Every step is masked, and offsets are computed afresh."""
    first = tl.program_id(1).to(tl.int64) * head
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    queries = load_rows(q + first, m, L, row, D)
    acc, peak, total = fresh_state(BM, D)
    end = tl.minimum((tl.program_id(0) + 1) * BM, L) if CAUSAL else L
    for start in range(0, end, BN):
        n = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.trans(load_rows(k + first, n, L, row, D))) * scale
        seen = m[:, None] >= n[None, :] if CAUSAL else n[None, :] < L
        scores = tl.where(seen, scores, -float("inf"))
        acc, peak, total = absorb(acc, peak, total, scores, load_rows(v + first, n, L, row, D))
    store_rows(out + first, acc / total[:, None], m, L, row, D)


@tw.jit
def two_loops(q, k, v, out, head, row, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr,
              BN: tl.constexpr):  # fmt: skip
    """Whole tiles need no mask; the diagonal or the ragged end follows. Pointers advance, and K is read transposed."""
    first = tl.program_id(1).to(tl.int64) * head
    top = tl.program_id(0) * BM
    m, n, d = top + tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, D)
    queries = load_rows(q + first, m, L, row, D)
    k += first + d[:, None] + n[None, :] * row
    v += first + n[:, None] * row + d[None, :]
    acc, peak, total = fresh_state(BM, D)
    whole = (top if CAUSAL else L) // BN * BN
    for _ in range(0, whole, BN):
        scores = tl.dot(queries, tl.load(k))
        higher = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        decay = tl.exp2(peak - higher)
        total = total * decay + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v), acc * decay[:, None])
        peak = higher
        k += BN * row
        v += BN * row
    for start in range(whole, tl.minimum(top + BM, L) if CAUSAL else L, BN):
        scores = tl.dot(queries, tl.load(k, mask=start + n[None, :] < L, other=0.0)) * scale
        seen = m[:, None] >= start + n[None, :] if CAUSAL else start + n[None, :] < L
        values = tl.load(v, mask=start + n[:, None] < L, other=0.0)
        acc, peak, total = absorb(acc, peak, total, tl.where(seen, scores, -float("inf")), values)
        k += BN * row
        v += BN * row
    store_rows(out + first, acc / total[:, None], m, L, row, D)


@tw.jit
def block_pointers(q, k, v, out, head, row, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr,
                   BN: tl.constexpr):  # fmt: skip
    first = tl.program_id(1).to(tl.int64) * head
    top = tl.program_id(0) * BM
    m = top + tl.arange(0, BM)
    queries = tl.load(tl.make_block_ptr(q + first, (L, D), (row, 1), (top, 0), (BM, D), (1, 0)), boundary_check=(0,))
    keys = tl.make_block_ptr(k + first, (D, L), (1, row), (0, 0), (D, BN), (0, 1))
    values = tl.make_block_ptr(v + first, (L, D), (row, 1), (0, 0), (BN, D), (1, 0))
    acc, peak, total = fresh_state(BM, D)
    for start in range(0, tl.minimum(top + BM, L) if CAUSAL else L, BN):
        n = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.load(keys, boundary_check=(1,), padding_option="zero")) * scale
        scores += tl.where(m[:, None] >= n[None, :] if CAUSAL else n[None, :] < L, 0.0, -1.0e6)
        acc, peak, total = absorb(acc, peak, total, scores, tl.load(values, boundary_check=(0,), padding_option="zero"))
        keys = tl.advance(keys, (0, BN))
        values = tl.advance(values, (BN, 0))
    result = tl.make_block_ptr(out + first, (L, D), (row, 1), (top, 0), (BM, D), (1, 0))
    tl.store(result, (acc / total[:, None]).to(queries.dtype), boundary_check=(0,))


@tw.jit
def backward_sums(out, d_out, sums, head, row, L, D: tl.constexpr, BM: tl.constexpr):
    first = tl.program_id(1).to(tl.int64) * head
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    terms = load_rows(out + first, m, L, row, D).to(tl.float32) * load_rows(d_out + first, m, L, row, D).to(tl.float32)
    tl.store(sums + tl.program_id(1) * L + m, tl.sum(terms, axis=1), mask=m < L)


@tw.jit
def backward_keys(q, k, v, d_out, lse, sums, d_k, d_v, head, row, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr,
                  OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """A program owns a tile of keys and values, and walks over the queries. Scores are held transposed."""
    first = tl.program_id(1).to(tl.int64) * head
    n = tl.program_id(0) * OWN + tl.arange(0, OWN)
    keys, values = load_rows(k + first, n, L, row, D), load_rows(v + first, n, L, row, D)
    for_keys, for_values = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for start in range(tl.program_id(0) * OWN if CAUSAL else 0, L, STEP):
        m = start + tl.arange(0, STEP)
        queries, upstream = load_rows(q + first, m, L, row, D), load_rows(d_out + first, m, L, row, D)
        normalisers = tl.load(lse + tl.program_id(1) * L + m, mask=m < L, other=0.0)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * scale - normalisers[None, :])
        if CAUSAL:
            weights = tl.where(m[None, :] >= n[:, None], weights, 0.0)
        for_values = tl.dot(weights.to(upstream.dtype), upstream, for_values)
        means = tl.load(sums + tl.program_id(1) * L + m, mask=m < L, other=0.0)
        d_scores = weights * (tl.dot(values, tl.trans(upstream)) - means[None, :])
        for_keys = tl.dot(d_scores.to(queries.dtype), queries, for_keys)
    store_rows(d_k + first, for_keys * (scale * 0.6931471806), n, L, row, D)
    store_rows(d_v + first, for_values, n, L, row, D)


@tw.jit
def backward_queries(q, k, v, d_out, lse, sums, d_q, head, row, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr,
                     OWN: tl.constexpr, STEP: tl.constexpr):  # fmt: skip
    """A program owns a tile of queries, and walks over the keys and values."""
    first = tl.program_id(1).to(tl.int64) * head
    m = tl.program_id(0) * OWN + tl.arange(0, OWN)
    queries, upstream = load_rows(q + first, m, L, row, D), load_rows(d_out + first, m, L, row, D)
    normalisers = tl.load(lse + tl.program_id(1) * L + m, mask=m < L, other=0.0)
    means = tl.load(sums + tl.program_id(1) * L + m, mask=m < L, other=0.0)
    acc = tl.zeros((OWN, D), tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * OWN, L) if CAUSAL else L, STEP):
        n = start + tl.arange(0, STEP)
        keys, values = load_rows(k + first, n, L, row, D), load_rows(v + first, n, L, row, D)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * scale - normalisers[:, None])
        weights = tl.where(m[:, None] >= n[None, :] if CAUSAL else n[None, :] < L, weights, 0.0)
        d_scores = weights * (tl.dot(upstream, tl.trans(values)) - means[:, None])
        acc = tl.dot(d_scores.to(keys.dtype), keys, acc)
    store_rows(d_q + first, acc * (scale * 0.6931471806), m, L, row, D)
