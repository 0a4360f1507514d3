"""Matrix products whose sizes are multiples of their tiles', so that nothing is masked."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def unmasked(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    a += m[:, None] * a_m + k[None, :] * a_k
    b += k[:, None] * b_k + n[None, :] * b_n
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        acc = tl.dot(tl.load(a), tl.load(b), acc)
        a += BK * a_k
        b += BK * b_k
    tl.store(c + m[:, None] * c_m + n[None, :], acc.to(c.dtype.element_ty))


@tw.jit
def block_scaled(a, a_scales, b, b_scales, c, K, a_m, b_n, scales_row, c_m, A: tl.constexpr, B: tl.constexpr,
                 BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """A and B are in microscaling formats, with their rows along K, and have a scale for each 32 elements."""
    A_STEP: tl.constexpr = BK // 2 if A == "e2m1" else BK
    B_STEP: tl.constexpr = BK // 2 if B == "e2m1" else BK
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    a += m[:, None] * a_m + tl.arange(0, A_STEP)[None, :]
    b += tl.arange(0, B_STEP)[:, None] + n[None, :] * b_n
    a_scales += m[:, None] * scales_row + tl.arange(0, BK // 32)[None, :]
    b_scales += n[:, None] * scales_row + tl.arange(0, BK // 32)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        acc = tl.dot_scaled(tl.load(a), tl.load(a_scales), A, tl.load(b), tl.load(b_scales), B, acc)
        a += A_STEP
        b += B_STEP
        a_scales += BK // 32
        b_scales += BK // 32
    tl.store(c + m[:, None] * c_m + n[None, :], acc.to(c.dtype.element_ty))
