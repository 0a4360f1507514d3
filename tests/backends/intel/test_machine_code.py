"""What Intel's GPU compiler makes of our SPIR-V. `make test-ocloc` fetches it and runs these."""

import os

import pytest
import torch

import tilewright as tw
from tilewright import ops
from tilewright.runtime import hooks

from . import ocloc
from .test_products import gemm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TILEWRIGHT_TEST_OCLOC" not in os.environ, reason="it needs ocloc: make test-ocloc"),
    pytest.mark.parametrize("target", ["pvc", "bmg"]),
]


@pytest.mark.parametrize(("tile", "warps"), [((256, 256, 32), 32), ((128, 128, 64), 8)])
def test_a_matmul_s_loop_has_block_loads_and_no_spills(target, tile, warps):
    sizes, strides = (1024, 1024, 1024), (1024, 1, 1024, 1, 1024, 1024)
    compiled = gemm.compile(*[torch.float16] * 4, 2.0, -1.0, *sizes, *strides, tile, target=target, num_warps=warps)
    (loop,) = (loop for loop in ocloc.build(compiled).loops if loop.block_loads)
    assert loop.dpas == tile[0] * tile[1] * tile[2] // (8 * 16 * 16 * warps) and loop.spills == 0


def attention_launches(target, head):
    launched = {}

    def note(launch, proceed):
        launched[launch.kernel.__name__] = launch

    with tw.target(target), hooks.intercept(note):
        q, k, v = (torch.empty(1, 2, 1024, head, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
        out = ops.scaled_dot_product_attention(q, k, v, is_causal=True)
        out.backward(out)
    return launched


@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("name", ["forward", "backward_queries", "backward_keys"])
def test_attention_does_not_spill(target, name, head):
    code = ocloc.build(attention_launches(target, head)[f"attention_{name}"].compiled)
    loops = [loop for loop in code.loops if loop.block_loads]
    assert len(loops) == 2  # over whole tiles, and over the diagonal
    assert code.spill_bytes == 0, code


def test_without_late_loads_the_loops_are_seen_to_spill(target):
    launch = attention_launches(target, 128)["attention_backward_queries"]
    compiled = launch.kernel.compile(**launch.arguments, **launch.options, target=target, disable="late-loads")
    assert all(loop.spills > 10 for loop in ocloc.build(compiled).loops if loop.block_loads)
