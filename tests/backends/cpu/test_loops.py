"""Tiles that loops carry share and reuse buffers; none may be overwritten while it is still needed."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def step(a, b, KIND: tl.constexpr):
    if KIND == "swap":
        return b, a
    elif KIND == "fibonacci":
        return a + b, a
    elif KIND == "mixed":
        return a + b, a - b
    elif KIND == "transposed":
        return a + tl.trans(a), tl.trans(b)
    elif KIND == "flipped":
        return a - tl.flip(a, 1) * 2, b + tl.flip(a, 0)
    elif KIND == "product":
        return tl.dot(a, b, a), b
    elif KIND == "accumulated":
        return tl.dot(b, b, a), b + a
    elif KIND == "twice":
        c = a * 2 + b
        return c, c
    else:
        return a - tl.max(a, 1)[:, None], b + tl.sum(a, 0)[None, :]


STEPS = {
    "swap": lambda a, b: (b, a),
    "fibonacci": lambda a, b: (a + b, a),
    "mixed": lambda a, b: (a + b, a - b),
    "transposed": lambda a, b: (a + a.T, b.T),
    "flipped": lambda a, b: (a - a.flip(1) * 2, b + a.flip(0)),
    "product": lambda a, b: (a @ b + a, b),
    "accumulated": lambda a, b: (b @ b + a, b + a),
    "twice": lambda a, b: (a * 2 + b, a * 2 + b),
    "reduced": lambda a, b: (a - a.amax(1, keepdim=True), b + a.sum(0)),
}


@tw.jit
def iterate(x, trips, KIND: tl.constexpr):
    at = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, b = tl.load(at), tl.load(at + 1024)
    first = a
    for _ in range(trips):
        a, b = step(a, b, KIND)
    tl.store(at, a + first)
    tl.store(at + 1024, b)


@pytest.mark.parametrize("kind", STEPS)
def test_carried_tiles(kind):
    x = torch.randint(-1, 2, (2, 32, 32)).float()
    a, b = start = x.clone()
    for _ in range(3):
        a, b = STEPS[kind](a, b)
    iterate[(1,)](x, 3, kind)
    assert torch.equal(x, torch.stack([a + start[0], b]))


@tw.jit
def long_chain(x):
    at = x + tl.arange(0, 64)
    value = tl.load(at)
    for n in tl.static_range(700):
        value = value * 3 + n
        at = at + 1
    tl.store(at - 700, value)


def test_a_chain_longer_than_pythons_stack():
    x = torch.arange(64, dtype=torch.int32)
    expected = x.clone()
    for n in range(700):
        expected = expected * 3 + n
    long_chain[(1,)](x)
    assert torch.equal(x, expected)
