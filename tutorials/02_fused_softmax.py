"""Fused softmax: reductions, and why fusing pays.

Written with PyTorch's elementwise operators, softmax is five kernels (max, subtract, exp, sum, divide), which between
them move the matrix through memory eight times. Arithmetic is nearly free next to that. One program can instead hold
a whole row in registers, so that the matrix is read once and written once.
"""

import torch
from common import DEVICE, SIMULATED, compare_speed

import tilewright as tw
import tilewright.language as tl


@tw.jit
def softmax_kernel(x, out, x_pitch, out_pitch, n, BLOCK: tl.constexpr):
    # Integers have 32 bits unless they need more. A row's offset can pass 2**31 in a large matrix, so widen it.
    row = tl.program_id(0).to(tl.int64)
    j = tl.arange(0, BLOCK)
    # `other` is what masked elements read as. Minus infinity cannot win the maximum, and adds exp(-inf) = 0 to the sum.
    logits = tl.load(x + row * x_pitch + j, mask=j < n, other=-float("inf"))
    # Compute in float32 whatever the storage is: a sum of thousands of 16-bit terms would lose most of them.
    logits = logits.to(tl.float32)
    # A reduction combines a tile along an axis, across threads if need be. Subtracting the maximum changes nothing in
    # the mathematics, and keeps exp from overflowing.
    weights = tl.exp(logits - tl.max(logits, axis=0))
    # A store rounds to the pointer's dtype.
    tl.store(out + row * out_pitch + j, weights / tl.sum(weights, axis=0), mask=j < n)


def softmax(x):
    """Along the rows of a matrix. For rows too long for registers, see the running maximum in tutorial 05."""
    x = x if x.stride(1) == 1 else x.contiguous()
    out, block = x.new_empty(x.shape), tw.next_power_of_2(x.shape[1])
    # num_warps is how many warps share a program. A longer row needs more of their registers.
    warps = min(16, max(4, block // 1024))
    softmax_kernel[(x.shape[0],)](x, out, x.stride(0), out.stride(0), x.shape[1], BLOCK=block, num_warps=warps)
    return out


def unfused(x):
    weights = (x - x.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


def main():
    x = 30 * torch.randn((5, 300) if SIMULATED else (4096, 3000), device=DEVICE)  # exp alone would overflow
    torch.testing.assert_close(softmax(x), torch.softmax(x, 1))
    print("softmax matches PyTorch")
    x /= 30
    compare_speed("against five kernels", lambda: softmax(x), lambda: unfused(x), bytes_moved=2 * x.nbytes)
    compare_speed("against torch.softmax", lambda: softmax(x), lambda: torch.softmax(x, 1), bytes_moved=2 * x.nbytes)


if __name__ == "__main__":
    main()
