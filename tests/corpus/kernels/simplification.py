"""Kernels with work that the compiler should save. Their pinned decisions include how much arithmetic is left."""

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch


@tw.jit
def smoothed_targets(labels, out, width, smoothing, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """It has an invariant and a repeated expression, a cheap branch, and indices compared with an int64."""
    label = tl.load(labels + tl.program_id(0))
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        high = 1.0
        if smoothing > 0:
            high = 1 - smoothing
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        targets = tl.where(j == label, high + smoothing / width, smoothing / width)
        doubled = tl.broadcast_to(targets[None, :], (ROWS, BLOCK)) * 2
        tl.store(out + rows[:, None] * width + j[None, :], doubled, j[None, :] < width)


def case_smoothed_targets(t):
    count, width = t.size((512, 32000), (2, 1500))
    labels, out = t.integers(0, width, count, dtype=torch.int64), t.uniform(count, 4, width)
    call = launch(smoothed_targets, (count,), labels, out, width, 0.25, ROWS=4, BLOCK=1024)
    return call.gives(out, by=lambda: [2 * (0.75 * F.one_hot(labels, width) + 0.25 / width)[:, None].expand_as(out)])


@tw.jit
def running_moments(x, weight, out, length, BLOCK: tl.constexpr):
    """Its first loop reloads the weights and tests for its first iteration. Its second asks to be unrolled."""
    j = tl.arange(0, BLOCK)
    row, highest = x + tl.program_id(0) * length, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        value = tl.load(row + start + j) * tl.load(weight + j)
        if start == 0:
            highest = value
        else:
            highest = tl.maximum(highest, value)
    for start in tl.range(0, length, BLOCK, loop_unroll_factor=2):
        highest += tl.load(row + start + j)
    tl.store(out + tl.program_id(0) * BLOCK + j, highest)


def case_running_moments(t):
    count, length = t.size((512, 32768), (2, 1536))
    x, weight, out = t.uniform(count, length), t.uniform(512), t.uniform(count, 512)
    call = launch(running_moments, (count,), x, weight, out, length, BLOCK=512)
    blocks = x.view(count, -1, 512)
    return call.gives(out, by=lambda: [(blocks * weight).amax(1) + blocks.sum(1)])


@tw.jit
def flat_rotary(x, angles, out, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """As Inductor writes it: every head of a position computes the same 32 sines and cosines."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    angle, is_first_half = tl.load(angles + i // (64 * HEADS) * 32 + i % 64 % 32), i % 64 < 32
    turned = tl.load(x + i - 32, ~is_first_half, 0.0) - tl.load(x + i + 32, is_first_half, 0.0)
    tl.store(out + i, tl.load(x + i) * tl.cos(angle) + turned * tl.sin(angle))


def case_flat_rotary(t):
    positions = t.size(8192, 2)
    x, angles, out = t.normal(positions, 32, 64), t.uniform(positions, 1, 32), t.zeros(positions, 32, 64)
    call = launch(flat_rotary, (2 * positions,), x, angles, out, HEADS=32, BLOCK=1024)

    def expected():
        (first, second), angle = x.float().chunk(2, -1), angles.repeat(1, 1, 2)
        return [x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()]

    return call.gives(out, by=expected)


@tw.jit
def pooled_with_indices(x, peaks, places, n, BLOCK: tl.constexpr):
    """The first largest of every four neighbours, where NaN is the largest of all."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    peak, place = tl.load(x + 4 * i, i < n), tl.zeros((BLOCK,), tl.int32)
    for k in tl.static_range(1, 4):
        other = tl.load(x + 4 * i + k, i < n)
        is_nan, other_is_nan = peak != peak, other != other
        stays = (peak > other) | (is_nan > other_is_nan) | ((peak == other) | is_nan & other_is_nan) & (place < k)
        peak, place = tl.where(stays, peak, other), tl.where(stays, place, k)
    tl.store(peaks + i, peak, i < n)
    tl.store(places + i, place, i < n)


def case_pooled_with_indices(t):
    n = t.size(2**24, 1500)
    x, peaks, places = t.uniform(n, 4), t.uniform(n), t.zeros(n, dtype=torch.int32)
    call = launch(pooled_with_indices, (tw.cdiv(n, 512),), x, peaks, places, n, BLOCK=512)
    return call.gives(peaks, places, by=lambda: [x.amax(1), x.argmax(1).int()])


@tw.jit
def ordered_pairs(x, out, DISTANCE: tl.constexpr, BLOCK: tl.constexpr):
    """One step of a sorting network, which picks each side of a pair by a sum."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pairs = tl.reshape(tl.load(x + i), (BLOCK // (2 * DISTANCE), 2, DISTANCE))
    side = tl.arange(0, 2)[None, :, None]
    left = tl.broadcast_to(tl.sum(pairs * (1 - side), 1)[:, None, :], pairs.shape)
    right = tl.broadcast_to(tl.sum(pairs * side, 1)[:, None, :], pairs.shape)
    left, right = tl.reshape(left, (BLOCK,)), tl.reshape(right, (BLOCK,))
    tl.store(out + i, tl.where(i & DISTANCE == 0, tl.minimum(left, right), tl.maximum(left, right)))


def case_ordered_pairs(t):
    n = t.size(2**20, 2048)
    x, out = t.integers(-99, 99, n // 32, 2, 16), t.zeros(n // 32, 2, 16, dtype=torch.int32)
    call = launch(ordered_pairs, (n // 1024,), x, out, DISTANCE=16, BLOCK=1024)
    return call.gives(out, by=lambda: [x.sort(1).values])


@tw.jit
def padded_row_sums(x, out, pitch, width, BLOCK: tl.constexpr):
    """Its rows are aligned, but end inside a vector."""
    j, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        total += tl.load(x + tl.program_id(0) * pitch + start + j, start + j < width, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


def case_padded_row_sums(t):
    rows, width = t.size((8192, 50257), (3, 4500))
    x, out = t.normal(rows, -(-width // 16) * 16), t.uniform(rows)
    call = launch(padded_row_sums, (rows,), x, out, x.stride(0), width, BLOCK=2048, num_warps=16)
    return call.gives(out, by=lambda: [x[:, :width].float().sum(1)])
