"""Sampling, routing, scans and recurrences."""

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from ..cases import launch


@tw.jit
def gumbel_sample(logits, noise, out, width, BLOCK: tl.constexpr):
    best, choice = -float("inf"), 0
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * width + j
        scores = tl.load(logits + at, j < width, -float("inf")) - tl.log(-tl.log(tl.load(noise + at, j < width, 0.5)))
        peak, place = tl.max(scores, 0, return_indices=True)
        if peak > best:
            best, choice = peak, start + place
    tl.store(out + tl.program_id(0), choice)


def case_gumbel_sampling(t):
    rows, width, block = t.size((256, 128256, 4096), (3, 300, 128))
    logits, noise, out = t.uniform(rows, width), t.uniform(rows, width), t.integers(0, 1, rows)
    call = launch(gumbel_sample, (rows,), logits, noise, out, width, BLOCK=block, num_warps=8)
    return call.gives(out, by=lambda: [(logits - (-noise.log()).log()).argmax(1)])


@tw.jit
def route(scores, experts, E: tl.constexpr, TOP: tl.constexpr, ROWS: tl.constexpr):
    i, e = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, E)[None, :]
    left = tl.load(scores + i[:, None] * E + e)
    for rank in tl.static_range(TOP):
        best = tl.argmax(left, 1)
        tl.store(experts + i * TOP + rank, best)
        left = tl.where(e == best[:, None], -float("inf"), left)


def case_top_k_routing(t):
    tokens = t.size(8192, 32)
    scores, experts = t.uniform(tokens, 64), t.integers(0, 1, tokens, 4)
    call = launch(route, (tokens // 16,), scores, experts, E=64, TOP=4, ROWS=16)
    return call.gives(experts, by=lambda: [scores.topk(4).indices])


@tw.jit
def nucleus_mass(chances, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.cumsum(tl.sort(tl.load(chances + at), descending=True), 0))


def case_sort_and_cumsum(t):
    rows = t.size(256, 2)
    chances, out = t.uniform(rows, 256), t.uniform(rows, 256)
    call = launch(nucleus_mass, (rows,), chances, out, BLOCK=256)
    return call.gives(out, by=lambda: [chances.sort(descending=True).values.cumsum(1)])


@tw.jit
def count_tokens(experts, counts, E: tl.constexpr, BLOCK: tl.constexpr):
    chosen = tl.load(experts + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + tl.arange(0, E), tl.histogram(chosen, E), sem="relaxed")


def case_expert_histogram(t):
    n = t.size(65536, 2048)
    experts, counts = t.integers(0, 64, n), t.zeros(64, dtype=torch.int32)
    call = launch(count_tokens, (n // 1024,), experts, counts, E=64, BLOCK=1024)
    return call.gives(counts, by=lambda: [experts.bincount(minlength=64)])


@tw.jit
def compose(gate, value, next_gate, next_value):
    return gate * next_gate, value * next_gate + next_value


@tw.jit
def linear_scan(gates, values, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.associative_scan((tl.load(gates + at), tl.load(values + at)), 0, compose)[1])


def case_linear_scan(t):
    rows, length = t.size((8192, 2048), (2, 128))
    gates, values, out = (t.uniform(rows, length) for _ in range(3))

    def expected():
        states = [values[:, 0]]
        for step in range(1, length):
            states.append(states[-1] * gates[:, step] + values[:, step])
        return [torch.stack(states, 1)]

    return launch(linear_scan, (rows,), gates, values, out, BLOCK=length).gives(out, by=expected)


@tw.jit
def chunk_cumsum(gates, out, width, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    i, j = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = i[:, None] * width + j[None, :]
    tl.store(out + at, tl.cumsum(tl.load(gates + at).to(tl.float32), 0))


def case_cumsum_down_chunks(t):
    length, width = t.size((8192, 2048), (128, 64))
    gates, out = t.normal(length, width), t.uniform(length, width)
    call = launch(chunk_cumsum, (length // 64, width // 32), gates, out, width, CHUNK=64, BLOCK=32)
    return call.gives(out, by=lambda: [gates.float().view(-1, 64, width).cumsum(1).view_as(out)])


@tw.jit
def causal_convolution(x, taps, out, length, width, TAPS: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * STEPS + tl.arange(0, STEPS)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((STEPS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        past = i - (TAPS - 1) + tap
        earlier = tl.load(x + past * width + j, (past >= 0) & (past < length), 0.0).to(tl.float32)
        total += earlier * tl.load(taps + j * TAPS + tap)
    tl.store(out + i * width + j, total * tl.sigmoid(total), i < length)


def case_causal_convolution(t):
    length, width = t.size((8192, 4096), (40, 128))
    x, taps, out = t.normal(length, width), t.normal(width, 4), t.zeros(length, width)
    grid = tw.cdiv(length, 32), width // 128
    call = launch(causal_convolution, grid, x, taps, out, length, width, TAPS=4, STEPS=32, BLOCK=128)
    return call.gives(out, by=lambda: [F.silu(F.conv1d(F.pad(x.T, (3, 0)), taps[:, None], groups=width)).T])


@tw.jit
def recurrent_attention(q, k, v, out, length, D: tl.constexpr):
    at, state = tl.program_id(0) * length * D + tl.arange(0, D), tl.zeros((D, D), tl.float32)
    for _ in range(length):
        state += tl.load(k + at).to(tl.float32)[:, None] * tl.load(v + at)[None, :]
        tl.store(out + at, tl.sum(state * tl.load(q + at)[:, None], 0))
        at += D


def case_recurrent_attention(t):
    heads, length = t.size((128, 2048), (2, 5))
    q, k, v, out = (t.normal(heads, length, 64) for _ in range(4))
    call = launch(recurrent_attention, (heads,), q, k, v, out, length, D=64)
    return call.gives(out, by=lambda: [(q.float() @ k.float().mT).tril() @ v.float()])
