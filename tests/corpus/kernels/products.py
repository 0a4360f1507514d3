"""Matrix products as libraries write them. The plain spellings are the benchmarks'."""

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch

TILES = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3}


@tw.jit
def tile_indices(BM: tl.constexpr, BN: tl.constexpr):
    return tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)


@tw.jit
def rows_times_rows(a, b, m, n, live, K, first, last, BK: tl.constexpr):
    """Some rows of A, of which only the `live` ones exist, times some rows of B, over a range of K."""
    acc = tl.zeros((m.shape[0], n.shape[0]), tl.float32)
    for start in range(first, last, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m[:, None] * K + k[None, :], live[:, None], 0.0)
        acc += tl.dot(x, tl.load(b + n[None, :] * K + k[:, None]))
    return acc


@tw.jit
def split_k(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    share = K // BK // tl.num_programs(2) * BK
    acc = rows_times_rows(a, b, m, n, m < M, K, tl.program_id(2) * share, (tl.program_id(2) + 1) * share, BK)
    tl.atomic_add(c + m[:, None] * N + n[None, :], acc, m[:, None] < M, sem="relaxed")


def case_split_k_by_atomics(t):
    m, n, k = t.size((128, 4096, 16384), (70, 128, 256))
    a, b, c = t.normal(m, k), t.normal(n, k), t.zeros(m, n, dtype=torch.float32)
    return launch(split_k, (1, n // 128, 4), a, b, c, m, n, k, **TILES).gives(c, by=lambda: [a.float() @ b.float().T])


@tw.jit
def split_k_counted(a, b, c, parts, counters, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The last of a tile's two programs to finish adds up their parts."""
    m, n = tile_indices(BM, BN)
    half, at = K // BK // 2 * BK, m[:, None] * N + n[None, :]
    acc = rows_times_rows(a, b, m, n, m < M, K, tl.program_id(2) * half, (tl.program_id(2) + 1) * half, BK)
    tl.store(parts + tl.program_id(2) * M * N + at, acc, m[:, None] < M)
    if tl.atomic_add(counters + tl.program_id(1), 1) == 1:
        other = tl.load(parts + (1 - tl.program_id(2)) * M * N + at, m[:, None] < M, cache_modifier=".cg")
        tl.store(c + at, acc + other, m[:, None] < M)


def case_split_k_with_a_counter(t):
    m, n, k = t.size((128, 4096, 16384), (70, 128, 256))
    a, b, c, parts = t.normal(m, k), t.normal(n, k), t.zeros(m, n), t.uniform(2, m, n)
    call = launch(split_k_counted, (1, n // 128, 2), a, b, c, parts, t.zeros(n, dtype=torch.int32), m, n, k, **TILES)
    return call.gives(c, by=lambda: [a.float() @ b.float().T])


@tw.jit
def persistent(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * (N // BN), tl.num_programs(0)):
        m, n = tile // (N // BN) * BM + tl.arange(0, BM), tile % (N // BN) * BN + tl.arange(0, BN)
        tl.store(c + m[:, None] * N + n[None, :], rows_times_rows(a, b, m, n, m < M, K, 0, K, BK), m[:, None] < M)


def case_persistent(t):
    m, n, k, programs = t.size((4096, 4096, 4096, 132), (140, 256, 128, 3))
    a, b, c = t.normal(m, k), t.normal(n, k), t.zeros(m, n)
    call = launch(persistent, (programs,), a, b, c, m, n, k, **TILES | {"num_warps": 4})
    return call.gives(c, by=lambda: [a.float() @ b.float().T])


@tw.jit
def grouped(a, b, c, ends, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Each group has its own B, and the rows of A up to its end."""
    group, n = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    end = tl.load(ends + group)
    for top in range(tl.load(ends + group - 1, group > 0, 0), end, BM):
        m = top + tl.arange(0, BM)
        acc = rows_times_rows(a, b + group.to(tl.int64) * N * K, m, n, m < end, K, 0, K, BK)
        tl.store(c + m[:, None] * N + n[None, :], acc, m[:, None] < end)


def case_grouped(t):
    m, n, k = t.size((8192, 4096, 4096), (170, 128, 128))
    a, b, c = t.normal(m, k), t.normal(2, n, k), t.zeros(m, n)
    ends = torch.tensor([30, m], dtype=torch.int32, device=a.device)
    call = launch(grouped, (2, n // 128), a, b, c, ends, n, k, **TILES)
    return call.gives(c, by=lambda: [torch.cat([a[:30] @ b[0].T, a[30:] @ b[1].T])])


@tw.jit
def routed(a, b, c, slots, experts, weights, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Each token has two slots. A tile of slots belongs to one expert, or to none."""
    i, n = tile_indices(BM, BN)
    slot, expert = tl.load(slots + i), tl.load(experts + tl.program_id(0)).to(tl.int64)
    if expert < 0:
        return
    live = slot < 2 * M
    acc = rows_times_rows(a, b + expert * N * K, slot // 2, n, live, K, 0, K, BK)
    tl.store(c + slot[:, None] * N + n[None, :], acc * tl.load(weights + slot, live)[:, None], live[:, None])


def case_mixture_of_experts(t):
    m, n, k = t.size((4096, 4096, 2048), (128, 128, 128))
    a, b, c, weights = t.normal(m, k), t.normal(4, n, k), t.zeros(2 * m, n), t.uniform(2 * m)
    slots, experts = t.distinct(2 * m, 2 * m), t.integers(0, 4, m // 64)

    def expected():
        products = (a[slots // 2].view(-1, 128, k) @ b[experts].mT).flatten(0, 1)
        return [products[slots.argsort()] * weights[:, None]]

    call = launch(routed, (m // 64, n // 128), a, b, c, slots, experts, weights, m, n, k, **TILES)
    return call.gives(c, by=expected)


@tw.jit
def lora(x, down, up, out, M, N, K, RANK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    r = tl.arange(0, RANK)
    thin = rows_times_rows(x, down, m, r, m < M, K, 0, K, BK).to(x.dtype.element_ty)
    out += m[:, None] * N + n[None, :]
    update = tl.dot(thin, tl.load(up + n[None, :] * RANK + r[:, None]))
    tl.store(out, tl.load(out, m[:, None] < M) + update, m[:, None] < M)


def case_lora(t):
    m, n, k = t.size((4096, 4096, 4096), (70, 128, 128))
    x, down, up, out = t.normal(m, k), t.normal(16, k, spread=0.05), t.normal(n, 16), t.normal(m, n)
    call = launch(lora, (tw.cdiv(m, 64), n // 128), x, down, up, out, m, n, k, RANK=16, BM=64, BN=128, BK=64)
    return call.gives(out, by=lambda: [out + x @ down.T @ up.T])


@tw.jit
def gated(x, gate, up, out, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    g, u = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        rows, at = tl.load(x + m[:, None] * K + k[None, :]), k[:, None] * N + n[None, :]
        g, u = tl.dot(rows, tl.load(gate + at), g), tl.dot(rows, tl.load(up + at), u)
    tl.store(out + m[:, None] * N + n[None, :], g * tl.sigmoid(g) * u)


def case_gate_and_up(t):
    m, n, k = t.size((4096, 14336, 4096), (128, 128, 128))
    x, gate, up, out = t.normal(m, k, spread=0.1), t.normal(k, n), t.normal(k, n), t.zeros(m, n)
    call = launch(gated, (m // 128, n // 128), x, gate, up, out, n, k, **TILES)
    return call.gives(out, by=lambda: [F.silu(x @ gate) * (x @ up)])


@tw.jit
def block_scaled(a, b, c, a_scales, b_scales, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    acc, steps = tl.zeros((BM, BN), tl.float32), K // BK
    for step in range(steps):
        k = step * BK + tl.arange(0, BK)
        part = tl.dot(tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + n[None, :] * K + k[:, None]))
        acc += part * tl.load(a_scales + m * steps + step)[:, None] * tl.load(b_scales + n // 128 * steps + step)
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_fp8_block_scales(t, rows=64, warps=4):
    m, n, k = t.size((4096, 7168, 4096), (rows, 128, 256))
    a, b, c = t.normal(m, k, dtype=torch.float8_e4m3fn), t.normal(n, k, dtype=torch.float8_e4m3fn), t.zeros(m, n)
    for_a, for_b = t.uniform(m, k // 128), t.uniform(n // 128, k // 128)

    def expected():
        right = b.float() * for_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return [a.float() * for_a.repeat_interleave(128, 1) @ right.T]

    tiles = {"BM": rows, "BN": 128, "BK": 128, "num_warps": warps, "num_stages": 3}
    return launch(block_scaled, (m // rows, n // 128), a, b, c, for_a, for_b, n, k, **tiles).gives(c, by=expected)


def case_fp8_block_scales_on_tall_tiles(t):
    return case_fp8_block_scales(t, rows=256, warps=8)


@tw.jit
def with_ragged_depth(a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m[:, None] * K + k[None, :], k[None, :] < K, 0.0)
        acc += tl.dot(left, tl.load(b + k[:, None] * N + n[None, :], k[:, None] < K, 0.0))
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_thin_adapter(t):
    m, k = t.size((4096, 4096), (64, 160))
    a, b, c = t.normal(m, k), t.normal(k, 16), t.zeros(m, 16)
    call = launch(with_ragged_depth, (m // 32, 1), a, b, c, 16, k, BM=32, BN=16, BK=32, num_stages=2)
    return call.gives(c, by=lambda: [a @ b])


def case_odd_vocabulary(t):
    m, n, k = t.size((4096, 768, 50257), (128, 128, 145))
    a, b, c = t.normal(m, k), t.normal(k, n), t.zeros(m, n)
    return launch(with_ragged_depth, (m // 128, n // 128), a, b, c, n, k, **TILES).gives(c, by=lambda: [a @ b])


@tw.jit
def summed_in_halves(a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left, right = tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + k[:, None] * N + n[None, :])
        acc += tl.dot(left, right, out_dtype=tl.float16)
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_fp16_partial_sums(t):
    m, n, k = t.size((4096, 4096, 4096), (128, 128, 128))
    a, b, c = t.normal(m, k, dtype=torch.float16), t.normal(k, n, dtype=torch.float16), t.zeros(m, n)
    return launch(summed_in_halves, (m // 128, n // 128), a, b, c, n, k, **TILES).gives(c, by=lambda: [a @ b])


@tw.jit
def group_scaled(a, b, c, scales, N, K, group, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """`group` columns share a scale, for each step along K."""
    m, n = tile_indices(BM, BN)
    acc, scales = tl.zeros((BM, BN), tl.float32), scales + n // group * (K // BK)
    for step in range(K // BK):
        k = step * BK + tl.arange(0, BK)
        part = tl.dot(tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + n[None, :] * K + k[:, None]))
        acc += part * tl.load(scales + step)[None, :]
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_scales_for_groups_of_any_size(t):
    m, n, k = t.size((4096, 4096, 4096), (64, 128, 128))
    a, b, c, scales = t.normal(m, k), t.normal(n, k), t.zeros(m, n), t.uniform(n // 128, k // 64)
    call = launch(group_scaled, (m // 64, n // 128), a, b, c, scales, n, k, 128, BM=64, BN=128, BK=64)
    return call.gives(c, by=lambda: [a.float() @ (b * scales.repeat_interleave(128, 0).repeat_interleave(64, 1)).T])


@tw.jit
def int8_scaled(a, b, c, a_scales, b_scales, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    acc = tl.zeros((BM, BN), tl.int32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        acc += tl.dot(tl.load(a + m[:, None] * K + k[None, :]), tl.load(b + n[None, :] * K + k[:, None]))
    tl.store(c + m[:, None] * N + n[None, :], acc * tl.load(a_scales + m)[:, None] * tl.load(b_scales + n)[None, :])


def case_int8_both_sides(t):
    m, n, k = t.size((4096, 4096, 4096), (128, 128, 256))
    a, b = (t.integers(-127, 128, rows, k, dtype=torch.int8) for rows in (m, n))
    c, for_a, for_b = t.zeros(m, n), t.uniform(m), t.uniform(n)
    call = launch(int8_scaled, (m // 128, n // 128), a, b, c, for_a, for_b, n, k, **TILES | {"BK": 128})
    return call.gives(c, by=lambda: [a.float() @ b.float().T * for_a[:, None] * for_b])


@tw.jit
def int4_weights(a, packed, scales, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """A word holds eight neighbours along K, and 128 of them share a scale."""
    m, n = tile_indices(BM, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        digits = tl.load(packed + k[:, None] // 8 * N + n[None, :]) >> (k[:, None] % 8 * 4) & 15
        weights = (digits - 8).to(tl.float16) * tl.load(scales + start // 128 * N + n)[None, :]
        acc += tl.dot(tl.load(a + m[:, None] * K + k[None, :]), weights)
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_int4_weights(t):
    m, n, k = t.size((64, 14336, 4096), (64, 64, 256))
    a, c, scales = (t.normal(*shape, dtype=torch.float16) for shape in ((m, k), (m, n), (k // 128, n)))
    packed = t.integers(-(2**31), 2**31, k // 8, n)

    def expected():
        digits = torch.stack([packed >> shift & 15 for shift in range(0, 32, 4)], 1).view(k, n)
        return [a.float() @ ((digits - 8) * scales.float().repeat_interleave(128, 0))]

    call = launch(int4_weights, (m // 64, n // 64), a, packed, scales, c, n, k, BM=64, BN=64, BK=64)
    return call.gives(c, by=expected)


@tw.jit
def wrapped_from_table(a, b, c, tops, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """A tile's first row is loaded, so nothing is known of its sign. A is column-major."""
    i, n = tile_indices(BM, BN)
    m = (tl.load(tops + tl.program_id(0)) * BM + tl.arange(0, BM)) % M
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        acc += tl.dot(tl.load(a + m[:, None] + k[None, :] * M), tl.load(b + k[:, None] * N + n[None, :]))
    tl.store(c + i[:, None] * N + n[None, :], acc)


def case_tiles_from_a_table(t):
    m, n, k = t.size((4096, 4096, 4096), (256, 128, 128))
    a, b, c, tops = t.normal(k, m), t.normal(k, n), t.zeros(m, n), t.distinct(m // 128, m // 128)
    call = launch(wrapped_from_table, (m // 128, n // 128), a, b, c, tops, m, n, k, **TILES)
    return call.gives(c, by=lambda: [(a.T @ b).view(-1, 128, n)[tops].view(m, n)])


@tw.jit
def tall_tiles(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n = tile_indices(BM, BN)
    tl.store(c + m[:, None] * N + n[None, :], rows_times_rows(a, b, m, n, m < M, K, 0, K, BK), (m < M)[:, None])


def case_tall_tiles(t):
    m, n, k = t.size((4096, 4096, 4096), (256, 128, 128))
    a, b, c = t.normal(m, k), t.normal(n, k), t.zeros(m, n)
    call = launch(tall_tiles, (m // 256, n // 128), a, b, c, m, n, k, **TILES | {"BM": 256, "BK": 32})
    return call.gives(c, by=lambda: [a @ b.T])


@tw.jit
def microscaled(a, a_scales, b, b_scales, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """MXFP8 activations times MXFP4 weights."""
    m, n = tile_indices(BM, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK):
        x = tl.load(a + m[:, None] * K + step * BK + tl.arange(0, BK)[None, :])
        w = tl.load(b + n[None, :] * (K // 2) + step * (BK // 2) + tl.arange(0, BK // 2)[:, None])
        blocks = step * (BK // 32) + tl.arange(0, BK // 32)[None, :]
        x_scales = tl.load(a_scales + m[:, None] * (K // 32) + blocks)
        w_scales = tl.load(b_scales + n[:, None] * (K // 32) + blocks)
        acc += tl.dot_scaled(x, x_scales, "e4m3", w, w_scales, "e2m1")
    tl.store(c + m[:, None] * N + n[None, :], acc)


def case_microscaled(t):
    m, n, k = t.size((4096, 4096, 4096), (128, 128, 256))
    a, b, c = t.normal(m, k, dtype=torch.float8_e4m3fn), t.integers(0, 256, n, k // 2, dtype=torch.uint8), t.zeros(m, n)
    a_scales, b_scales = (t.integers(122, 126, rows, k // 32, dtype=torch.uint8) for rows in (m, n))

    def expected():
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=b.device)
        w = torch.cat([magnitudes, -magnitudes])[torch.stack([b & 15, b >> 4], -1).view(n, k).long()]
        of_a, of_b = (torch.exp2(scales - 127.0).repeat_interleave(32, 1) for scales in (a_scales, b_scales))
        return [(a.float() * of_a) @ (w * of_b).T]

    call = launch(microscaled, (m // 128, n // 128), a, a_scales, b, b_scales, c, n, k, **TILES | {"BK": 128})
    return call.gives(c, by=expected)


@tw.jit
def triangular_inverse(x, out):
    """Of 1 - x for a strictly lower triangle, as the product of the factors 1 + x ** (2 ** n)."""
    i = tl.arange(0, 16)
    at = tl.program_id(0) * 256 + i[:, None] * 16 + i[None, :]
    power = tl.where(i[:, None] > i[None, :], tl.load(x + at), 0.0)
    inverse = tl.where(i[:, None] == i[None, :], 1.0, power)
    for _ in tl.static_range(3):
        power = tl.dot(power, power, input_precision="tf32x3")
        inverse = tl.dot(inverse, power, inverse, input_precision="tf32x3")
    tl.store(out + at, inverse)


def case_triangular_inverse(t):
    count = t.size(32768, 2)
    x, out = t.normal(count, 16, 16, dtype=torch.float32, spread=0.3), t.uniform(count, 16, 16)
    call = launch(triangular_inverse, (count,), x, out, num_warps=1)
    return call.gives(out, by=lambda: [(torch.eye(16) - x.cpu().tril(-1)).inverse().to(out.device)])


@tw.jit
def from_a_work_queue(a, b, c, counter, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Each program takes tiles from a counter until none is left."""
    tile, across = tl.atomic_add(counter, 1), N // BN
    while tile < tl.cdiv(M, BM) * across:
        m, n = tile // across * BM + tl.arange(0, BM), tile % across * BN + tl.arange(0, BN)
        acc, start = tl.zeros((BM, BN), tl.float32), 0
        while start < K:
            k = start + tl.arange(0, BK)
            x = tl.load(a + m[:, None] * K + k[None, :], m[:, None] < M, 0.0)
            acc += tl.dot(x, tl.load(b + n[None, :] * K + k[:, None]))
            start += BK
        tl.store(c + m[:, None] * N + n[None, :], acc, m[:, None] < M)
        tile = tl.atomic_add(counter, 1)


def case_work_queue(t):
    m, n, k = t.size((4096, 4096, 4096), (70, 384, 192))
    a, b, c, counter = t.normal(m, k), t.normal(n, k), t.zeros(m, n), t.zeros(1, dtype=torch.int32)
    call = launch(from_a_work_queue, (t.size(132, 2),), a, b, c, counter, m, n, k, **TILES)
    return call.gives(c, by=lambda: [a.float() @ b.float().T])
