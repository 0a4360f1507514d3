"""The rows of matrix products. An order such as "nt" says how A and B are stored: n is row-major, t column-major."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from tilewright import cdiv

from . import NO_SLOWER, Case, Config, Described, Goal, Inputs, Launch, Row

Shape = tuple[int, int, int]  # M, N, K
SHAPES = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (8192, 8192, 512),
    (64, 14336, 4096),
    (4096, 4096, 4104),
]
PLAIN, PLAIN_MEAN = Goal({"cuBLAS": 0.85}), Goal({"cuBLAS": 0.97})
FUSED = Goal({"PyTorch": 0.95})


def configs(*choices: tuple[int, ...]) -> list[Config]:
    return [dict(zip(("BM", "BN", "BK", "num_warps", "num_stages"), choice)) for choice in choices]


LARGE = configs((128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 64, 8, 4))
FLAT = configs((64, 128, 128, 4, 4), (64, 64, 128, 4, 4), (64, 128, 64, 4, 6))
SMALL = configs((64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (64, 64, 128, 4, 3))
TF32 = configs((128, 128, 32, 8, 3), (256, 128, 32, 8, 3), (128, 64, 32, 4, 4))
EIGHT_BIT = configs((128, 256, 128, 8, 4), (256, 128, 128, 8, 3), (128, 128, 128, 4, 3))


def tiles(m: int, n: int, config: Config) -> int:
    return cdiv(m, config["BM"]) * cdiv(n, config["BN"])


def matmul(kernel: str, order: str, shape: Shape, make: Inputs, dtype: torch.dtype = torch.bfloat16) -> Case:
    m, n, k = shape
    spread = k**-0.5 if kernel == "bias_gelu" else 1.0
    a = make.normal(m, k, dtype=dtype) if order[0] == "n" else make.normal(k, m, dtype=dtype).T
    b = make.normal(*((k, n) if order[1] == "n" else (n, k)), dtype=dtype, spread=spread)
    b = b if order[1] == "n" else b.T
    c, bias = make.empty(m, n), make.normal(n)

    def launches(config: Config) -> list[Launch]:
        programs, args = tiles(m, n, config), (a, b, c, m, n, k, *a.stride(), *b.stride(), n)
        if kernel == "host_descriptors":
            bm, bn, bk = config["BM"], config["BN"], config["BK"]
            args = (Described(a, [bm, bk]), Described(b.T, [bn, bk]), Described(c, [bm, bn]), m, n, k)
            programs = min(programs, make.multiprocessors)
        return [Launch(f"matmul.{kernel}", (programs,), args + (bias,) * (kernel == "bias_gelu"), config)]

    if kernel == "bias_gelu":
        ways = [
            lambda: F.gelu(torch.addmm(bias, a, b), approximate="tanh"),
            lambda: torch._addmm_activation(bias, a, b, use_gelu=True),
        ]
        return Case(launches, [c], lambda: [ways[0]()], {"PyTorch": ways}, 2 * m * n * k)
    if dtype.itemsize == 1:
        one = make.computed(lambda: torch.ones(()), dtype=torch.float32)
        scaled = partial(torch._scaled_mm, a, b, one, one, out_dtype=c.dtype)
        peers = {"PyTorch": [scaled, partial(scaled, use_fast_accum=True)]}
        # Hopper's fp8 instructions add with fewer bits than float32 has.
        return Case(launches, [c], lambda: [a.to(c.dtype) @ b.to(c.dtype)], peers, 2 * m * n * k, tolerance=0.08)
    return Case(launches, [c], lambda: [a @ b], {"cuBLAS": [lambda: a @ b]}, 2 * m * n * k)


def mixed(left: torch.dtype, right: torch.dtype, order: str, shape: Shape, make: Inputs) -> Case:
    """Operands that the tensor cores cannot take as they lie: int8 weights, or float32 that is row-major."""
    m, n, k = shape
    torch.backends.cuda.matmul.allow_tf32 = True  # as it is by default in both compilers
    a, c = make.normal(m, k, dtype=left), make.empty(m, n, dtype=left)
    b = make.normal(k, n, dtype=right, spread=10) if order == "nn" else make.normal(n, k, dtype=right, spread=10).T
    args = (a, b, c, m, n, k, *a.stride(), *b.stride(), n)

    def launches(config: Config) -> list[Launch]:
        return [Launch("matmul.advanced", (tiles(m, n, config),), args, config)]

    return Case(launches, [c], lambda: [a @ b.to(left)], {"PyTorch": [lambda: a @ b.to(left)]}, 2 * m * n * k)


def batched(count: int, shape: Shape, make: Inputs) -> Case:
    m, n, k = shape
    a, b, c = make.normal(count, m, k), make.normal(count, k, n), make.empty(count, m, n)
    args = (a, b, c, m, n, k, k, 1, n, 1, n, m * k, k * n, m * n)

    def launches(config: Config) -> list[Launch]:
        return [Launch("matmul.batched", (tiles(m, n, config), count), args, config)]

    return Case(launches, [c], lambda: [a @ b], {"PyTorch": [lambda: torch.bmm(a, b)]}, 2 * count * m * n * k)


def gathered(experts: int, shape: Shape, make: Inputs) -> Case:
    m, n, k = shape
    a, b, c = make.normal(m, k), make.normal(experts, n, k), make.empty(m, n)
    choices = torch.randint(experts, (m,), generator=torch.Generator().manual_seed(0))
    served = [(choices == expert).nonzero()[:, 0] for expert in range(experts)]
    padded = [F.pad(tokens, (0, -len(tokens) % 128), value=m) for tokens in served]
    tokens = torch.cat(padded).to(make.device, torch.int32)
    owners = [expert for expert in range(experts) for _ in range(len(padded[expert]) // 128)]
    args = (a, b, c, tokens, tokens.new_tensor(owners), len(tokens), m, n, k, k, n * k, k, n)
    served = [rows.to(make.device) for rows in served]

    def reference() -> list[torch.Tensor]:
        out = torch.empty_like(c)
        for expert, rows in enumerate(served):
            out[rows] = a[rows] @ b[expert].T
        return [out]

    def launches(config: Config) -> list[Launch]:
        return [Launch("matmul.gathered", (tiles(len(tokens), n, config),), args, config)]

    return Case(launches, [c], reference, {"PyTorch": [reference]}, 2 * m * n * k)


def rows(tiny: bool) -> Iterator[Row]:
    def name(shape: Shape) -> str:
        return "x".join(map(str, shape))

    def sized(shape: Shape) -> Shape:
        """A tiny shape is ragged, but keeps the divisibility by 16, and so compiles to the same code."""
        return (min(shape[0], 144), 272, 144 + shape[2] % 16) if tiny else shape

    for shape in SHAPES:
        for order in ("nt", "nn", "tn", "tt"):
            build, choices = partial(matmul, "advanced", order, sized(shape)), LARGE if shape[0] > 64 else FLAT
            yield Row(f"matmul {name(shape)} {order}", build, choices, PLAIN, group="matmul")
    cube, large = SHAPES[1:3]
    for kernel in ("wrapped", "recomputed", "block_pointers", "descriptors", "host_descriptors"):
        goal = NO_SLOWER if "descriptors" in kernel else PLAIN
        build = partial(matmul, kernel, "nt", sized(cube))
        yield Row(f"{kernel} {name(cube)} nt", build, LARGE[:3], goal, group="matmul, other spellings")
    build = partial(matmul, "wrapped", "nt", sized(SHAPES[6]))
    yield Row(f"wrapped {name(SHAPES[6])} nt", build, LARGE[:3], PLAIN, group="matmul, other spellings")
    for side in (512, 1024):
        build = partial(matmul, "wrapped", "nn", sized((side, side, side)))
        yield Row(f"wrapped {name((side, side, side))} nn", build, SMALL, NO_SLOWER, group="matmul, small")
    build = partial(mixed, torch.float32, torch.float32, "nn", sized(cube))
    yield Row(f"tf32 {name(cube)} nn", build, TF32, NO_SLOWER, group="matmul, tf32")
    build = partial(mixed, torch.bfloat16, torch.int8, "nt", sized(cube))
    yield Row(f"int8 weights {name(cube)} nt", build, LARGE, NO_SLOWER, group="matmul, int8 weights")
    for shape in (cube, SHAPES[3]):
        build = partial(matmul, "bias_gelu", "nt", sized(shape))
        yield Row(f"bias_gelu {name(shape)} nt", build, LARGE, FUSED, group="matmul, bias and GELU")
    for count, shape in [(16, SHAPES[0]), (64, (1024, 1024, 1024))]:
        build = partial(batched, 2 if tiny else count, sized(shape))
        yield Row(f"batched {count}x{name(shape)} nn", build, LARGE, FUSED, group="matmul, batched")
    build = partial(matmul, "advanced", "nt", sized(large), dtype=torch.float8_e4m3fn)
    yield Row(f"fp8 {name(large)} nt", build, EIGHT_BIT, FUSED, group="matmul, fp8")
    shape = (16384, 4096, 4096)
    build = partial(gathered, 2 if tiny else 8, sized(shape))
    yield Row(f"gathered 8x{name(shape)}", build, LARGE, Goal({"Triton": 1.1}), group="matmul, gathered rows")
