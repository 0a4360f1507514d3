"""One matrix product in several spellings. A stride is named for its tensor and axis: `a_k` steps along K in A."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def tile_of(index, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Walks down bands of eight tile rows, so that programs which run together share operands in L2."""
    per_band = 8 * tl.cdiv(N, BN)
    top = index // per_band * 8
    height = tl.minimum(tl.cdiv(M, BM) - top, 8)
    return top + index % per_band % height, index % per_band // height


@tw.jit
def product(a, b, m, n, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    k = tl.arange(0, BK)
    a += m[:, None] * a_m + k[None, :] * a_k
    b += k[:, None] * b_k + n[None, :] * b_n
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        left = K - step * BK
        x = tl.load(a, mask=(m[:, None] < M) & (k[None, :] < left), other=0.0)
        y = tl.load(b, mask=(k[:, None] < left) & (n[None, :] < N), other=0.0)
        acc = tl.dot(x, y.to(x.dtype), acc)
        a += BK * a_k
        b += BK * b_k
    return acc


@tw.jit
def store_tile(c, acc, m, n, M, N, c_m):
    tl.store(c + m[:, None] * c_m + n[None, :], acc.to(c.dtype.element_ty), mask=(m[:, None] < M) & (n[None, :] < N))


@tw.jit
def advanced(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    m, n = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    store_tile(c, product(a, b, m, n, M, N, K, a_m, a_k, b_k, b_n, BM, BN, BK), m, n, M, N, c_m)


@tw.jit
def wrapped(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    m, n, k = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    a += (m % M)[:, None] * a_m + k[None, :] * a_k
    b += k[:, None] * b_k + (n % N)[None, :] * b_n
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(0, tl.cdiv(K, BK)):
        x = tl.load(a, mask=k[None, :] < K - step * BK, other=0.0)
        y = tl.load(b, mask=k[:, None] < K - step * BK, other=0.0)
        acc = tl.dot(x, y, acc)
        a += BK * a_k
        b += BK * b_k
    store_tile(c, acc, m, n, M, N, c_m)


@tw.jit
def recomputed(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    m, n = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m[:, None] * a_m + k[None, :] * a_k, mask=(m < M)[:, None] & (k < K)[None, :], other=0.0)
        y = tl.load(b + k[:, None] * b_k + n[None, :] * b_n, mask=(k < K)[:, None] & (n < N)[None, :], other=0.0)
        acc += tl.dot(x, y)
    store_tile(c, acc, m, n, M, N, c_m)


@tw.jit
def block_pointers(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    left = tl.make_block_ptr(a, (M, K), (a_m, a_k), (i * BM, 0), (BM, BK), (1, 0))
    right = tl.make_block_ptr(b, (K, N), (b_k, b_n), (0, j * BN), (BK, BN), (0, 1))
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        x = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        y = tl.load(right, boundary_check=(0, 1), padding_option="zero")
        acc = tl.dot(x, y, acc)
        left = tl.advance(left, (0, BK))
        right = tl.advance(right, (BK, 0))
    out = tl.make_block_ptr(c, (M, N), (c_m, 1), (i * BM, j * BN), (BM, BN), (1, 0))
    tl.store(out, acc.to(c.dtype.element_ty), boundary_check=(0, 1))


@tw.jit
def host_descriptors(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Persistent: the grid has one program for each multiprocessor. B is stored N by K."""
    for index in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        i, j = tile_of(index, M, N, BM, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([i * BM, step * BK]), b.load([j * BN, step * BK]).T, acc)
        c.store([i * BM, j * BN], acc.to(tl.bfloat16))


@tw.jit
def descriptors(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """B is stored N by K."""
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    left = tl.make_tensor_descriptor(a, [M, K], [a_m, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [N, K], [b_n, 1], [BN, BK])
    out = tl.make_tensor_descriptor(c, [M, N], [c_m, 1], [BM, BN])
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        acc = tl.dot(left.load([i * BM, start]), right.load([j * BN, start]).T, acc)
    out.store([i * BM, j * BN], acc.to(c.dtype.element_ty))


@tw.jit
def bias_gelu(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, bias, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    m, n = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    acc = product(a, b, m, n, M, N, K, a_m, a_k, b_k, b_n, BM, BN, BK)
    acc += tl.load(bias + n, mask=n < N, other=0.0).to(tl.float32)[None, :]
    # GELU's tanh form, since (1 + tanh(u)) / 2 = sigmoid(2u).
    store_tile(c, acc * tl.sigmoid(1.5957691216 * (acc + 0.044715 * acc * acc * acc)), m, n, M, N, c_m)


@tw.jit
def batched(
    a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, a_z, b_z, c_z, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    i, j = tile_of(tl.program_id(0), M, N, BM, BN)
    z = tl.program_id(1).to(tl.int64)
    m, n = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    acc = product(a + z * a_z, b + z * b_z, m, n, M, N, K, a_m, a_k, b_k, b_n, BM, BN, BK)
    store_tile(c + z * c_z, acc, m, n, M, N, c_m)


@tw.jit
def gathered(
    a, b, c, tokens, experts, slots, M, N, K, a_m, b_e, b_n, c_m, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """A mixture of experts. `tokens` lists A's rows by expert, padded with M; `experts` has one entry for 128 slots."""
    i, j = tile_of(tl.program_id(0), slots, N, BM, BN)
    m = tl.load(tokens + i * BM + tl.arange(0, BM))
    n = j * BN + tl.arange(0, BN)
    b += tl.load(experts + i * BM // 128).to(tl.int64) * b_e
    store_tile(c, product(a, b, m, n, M, N, K, a_m, 1, 1, b_n, BM, BN, BK), m, n, M, N, c_m)
