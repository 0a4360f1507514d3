"""What a row of the GPU table is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Config = Mapping[str, int]  # tile sizes, num_warps and num_stages


@dataclass(frozen=True)
class Described:
    """An argument that each compiler wraps in its own `TensorDescriptor`."""

    tensor: torch.Tensor
    block: Sequence[int]


@dataclass(frozen=True)
class Launch:
    kernel: str  # "module.function", under benchmarks/kernels
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    meta: Config


@dataclass(frozen=True)
class Case:
    """A row's tensors, and every way to compute on them."""

    launches: Callable[[Config], list[Launch]]
    outputs: Sequence[torch.Tensor]
    expected: Callable[[], Sequence[torch.Tensor]]
    peers: Mapping[str, Sequence[Callable[[], Any]]]  # the fastest of a peer's ways counts
    work: float  # bytes or floating-point operations
    tolerance: float = 0.02


@dataclass(frozen=True)
class Goal:
    """The least ratio of Tilewright's speed to each peer's."""

    least: Mapping[str, float]
    either: bool = False

    def __str__(self) -> str:
        return (" or " if self.either else ", ").join(f"{ratio} {peer}" for peer, ratio in self.least.items())

    def met(self, ratios: Mapping[str, float]) -> bool | None:
        """None when it depends on a peer that did not run."""
        known = [ratios[peer] >= least for peer, least in self.least.items() if peer in ratios]
        if self.either in known:
            return self.either
        return not self.either if len(known) == len(self.least) else None


NO_SLOWER = Goal({"Triton": 0.95})


@dataclass(frozen=True)
class Inputs:
    """Makes a row's tensors. Blank ones, which are for compiling only, have shapes and strides but cost nothing."""

    device: str
    multiprocessors: int
    blank: bool = False

    def empty(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16, spread: float = 1.0) -> torch.Tensor:
        return self.computed(lambda: torch.randn(shape, device=self.device) * spread, *shape, dtype=dtype)

    def computed(self, make: Callable[[], torch.Tensor], *shape: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.empty(*shape, dtype=dtype)
        return tensor if self.blank else tensor.copy_(make())


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[Inputs], Case]
    configs: Sequence[Config]
    goal: Goal
    unit: str = "TFLOP/s"
    group: str = ""  # the rows of a group share a geometric mean, and a bar in the chart
