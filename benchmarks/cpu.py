"""The CPU back end against PyTorch, in float32 and on the same threads: `python -m benchmarks.cpu [REGEX]`."""

from __future__ import annotations

import argparse
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from .kernels import attention, matmul, rows

Run = Callable[[], Any]


@dataclass(frozen=True)
class Contest:
    ours: Run
    output: torch.Tensor
    theirs: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Row:
    name: str
    goal: float  # the least ratio of Tilewright's speed to PyTorch's
    build: Callable[[], Contest]


@tw.jit
def gated_silu(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + i, mask=i < n)
    tl.store(out + i, gate * tl.sigmoid(gate) * tl.load(y + i, mask=i < n), mask=i < n)


@tw.jit
def add_tiles(x, y, out, M, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = i * N + j, (i < M) & (j < N)
    tl.store(out + at, tl.load(x + at, mask=inside) + tl.load(y + at, mask=inside), mask=inside)


@tw.jit
def add_bias(x, bias, out, n, N, pitch, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i // N * pitch + i % N, mask=i < n)
    tl.store(out + i, values + tl.load(bias + i % N, mask=i < n), mask=i < n)


@tw.jit
def softmax_tiles(x, out, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        i = first + tl.arange(0, ROWS)[:, None]
        values = tl.load(x + i * N + j, mask=(i < M) & (j < N), other=-float("inf"))
        weights = tl.exp(values - tl.max(values, axis=1)[:, None])
        tl.store(out + i * N + j, weights / tl.sum(weights, axis=1)[:, None], mask=(i < M) & (j < N))


@tw.jit
def layer_norm(x, weight, bias, out, means, scales, n, eps, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + j, mask=j < n, other=0.0)
    mean = tl.sum(values, axis=0) / n
    centred = tl.where(j < n, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, axis=0) / n + eps)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    result = centred * scale * tl.load(weight + j, mask=j < n) + tl.load(bias + j, mask=j < n)
    tl.store(out + row * n + j, result, mask=j < n)


def _elementwise(
    kernel: Any, peer: Callable[..., torch.Tensor], n: int, block: int = 1024, programs: int | None = None
) -> Contest:
    x, y, out, theirs = (torch.randn(n) for _ in range(4))
    grid = (programs or tw.cdiv(n, block),)
    return Contest(lambda: kernel[grid](x, y, out, n, BLOCK=block), out, lambda: peer(x, y, out=theirs))


def _add_tiles(M: int, N: int, block: int) -> Contest:
    x, y, out, theirs = (torch.randn(M, N) for _ in range(4))
    grid = (tw.cdiv(M, block), tw.cdiv(N, block))
    return Contest(lambda: add_tiles[grid](x, y, out, M, N, block), out, lambda: torch.add(x, y, out=theirs))


def _add_bias(M: int, N: int) -> Contest:
    x, bias, out, theirs = torch.randn(M, 2 * N)[:, :N], torch.randn(N), torch.empty(M, N), torch.empty(M, N)
    ours = partial(add_bias[(tw.cdiv(M * N, 1024),)], x, bias, out, M * N, N, 2 * N, 1024)
    return Contest(ours, out, lambda: torch.add(x, bias, out=theirs))


def _softmax_tiles(M: int, N: int, at_once: int, programs: int) -> Contest:
    x, out, theirs = (torch.randn(M, N) for _ in range(3))
    ours = partial(softmax_tiles[(programs,)], x, out, M, N, at_once, tw.next_power_of_2(N))
    return Contest(ours, out, lambda: torch.softmax(x, 1, out=theirs))


def _tiny() -> Contest:
    x, y, out = (torch.randn(16) for _ in range(3))
    return Contest(lambda: rows.add[(1,)](x, y, out, 16, BLOCK=16), out, lambda: torch.add(x, y))


def _by_rows(name: str, count: int, n: int) -> Contest:
    x, out, theirs = (torch.randn(count, n) for _ in range(3))
    (weight, bias), (means, scales) = torch.randn(2, n), torch.empty(2, count)
    kernel, args, peer = {
        "softmax": (rows.softmax_whole, (x, out, n, n), lambda: torch.softmax(x, 1, out=theirs)),
        "layer norm": (
            layer_norm,
            (x, weight, bias, out, means, scales, n, 1e-5),
            lambda: F.layer_norm(x, (n,), weight, bias),
        ),
        "RMS norm": (rows.rms_norm_whole, (x, weight, out, n, n, 1e-5), lambda: F.rms_norm(x, (n,), weight, 1e-5)),
    }[name]
    return Contest(partial(kernel[(count,)], *args, BLOCK=tw.next_power_of_2(n)), out, peer)


def _matmul(spelling: str, shape: tuple[int, int, int], order: str, tile: tuple[int, int, int]) -> Contest:
    (M, N, K), (BM, BN, BK) = shape, tile
    a = torch.randn(K, M).T if order[0] == "t" else torch.randn(M, K)
    b = torch.randn(N, K).T if order[1] == "t" else torch.randn(K, N)
    c, theirs = torch.empty(M, N), torch.empty(M, N)
    launch = getattr(matmul, spelling)[(tw.cdiv(M, BM) * tw.cdiv(N, BN),)]
    ours = partial(launch, a, b, c, M, N, K, *a.stride(), *b.stride(), N, BM, BN, BK)
    return Contest(ours, c, lambda: torch.mm(a, b, out=theirs))


def _attention(spelling: str, heads: int, L: int, D: int, causal: bool, tile: tuple[int, int]) -> Contest:
    q, k, v, out = (torch.randn(1, heads, L, D) for _ in range(4))
    launch = getattr(attention, spelling)[(tw.cdiv(L, tile[0]), heads)]
    ours = partial(launch, q, k, v, out, L * D, D, L, math.log2(math.e) / math.sqrt(D), D, causal, *tile)
    return Contest(ours, out, lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal))


def _times(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def table() -> Iterator[Row]:
    def gated(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return torch.mul(F.silu(x), y, out=out)

    for n in (100_003, 1 << 20, 1 << 24):
        yield Row(f"add {n}", 0.95, partial(_elementwise, rows.add, torch.add, n))
    yield Row(f"silu(x) * y {1 << 20}", 0.95, partial(_elementwise, gated_silu, gated, 1 << 20))
    yield Row(f"add {1 << 20}, blocks of 128", 0.95, partial(_elementwise, rows.add, torch.add, 1 << 20, 128))
    strided = partial(_elementwise, rows.add_strided_grid, torch.add, 1 << 20, programs=128)
    yield Row(f"add {1 << 20}, grid-stride loop", 0.95, strided)
    for shape in ((1024, 1024), (1000, 1001)):
        yield Row(f"add {_times(shape)}, tile 32x32", 0.95, partial(_add_tiles, *shape, 32))
    for shape in ((1300, 781), (16384, 64)):
        yield Row(f"add a bias {_times(shape)}, flat indices", 0.95, partial(_add_bias, *shape))
    for shape in ((8192, 100), (2048, 781)):
        yield Row(f"softmax {_times(shape)}, persistent", 1.2, partial(_softmax_tiles, *shape, 1, 32))
        yield Row(f"softmax {_times(shape)}, 8 rows a tile", 1.2, partial(_softmax_tiles, *shape, 8, shape[0] // 8))
    for name in ("softmax", "layer norm", "RMS norm"):
        for shape in ((8192, 128), (4096, 257), (2048, 781), (1024, 4096), (256, 12345)):
            yield Row(f"{name} {_times(shape)}", 1.2, partial(_by_rows, name, *shape))
    tiny, small, large = (32, 32, 32), (64, 64, 32), (128, 128, 64)
    shapes = [(512,) * 3, (1024,) * 3, (2048,) * 3, (1000,) * 3, (777, 1234, 555)]
    products = [("advanced", shape, "nn", tile) for shape in shapes for tile in (tiny, small, large)]
    products += [("advanced", (1024,) * 3, order, tile) for order in ("nt", "tn") for tile in (small, large)]
    products += [(spelling, (1000,) * 3, "nn", large) for spelling in ("wrapped", "recomputed", "block_pointers")]
    for spelling, shape, order, tile in products:
        name = f"matmul {_times(shape)} {order}, {spelling}, tile {_times(tile)}"
        yield Row(name, 0.85, partial(_matmul, spelling, shape, order, tile))
    for spelling, L, D, causal, block in (
        ("one_loop", 1024, 64, False, (64, 64)),
        ("one_loop", 1024, 64, False, (128, 64)),
        ("one_loop", 1024, 64, True, (64, 64)),
        ("one_loop", 1000, 128, False, (128, 64)),
        ("two_loops", 2048, 128, True, (128, 128)),
        ("block_pointers", 1024, 64, False, (128, 64)),
    ):
        name = f"attention 8x{L}x{D}{' causal' * causal}, {spelling}, tile {_times(block)}"
        yield Row(name, 0.85, partial(_attention, spelling, 8, L, D, causal, block))
    yield Row("launch of a tiny kernel", 0.5, _tiny)


def _seconds(run: Run, repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - began) / repeats


def measure(contest: Contest, seconds: float) -> tuple[float, float]:
    """The best time of each contender. They take short turns, so that a busy machine treats both alike."""
    contest.output.fill_(math.nan)
    contest.ours()
    torch.testing.assert_close(contest.output, contest.theirs(), rtol=1e-3, atol=1e-3)
    repeats = math.ceil(2e-4 / min(_seconds(contest.theirs, 1) for _ in range(3)))
    ours, theirs, deadline = [], [], time.perf_counter() + seconds
    while len(ours) < 6 or time.perf_counter() < deadline:
        ours += [_seconds(contest.ours, repeats) for _ in range(2)]
        theirs += [_seconds(contest.theirs, repeats) for _ in range(2)]
    return min(ours), min(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the rows whose names match")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each row")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {arguments.threads} threads\n")
    print("| kernel | Tilewright, µs | PyTorch, µs | speed ratio | goal |\n|---|---|---|---|---|")
    for row in table():
        if re.search(arguments.pattern, row.name):
            ours, theirs = measure(row.build(), arguments.seconds)
            verdict = f"{row.goal}{', missed' * (theirs / ours < row.goal)}"
            print(
                f"| {row.name} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} | {theirs / ours:.2f} | {verdict} |", flush=True
            )


if __name__ == "__main__":
    main()
