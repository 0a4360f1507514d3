"""Find out why a kernel is slow on a GPU that you do not have, and mend it.

    python tutorials/08_reading_explain.py

A script needs no change to be explained. This gives the same for every kernel of a tutorial, and a page with pictures:

    tilewright explain tutorials/03_matmul.py --target gfx942 --html matmul.html
"""

import torch

import tilewright as tw
import tilewright.language as tl

SIZE = 2048  # explaining runs the kernel natively on the CPU, not in the simulator, so real sizes are no burden


@tw.jit
def matmul(a, b, c, M, N, K, a_row, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m * a_row + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        y = tl.load(b + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        acc = tl.dot(x, y, acc)
    tl.store(c + m * N + n, acc, mask=(m < M) & (n < N))


def multiply(a, b, BM=128, BN=128, num_warps=8):
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty(M, N, dtype=a.dtype)
    matmul[(tw.cdiv(M, BM), tw.cdiv(N, BN))](a, b, c, M, N, K, a.stride(0), BM, BN, 64, num_warps=num_warps)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), atol=0.2, rtol=0.01)


def show(title, explanation):
    """In a notebook, leave the explanation as a cell's value instead: it appears as the page."""
    print(f"\n\n# {title}\n\n{explanation}")
    return str(explanation)


def main():
    # 1. A slice of a wider matrix, whose rows are an odd number of elements apart.
    #
    # The head gives the kernel's resources. Below it, each note stands under the line that it is about. `dot` names the
    # matrix instruction (the atom) and three tile levels: what a program computes, what one subgroup or team of them
    # does, and what one instruction does. The two loads look alike, but `b` comes by TMA, Hopper's copy engine, and `a`
    # two bytes at a time. The notes say why, and what would mend it.
    a, b = torch.randn(SIZE, SIZE + 1).half()[:, :SIZE], torch.randn(SIZE, SIZE).half()
    text = show("Rows that are not aligned", tw.explain(multiply, a, b, target="sm_90a"))
    assert "not TMA: the stride between rows is not a multiple of 16 bytes" in text

    # 2. Do as it says. The kernel is the same; only its argument has changed.
    a = a.contiguous()
    assert "not TMA" not in show("Aligned rows", tw.explain(multiply, a, b, target="sm_90a"))

    # 3. On another vendor's GPU the same source takes another route: through registers into shared memory, which is
    # what the `conversion` notes record. Here the tile is also too large for two waves. Their accumulators alone need
    # all the registers that a lane has, so the head reports spills, each of which is a trip to memory.
    with tw.explain(target="gfx1100") as explanation:
        multiply(a, b, num_warps=2)
    assert "and 0 spills" not in show("Too few warps", explanation)

    # `explanation.html("matmul.html")` would write the page, which also draws the lane that holds each element.
    print("\nmatmul matches PyTorch")


if __name__ == "__main__":
    main()
