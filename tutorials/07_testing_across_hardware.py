"""Test a kernel on GPUs that you do not own.

This file is a pytest module, so `pip install pytest`. Either command runs it on five targets:

    python tutorials/07_testing_across_hardware.py
    pytest tutorials/07_testing_across_hardware.py --tw-targets=cpu,sm_90a,gfx942,gfx1100,bmg

A target whose card is present runs on it. The others run in the simulator, which executes what the compiler made for
that GPU, lane by lane. The table at the end says which was which.
"""

import sys

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def row_sums(x, out, width, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if MASKED:
        values = tl.load(x + row * width + columns, mask=columns < width, other=0.0)
    else:
        values = tl.load(x + row * width + columns)
    tl.store(out + row, tl.sum(values))


@tw.jit
def square(x, out, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.dot(tile, tile))


# 1. Take the fixture `tw_target`, and put your tensors on its device. The test runs once for each target.
#
# Targets add up a row in different orders. Small whole numbers have exact sums in any order, so there is no tolerance
# for a bug to hide in. The widths straddle the edges of both a 32-lane and a 64-lane subgroup.
@pytest.mark.parametrize("width", [31, 65])
def test_row_sums(tw_target, width):
    x = torch.randint(-8, 8, (3, width), device=tw_target.device).float()
    out = torch.empty(3, device=tw_target.device)
    row_sums[(3,)](x, out, width, BLOCK=128)
    assert torch.equal(out, x.sum(dim=1))


# 2. Some tests make sense on some targets only. Say what the test needs, and the others are skipped with a reason.
#
# Ask for a capability or a vendor. `if wave_size == 32` looks like a test for NVIDIA, but it lets AMD's gfx1100 in.
def assembly_of_square(tw_target, stage):
    x = torch.randint(-2, 3, (64, 64), device=tw_target.device).half()
    out = torch.empty(64, 64, device=tw_target.device)
    compiled = square[(1,)](x, out, SIZE=64)
    assert torch.equal(out, x.float() @ x.float())
    return compiled.asm[stage]


@pytest.mark.tw_requires("mma")
def test_nvidia_uses_its_tensor_cores(tw_target):
    assert "mma" in assembly_of_square(tw_target, "ptx")


@pytest.mark.tw_requires(vendor="amd")
def test_amd_uses_its_matrix_cores(tw_target):
    instruction = "v_mfma" if "mfma" in tw_target.capabilities else "v_wmma"
    assert instruction in assembly_of_square(tw_target, "amdgcn")


# 3. The simulator is stricter than a card. Without its mask, the kernel reads past the end of `x`. A GPU would most
# likely hand back whatever lies there; the simulator stops, and shows the line.
def test_a_missing_mask_is_caught(tw_target):
    if not tw_target.simulated:
        pytest.skip("hardware does not check its accesses")
    with pytest.raises(tw.ExecutionError, match=r"(?s)element 300 of `x`.*values = tl\.load"):
        row_sums[(3,)](torch.ones(3, 100), torch.empty(3), 100, BLOCK=128, MASKED=False)


if __name__ == "__main__":
    # Installing Tilewright registers the plugin; `-p` finds it in a bare checkout as well.
    sys.exit(pytest.main([__file__, "-p", "tilewright.pytest_plugin", "--tw-targets=cpu,sm_90a,gfx942,gfx1100,bmg"]))
