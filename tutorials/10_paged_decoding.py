"""Decoding with a paged KV cache: loads through a table, grouped queries, and splitting a long sequence.

To generate a token, attention takes one query for each head and reads every earlier key and value of the sequence. A
server keeps those in pages of a fixed size, and a block table lists each sequence's pages. Token n of sequence s is at

    cache[table[s, n // PAGE], n % PAGE]

The loop is that of tutorial 05, with three changes:

1. The addresses of the keys and values come from the table.
2. Several query heads share one KV head. They become the rows of one tile, so their keys are read once, by a `tl.dot`.
3. A small batch has too few sequences to fill a GPU. So each sequence is split among several programs, and a second
   kernel merges their results. This is known as flash-decoding.

docs/guides/paged-decoding.md covers writing to the cache, fp8 caches and CUDA graphs.
"""

import math

import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, SIMULATED, compare_speed

import tilewright as tw
import tilewright.language as tl


@tw.jit
def decode_kernel(
    q, k_cache, v_cache, table, lengths, parts, log_totals, table_stride, scale,
    GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    # A tile may have any size, so GROUP needs no padding to 16 rows or to a power of two.
    heads, d = (sequence * kv_heads + kv_head) * GROUP + tl.arange(0, GROUP), tl.arange(0, D)[None, :]
    queries = tl.load(q + heads[:, None] * D + d)

    # The kernel reads the length itself, so the host never waits for it, and one binary serves every length.
    length = tl.load(lengths + sequence)
    share = tl.cdiv(length, splits * BN) * BN
    end = tl.minimum((split + 1) * share, length)

    peak = tl.full((GROUP,), -float("inf"), tl.float32)
    total = tl.zeros((GROUP,), tl.float32)
    acc = tl.zeros((GROUP, D), tl.float32)
    for start in range(split * share, end, BN):
        n = start + tl.arange(0, BN)
        # The table needs a mask too: past a sequence's last page it may hold anything. On a GPU the compiler runs this
        # load further ahead than the two that depend on it.
        page = tl.load(table + sequence * table_stride + n // PAGE, mask=n < end, other=0)
        # A real cache can have more than 2**31 elements, so the offset is computed in 64 bits.
        offsets = ((page.to(tl.int64) * PAGE + n % PAGE)[:, None] * kv_heads + kv_head) * D + d
        keys = tl.load(k_cache + offsets, mask=n[:, None] < end, other=0.0)
        values = tl.load(v_cache + offsets, mask=n[:, None] < end, other=0.0)
        scores = tl.where(n[None, :] < end, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - higher[:, None])
        repair = tl.exp2(peak - higher)
        total = total * repair + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(values.dtype), values, acc * repair[:, None])
        peak = higher

    # A short sequence leaves its last splits with no keys. They store zeros, with a weight of exp2(-inf) = 0.
    total = tl.where(total > 0, total, 1.0)
    tl.store(parts + (heads[:, None] * splits + split) * D + d, acc / total[:, None])
    tl.store(log_totals + heads * splits + split, peak + tl.log2(total))


@tw.jit
def merge_kernel(parts, log_totals, out, SPLITS: tl.constexpr, D: tl.constexpr):
    # Each part is an average of some of the values. The result is the average of the parts, weighted by their totals.
    rows, d = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, D)
    logs = tl.load(log_totals + rows)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(tl.load(parts + rows[:, None] * D + d[None, :]) * weights[:, None], axis=0)
    tl.store(out + tl.program_id(0) * D + d, merged / tl.sum(weights))


def decode(q, k_cache, v_cache, table, lengths, splits):
    """`q` is (batch, heads, D), and each cache a dense (pages, PAGE, KV heads, D). Every length is at least 1."""
    q = q.contiguous()
    (batch, heads, D), (_, page, kv_heads, _) = q.shape, k_cache.shape
    parts = q.new_empty(batch, heads, splits, D, dtype=torch.float32)
    log_totals = q.new_empty(batch, heads, splits, dtype=torch.float32)
    out, scale = torch.empty_like(q), math.log2(math.e) / math.sqrt(D)
    decode_kernel[batch, kv_heads, splits](
        q, k_cache, v_cache, table, lengths, parts, log_totals, table.stride(0), scale, heads // kv_heads, D, page, 64
    )
    merge_kernel[(batch * heads,)](parts, log_totals, out, splits, D)
    return out


def decode_in_pytorch(q, k_cache, v_cache, table, lengths):
    """The reference. It first copies each sequence's pages together, which is what the kernel avoids."""
    keys, values = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    seen = torch.arange(keys.shape[2], device=q.device) < lengths[:, None, None, None]
    grouped = q.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, attn_mask=seen).flatten(1, 2)


def main():
    batch, kv_heads, D, longest = (16, 8, 128, 8192) if ON_GPU else (2, 2, 32, 208) if SIMULATED else (4, 4, 64, 2048)
    group, page, splits = 4, 16, 2 if SIMULATED else 4
    dtype = torch.float16 if ON_GPU or SIMULATED else torch.float32
    pages = batch * longest // page
    q = torch.randn(batch, kv_heads * group, D, device=DEVICE, dtype=dtype)
    k_cache, v_cache = (torch.randn(pages, page, kv_heads, D, device=DEVICE, dtype=dtype) for _ in range(2))
    table = torch.randperm(pages, device=DEVICE).int().view(batch, -1)
    # The first sequence is shorter than one tile, and the last ends in the middle of a page.
    lengths = torch.linspace(5, longest - 3, batch, device=DEVICE).int()
    arguments = q, k_cache, v_cache, table, lengths

    wanted = decode_in_pytorch(q.float(), k_cache.float(), v_cache.float(), table, lengths)
    torch.testing.assert_close(decode(*arguments, splits).float(), wanted, rtol=2e-3, atol=2e-3)
    print("paged decoding matches PyTorch")
    read = 2 * int(lengths.sum()) * kv_heads * D * dtype.itemsize
    compare_speed(
        "decoding", lambda: decode(*arguments, splits), lambda: decode_in_pytorch(*arguments), bytes_moved=read
    )


if __name__ == "__main__":
    main()
