"""Rings give up slots for more resident programs. The simulator lands copies late and looks for races."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def gated(k, v, gates, out, length, REREAD: tl.constexpr):
    i, steps = tl.arange(0, 32), tl.arange(0, 128)
    state = tl.zeros((32, 32), tl.float32)
    for start in range(0, length, 128):
        at = (start + steps)[None, :] * 32 + i[:, None]
        keys, values = tl.load(k + at), tl.load(v + (start + steps)[:, None] * 32 + i[None, :])
        state += tl.dot((keys * tl.load(gates + at)).to(tl.float16), values)
        if REREAD:  # straight from its slot, after the next copies have started
            state += tl.dot(keys, values)
    tl.store(out + i[:, None] * 32 + i[None, :], state)


@pytest.mark.parametrize(("reread", "kib"), [(False, 40), (True, 48)])
@pytest.mark.parametrize("length", [0, 128, 512])
def test_only_a_tile_that_is_read_at_once_shares_its_slot(reread, kib, length):
    k, v = (torch.randint(-3, 4, (512, 32)).half() for _ in range(2))
    gates, out = torch.randint(0, 3, (512, 32)).float(), torch.empty(32, 32)
    with tw.target("sm_80"):
        compiled = gated[(1,)](k, v, gates, out, length, reread, num_warps=2, num_stages=2)
    assert torch.equal(out, (k * (gates + reread))[:length].T @ v[:length].float())
    assert compiled.metadata.shared >> 10 in range(kib, kib + 8)


@tw.jit
def two_products(q, k, v, out, length, D: tl.constexpr):
    m, n, d = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, D)
    queries, total = tl.load(q + m[:, None] * D + d[None, :]), tl.zeros((16, D), tl.float32)
    for start in range(0, length, 64):
        at = (start + n)[:, None] * D + d[None, :]
        total += tl.dot(tl.dot(queries, tl.load(k + at).T).to(tl.float16), tl.load(v + at))
    tl.store(out + m[:, None] * D + d[None, :], total)


@pytest.mark.parametrize(
    ("width", "asked", "given"),
    [(128, 3, 2), (128, 2, 2), (128, 5, 5), (16, 3, 3)],
    ids=["one more fits", "never fewer than two", "no more would fit", "small slots"],
)
def test_a_stage_is_given_up_only_for_another_program(width, asked, given):
    half = torch.float16
    options = {"num_stages": asked, "disable": "warp-specialisation", "target": "sm_90a"}
    compiled = two_products.compile(half, half, half, torch.float32, 4096, width, **options)
    assert f"pipelined through {given} stages of shared memory" in [remark.text for remark in compiled.remarks]
