"""The decisions of Inductor's that we take differently, because they shape the kernels before we see them."""

from __future__ import annotations

from typing import Any

import torch

from ..backends import registry
from ..runtime.pytorch import internals

# Fewer elements than this are not worth a second kernel, to share among the CPU's threads.
_WORTH_SPLITTING = 1 << 16
_PARTS = 32


class Choices(internals.InductorChoices):  # type: ignore[name-defined]
    def __init__(self, target: str | None) -> None:
        super().__init__()
        self.simulates_gpu = target is not None and registry.by_name(target)[1].subgroup_size > 1

    def _is_for_cpu(self, device: torch.device) -> bool:
        return device.type == "cpu" and not self.simulates_gpu

    def reduction_split_factor(self, device: torch.device, length: int, outputs: int, inner_reduction: bool) -> Any:
        """Into how many parts each of `outputs` reductions is cut, to be finished by a second kernel."""
        if not self._is_for_cpu(device):
            return super().reduction_split_factor(device, length, outputs, inner_reduction)
        has_enough_programs = outputs >= (_PARTS if inner_reduction else 1 << 14)
        if has_enough_programs or length * outputs < _WORTH_SPLITTING or length < 16 * _PARTS:
            return 1
        return _PARTS
