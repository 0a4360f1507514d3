"""A matmul with 4-bit weights: unpack and scale them inside the kernel.

When a model generates text it multiplies a few rows of activations by a large matrix of weights, so the time goes on
reading the weights. Stored in 4 bits they are a quarter of the size. That only helps if they stay packed until they are
in registers, so the kernel that multiplies them must also be the one that unpacks them.

The format is like GPTQ's. Each column is cut into groups of 128 weights along K. A group has a scale and a zero point,
and each of its weights is a digit from 0 to 15:

    weight = (digit - zero) * scale

Eight neighbours along K share an int32, with the first in the lowest four bits.

docs/guides/quantised-products.md has the other formats: int8, fp8 with block scales, and MXFP4.
"""

import torch
from common import DEVICE, ON_GPU, SIMULATED, compare_speed

import tilewright as tw
import tilewright.language as tl

GROUP = 128


def quantise(weights):
    """A (K, N) matrix as words (K / 8, N), scales (K / GROUP, N) and zero points (K / GROUP, N)."""
    K, N = weights.shape
    groups = weights.float().view(K // GROUP, GROUP, N)
    # The range includes 0, so that the zero point is a digit too.
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-4).to(weights.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    digits = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).int().view(K // 8, 8, N)
    words = torch.zeros(K // 8, N, dtype=torch.int32, device=weights.device)
    for place in range(8):
        words |= digits[:, place] << 4 * place
    return words, scales, zeros.to(torch.uint8)


def dequantise(words, scales, zeros):
    """The reference. It writes the whole matrix to memory, which is what the kernel avoids."""
    digits = torch.stack([(words >> 4 * place) & 15 for place in range(8)], dim=1).flatten(0, 1)
    return (digits - zeros.repeat_interleave(GROUP, 0)) * scales.repeat_interleave(GROUP, 0)


@tw.jit
def int4_matmul_kernel(
    x, words, scales, zeros, out, M, N, K, GROUP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    tl.static_assert(GROUP % BK == 0, "a step along K must stay inside one group")
    m = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    n = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):  # K is a multiple of GROUP, so only M and N need masks
        k = start + tl.arange(0, BK)
        activations = tl.load(x + m * K + k[None, :], mask=m < M, other=0.0)
        # Eight rows of this tile name the same word. The compiler sees that from `k // 8`, and loads each word once.
        packed = tl.load(words + k[:, None] // 8 * N + n, mask=n < N, other=0)
        digits = (packed >> (k[:, None] % 8 * 4)) & 15
        scale = tl.load(scales + start // GROUP * N + n, mask=n < N, other=0.0)
        zero = tl.load(zeros + start // GROUP * N + n, mask=n < N, other=0)
        # `& 15` tells the compiler that these integers are small. On NVIDIA it then converts them to 16-bit floats two
        # at a time with bit operations, which a CUDA kernel would do by hand.
        weights = (digits - (zero & 15)).to(activations.dtype) * scale
        acc = tl.dot(activations, weights, acc)
    tl.store(out + m * N + n, acc, mask=(m < M) & (n < N))


def int4_matmul(x, words, scales, zeros):
    x = x.contiguous()
    (M, K), N = x.shape, words.shape[1]
    out = x.new_empty(M, N)
    # With few rows, small tiles make enough programs to keep memory busy. With many, a tall tile shares the work of
    # unpacking among more rows.
    BM, BN, warps = (16, 64, 4) if M <= 32 else (128, 128, 8)
    grid = tw.cdiv(M, BM), tw.cdiv(N, BN)
    int4_matmul_kernel[grid](x, words, scales, zeros, out, M, N, K, GROUP, BM=BM, BN=BN, BK=64, num_warps=warps)
    return out


def main():
    M, N, K = (16, 14336, 4096) if ON_GPU else (5, 80, 256) if SIMULATED else (16, 2048, 2048)
    dtype = torch.float16 if ON_GPU or SIMULATED else torch.float32
    x = torch.randn(M, K, device=DEVICE, dtype=dtype)
    weights = torch.randn(K, N, device=DEVICE, dtype=dtype) / K**0.5
    quantised = quantise(weights)
    rounded = dequantise(*quantised)

    # Check the kernel against the weights that it was given. Quantising loses far more than the kernel may, so a
    # comparison with the original weights would need a tolerance in which a bug could hide.
    torch.testing.assert_close(int4_matmul(x, *quantised).float(), x.float() @ rounded.float(), rtol=2e-3, atol=2e-3)
    error = (rounded - weights).float().norm() / weights.float().norm()
    assert error < 0.12
    print(f"int4 matmul matches PyTorch; quantising changed the weights by {error:.0%}")
    compare_speed("int4 beside dense", lambda: int4_matmul(x, *quantised), lambda: x @ rounded, flops=2 * M * N * K)


if __name__ == "__main__":
    main()
