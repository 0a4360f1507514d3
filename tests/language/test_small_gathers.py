"""A gather may fetch a single element, whose index is then as good as a scalar."""

import torch

import tilewright as tw
import tilewright.language as tl


@tw.jit
def pick(x, index, out):
    chosen = tl.gather(tl.load(x + tl.arange(0, 16)) * 2, tl.broadcast_to(tl.load(index), (1,)), 0)
    tl.store(out + tl.arange(0, 1), chosen, mask=chosen > 0)


def test_one_element(tw_target):
    x, index, out = (torch.tensor(v, dtype=torch.int32, device=tw_target.device) for v in (range(16), [11], [0]))
    pick[(1,)](x, index, out)
    assert out.tolist() == [22]
