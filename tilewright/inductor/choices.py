"""The decisions of Inductor's that we take differently, because they shape the kernels before we see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ..backends import registry
from ..runtime.pytorch import internals

# Fewer elements than this are not worth a second kernel, to share among the CPU's threads.
_WORTH_SPLITTING = 1 << 16
_PARTS = 32
_LONGEST_SERIAL_SUM = 4096  # the CPU adds up a column in order, so its rounding error grows with the length
_LONGEST_ROW_IN_A_TILE = 4096

_TRANSCENDENTAL = frozenset("sin cos tan exp exp2 expm1 log log2 log1p tanh sigmoid erf erfc pow lgamma".split())
_MANY_USES = 8
# Fewer evaluations than this cost less than the launch of one more kernel.
_WORTH_A_KERNEL_ON_THE_CPU, _WORTH_A_KERNEL_ON_A_GPU = 1 << 15, 1 << 22


def _is_worth_storing(value: Any, uses: int) -> bool:
    if uses < _MANY_USES or not isinstance(value.data, internals.Pointwise):
        return False
    fewest = _WORTH_A_KERNEL_ON_THE_CPU if value.get_device().type == "cpu" else _WORTH_A_KERNEL_ON_A_GPU
    is_small = internals.V.graph.sizevars.statically_known_leq(value.get_numel() * uses, fewest)
    return not is_small and not _TRANSCENDENTAL.isdisjoint(value.data.inner_fn_opcount().used_ops)


def mark_reuse(to_inductor: Callable[..., None], value: Any, uses: int, **settings: Any) -> None:
    """Stores a costly value that is broadcast, so that it is computed once. Inductor counts operations and loads, and
    so has a rotary embedding take every sine again for each head of each sequence.

    It is stored row by row, as its readers most likely run. Inductor would follow the order of its own small input.
    """
    to_inductor(value, uses, **settings)
    if _is_worth_storing(value, uses):
        value.realize()
        value.freeze_layout()


def _is_narrow_on_hopper(configs: list[Any], head_dim: int, dtype: torch.dtype, device_type: str) -> bool:
    """Where one warpgroup to a program measured faster than Inductor's only choice. Its tiles divide Inductor's."""
    if len(configs) > 1 or head_dim != 64 or dtype.itemsize != 2 or device_type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability() == (9, 0)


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

    def get_flex_attention_fwd_configs(self, head_dim: int, dtype: torch.dtype, device_type: str = "cuda") -> list[Any]:
        configs = super().get_flex_attention_fwd_configs(head_dim, dtype, device_type)
        if _is_narrow_on_hopper(configs, head_dim, dtype, device_type):
            return [dataclasses.replace(configs[0], block_m=64, num_warps=4, num_stages=2)]
        return configs

    def get_flex_attention_bwd_configs(self, head_dim: int, dtype: torch.dtype, device_type: str = "cuda") -> list[Any]:
        configs = super().get_flex_attention_bwd_configs(head_dim, dtype, device_type)
        if _is_narrow_on_hopper(configs, head_dim, dtype, device_type):
            return [dataclasses.replace(configs[0], block_n1=64, block_m2=64, num_warps=4, num_stages=2)]
        return configs
