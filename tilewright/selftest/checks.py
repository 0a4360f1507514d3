"""What the self-test runs: each check has a way to compute something with Tilewright, and one with PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import ops
from ..hardware import Placement
from . import kernels

T = TypeVar("T")
# By the inputs' type, as a share of an element's size and its neighbours'. Sums of small whole numbers are exact.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float32: 1e-4}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@dataclass(frozen=True)
class Setting:
    """Makes a check's arguments, of a size that suits where it runs."""

    placement: Placement

    @property
    def half(self) -> torch.dtype:
        """The type that models use there."""
        return torch.float32 if self.placement.subgroup_size == 1 else torch.float16

    def size(self, simulated: T, cpu: T, gpu: T) -> T:
        return simulated if self.placement.simulated else cpu if self.placement.device.type == "cpu" else gpu

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.placement.device).to(self.half)

    def whole(self, *shape: int, dtype: torch.dtype, low: int = -2, high: int = 2) -> Tensor:
        return torch.randint(low, high + 1, shape, device=self.placement.device).float().to(dtype)


@dataclass(frozen=True)
class Problem:
    """The reference is `theirs` on the arguments in fp32. Each function gives a tensor, or several."""

    shape: Sequence[int]
    arguments: Sequence[Tensor]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    tolerance: float = 0
    is_comparable: bool = True  # whether PyTorch has an operator for this, to time

    @property
    def description(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {str(self.arguments[0].dtype).removeprefix('torch.')}"

    def expected(self) -> list[Tensor]:
        return _listed(self.theirs(*(x.float() if x.is_floating_point() else x for x in self.arguments)))


def _listed(result: Any) -> list[Tensor]:
    return [each.detach() for each in ([result] if isinstance(result, Tensor) else result)]


def mismatch(result: Any, expected: Sequence[Tensor], tolerance: float) -> str | None:
    """In words, how the result is wrong, if it is."""
    for actual, wanted in zip(_listed(result), expected, strict=True):
        wanted = (wanted if tolerance else wanted.to(actual.dtype)).float()
        squares = wanted.square()
        scale = wanted.abs() + squares.mean(-1, keepdim=True).sqrt() + squares.mean().sqrt() / 4
        wrong = ~((actual.float() - wanted).abs() <= tolerance * scale)
        if count := int(wrong.sum()):
            first = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
            found = f"{float(actual[first]):g} for {float(wanted[first]):g} at {list(first)}"
            return f"{count} of {wrong.numel()} elements are wrong, such as {found}"
    return None


def _with_gradients(function: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    """The last argument is the result's gradient."""

    def run(*arguments: Tensor) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in arguments[:-1]]
        result = function(*inputs)
        return [result, *torch.autograd.grad(result, inputs, arguments[-1])]

    return run


def _rows(s: Setting) -> tuple[int, int]:
    return s.size((8, 1000), (1024, 1000), (8192, 4000))


def _elementwise(s: Setting) -> Problem:
    arguments = s.normal(*_rows(s)), s.normal(*_rows(s))
    return Problem(_rows(s), arguments, ops.swiglu, lambda gate, up: F.silu(gate) * up, _TOLERANCES[s.half])


def _softmax(s: Setting) -> Problem:
    ours, theirs = (partial(function, dim=-1) for function in (ops.softmax, F.softmax))
    return Problem(_rows(s), [s.normal(*_rows(s))], ours, theirs, _TOLERANCES[s.half])


def _layer_norm(s: Setting) -> Problem:
    def through(function: Callable[..., Tensor]) -> Callable[..., Any]:
        return _with_gradients(lambda x, weight, bias: function(x, (n,), weight, bias))

    m, n = _rows(s)
    arguments = s.normal(m, n), s.normal(n), s.normal(n), s.normal(m, n)
    return Problem((m, n), arguments, through(ops.layer_norm), through(F.layer_norm), _TOLERANCES[s.half])


def _atomics(s: Setting) -> Problem:
    def ours(x: Tensor, rows: Tensor) -> Tensor:
        totals = x.new_zeros(m // 8, n)
        kernels.add_rows[(m,)](x, rows, totals, n)
        return totals

    m, n = s.size(32, 1024, 16384), 1024
    arguments = s.whole(m, n, dtype=s.half), s.whole(m, dtype=torch.int32, low=0, high=m // 8 - 1)
    return Problem((m, n), arguments, ours, lambda x, rows: x.new_zeros(m // 8, n).index_add_(0, rows, x))


def _sort_and_scan(s: Setting) -> Problem:
    def ours(x: Tensor) -> Tensor:
        kernels.sorted_sums[(m,)](x, y := torch.empty_like(x), n)
        return y

    m, n = s.size(2, 1024, 16384), 256
    x = s.whole(m, n, dtype=torch.float32, low=-999, high=999)
    return Problem((m, n), [x], ours, lambda x: x.sort().values.cumsum(-1))


def _product(s: Setting, dtype: torch.dtype | None = None, short_by: int = 0) -> Problem:
    m, n, k = (size - short_by for size in s.size((128, 128, 256), (512,) * 3, (4096,) * 3))
    a, b = s.whole(m, k, dtype=dtype or s.half), s.whole(k, n, dtype=dtype or s.half)
    return Problem((m, n, k), (a, b), ops.matmul, torch.matmul)


def _narrow_product(s: Setting, dtype: torch.dtype) -> Problem:
    m, n, k = s.size((128, 128, 256), (512,) * 3, (4096,) * 3)
    a, b = s.whole(m, k, dtype=dtype), s.whole(n, k, dtype=dtype).T
    return Problem((m, n, k), (a, b), ops.matmul, lambda a, b: a.float() @ b.float(), is_comparable=False)


def _gathered_product(s: Setting, tile: tuple[int, int] = (128, 128)) -> Problem:
    def ours(a: Tensor, rows: Tensor, b: Tensor) -> Tensor:
        grid = n // tile[0], n // tile[1]
        kernels.gathered_product[grid](a, rows, b, c := torch.empty_like(a), n, n, *tile, 32, num_warps=8)
        return c

    n = s.size(tile[0], 512, 4096)
    rows = s.whole(n, dtype=torch.int32, low=0, high=n - 1)
    arguments = s.whole(n, n, dtype=s.half), rows, s.whole(n, n, dtype=s.half)
    return Problem((n, n, n), arguments, ours, lambda a, rows, b: a[rows] @ b)


def _scaled_product(s: Setting, format: str) -> Problem:
    def codes() -> Tensor:
        if format == "e2m1":
            return s.whole(n, k // 2, dtype=torch.uint8, low=0, high=255)
        return s.whole(n, k, dtype=torch.float8_e4m3fn).view(torch.uint8)

    def decoded(codes: Tensor, scales: Tensor) -> Tensor:
        if format == "e2m1":
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
            values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
        else:
            values = codes.view(torch.float8_e4m3fn).float()
        return values * torch.exp2(scales.float() - 127).repeat_interleave(32, 1)

    def ours(*operands: Tensor) -> Tensor:
        c = torch.empty(n, n, device=s.placement.device)
        kernels.scaled_product[n // 128, n // 128](*operands, c, n, k, format, 128, num_warps=8)
        return c

    n, k = s.size((128, 256), (512, 512), (4096, 4096))
    a_scales, b_scales = s.whole(2, n, k // 32, dtype=torch.uint8, low=126, high=128)
    arguments = codes(), a_scales, codes(), b_scales
    return Problem((n, n, k), arguments, ours, lambda *x: decoded(*x[:2]) @ decoded(*x[2:]).T, 1e-3, False)


def _attention(s: Setting, with_gradients: bool) -> Problem:
    def through(function: Callable[..., Tensor]) -> Callable[..., Any]:
        causal = partial(function, is_causal=True)
        return _with_gradients(causal) if with_gradients else causal

    shape = s.size((1, 1, 160, 64), (1, 8, 512, 64), (4, 16, 2048, 64))
    arguments = [s.normal(*shape) for _ in range(3 + with_gradients)]
    if with_gradients:
        # A query with a handful of keys has a gradient that nearly cancels, and the mere rounding of the result to
        # 16 bits then moves it by several times the tolerance.
        arguments[-1][:, :, :16] = 0
    ours, theirs = through(ops.scaled_dot_product_attention), through(F.scaled_dot_product_attention)
    return Problem(shape, arguments, ours, theirs, _TOLERANCES[s.half])


# The simplest first, so that a failure is traced on the least code.
CHECKS: dict[str, Callable[[Setting], Problem]] = {
    "elementwise": _elementwise,
    "softmax": _softmax,
    "layer norm, gradients": _layer_norm,
    "atomics": _atomics,
    "sort and scan": _sort_and_scan,
    "matmul": _product,
    "matmul, ragged": partial(_product, short_by=24),
    "matmul, bf16": partial(_product, dtype=torch.bfloat16),
    "matmul, int8": partial(_narrow_product, dtype=torch.int8),
    "matmul, fp8": partial(_narrow_product, dtype=torch.float8_e4m3fn),
    "matmul, gathered": _gathered_product,
    "matmul, tall tiles": partial(_gathered_product, tile=(256, 64)),  # which a pair of blocks may share
    "dot_scaled, fp8": partial(_scaled_product, format="e4m3"),
    "dot_scaled, fp4": partial(_scaled_product, format="e2m1"),
    "attention": partial(_attention, with_gradients=False),
    "attention, gradients": partial(_attention, with_gradients=True),
}
