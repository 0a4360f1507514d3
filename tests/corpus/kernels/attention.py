"""Attention as serving and linear-attention libraries write it. Dense forward and backward are the benchmarks'."""

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch


def attend(q, k, v, scale, seen=None):
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), seen, scale=scale)


@tw.jit
def tile(x, rows, D: tl.constexpr):
    return x + rows[:, None] * D + tl.arange(0, D)[None, :]


@tw.jit
def no_keys_yet(ROWS: tl.constexpr, D: tl.constexpr):
    return tl.zeros((ROWS, D), tl.float32), tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)


@tw.jit
def take_in(state, scores, seen, values):
    acc, peak, total = state
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    acc = acc * decay[:, None] + tl.dot(weights.to(values.dtype), values)
    return acc, higher, total * decay + tl.sum(weights, 1)


@tw.jit
def windowed(q, k, v, out, starts, scale, WINDOW: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Sequences of any length lie end to end, and a query sees the last WINDOW keys."""
    first = tl.load(starts + tl.program_id(1))
    length, top = tl.load(starts + tl.program_id(1) + 1) - first, tl.program_id(0) * BM
    if top >= length:
        return
    m = top + tl.arange(0, BM)
    queries, state = tl.load(tile(q, first + m, D), m[:, None] < length, 0.0), no_keys_yet(BM, D)
    for start in range(tl.maximum(top - WINDOW, 0), tl.minimum(top + BM, length), BN):
        n = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.load(tile(k, first + n, D), n[:, None] < length, 0.0).T) * scale
        seen = (n[None, :] <= m[:, None]) & (n[None, :] > m[:, None] - WINDOW)
        state = take_in(state, scores, seen, tl.load(tile(v, first + n, D), n[:, None] < length, 0.0))
    tl.store(tile(out, first + m, D), state[0] / state[2][:, None], m[:, None] < length)


def case_variable_lengths_with_a_window(t):
    length, window = t.size((16384, 1024), (170, 64))
    q, k, v, out = (t.normal(length, 128) for _ in range(4))
    starts = torch.tensor([0, 30, length], dtype=torch.int32, device=q.device)

    def expected():
        late = torch.arange(length, device=q.device) >= 30
        return [attend(q, k, v, 0.1, (late[:, None] == late).tril().triu(1 - window))]

    meta = {"WINDOW": window, "D": 128, "BM": 128, "BN": 64, "num_warps": 8}
    return launch(windowed, (tw.cdiv(length, 128), 2), q, k, v, out, starts, 0.1, **meta).gives(out, by=expected)


@tw.jit
def paged_decode(q, k, v, out, table, lengths, pages, scale, H: tl.constexpr, D: tl.constexpr, BN: tl.constexpr):
    """H heads of queries share a cache, in pages of 16 tokens."""
    heads, length = tl.program_id(0) * H + tl.arange(0, H), tl.load(lengths + tl.program_id(0))
    queries, state = tl.load(tile(q, heads, D)), no_keys_yet(H, D)
    for start in range(0, length, BN):
        n = start + tl.arange(0, BN)
        slots = tl.load(table + tl.program_id(0) * pages + n // 16, n < length, 0) * 16 + n % 16
        keys = tl.load(tile(k, slots, D), n[:, None] < length, 0.0).to(queries.dtype)
        values = tl.load(tile(v, slots, D), n[:, None] < length, 0.0).to(queries.dtype)
        state = take_in(state, tl.dot(queries, keys.T) * scale, n[None, :] < length, values)
    tl.store(tile(out, heads, D), state[0] / state[2][:, None])


def case_paged_decode(t, cache=torch.bfloat16, heads=16):
    batch, pages = t.size((64, 256), (2, 6))
    q, out = t.normal(batch, heads, 128), t.zeros(batch, heads, 128)
    k, v = (t.normal(batch * pages, 16, 128, dtype=cache) for _ in range(2))
    table, lengths = t.distinct(batch * pages, batch, pages), t.integers(65, 16 * pages, batch)

    def expected():
        seen = torch.arange(16 * pages, device=q.device) < lengths[:, None, None]
        return [attend(q, k.float()[table].flatten(1, 2), v.float()[table].flatten(1, 2), 0.1, seen)]

    call = launch(paged_decode, (batch,), q, k, v, out, table, lengths, pages, 0.1, H=heads, D=128, BN=64)
    return call.gives(out, by=expected)


def case_paged_decode_from_fp8(t):
    return case_paged_decode(t, torch.float8_e4m3fn, heads=64)


@tw.jit
def latent_decode(q, q_rope, cache, k_rope, out, length, scale, H: tl.constexpr, D: tl.constexpr, BN: tl.constexpr):
    """The scores are the sum of two dots, and the keys are the values too."""
    heads = tl.program_id(0) * H + tl.arange(0, H)
    queries, turned, state = tl.load(tile(q, heads, D)), tl.load(tile(q_rope, heads, 64)), no_keys_yet(H, D)
    for start in range(0, length, BN):
        n = start + tl.arange(0, BN)
        slots = tl.program_id(0) * length + n
        latents = tl.load(tile(cache, slots, D), n[:, None] < length, 0.0)
        scores = tl.dot(queries, latents.T) + tl.dot(
            turned, tl.load(tile(k_rope, slots, 64), n[:, None] < length, 0.0).T
        )
        state = take_in(state, scores * scale, n[None, :] < length, latents)
    tl.store(tile(out, heads, D), state[0] / state[2][:, None])


def case_latent_decode(t):
    batch, length = t.size((64, 4096), (2, 70))
    q, q_rope, out = (t.normal(batch, 16, d) for d in (512, 64, 512))
    cache, k_rope = (t.normal(batch, length, d) for d in (512, 64))
    meta = {"H": 16, "D": 512, "BN": 32, "num_stages": 2}
    call = launch(latent_decode, (batch,), q, q_rope, cache, k_rope, out, length, 0.05, **meta)
    return call.gives(out, by=lambda: [attend(torch.cat([q, q_rope], 2), torch.cat([cache, k_rope], 2), cache, 0.05)])


@tw.jit
def block_sparse(q, k, v, out, layout, blocks, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    """A table says which blocks of keys each block of queries sees."""
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    queries, state = tl.load(tile(q, m, D)), no_keys_yet(BLOCK, D)
    for block in range(blocks):
        if tl.load(layout + tl.program_id(0) * blocks + block) != 0:
            n = block * BLOCK + tl.arange(0, BLOCK)
            state = take_in(state, tl.dot(queries, tl.load(tile(k, n, D)).T) * scale, True, tl.load(tile(v, n, D)))
    tl.store(tile(out, m, D), state[0] / state[2][:, None])


def case_block_sparse(t):
    blocks = t.size(128, 4)
    q, k, v, out = (t.normal(64 * blocks, 64) for _ in range(4))
    layout = t.integers(0, 2, blocks, blocks).fill_diagonal_(1)

    def expected():
        return [attend(q, k, v, 0.1, layout.bool().repeat_interleave(64, 0).repeat_interleave(64, 1))]

    return launch(block_sparse, (blocks,), q, k, v, out, layout, blocks, 0.1, D=64, BLOCK=64).gives(out, by=expected)


@tw.jit
def merge_splits(parts, normalisers, out, splits, D: tl.constexpr):
    acc, peak, total = tl.zeros((D,), tl.float32), -float("inf"), 0.0
    for split in range(tl.program_id(0) * splits, (tl.program_id(0) + 1) * splits):
        own = tl.load(normalisers + split)
        higher = tl.maximum(peak, own)
        decay, weight = tl.exp(peak - higher), tl.exp(own - higher)
        acc = acc * decay + weight * tl.load(parts + split * D + tl.arange(0, D))
        peak, total = higher, total * decay + weight
    tl.store(out + tl.program_id(0) * D + tl.arange(0, D), acc / total)


def case_merge_splits(t):
    heads = t.size(2048, 3)
    parts, normalisers, out = t.uniform(heads, 8, 128), t.uniform(heads, 8), t.zeros(heads, 128)
    call = launch(merge_splits, (heads,), parts, normalisers, out, 8, D=128)
    return call.gives(out, by=lambda: [(parts * normalisers.softmax(1)[..., None]).sum(1)])


@tw.jit
def chunk_states(k, v, gates, states, chunks, D: tl.constexpr, CHUNK: tl.constexpr):
    state = tl.zeros((D, D), tl.float32)
    for chunk in range(tl.program_id(0) * chunks, (tl.program_id(0) + 1) * chunks):
        steps = chunk * CHUNK + tl.arange(0, CHUNK)
        state = state * tl.load(gates + chunk) + tl.dot(tl.load(tile(k, steps, D)).T, tl.load(tile(v, steps, D)))
        tl.store(tile(states, chunk * D + tl.arange(0, D), D), state)


def case_linear_chunk_states(t):
    heads, chunks = t.size((64, 64), (2, 3))
    k, v, states = (t.normal(heads, chunks, 64, 64) for _ in range(3))
    gates = t.uniform(heads, chunks)

    def expected():
        sums = k.float().mT @ v.float()
        for chunk in range(1, chunks):
            sums[:, chunk] += sums[:, chunk - 1] * gates[:, chunk, None, None]
        return [sums]

    return launch(chunk_states, (heads,), k, v, gates, states, chunks, D=64, CHUNK=64).gives(states, by=expected)


@tw.jit
def chunk_outputs(q, k, v, states, out, D: tl.constexpr, CHUNK: tl.constexpr):
    i = tl.arange(0, CHUNK)
    steps = tl.program_id(0) * CHUNK + i
    queries = tl.load(tile(q, steps, D))
    scores = tl.where(i[:, None] >= i[None, :], tl.dot(queries, tl.load(tile(k, steps, D)).T), 0.0)
    earlier = tl.dot(queries, tl.load(tile(states, tl.program_id(0) * D + tl.arange(0, D), D)))
    tl.store(tile(out, steps, D), earlier + tl.dot(scores.to(queries.dtype), tl.load(tile(v, steps, D))))


def case_linear_chunk_outputs(t):
    chunks = t.size(4096, 2)
    q, k, v, out = (t.normal(chunks, 64, 128) for _ in range(4))
    states = t.normal(chunks, 128, 128)
    call = launch(chunk_outputs, (chunks,), q, k, v, states, out, D=128, CHUNK=64)
    return call.gives(out, by=lambda: [q.float() @ states.float() + (q @ k.mT).tril().float() @ v.float()])


@tw.jit
def gated_states(k, v, gates, states, length, D: tl.constexpr, PART: tl.constexpr, CHUNK: tl.constexpr):
    """Each key has a gate of its own, and each program a square part of one head's state."""
    first = tl.program_id(2) * length + tl.arange(0, CHUNK)
    i, j = tl.program_id(0) * PART + tl.arange(0, PART), tl.program_id(1) * PART + tl.arange(0, PART)
    state = tl.zeros((PART, PART), tl.float32)
    for start in range(0, length, CHUNK):
        at = (first + start)[None, :] * D + i[:, None]
        keys = (tl.load(k + at) * tl.exp2(tl.load(gates + at))).to(k.dtype.element_ty)
        state += tl.dot(keys, tl.load(v + (first + start)[:, None] * D + j[None, :]))
    tl.store(states + (tl.program_id(2) * D + i[:, None]) * D + j[None, :], state)


def case_gated_states(t):
    heads, length, d = t.size((256, 1024, 128), (2, 192, 32))
    k, v, gates = t.normal(heads, length, d), t.normal(heads, length, d), t.uniform(heads, length, d)
    states, meta = t.uniform(heads, d, d), {"D": d, "PART": 32, "CHUNK": 64, "num_warps": 1, "num_stages": 2}
    call = launch(gated_states, (d // 32, d // 32, heads), k, v, gates, states, length, **meta)
    return call.gives(states, by=lambda: [(k * gates.exp2()).mT @ v.float()])
