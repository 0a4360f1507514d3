"""A tf32 dot of computed tiles numbers its terms as a result's columns lie. Both operands must agree on that."""

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def chain(x, y, out, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr):
    m, k, n, inner = tl.arange(0, M), tl.arange(0, K), tl.arange(0, N), tl.arange(0, 16)
    left = tl.dot(tl.load(x + m[:, None] * 16 + inner[None, :]), tl.load(y + inner[:, None] * 64 + k[None, :]))
    right = tl.dot(tl.load(x + k[:, None] * 16 + inner[None, :]), tl.load(y + inner[:, None] * 64 + n[None, :]))
    tl.store(out + m[:, None] * N + n[None, :], tl.dot(left, right))


@pytest.mark.parametrize(("m", "k", "n", "warps"), [(16, 16, 16, 1), (32, 64, 16, 2), (16, 32, 64, 4), (16, 8, 8, 1)])
def test_a_product_of_products_is_exact(m, k, n, warps):
    x, y, out = torch.randint(-3, 4, (64, 16)).float(), torch.randint(-3, 4, (16, 64)).float(), torch.empty(m, n)
    with tw.target("sm_80"):
        chain[(1,)](x, y, out, m, k, n, num_warps=warps)
    assert torch.equal(out, x[:m] @ y[:, :k] @ (x[:k] @ y[:, :n]))


def test_the_left_result_stays_in_its_registers():
    def conversions(disable):
        compiled = chain.compile(*[torch.float32] * 3, 16, 16, 16, num_warps=1, target="sm_80", disable=disable)
        return compiled.asm["layouts"].count("= convert")

    assert conversions(None) == conversions("dot-chaining") - 1
