"""Kernels that compute element by element, some with the flat indices that Inductor writes."""

from dataclasses import replace

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch


@tw.jit
def swiglu(gate, up, out, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + j
    g = tl.load(gate + at, j < width, 0.0).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at, j < width, 0.0), j < width)


def case_swiglu(t):
    rows, width = t.size((8192, 14336), (3, 200))
    gate, up, out = (t.normal(rows, width) for _ in range(3))
    call = launch(swiglu, (rows,), gate, up, out, width, BLOCK=tw.next_power_of_2(width), num_warps=16)
    return call.gives(out, by=lambda: [F.silu(gate.float()) * up])


@tw.jit
def swiglu_backward(upstream, gate, up, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    d, g, u = tl.load(upstream + i, i < n), tl.load(gate + i, i < n).to(tl.float32), tl.load(up + i, i < n)
    s = tl.sigmoid(g)
    tl.store(gate + i, d * (s + g * s * (1 - s)) * u, i < n)
    tl.store(up + i, d * g * s, i < n)


def case_swiglu_backward_in_place(t):
    n = t.size(2**26, 1500)
    d, gate, up = (t.normal(n) for _ in range(3))
    call = launch(swiglu_backward, (tw.cdiv(n, 1024),), d, gate, up, n, BLOCK=1024)
    return call.gives(gate, up, by=lambda: torch.func.vjp(lambda g, u: F.silu(g) * u, gate, up)[1](d))


@tw.jit
def adam(weights, gradients, means, squares, rate, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gradients + i, i < n).to(tl.float32)
    mean = 0.9 * tl.load(means + i, i < n) + 0.1 * g
    square = 0.99 * tl.load(squares + i, i < n) + 0.01 * g * g
    tl.store(means + i, mean, i < n)
    tl.store(squares + i, square, i < n)
    tl.store(weights + i, tl.load(weights + i, i < n) - rate * mean / (tl.sqrt(square) + 1e-8), i < n)


def case_adam(t):
    n = t.size(2**25, 1500)
    w, g, m, v = t.uniform(n), t.normal(n), t.uniform(n), t.uniform(n)
    call = launch(adam, (tw.cdiv(n, 1024),), w, g, m, v, 0.5, n, BLOCK=1024)
    return call.gives(w, by=lambda: [w - 0.5 * (0.9 * m + 0.1 * g.float()) / (0.99 * v + 0.01 * g.float() ** 2).sqrt()])


@tw.jit
def channel_bias(x, bias, out, n, PLANE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shift = tl.load(bias + i // PLANE % CHANNELS, i < n, eviction_policy="evict_last")
    tl.store(out + i, tl.maximum(tl.load(x + i, i < n) + shift, 0), i < n)


def case_channel_bias(t):
    batch, channels, plane = t.size((32, 256, 3136), (2, 5, 112))
    x, bias, out = t.normal(batch, channels, plane), t.normal(channels), t.zeros(batch, channels, plane)
    grid = (tw.cdiv(x.numel(), 1024),)
    call = launch(channel_bias, grid, x, bias, out, x.numel(), PLANE=plane, CHANNELS=channels, BLOCK=1024)
    return call.gives(out, by=lambda: [(x + bias[:, None]).relu()])


def case_channel_bias_on_too_many_warps(t):
    call = case_channel_bias(t)
    return replace(call, meta=call.meta | {"BLOCK": 2048, "num_warps": 16})


@tw.jit
def split_heads(x, out, n, L: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i % D + i // D % L * (H * D) + i // (D * L) * D, i < n), i < n)


def case_split_heads(t):
    length, heads, d = t.size((4096, 32, 128), (7, 3, 64))
    x, out = t.normal(length, heads, d), t.zeros(heads, length, d)
    call = launch(split_heads, (tw.cdiv(x.numel(), 1024),), x, out, x.numel(), L=length, H=heads, D=d, BLOCK=1024)
    return call.gives(out, by=lambda: [x.transpose(0, 1)])


@tw.jit
def concatenate(a, b, out, n, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = i // (A + B), i % (A + B)
    left = tl.load(a + row * A + column, (column < A) & (i < n), 0.0)
    right = tl.load(b + row * B + (column - A), (column >= A) & (i < n), 0.0)
    tl.store(out + i, tl.where(column < A, left, right), i < n)


def case_concatenate(t):
    rows = t.size(65536, 9)
    a, b, out = t.normal(rows, 128), t.normal(rows, 64), t.zeros(rows, 192)
    call = launch(concatenate, (tw.cdiv(out.numel(), 1024),), a, b, out, out.numel(), A=128, B=64, BLOCK=1024)
    return call.gives(out, by=lambda: [torch.cat([a, b], 1)])


@tw.jit
def quantise_groups(x, out, scales, GROUP: tl.constexpr, ROWS: tl.constexpr):
    groups = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448.0
    tl.store(out + at, tl.clamp(values / scale[:, None], -448.0, 448.0).to(out.dtype.element_ty))
    tl.store(scales + groups, scale * 448.0)


def case_quantise_to_fp8(t):
    groups = t.size(2**18, 32)
    x, out, scales = t.normal(groups, 128), t.zeros(groups, 128, dtype=torch.float8_e4m3fn), t.uniform(groups)
    call = launch(quantise_groups, (groups // 16,), x, out, scales, GROUP=128, ROWS=16)
    return call.gives(
        scales, out, by=lambda: [peak := x.float().abs().amax(1), (x / (peak[:, None] / 448)).to(out.dtype)]
    )


@tw.jit
def rope(x, cosines, sines, positions, H: tl.constexpr, D: tl.constexpr):
    token, half = tl.program_id(0).to(tl.int64), tl.arange(0, D // 2)
    angle = tl.load(positions + token) * (D // 2) + half
    cos, sin = tl.load(cosines + angle)[None, :], tl.load(sines + angle)[None, :]
    x += token * H * D + tl.arange(0, H)[:, None] * D + half[None, :]
    low, high = tl.load(x), tl.load(x + D // 2)
    tl.store(x, low * cos - high * sin)
    tl.store(x + D // 2, high * cos + low * sin)


def case_rope_in_place(t):
    tokens = t.size(8192, 3)
    x, cos, sin, at = t.normal(tokens, 32, 128), t.uniform(99, 64), t.uniform(99, 64), t.integers(0, 99, tokens)

    def expected():
        turned = torch.complex(*x.float().chunk(2, -1)) * torch.complex(cos, sin)[at, None]
        return [torch.cat([turned.real, turned.imag], -1)]

    return launch(rope, (tokens,), x, cos, sin, at, H=32, D=128).gives(x, by=expected)


@tw.jit
def rope_interleaved(x, angles, out, H: tl.constexpr, D: tl.constexpr):
    at = (tl.program_id(0) * H + tl.arange(0, H)[:, None]) * D + tl.arange(0, D)[None, :]
    angle = tl.load(angles + tl.program_id(0) * (D // 2) + tl.arange(0, D // 2))[None, :]
    even, odd = tl.split(tl.load(x + at).reshape(H, D // 2, 2))
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(out + at, tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(H, D))


def case_rope_interleaved(t):
    tokens = t.size(8192, 3)
    x, angles, out = t.normal(tokens, 16, 64), t.uniform(tokens, 32), t.zeros(tokens, 16, 64)

    def expected():
        pairs = torch.view_as_complex(x.float().view(tokens, 16, 32, 2))
        return [torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(2)]

    return launch(rope_interleaved, (tokens,), x, angles, out, H=16, D=64).gives(out, by=expected)


@tw.jit
def write_cache(keys, cache, slots, WIDTH: tl.constexpr):
    slot, j = tl.load(slots + tl.program_id(0)), tl.arange(0, WIDTH)
    if slot < 0:
        return
    tl.store(cache + slot * WIDTH + j, tl.load(keys + tl.program_id(0) * WIDTH + j))


def case_write_kv_cache(t):
    tokens = t.size(4096, 5)
    keys, cache, slots = t.normal(tokens, 1024), t.zeros(4 * tokens, 1024), t.distinct(4 * tokens, tokens).long()
    call = launch(write_cache, (tokens,), keys, cache, slots, WIDTH=1024)
    return call.gives(cache, by=lambda: [cache.index_copy(0, slots, keys)])


@tw.jit
def embedding_backward(upstream, ids, table, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(upstream + i[:, None] * width + j, j < width).to(tl.float32)
    tl.atomic_add(table + tl.load(ids + i)[:, None] * width + j, rows, j < width, sem="relaxed")


def case_embedding_backward(t):
    tokens, words, width = t.size((8192, 32000, 4096), (32, 7, 144))
    upstream, ids = t.normal(tokens, width), t.integers(0, words, tokens)
    table, grid = t.zeros(words, width, dtype=torch.float32), (tokens // 16, tw.cdiv(width, 128))
    call = launch(embedding_backward, grid, upstream, ids, table, width, ROWS=16, BLOCK=128)
    return call.gives(table, by=lambda: [table.index_add(0, ids, upstream.float())])


@tw.jit
def gradient_sum(shard, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + i, tl.load(shard + i, mask=i < n), mask=i < n, sem="relaxed")


def case_bf16_gradient_sum(t):
    n = t.size(1 << 24, 2048)
    shard, total = t.normal(n), t.normal(n)
    return launch(gradient_sum, (n // 1024,), shard, total, n, BLOCK=1024).gives(total, by=lambda: [total + shard])
