"""Vector add: programs, tiles and masks.

    python tutorials/01_vector_add.py
    TILEWRIGHT_TARGET=gfx942 python tutorials/01_vector_add.py    # the same kernel, simulated for an AMD GPU

A kernel describes the work of one *program*, and a launch runs a grid of them, in no particular order. A program
works on whole *tiles*: small arrays whose shapes are known at compile time. How a tile is spread over a GPU's threads
or a CPU's vector registers is the compiler's business.
"""

import torch
from common import DEVICE, SIMULATED, compare_speed

import tilewright as tw
import tilewright.language as tl


@tw.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    # A tensor arrives as a pointer to its first element. BLOCK is a constexpr, since it gives a tile its shape: each
    # value of it is compiled separately, whereas one binary serves many values of n.
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # The last program's tile overhangs the end. A masked element touches no memory.
    inside = i < n
    # A pointer plus a tile of offsets is a tile of pointers. The compiler sees that they are consecutive.
    total = tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside)
    tl.store(out + i, total, mask=inside)


def add(x, y):
    # The kernel knows nothing of strides, so the wrapper must make sure that there are none.
    x, y = (t.contiguous() for t in torch.broadcast_tensors(x, y))
    out, block = torch.empty_like(x), 1024
    # The grid goes in brackets. The first launch compiles for the tensors' device and dtypes; later ones reuse that.
    add_kernel[(tw.cdiv(out.numel(), block),)](x, y, out, out.numel(), BLOCK=block)
    return out


def main():
    x, y = torch.randn(2, 3001 if SIMULATED else 2**24 + 1, device=DEVICE).unbind()
    torch.testing.assert_close(add(x, y), x + y, rtol=0, atol=0)
    print("vector add matches PyTorch")
    # Three tensors cross the memory bus and nothing else matters, so expect a tie.
    compare_speed("add", lambda: add(x, y), lambda: x + y, bytes_moved=3 * x.nbytes)


if __name__ == "__main__":
    main()
