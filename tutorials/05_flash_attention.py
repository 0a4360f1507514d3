"""Flash attention: two products and a softmax in one loop.

Attention is softmax(Q K^T / sqrt(D)) V. The scores have length * length entries, far more than Q, K and V together,
so the aim is never to store them. A program keeps a tile of queries and walks over the keys.

The obstacle is that softmax needs each row's maximum and sum, which are known only at the end. So the program works
with the maximum *so far*. When a later tile raises it from `peak` to `higher`, everything accumulated until then is
too large by exactly exp(higher - peak), and one multiplication repairs it. The division by the sum comes last.

`tilewright.ops.scaled_dot_product_attention` adds the backward pass, masks and grouped queries.
"""

import math

import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, SIMULATED, TARGET, compare_speed

import tilewright as tw
import tilewright.language as tl


@tw.jit
def attention_kernel(q, k, v, out, L, scale, D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    # The grid has two axes: tiles of queries, and heads. Each head is a dense L by D matrix.
    top, head = tl.program_id(0) * BM, tl.program_id(1).to(tl.int64) * L * D
    m, d = (top + tl.arange(0, BM))[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + head + m * D + d, mask=m < L, other=0.0)

    peak = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    # A condition on a constexpr is settled at compile time. Causal queries see no later keys, which halves the work.
    for start in range(0, tl.minimum(top + BM, L) if CAUSAL else L, BN):
        n = start + tl.arange(0, BN)
        keys = tl.load(k + head + n[:, None] * D + d, mask=n[:, None] < L, other=0.0)
        values = tl.load(v + head + n[:, None] * D + d, mask=n[:, None] < L, other=0.0)
        # Transposing an operand of a dot moves no data: it only changes how the tile is read.
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(n[None, :] <= m if CAUSAL else n[None, :] < L, scores, -float("inf"))

        # The hardware's exponential is in base 2, so `scale` includes a factor of log2(e).
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - higher[:, None])
        repair = tl.exp2(peak - higher)
        total = total * repair + tl.sum(weights, axis=1)
        # The weights go from the first product's accumulator to the second's operand without leaving the registers.
        acc = tl.dot(weights.to(values.dtype), values, acc * repair[:, None])
        peak = higher

    tl.store(out + head + m * D + d, acc / total[:, None], mask=m < L)


def attention(q, k, v, causal):
    """Each is (batch, heads, length, D)."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (batch, heads, L, D), out = q.shape, torch.empty_like(q)
    tile, warps = (128, 8) if ON_GPU and "wgmma" in TARGET.capabilities else (64, 4)
    attention_kernel[tw.cdiv(L, tile), batch * heads](
        q, k, v, out, L, math.log2(math.e) / math.sqrt(D), D, causal, BM=tile, BN=tile, num_warps=warps, num_stages=2
    )
    return out


def main():
    shape = batch, heads, L, D = (2, 16, 4096, 128) if ON_GPU else (1, 2, 100, 32) if SIMULATED else (1, 8, 1000, 64)
    dtype = torch.float16 if ON_GPU or SIMULATED else torch.float32
    q, k, v = (torch.randn(shape, device=DEVICE, dtype=dtype) for _ in range(3))

    def theirs():
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.testing.assert_close(attention(q, k, v, causal=True), theirs(), rtol=2e-3, atol=2e-3)
    print("attention matches PyTorch")
    compare_speed("causal attention", lambda: attention(q, k, v, True), theirs, flops=2 * batch * heads * L * L * D)


if __name__ == "__main__":
    main()
