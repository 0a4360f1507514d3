"""Products of quantised operands, as serving engines write them. All sizes but M are multiples of their tiles."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def indices(M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Of this program's tile. Programs walk down bands of eight tile rows, so that they share operands in L2."""
    index, per_band = tl.program_id(0), 8 * tl.cdiv(N, BN)
    top = index // per_band * 8
    height = tl.minimum(tl.cdiv(M, BM) - top, 8)
    return (top + index % height) * BM + tl.arange(0, BM), index % per_band // height * BN + tl.arange(0, BN)


@tw.jit
def block_scales(a, b, c, a_scales, b_scales, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """fp8. Each row of A has a scale for every 128 along K, and B one for each block of 128 by 128."""
    m, n = indices(M, N, BM, BN)
    k = tl.arange(0, BK)
    a += (m % M)[:, None] * K + k[None, :]
    b += (n % N)[None, :] * K + k[:, None]
    a_scales += m % M * (K // 128)
    b_scales += n % N // 128 * (K // 128)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        x = tl.load(a, mask=k[None, :] < K - step * BK, other=0.0)
        y = tl.load(b, mask=k[:, None] < K - step * BK, other=0.0)
        block = step * BK // 128
        acc += tl.dot(x, y) * tl.load(a_scales + block)[:, None] * tl.load(b_scales + block)[None, :]
        a += BK
        b += BK
    tl.store(c + m[:, None] * N + n[None, :], acc.to(tl.bfloat16), mask=(m[:, None] < M) & (n[None, :] < N))


@tw.jit
def int4_by_weight(a, words, scales, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """A word holds eight neighbours along K, and 128 share a scale. Each weight loads its word and its scale."""
    m, n = indices(M, N, BM, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m[:, None] * K + k[None, :], mask=m[:, None] < M, other=0.0)
        digits = tl.load(words + k[:, None] // 8 * N + n[None, :]) >> (k[:, None] % 8 * 4) & 15
        weights = (digits - 8).to(x.dtype) * tl.load(scales + k[:, None] // 128 * N + n[None, :])
        acc = tl.dot(x, weights, acc)
    tl.store(c + m[:, None] * N + n[None, :], acc.to(tl.bfloat16), mask=m[:, None] < M)


@tw.jit
def int4_by_word(a, words, scales, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The same, but each word is loaded once and spread over eight rows. BK is at most 128."""
    m, n = indices(M, N, BM, BN)
    k, rows, shifts = tl.arange(0, BK), tl.arange(0, BK // 8), tl.arange(0, 8) * 4
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        x = tl.load(a + m[:, None] * K + (start + k)[None, :], mask=m[:, None] < M, other=0.0)
        packed = tl.load(words + (start // 8 + rows)[:, None] * N + n[None, :])
        digits = tl.reshape(packed[:, None, :] >> shifts[None, :, None] & 15, (BK, BN))
        weights = (digits - 8).to(x.dtype) * tl.load(scales + start // 128 * N + n)[None, :]
        acc = tl.dot(x, weights, acc)
    tl.store(c + m[:, None] * N + n[None, :], acc.to(tl.bfloat16), mask=m[:, None] < M)
