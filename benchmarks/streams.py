"""Kernels among other kernels, on an NVIDIA GPU: `python -m benchmarks.streams`.

A CUDA graph of small kernels that each read what the one before wrote, beside Triton; and a large product while another
stream's kernel holds some multiprocessors, as a collective does, beside cuBLAS.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl

from .cases import Inputs, Launch
from .cases.matmul import LARGE, matmul
from .compilers import TILEWRIGHT, TRITON, Compiler
from .harness import timings

CHAIN, WIDTH, RUNS = 100, 4096, 15
HOLDING_NANOSECONDS = 8_000_000


def chain_micros(compiler: Compiler, rows: int) -> float:
    """For each kernel of a graph of RMS norms, each with its own weights."""
    generator = torch.Generator("cuda").manual_seed(0)
    start = torch.randn(rows, WIDTH, device="cuda", generator=generator).bfloat16()
    signs = torch.randn(CHAIN, WIDTH, device="cuda", generator=generator).sign().bfloat16()
    buffers, meta = [torch.empty_like(start) for _ in range(2)], {"BLOCK": WIDTH, "num_warps": 8}
    sources = [start, *buffers * CHAIN]
    arguments = [(sources[n], signs[n], sources[n + 1], WIDTH, WIDTH, 1e-5) for n in range(CHAIN)]
    calls = [compiler.bind(Launch("rows.rms_norm_whole", (rows,), each, meta)) for each in arguments]
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    graph.replay()
    torch.testing.assert_close(sources[CHAIN], F.rms_norm(start, (WIDTH,)) * signs.prod(0), rtol=0.05, atol=0.05)
    return statistics.median(timings(graph.replay, "cuda", RUNS)) * 1e6 / CHAIN


@tw.jit
def hold(ends, nanoseconds):
    start = tl.extra.cuda.globaltimer()
    now = start
    while now - start < nanoseconds:
        now = tl.extra.cuda.globaltimer()
    tl.store(ends + tl.program_id(0), now)


def micros_beside(run: Callable[[], object], held: int) -> float:
    """A program of 1024 threads leaves too few registers on its multiprocessor for a product's."""
    other, ends, times = torch.cuda.Stream(), torch.empty(16, dtype=torch.int64, device="cuda"), []
    for _ in range(RUNS):
        with torch.cuda.stream(other):
            hold[(held,)](ends, HOLDING_NANOSECONDS, num_warps=32)
        times += timings(run, "cuda", 1)
        torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def main() -> None:
    for rows in (1, 16, 256, 2048):
        ours, theirs = chain_micros(TILEWRIGHT, rows), chain_micros(TRITON, rows)
        print(f"a graph of RMS norms, {rows:4} rows: {ours:6.2f} us each, {theirs / ours:.2f} of Triton")
    case = matmul("advanced", "nt", (8192, 8192, 8192), Inputs("cuda", 0))
    product = TILEWRIGHT.bind(case.launches(LARGE[0])[0])
    product()
    torch.testing.assert_close(case.outputs[0], case.expected()[0], rtol=0.02, atol=1)
    for held in (0, 1, 4, 8, 16):
        ours, theirs = micros_beside(product, held), micros_beside(case.peers["cuBLAS"][0], held)
        print(f"8192^3 with {held:2} multiprocessors held: {ours:6.0f} us, {theirs / ours:.2f} of cuBLAS")


if __name__ == "__main__":
    main()
