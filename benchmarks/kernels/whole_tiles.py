"""A matrix product whose sizes are multiples of its tiles', so that nothing is masked."""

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
