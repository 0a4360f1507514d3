"""fp16 accumulators, for the kernels that ask for one and for no other."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["sm_75", "sm_80", "sm_90a"], indirect=True)


@tw.jit
def product(a, b, c, steps, ASKS: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.load(c + tile)
    for step in range(steps):
        left, right = tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile)
        total = tl.dot(left, right, total) if ASKS else tl.dot(left, right, total.to(tl.float32)).to(tl.float16)
    tl.store(c + tile, total)


def test_small_whole_numbers_add_up_exactly(tw_target):
    torch.manual_seed(0)
    (a, b), c = torch.randint(-2, 3, (2, 3, 64, 64)).half(), torch.randint(-9, 9, (64, 64)).half()
    found = c.to(tw_target.device, copy=True)
    compiled = product[(1,)](a.to(found.device), b.to(found.device), found, 3, True)
    assert torch.equal(found.cpu().float(), c + (a.float() @ b.float()).sum(0))
    assert ".f16.f16.f16" in compiled.asm["ptx"] and "cvt.rn.f16" not in compiled.asm["ptx"]


@pytest.mark.parametrize("asks", [False, True])
def test_only_a_dot_that_asks_loses_what_fp16_cannot_hold(tw_target, asks):
    """Each instruction adds at most 1 to 4096, where fp16 steps by 4."""
    a = torch.full((64, 64), 0.25, dtype=torch.float16, device=tw_target.device)
    c = torch.full_like(a, 4096)
    product[(1,)](a, a, c, 1, asks)
    assert (c == (4096 if asks else 4100)).all()
