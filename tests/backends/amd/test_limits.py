"""What would take LLVM minutes is refused at once."""

import re

import pytest
import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def every_third(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + 3 * i))


def test_a_load_of_too_many_instructions():
    with pytest.raises(tw.OutOfResources, match="instructions per thread") as caught:
        every_third.compile(torch.int8, torch.int8, 16384, target="gfx1100", num_warps=1)
    assert (caught.value.required, caught.value.limit) == (512, 256)


@pytest.mark.parametrize("size", [64, 8192, 32768])
def test_the_figures_of_the_binary_are_those_of_its_listing(size):
    @tw.jit
    def centred(x, N: tl.constexpr):
        values = tl.load(x + tl.arange(0, N))
        tl.store(x + tl.arange(0, N), values - tl.max(values))

    compiled = centred.compile(torch.float32, size, num_warps=1, target="gfx942")
    for figure, name in (compiled.n_regs, "vgpr_count"), (compiled.n_spills, "vgpr_spill_count"):
        assert re.search(rf"\.{name}: +{figure}\n", compiled.asm["amdgcn"])
