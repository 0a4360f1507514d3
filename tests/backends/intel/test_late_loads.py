"""A dot's operands are loaded again, and later than they were written, unless something may have changed them."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl

pytestmark = pytest.mark.parametrize("tw_target", ["bmg"], indirect=True)


def integers(device, *shape):
    return torch.randint(-2, 3, shape, device=device).half()


@tw.jit
def both_ways(a, b, out, CLEAR: tl.constexpr):
    i = tl.arange(0, 32)
    at = i[:, None] * 32 + i
    x, y = tl.load(a + at), tl.load(b + at)
    first = tl.dot(x, y)
    if CLEAR:
        tl.store(b + at, 0.0)
    tl.store(out + at, first + 2 * tl.dot(x, tl.trans(y)))


@pytest.mark.parametrize("clear", [False, True])
def test_each_dot_loads_its_own_b_unless_a_store_comes_between(tw_target, clear):
    a, b = integers(tw_target.device, 2, 32, 32)
    out, expected = torch.empty(32, 32, device=a.device), a.float() @ (b + 2 * b.T).float()
    compiled = both_ways[(1,)](a.clone(), b.clone(), out, clear)
    assert torch.equal(out, expected)
    after_the_first_dot = compiled.asm["layouts"].partition("= dot ")[2]
    assert ("xe.tile_load" in after_the_first_dot) == (not clear)


@tw.jit
def crowded(a, b, out, steps, CLEAR: tl.constexpr):
    """Each lane of its one subgroup carries 128 registers, and A would take 64 more."""
    m, n, k = tl.arange(0, 32)[:, None], tl.arange(0, 64), tl.arange(0, 64)
    x, total = tl.load(a + m * 64 + k), tl.zeros((32, 64), tl.float32)
    for step in range(steps):
        total += tl.dot(x, tl.load(b + (step * 64 + k[:, None]) * 64 + n))
        if CLEAR:
            tl.store(a, 0.0)
    tl.store(out + m * 64 + n, total)


@pytest.mark.parametrize("clear", [False, True])
def test_a_crowded_loop_loads_a_again_unless_it_stores(tw_target, clear):
    a, b = integers(tw_target.device, 32, 64).fill_diagonal_(1), integers(tw_target.device, 2, 64, 64)
    out, expected = torch.empty(32, 64, device=a.device), a.float() @ b.float().sum(0)
    compiled = crowded[(1,)](a, b, out, 2, clear, num_warps=1)
    assert torch.equal(out, expected)
    before_the_loop = compiled.asm["layouts"].partition(" while ")[0]
    assert ("xe.tile_load" in before_the_loop) == clear


@tw.jit
def wide(a, b, out):
    m, n, k = tl.arange(0, 8)[:, None], tl.arange(0, 128), tl.arange(0, 32)
    y = tl.load(b + k[:, None] * 128 + n)
    tl.store(out + m * 128 + n, tl.dot(tl.load(a + m * 32 + k), y))


def test_a_wide_b_is_multiplied_in_panels(tw_target):
    a, b = integers(tw_target.device, 8, 32), integers(tw_target.device, 32, 128)
    for disable, operations in ((None, 8), ("late-loads", 2)):
        out = torch.empty(8, 128, device=a.device)
        lanes = wide[(1,)](a, b, out, num_warps=1, disable=disable).asm["lanes"]
        assert torch.equal(out, a.float() @ b.float()) and len(re.findall(r"= xe\.dpas", lanes)) == operations


@tw.jit
def tall(a, b, out, steps):
    m, n, k = tl.arange(0, 256)[:, None], tl.arange(0, 256), tl.arange(0, 256)
    x, total = tl.load(a + m * 256 + k), tl.zeros((256, 256), tl.float32)
    for step in range(steps):
        total += tl.dot(x, tl.load(b + (step * 256 + k[:, None]) * 256 + n))
    tl.store(out + m * 256 + n, total)


@pytest.mark.slow
def test_a_is_kept_where_loading_it_again_would_overflow_shared_memory(tw_target):
    """On the general path, A and B would each take all of it."""
    compiled = tall.compile(torch.float16, torch.float16, torch.float32, 2, target="bmg", num_warps=32)
    assert "xe.tile_load" in compiled.asm["layouts"].partition(" while ")[0]
