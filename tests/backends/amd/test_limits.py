"""What would take LLVM minutes is refused at once."""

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
