"""The block sizes and launch options that are worth trying for a generated kernel, the likeliest first."""

from __future__ import annotations

from ...compiler.ir import Target
from ..description import Description, Kind
from . import cpu, gpu
from .configuration import Configuration, legalised

__all__ = ["Configuration", "candidates", "neighbours"]

_SETTLED = ("RSPLIT", "RSPLIT_SIZE", "NUM_STAGES", "num_stages")


def _is_gpu(target: Target) -> bool:
    return target.subgroup_size > 1


def candidates(description: Description, target: Target) -> list[Configuration]:
    if description.kind in (Kind.TEMPLATE, Kind.FIXED):
        return [Configuration.of(description.given)]
    proposals = gpu.proposals(description, target) if _is_gpu(target) else cpu.proposals(description)
    return list(dict.fromkeys(legalised(description, target, proposal) for proposal in proposals))


def neighbours(description: Description, target: Target, centre: Configuration) -> list[Configuration]:
    """Those in which one setting is halved or doubled."""
    settings = dict(centre.settings)
    free = [name for name in settings if name not in _SETTLED and (name != "num_warps" or _is_gpu(target))]
    steps = [settings | {name: value} for name in free for value in (settings[name] // 2, settings[name] * 2) if value]
    found = dict.fromkeys(legalised(description, target, step) for step in steps)
    return [configuration for configuration in found if configuration != centre]
