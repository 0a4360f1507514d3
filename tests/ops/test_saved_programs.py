"""A program that the first release saved with `torch.export` still loads and runs.

`first_release.pt2` is `Model` below, exported at commit 25d553c with PyTorch 2.13, without its stack traces. It pins
the operators' schemas, the launch plan and the hash of a kernel. Never save it again, and do not edit `affine`.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl
from tilewright import ops


@tw.autotune([tw.Config({"BLOCK": 16}), tw.Config({"BLOCK": 32}, num_warps=2)], key=["n"])
@tw.jit
def affine(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) * factor + 1, at < n)


class Model(torch.nn.Module):
    def forward(self, x, w):
        h = ops.matmul(ops.linear(x, w), w, epilogue=ops.epilogues.scale_and_add, epilogue_args=(0.5, 2.0, x))
        h = ops.softmax(ops.scaled_dot_product_attention(h, x, ops.layer_norm(h, (8,)), is_causal=True), -1)
        out = torch.empty_like(h)
        affine[lambda meta: (tw.cdiv(h.numel(), meta["BLOCK"]),)](h, out, h.numel(), 3.0)
        return out, h


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch does not promise to load a later version's files")
def test_a_program_from_the_first_release_runs_and_has_gradients():
    x, w = torch.randn(1, 2, 5, 8, requires_grad=True), torch.randn(8, 8) / 4
    h = 0.5 * (x @ w.T @ w) + 2 * x
    wanted = F.scaled_dot_product_attention(h, x, F.layer_norm(h, (8,)), is_causal=True).softmax(-1)
    with tw.target("interpreter"):
        out, found = torch.export.load(Path(__file__).with_name("first_release.pt2")).module()(x, w)
        torch.testing.assert_close((out, found), (3 * wanted + 1, wanted))
        torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)])
