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
