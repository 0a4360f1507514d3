"""Offsets past 2**31 elements. The tensors are sparse views of memory that is otherwise never touched."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import ops
from tilewright.hardware import place


@pytest.fixture(params=["cpu", "sm_90a"])
def spread(request):
    """Three rows of 32 values, the last of which starts past 2**31."""
    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    pitch = 2**30 + 64
    memory = torch.empty(2 * pitch + 32, dtype=torch.float16, device=place(request.param).device)
    with tw.target(request.param):
        yield memory.as_strided((3, 32), (pitch, 1)).copy_(torch.randn(3, 32))


def test_each_operator(spread):
    labels, ones = torch.tensor([0, 5, 31], device=spread.device), spread.new_ones(32)
    for ours, theirs in [
        (lambda x: ops.linear(x, x), lambda x: x @ x.T),
        (lambda x: ops.matmul(x.T, x), lambda x: x.T @ x),
        (lambda x: ops.softmax(x, 0), lambda x: F.softmax(x, 0)),
        (lambda x: ops.rms_norm(x, (32,)), lambda x: F.rms_norm(x, (32,))),
        (lambda x: ops.cross_entropy(x, labels), lambda x: F.cross_entropy(x, labels)),
        (lambda x: ops.swiglu(x, x), lambda x: F.silu(x) * x),
        (lambda x: ops.rope(x, ones, 0 * ones), lambda x: x),
        (lambda x: ops.scaled_dot_product_attention(x, x, x), lambda x: F.scaled_dot_product_attention(x, x, x)),
    ]:
        torch.testing.assert_close(ours(spread).float(), theirs(spread.float()), rtol=5e-3, atol=5e-3)
