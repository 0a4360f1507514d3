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
