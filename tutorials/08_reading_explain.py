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
    return [finding.kind for finding in explanation.kernels[0].findings]


def main():
    # 1. A slice of a wider matrix, whose rows are an odd number of elements apart, and small tiles.
    #
    # The verdict comes first: what bounds the kernel, how many programs fit on an SM, and the instructions of
    # its hot loop. Here other instructions take far longer than the matrix units. The findings say why, the most
    # costly first, each on its line and with what to do.
    a, b = torch.randn(SIZE, SIZE + 1).half()[:, :SIZE], torch.randn(SIZE, SIZE).half()
    found = show("Two faults", tw.explain(multiply, a, b, BM=32, BN=32, num_warps=4, target="sm_90a"))
    assert set(found) == {"small dot", "unaligned rows"}

    # 2. Use larger tiles, and ask again. One fault can hide another, so the shares change.
    assert show("Larger tiles", tw.explain(multiply, a, b, target="sm_90a")) == ["unaligned rows"]

    # 3. Align the rows. The kernel is the same; only its argument has changed. A fast kernel has no findings.
    a = a.contiguous()
    explanation = tw.explain(multiply, a, b, target="sm_90a")
    assert show("Aligned rows", explanation) == []

    # 4. Every decision of the compiler is there on request, under the line that it is about. `dot` names the matrix
    # instruction and three tile sizes: what a block computes, what one warp or warpgroup does, and what one
    # instruction does.
    print(f"\n\n# Every decision\n\n{explanation.text(decisions=True)}")

    # 5. No speed has been measured on AMD's GPUs, so they get findings but no times. Here the tile is too large for
    # two waves: the accumulators alone need all the registers that a thread has.
    with tw.explain(target="gfx1100") as explanation:
        multiply(a, b, num_warps=2)
    assert "spill" in show("Too few warps", explanation)

    # `explanation.html("matmul.html")` would write the page, which also has the machine code, and draws the lane that
    # holds each element.
    print("\nmatmul matches PyTorch")


if __name__ == "__main__":
    main()
