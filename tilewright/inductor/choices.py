"""The decisions of Inductor's that we take differently, because they shape the kernels before we see them."""

from __future__ import annotations

from typing import Any

import torch

from ..backends import registry
from ..runtime.pytorch import internals

# Fewer elements than this are not worth a second kernel, to share among the CPU's threads.
_WORTH_SPLITTING = 1 << 16
_PARTS = 32
_LONGEST_SERIAL_SUM = 4096  # the CPU adds up a column in order, so its rounding error grows with the length
_LONGEST_ROW_IN_A_TILE = 4096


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
        has_enough_programs = outputs >= _PARTS if inner_reduction else outputs >= 512 and length <= _LONGEST_SERIAL_SUM
        if has_enough_programs or length * outputs < _WORTH_SPLITTING or length < 16 * _PARTS:
            return 1
        return _PARTS if inner_reduction else max(_PARTS, length // _LONGEST_SERIAL_SUM)

    def should_use_persistent_reduction(self, features: Any, cooperative_reduction: bool) -> bool:
        """Whether a row is one tile. It is then read once, where a loop reads it again after each reduction."""
        if super().should_use_persistent_reduction(features, cooperative_reduction):
            return True
        return (
            internals.config.triton.persistent_reductions
            and features.get_reduction_hint() is internals.ReductionHint.INNER
            and internals.V.graph.sizevars.statically_known_leq(features.reduction_numel, _LONGEST_ROW_IN_A_TILE)
        )
