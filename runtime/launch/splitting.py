"""When a launch has so few programs, each with so long a sum, that it takes the binary which splits the sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...compiler.cost.workload import Workload, bytes_loaded, workload_source
from ...compiler.evaluate.evaluator import Grid
from ..build import Build
from ..bundles import loaded, recording
from .compiled import CompiledKernel


class SplitRule(NamedTuple):
    workload: Workload
    most_programs: int
    least_bytes: int  # that each of them loads

    def holds(self, grid: Grid, numbers: Sequence[Any]) -> bool:
        return 0 < math.prod(grid) <= self.most_programs and bytes_loaded(self.workload, numbers) >= self.least_bytes

    def source(self, numbers: Sequence[str]) -> str:
        """The same test in Python, of a grid `x, y, z`."""
        loaded = workload_source(self.workload, numbers)
        return f"x * y * z <= {self.most_programs:d} and {loaded} >= {self.least_bytes:d}"


def _stated_by(build: Build) -> SplitRule | None:
    """The back end states it in the metadata of the binary that does not split, so that one is compiled first."""
    metadata = build.artifact.metadata
    return SplitRule(metadata["workload"], *metadata["split_when"]) if metadata.get("split_when") else None


def may_be_split(build: Build) -> bool:
    """Whether any launch of this build could take the split binary, which is then worth compiling ahead of time."""
    rule = _stated_by(build)
    return rule is not None and (any(places for _, *places in rule.workload) or rule.holds((1, 1, 1), ()))


def split_rule(compiled: CompiledKernel, device: torch.device) -> SplitRule | None:
    """None for a launch whose compiling is put off, to be done in parallel: both binaries are then built."""
    is_put_off = recording.DEFERRED or recording.RECORDINGS and compiled.is_simulated_on(device)
    if not compiled.target.splits_sums or is_put_off:
        return None
    compiled.complete()
    return _stated_by(compiled.build)


def split_if_possible(whole: CompiledKernel, grid: Grid) -> CompiledKernel:
    """The sum is as right without splitting, so what is served from a bundle, or may not compile, does without."""
    split = whole._with_split_sums()
    if whole.build.is_bundled:
        is_at_hand = split.build.is_bundled
    else:
        is_at_hand = split.build.is_done() or not loaded.is_compiling_forbidden()
    return split if is_at_hand and max(grid) <= split.build.most_programs else whole
