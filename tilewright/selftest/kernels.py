"""Kernels for what the operators do not use: block scales, gathered operands, atomics, scans and sorts."""

from __future__ import annotations

from typing import no_type_check

from .. import language as tl
from ..runtime.jit import jit


@jit
@no_type_check
def scaled_product(a, a_scales, b, b_scales, c, N, K, FORMAT: tl.constexpr, BLOCK: tl.constexpr):
    """Both operands have K contiguous, and all sizes are multiples of BLOCK."""
    PACKING: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    m, n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(K // BLOCK):
        k = step * (BLOCK // PACKING) + tl.arange(0, BLOCK // PACKING)
        blocks = step * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
        left = tl.load(a + m[:, None] * (K // PACKING) + k[None, :])
        right = tl.load(b + n[None, :] * (K // PACKING) + k[:, None])
        left_scales = tl.load(a_scales + m[:, None] * (K // 32) + blocks[None, :])
        right_scales = tl.load(b_scales + n[:, None] * (K // 32) + blocks[None, :])
        total = tl.dot_scaled(left, left_scales, FORMAT, right, right_scales, FORMAT, total)
    tl.store(c + m[:, None] * N + n[None, :], total)


@jit
@no_type_check
def gathered_product(a, rows, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, DEPTH: tl.constexpr):
    """`a[rows] @ b`, as in a mixture of experts."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    chosen, total = tl.load(rows + m), tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        total += tl.dot(tl.load(a + chosen[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + n[None, :]))
    tl.store(c + m[:, None] * N + n[None, :], total.to(c.dtype.element_ty))


@jit
@no_type_check
def add_rows(x, rows, totals, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.atomic_add(
        totals + tl.load(rows + tl.program_id(0)) * N + i, tl.load(x + tl.program_id(0) * N + i), sem="relaxed"
    )


@jit
@no_type_check
def sorted_sums(x, y, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + i, tl.cumsum(tl.sort(tl.load(x + i))))
