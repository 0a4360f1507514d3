"""Each fault, as a slow launch and a mended one that compute the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import tilewright.language as tl

from . import kernels


@dataclass(frozen=True)
class Tensors:
    """Makes the arguments. Blank ones serve to explain a launch at its real size, and small ones to check it."""

    device: str = "cpu"
    blank: bool = False
    small: bool = False

    def size(self, real: int, small: int) -> int:
        return small if self.small else real

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        tensor = self.empty(*shape, dtype=dtype)
        return tensor if self.blank else tensor.normal_()

    def integers(self, count: int, below: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.empty(count, dtype=dtype)
        return tensor if self.blank else tensor.random_(below)


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        self.kernel, self.grid, self.args, self.settings = kernel, grid, args, settings

    def __call__(self) -> Any:
        return self.kernel[self.grid](*self.args, **self.settings)


@dataclass(frozen=True)
class Pair:
    slow: Launch
    mended: Launch
    output: torch.Tensor  # of both
    expected: Callable[[], torch.Tensor]
    tolerance: float = 1e-5  # of the largest element

    def check(self, launch: Launch) -> None:
        self.output.zero_()
        launch()
        expected = self.expected().to(self.output.dtype)
        most = self.tolerance * float(expected.abs().max())
        torch.testing.assert_close(self.output, expected, rtol=0, atol=most)


def strided_access(t: Tensors) -> Pair:
    n = t.size(4096, 1024)
    x, scales, out = t.normal(n, n), t.normal(n), t.empty(n, n)
    slow = Launch(kernels.scale_a_column, (n // 1024, n), x, scales, out, n, ROWS=1024)
    mended = Launch(kernels.scale_columns, (n // 16, n // 64), x, scales, out, n, ROWS=16, COLUMNS=64)
    return Pair(slow, mended, out, lambda: x * scales)


def _normalised(t: Tensors, rows: int, width: int, slow: dict[str, int], mended: dict[str, int]) -> Pair:
    x, out = t.normal(t.size(rows, 4), width), t.empty(t.size(rows, 4), width)
    first, second = (Launch(kernels.normalise, (len(x),), x, out, width, **each) for each in (slow, mended))
    return Pair(first, second, out, lambda: x / x.norm(dim=1, keepdim=True))


def spill(t: Tensors) -> Pair:
    return _normalised(t, 2048, 16384, {"BLOCK": 16384, "num_warps": 1}, {"BLOCK": 16384, "num_warps": 8})


def masked_tile(t: Tensors) -> Pair:
    return _normalised(t, 65536, 128, {"BLOCK": 8192}, {"BLOCK": 128})


def few_programs(t: Tensors) -> Pair:
    n = t.size(1 << 23, 1 << 13)
    x, out = t.normal(n), t.empty(n)
    slow, mended = (Launch(kernels.double, (programs,), x, out, n, BLOCK=1024) for programs in (8, 2048))
    return Pair(slow, mended, out, lambda: 2 * x)


def dependent_load(t: Tensors) -> Pair:
    n, steps = t.size(1 << 16, 256), 64
    parents, out = torch.randperm(n, dtype=torch.int32, device=t.device), t.empty(n, dtype=torch.int32)

    def expected() -> torch.Tensor:
        nodes = torch.arange(n, device=t.device)
        for _ in range(steps):
            nodes = parents[nodes]
        return nodes

    slow = Launch(kernels.ancestor, (n,), parents, out, steps)
    return Pair(slow, Launch(kernels.ancestors, (n // 128,), parents, out, steps, BLOCK=128), out, expected, 0)


def _products(t: Tensors, dtype: torch.dtype, slow: dict[str, Any], mended: dict[str, Any], padding: int = 0) -> Pair:
    """The slow one's `a` has `padding` more elements in each row of its storage."""
    n = t.size(2048, 128)
    a, b, c = t.normal(n, n + padding, dtype=dtype)[:, :n], t.normal(n, n, dtype=dtype), t.empty(n, n, dtype=dtype)

    def launch(a: torch.Tensor, changes: dict[str, Any]) -> Launch:
        settings: dict[str, Any] = {"BM": 128, "BN": 128, "BK": 64, "PRECISION": None, "num_warps": 8, **changes}
        grid = n // settings["BM"], n // settings["BN"]
        return Launch(kernels.matmul, grid, a, b, c, n, n, a.stride(0), **settings)

    tolerance = 1e-4 if dtype is torch.float32 else 2e-3
    return Pair(launch(a, slow), launch(a.contiguous(), mended), c, lambda: a.double() @ b.double().T, tolerance)


def dot_on_fma(t: Tensors) -> Pair:
    tiles = {"BM": 128, "BN": 64, "BK": 16}
    return _products(t, torch.float32, {**tiles, "PRECISION": "ieee"}, {**tiles, "PRECISION": "tf32x3"})


def unaligned_rows(t: Tensors) -> Pair:
    return _products(t, torch.float16, {}, {}, padding=1)


def one_stage(t: Tensors) -> Pair:
    return _products(t, torch.float16, {"num_stages": 1}, {})


def small_dot(t: Tensors) -> Pair:
    return _products(t, torch.float16, {"BM": 32, "BN": 32, "num_warps": 4}, {"num_warps": 4})


def integer_division(t: Tensors) -> Pair:
    n = t.size(1 << 22, 1024)
    x, out = t.integers(n, 10**16, torch.int64), t.empty(n, dtype=torch.int64)
    slow = Launch(kernels.digit_sums, (n // 512,), x, out, 10, BLOCK=512)
    mended = Launch(kernels.digit_sums_in_a_constant_base, (n // 512,), x, out, 10, BLOCK=512)
    return Pair(slow, mended, out, lambda: torch.stack([x // 10**place % 10 for place in range(16)]).sum(0), 0)


def fp64_arithmetic(t: Tensors) -> Pair:
    n = t.size(1 << 24, 1024)
    x, out = t.normal(n, dtype=torch.float16), t.empty(n, dtype=torch.float16)
    slow, mended = (Launch(kernels.softplus, (n // 1024,), x, out, each, 1024) for each in (tl.float64, tl.float32))
    return Pair(slow, mended, out, lambda: x.float().exp().log1p(), 2e-3)


def contended_atomic(t: Tensors) -> Pair:
    """The terms are small whole numbers, so that their sum is exact in any order."""
    n = t.size(1 << 20, 4096)
    x, total = t.integers(n, 4, torch.float32), t.empty(1)
    slow, mended = (Launch(each, (n // 1024,), x, total, 1024) for each in (kernels.add_each, kernels.add_their_sum))
    return Pair(slow, mended, total, lambda: x.sum(0, keepdim=True), 0)


# By the `kind` of the finding that should come first.
FAULTS: dict[str, Callable[[Tensors], Pair]] = {
    "strided access": strided_access,
    "spill": spill,
    "few programs": few_programs,
    "dependent load": dependent_load,
    "dot on FMA": dot_on_fma,
    "unaligned rows": unaligned_rows,
    "load not pipelined": one_stage,
    "integer division": integer_division,
    "fp64 arithmetic": fp64_arithmetic,
    "contended atomic": contended_atomic,
    "small dot": small_dot,
    "masked tile": masked_tile,
}
