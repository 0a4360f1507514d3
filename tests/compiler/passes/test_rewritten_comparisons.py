"""Comparisons and choices that the compiler turns into cheaper ones keep their meaning."""

import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def compare(labels, out, scores, n):
    i, label = tl.arange(0, 32), tl.load(labels + tl.program_id(0))
    out += tl.program_id(0) * 128 + i
    tl.store(out, (i - 4 == label).to(tl.float32))
    tl.store(out + 32, (i - 4 != label).to(tl.float32))
    tl.store(out + 64, tl.where((i >= n) | (i < label), -1.0, tl.load(scores + i)))
    tl.store(out + 96, 0 if label < 0 else label)


def test_against_pytorch(tw_target):
    labels, i = torch.tensor([3, -2, 2**32 + 3, -(2**32) + 3]), torch.arange(32)
    out, scores = torch.zeros(4, 4, 32, device=tw_target.device), i.float() + 0.5
    compare[(4,)](labels.to(tw_target.device), out, scores.to(tw_target.device), 20)
    label = labels[:, None]
    rows = [i - 4 == label, i - 4 != label, torch.where((i >= 20) | (i < label), -1.0, scores), label.clamp(0)]
    assert torch.equal(out.cpu(), torch.stack([row.float().expand(4, 32) for row in rows], 1))
