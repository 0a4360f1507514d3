"""Matrix multiplication: two-dimensional tiles, `tl.dot`, and autotuning.

A program owns a BM by BN tile of the result. It walks along K, and at each step multiplies a BM by BK tile of A with
a BK by BN tile of B. That is BM * BN * BK multiplications for (BM + BN) * BK loads, so large tiles turn a problem of
memory into one of arithmetic.

The kernel below is all that you write. The compiler recognises the loads as rectangles with bounds, fetches them
ahead of their use with the target's best copy instruction, and maps `tl.dot` to its matrix instructions.
"""

import torch
from common import DEVICE, ON_GPU, SIMULATED, TARGET, compare_speed

import tilewright as tw
import tilewright.language as tl

# The best tile depends on the hardware and on the shape. The autotuner times each candidate on the first launch with
# a new `key`, and skips any that does not fit. num_stages is how many steps' tiles may be in flight at once.
CONFIGS = [tw.Config({"BM": 64, "BN": 64, "BK": 32}, num_warps=4, num_stages=2)]
if not SIMULATED:
    CONFIGS.append(tw.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8, num_stages=3))
if ON_GPU and "wgmma" in TARGET.capabilities:
    CONFIGS.append(tw.Config({"BM": 128, "BN": 256, "BK": 64}, num_warps=8, num_stages=4))


@tw.jit
def choose_tile(M, N, BM: tl.constexpr, BN: tl.constexpr):
    # Programs with nearby numbers run at about the same time. Row by row, 64 of them would read one strip of A and 64
    # of B; in bands of eight rows they read eight of each, and find the rest in the cache.
    per_band = 8 * tl.cdiv(N, BN)
    top, place = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BM) - top, 8)
    return top + place % height, place // height


@tw.autotune(CONFIGS, key=["M", "N", "K"])
@tw.jit
def matmul_kernel(a, b, c, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = choose_tile(M, N, BM, BN)  # a call of another @jit function is inlined
    # A column of row numbers and a row of column numbers broadcast to a rectangle, as in NumPy.
    m = (i * BM + tl.arange(0, BM))[:, None]
    n = (j * BN + tl.arange(0, BN))[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        # Zeros beyond the edges add nothing, so no size needs to be a multiple of the tile's.
        x = tl.load(a + m * a_m + k[None, :] * a_k, mask=(m < M) & (k[None, :] < K), other=0.0)
        y = tl.load(b + k[:, None] * b_k + n * b_n, mask=(k[:, None] < K) & (n < N), other=0.0)
        acc = tl.dot(x, y, acc)
    # Anything done to `acc` here, such as a bias or an activation, costs no further trip to memory.
    tl.store(c + m * N + n, acc, mask=(m < M) & (n < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)

    def grid(meta):  # the tile is not chosen yet, so the grid is a function of the arguments
        return (tw.cdiv(M, meta["BM"]) * tw.cdiv(N, meta["BN"]),)

    # With strides as arguments, a transposed view needs no copy. A stride of 1 is compiled in.
    matmul_kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride())
    return c


def main():
    M, N, K = (4096, 4096, 4096) if ON_GPU else (70, 96, 80) if SIMULATED else (1000, 1024, 1024)
    dtype = torch.float16 if ON_GPU or SIMULATED else torch.float32
    a, b = torch.randn(M, K, device=DEVICE, dtype=dtype), torch.randn(K, N, device=DEVICE, dtype=dtype)
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=2e-3, atol=1e-2)
    print("matmul matches PyTorch, with", matmul_kernel.best_config)
    compare_speed("matmul", lambda: matmul(a, b), lambda: a @ b, flops=2 * M * N * K)


if __name__ == "__main__":
    main()
