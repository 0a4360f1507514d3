"""Norms, losses and other reductions, forward and backward."""

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch


@tw.jit
def layer_norm(x, weight, bias, out, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + j, j < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    tl.store(out + at, centred * scale * tl.load(weight + j, inside) + tl.load(bias + j, inside), inside)


def case_layer_norm(t):
    rows, width = t.size((16384, 5120), (3, 200))
    x, weight, bias, out = t.normal(rows, width), t.normal(width), t.normal(width), t.zeros(rows, width)
    call = launch(layer_norm, (rows,), x, weight, bias, out, width, BLOCK=tw.next_power_of_2(width), num_warps=8)
    return call.gives(out, by=lambda: [F.layer_norm(x, (width,), weight, bias)])


@tw.jit
def add_rms_norm(x, residual, weight, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + j, j < width
    row = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0)
    tl.store(residual + at, row, inside)
    tl.store(x + at, row * tl.rsqrt(tl.sum(row * row) / width + 1e-6) * tl.load(weight + j, inside), inside)


def case_add_rms_norm_in_place(t):
    rows, width = t.size((16384, 4096), (3, 200))
    x, residual, weight = t.normal(rows, width), t.normal(rows, width), t.normal(width)
    call = launch(add_rms_norm, (rows,), x, residual, weight, width, BLOCK=tw.next_power_of_2(width), num_warps=8)
    return call.gives(x, residual, by=lambda: [F.rms_norm(x + residual, (width,), weight), x + residual])


def case_norm_of_each_head(t):
    rows = t.size((524288,), (37,))[0]
    x, residual, weight = t.normal(rows, 64), t.normal(rows, 64), t.normal(64)
    call = launch(add_rms_norm, (rows,), x, residual, weight, 64, BLOCK=64)
    return call.gives(x, residual, by=lambda: [F.rms_norm(x + residual, (64,), weight), x + residual])


@tw.jit
def rms_norm_backward(upstream, x, weight, d_x, d_weight, rows, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    w, total = tl.load(weight + j, j < width, 0.0), tl.zeros((BLOCK,), tl.float32)
    for i in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.load(x + i * width + j, j < width, 0.0).to(tl.float32)
        d = tl.load(upstream + i * width + j, j < width, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(row * row) / width + 1e-6)
        unit = row * scale
        tl.store(d_x + i * width + j, scale * (d * w - unit * (tl.sum(d * w * unit) / width)), j < width)
        total += d * unit
    tl.atomic_add(d_weight + j, total, j < width, sem="relaxed")


def case_rms_norm_backward(t):
    rows, width, programs = t.size((16384, 4096, 132), (5, 200, 2))
    d, x, d_x = (t.normal(rows, width) for _ in range(3))
    w, d_w, block = t.normal(width), t.zeros(width, dtype=torch.float32), tw.next_power_of_2(width)
    call = launch(rms_norm_backward, (programs,), d, x, w, d_x, d_w, rows, width, BLOCK=block, num_warps=8)
    return call.gives(d_x, d_w, by=lambda: torch.func.vjp(lambda x, w: F.rms_norm(x, (width,), w), x, w)[1](d))


@tw.jit
def softmax_backward(upstream, chances, out, width, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + j
    d, p = tl.load(upstream + at, j < width, 0.0).to(tl.float32), tl.load(chances + at, j < width, 0.0)
    tl.store(out + at, p * (d - tl.sum(d * p)), j < width)


def case_softmax_backward_odd_rows(t):
    rows, width = t.size((16384, 3001), (3, 201))
    d, p, out = t.normal(rows, width), t.uniform(rows, width), t.zeros(rows, width)
    call = launch(softmax_backward, (rows,), d, p, out, width, BLOCK=tw.next_power_of_2(width))
    return call.gives(out, by=lambda: [p * (d - (d * p).sum(1, keepdim=True))])


@tw.jit
def cross_entropy(logits, labels, losses, width, BLOCK: tl.constexpr):
    """Leaves the gradient in place of the logits."""
    logits += tl.program_id(0).to(tl.int64) * width
    label = tl.load(labels + tl.program_id(0))
    chosen, peak, total = tl.load(logits + label).to(tl.float32), -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        part = tl.load(logits + j, j < width, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(part))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(part - higher))
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        chance = tl.exp(tl.load(logits + j, j < width).to(tl.float32) - peak) / total
        tl.store(logits + j, tl.where(j == label, chance - 1, chance), j < width)
    tl.store(losses + tl.program_id(0), peak + tl.log(total) - chosen)


def case_cross_entropy_in_place(t):
    rows, width, block = t.size((2048, 128256, 8192), (3, 300, 128))
    x, labels, losses = t.normal(rows, width), t.integers(0, width, rows, dtype=torch.int64), t.uniform(rows)
    call = launch(cross_entropy, (rows,), x, labels, losses, width, BLOCK=block, num_warps=16)
    return call.gives(
        losses, x, by=lambda: [F.cross_entropy(x, labels, reduction="none"), x.softmax(1) - F.one_hot(labels, width)]
    )


@tw.jit
def divergence(log_p, log_q, out, width, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        p = tl.load(log_p + tl.program_id(0) * width + j, j < width, 0.0)
        total += tl.sum(tl.exp(p) * (p - tl.load(log_q + tl.program_id(0) * width + j, j < width, 0.0)))
    tl.store(out + tl.program_id(0), total)


def case_kl_divergence(t):
    rows, width, block = t.size((2048, 32000, 4096), (3, 300, 128))
    p, q, out = t.uniform(rows, width), t.uniform(rows, width), t.uniform(rows)
    call = launch(divergence, (rows,), p, q, out, width, BLOCK=block, num_warps=8)
    return call.gives(out, by=lambda: [F.kl_div(q, p, reduction="none", log_target=True).sum(1)])


@tw.jit
def column_sums(x, out, rows, width, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    j = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, rows, ROWS):
        i = start + tl.arange(0, ROWS)[None, :]
        inside = (i < rows) & (j < width)
        total = tl.where(inside, total + tl.load(x + j + width * i, inside, 0.0), total)
    tl.store(out + j, tl.sum(total, 1)[:, None], j < width)


def case_column_sums(t):
    rows, width = t.size((8192, 4096), (70, 80))
    x, out = t.normal(rows, width), t.uniform(width)
    call = launch(column_sums, (tw.cdiv(width, 64),), x, out, rows, width, COLUMNS=64, ROWS=64)
    return call.gives(out, by=lambda: [x.float().sum(0)])


@tw.jit
def merge_moments(mean, spread, count, other_mean, other_spread, other_count):
    both, gap = count + other_count, other_mean - mean
    share = tl.where(both == 0, 0.0, other_count / both)
    return mean + gap * share, spread + other_spread + gap * gap * count * share, both


@tw.jit
def channel_variance(x, out, n, PLANE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    zeros = tl.zeros((BLOCK,), tl.float32)
    mean, spread, count = zeros, zeros, zeros
    for start in range(0, n, BLOCK):
        r = start + tl.arange(0, BLOCK)
        values = tl.load(x + r % PLANE + PLANE * tl.program_id(0) + PLANE * CHANNELS * (r // PLANE), r < n, 0.0)
        mean, spread, count = merge_moments(mean, spread, count, values, zeros, (r < n).to(tl.float32))
    mean, spread, count = tl.reduce((mean, spread, count), 0, merge_moments)
    tl.store(out + tl.program_id(0), spread / count)


def case_batch_norm_welford(t):
    batch, channels, plane = t.size((32, 256, 3136), (3, 2, 400))
    x, out = t.normal(batch, channels, plane, dtype=torch.float32), t.uniform(channels)
    call = launch(channel_variance, (channels,), x, out, batch * plane, PLANE=plane, CHANNELS=channels, BLOCK=1024)
    return call.gives(out, by=lambda: [x.var((0, 2), correction=0)])


@tw.jit
def matrix_vector(matrix, vector, out, depth, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    i, total = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        total += tl.load(matrix + i[:, None] * depth + k).to(tl.float32) * tl.load(vector + k)
    tl.store(out + i, tl.sum(total, 1))


def case_matrix_vector(t):
    rows, depth = t.size((14336, 4096), (16, 1024))
    matrix, vector, out = t.normal(rows, depth), t.normal(depth), t.zeros(rows)
    call = launch(matrix_vector, (rows // 8,), matrix, vector, out, depth, ROWS=8, BLOCK=512)
    return call.gives(out, by=lambda: [matrix.float() @ vector.float()])
