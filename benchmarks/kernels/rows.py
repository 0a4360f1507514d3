"""Kernels that are bound by memory: elementwise, one row a program, and transpose."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@tw.jit
def add_strided_grid(x, y, out, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@tw.jit
def softmax_whole(x, out, pitch, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * pitch + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    row = tl.load(x + at, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + at, weights / tl.sum(weights, axis=0), mask=inside)


@tw.jit
def running_logsumexp(row, n, BLOCK: tl.constexpr):
    peak = -float("inf")
    total = 0.0
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        part = tl.load(row + j, mask=j < n, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(part, axis=0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(part - higher), axis=0)
        peak = higher
    return peak + tl.log(total)


@tw.jit
def softmax_looped(x, out, pitch, n, BLOCK: tl.constexpr):
    x += tl.program_id(0).to(tl.int64) * pitch
    out += tl.program_id(0).to(tl.int64) * pitch
    normaliser = running_logsumexp(x, n, BLOCK)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        tl.store(out + j, tl.exp(tl.load(x + j, mask=j < n).to(tl.float32) - normaliser), mask=j < n)


@tw.jit
def rms_norm_whole(x, weight, out, pitch, n, eps, BLOCK: tl.constexpr):
    first = tl.program_id(0) * pitch
    j = tl.arange(0, BLOCK)
    row = tl.load(x + first + j, mask=j < n, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, axis=0) / n + eps)
    tl.store(out + first + j, row * scale * tl.load(weight + j, mask=j < n).to(tl.float32), mask=j < n)


@tw.jit
def rms_norm_looped(x, weight, out, pitch, n, eps, BLOCK: tl.constexpr):
    x += tl.program_id(0).to(tl.int64) * pitch
    out += tl.program_id(0).to(tl.int64) * pitch
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        part = tl.load(x + j, mask=j < n, other=0.0).to(tl.float32)
        squares += part * part
    scale = 1 / tl.sqrt(tl.sum(squares, axis=0) / n + eps)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        part = tl.load(x + j, mask=j < n, other=0.0).to(tl.float32)
        tl.store(out + j, part * scale * tl.load(weight + j, mask=j < n).to(tl.float32), mask=j < n)


@tw.jit
def cross_entropy_whole(logits, labels, losses, pitch, n, BLOCK: tl.constexpr):
    i = tl.program_id(0)
    j = tl.arange(0, BLOCK)
    row = tl.load(logits + i * pitch + j, mask=j < n, other=-float("inf")).to(tl.float32)
    peak = tl.max(row, axis=0)
    chosen = tl.load(logits + i * pitch + tl.load(labels + i)).to(tl.float32)
    tl.store(losses + i, peak + tl.log(tl.sum(tl.exp(row - peak), axis=0)) - chosen)


@tw.jit
def cross_entropy_looped(logits, labels, losses, pitch, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64)
    logits += i * pitch
    tl.store(losses + i, running_logsumexp(logits, n, BLOCK) - tl.load(logits + tl.load(labels + i)).to(tl.float32))


@tw.jit
def cross_entropy_gradient(logits, labels, losses, gradient, pitch, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64)
    logits += i * pitch
    gradient += i * pitch
    label = tl.load(labels + i)
    normaliser = running_logsumexp(logits, n, BLOCK)
    tl.store(losses + i, normaliser - tl.load(logits + label).to(tl.float32))
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        chance = tl.exp(tl.load(logits + j, mask=j < n).to(tl.float32) - normaliser)
        tl.store(gradient + j, tl.where(j == label, chance - 1, chance), mask=j < n)


@tw.jit
def transpose(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    i = tl.program_id(0) * BM + tl.arange(0, BM)
    j = tl.program_id(1) * BN + tl.arange(0, BN)
    tile = tl.load(x + i[:, None] * N + j[None, :], mask=(i[:, None] < M) & (j[None, :] < N))
    tl.store(out + j[:, None] * M + i[None, :], tl.trans(tile), mask=(j[:, None] < N) & (i[None, :] < M))


@tw.jit
def transpose_by_strides(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    i = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    j = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    inside = (i < M) & (j < N)
    tl.store(out + i + j * M, tl.load(x + i * N + j, mask=inside), mask=inside)
