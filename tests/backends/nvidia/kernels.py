"""A matmul and an attention as people write them, and the targets that several files test."""

import pytest

import tilewright as tw
import tilewright.language as tl

# Every target with producer warps. Hopper's runs by default.
with_producers = pytest.mark.parametrize(
    "tw_target",
    ["sm_90a", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_100", "sm_120"))],
    indirect=True,
)


@tw.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Both operands have K contiguous."""
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK)
    a, b = a + m[:, None] * K + k[None, :], b + n[None, :] * K + k[:, None]
    exact: tl.constexpr = c.dtype.element_ty in (tl.int32, tl.float64)
    total = tl.zeros((BM, BN), c.dtype.element_ty if exact else tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a, (m[:, None] < M) & (k[None, :] < K - start), 0.0)
        right = tl.load(b, (k[:, None] < K - start) & (n[None, :] < N), 0.0)
        total += tl.dot(left, right, out_dtype=total.dtype)
        a += BK
        b += BK
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


@tw.jit(do_not_specialize=["queries", "keys"])
def attention(
    q, k, v, out, scale, queries, keys, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    """A query with no keys gives zeros."""
    m, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    asking = tl.load(q + m[:, None] * D + d[None, :], m[:, None] < queries, 0.0)
    top, weight = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total, end = tl.zeros((BM, D), tl.float32), min(keys, (tl.program_id(0) + 1) * BM) if CAUSAL else keys
    for start in range(0, end, BN):
        n = start + tl.arange(0, BN)
        scores = tl.dot(asking, tl.load(k + n[:, None] * D + d[None, :], n[:, None] < keys, 0.0).T) * scale
        if CAUSAL:
            scores += tl.where(m[:, None] >= n[None, :], 0.0, float("-inf"))
        scores = tl.where(n[None, :] < keys, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        values = tl.load(v + n[:, None] * D + d[None, :], n[:, None] < keys, 0.0)
        total = tl.dot(p.to(values.dtype), values, total * shrink[:, None])
        top, weight = higher, weight * shrink + tl.sum(p, 1)
    tl.store(out + m[:, None] * D + d[None, :], total / tl.maximum(weight, 1e-30)[:, None], m[:, None] < queries)
