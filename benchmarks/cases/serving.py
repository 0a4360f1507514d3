"""The rows that serving brings: quantised products, products of awkward shapes, and short rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from tilewright import next_power_of_2

from . import Case, Config, Goal, Inputs, Launch, Row
from .matmul import LARGE, Shape, configs, matmul, tiles
from .memory import rms_norm, softmax

GROUP = 128  # weights that share a scale, along each axis that is scaled
BLOCK_SCALED = configs((128, 128, 128, 8, 4), (64, 128, 128, 4, 4), (64, 128, 128, 4, 3), (256, 128, 128, 8, 3))
THIN_INT4 = configs((16, 64, 128, 4, 4), (16, 128, 128, 4, 4), (16, 32, 128, 2, 4), (16, 128, 128, 8, 3))
WIDE_INT4 = configs((256, 128, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 64, 8, 4), (128, 256, 64, 8, 3))
DEEP = configs((128, 128, 64, 4, 4), (64, 128, 64, 4, 4), (64, 64, 128, 4, 4), (128, 128, 64, 8, 4))
THIN = configs((16, 64, 128, 4, 4), (16, 32, 256, 4, 4), (16, 128, 128, 4, 4), (16, 64, 256, 4, 4))
ODD_PITCH = [*LARGE[2:], *configs((128, 64, 64, 4, 4), (64, 128, 64, 4, 4))]


def block_scales(shape: Shape, make: Inputs) -> Case:
    """The peer has one scale for each tensor, which is less work."""
    m, n, k = shape
    a, b, c = (
        make.normal(m, k, dtype=torch.float8_e4m3fn),
        make.normal(n, k, dtype=torch.float8_e4m3fn),
        make.empty(m, n),
    )
    for_a, for_b = (make.normal(rows, k // GROUP, dtype=torch.float32) for rows in (m, n // GROUP))
    one = make.computed(lambda: torch.ones(()), dtype=torch.float32)

    def expected() -> list[torch.Tensor]:
        right = b.float() * for_b.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return [a.float() * for_a.repeat_interleave(GROUP, 1) @ right.T]

    def launches(config: Config) -> list[Launch]:
        return [Launch("quantised.block_scales", (tiles(m, n, config),), (a, b, c, for_a, for_b, m, n, k), config)]

    peers = {"_scaled_mm": [partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype)]}
    return Case(launches, [c], expected, peers, 2 * m * n * k)


def int4(kernel: str, shape: Shape, make: Inputs) -> Case:
    m, n, k = shape
    a, scales, c = make.normal(m, k), make.normal(k // GROUP, n), make.empty(m, n)
    words = make.computed(lambda: torch.randint(-(2**31), 2**31, (k // 8, n)), k // 8, n, dtype=torch.int32)

    def unpacked() -> torch.Tensor:
        digits = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).view(k, n)
        return ((digits - 8) * scales.repeat_interleave(GROUP, 0)).T

    def launches(config: Config) -> list[Launch]:
        return [Launch(f"quantised.{kernel}", (tiles(m, n, config),), (a, words, scales, c, m, n, k), config)]

    dense = make.computed(unpacked, n, k, dtype=a.dtype).T
    return Case(launches, [c], lambda: [a @ dense], {"cuBLAS": [lambda: a @ dense]}, 2 * m * n * k)


def rows(tiny: bool) -> Iterator[Row]:
    def name(shape: Shape) -> str:
        return "x".join(map(str, shape))

    def sized(shape: Shape) -> Shape:
        return (min(shape[0], 144), 256, 256 + shape[2] % 16) if tiny else shape

    shape, goal = (4096, 7168, 8192), Goal({"_scaled_mm": 0.9})
    yield Row(
        f"block_scales {name(shape)}", partial(block_scales, sized(shape)), BLOCK_SCALED, goal, group="fp8 blocks"
    )
    for kernel in ("int4_by_word", "int4_by_weight"):
        for shape, choices, least in [((16, 14336, 4096), THIN_INT4, 2.3), ((2048, 14336, 4096), WIDE_INT4, 0.8)]:
            build, goal = partial(int4, kernel, sized(shape)), Goal({"cuBLAS": least})
            yield Row(f"{kernel} {name(shape)}", build, choices, goal, group=f"int4 weights, {shape[0]} rows")
    awkward = [((512, 512, 32768), "nt", DEEP, 0.85), ((16, 4096, 14336), "nt", THIN, 0.95)]
    awkward += [((2048, 768, 50257), order, ODD_PITCH, 1.0) for order in ("nn", "nt")]
    for shape, order, choices, least in awkward:
        build, goal = partial(matmul, "advanced", order, sized(shape)), Goal({"cuBLAS": least})
        yield Row(f"awkward {name(shape)} {order}", build, choices, goal, group="matmul, awkward shapes")
    for kind in (softmax, rms_norm):
        for n in (64, 128, 200, 256):
            choices = [{"BLOCK": next_power_of_2(n), "num_warps": warps} for warps in (1, 4)]
            build = partial(kind, "whole", 9 if tiny else 262144, n)
            yield Row(f"short {kind.__name__} 262144x{n}", build, choices, Goal({"copy": 0.85}), "GB/s", "short rows")
