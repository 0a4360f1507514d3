"""When a launch has so few programs, each with so long a sum, that it takes the binary which splits the sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...compiler.analysis.workload import Workload, bytes_loaded, workload_source
from ...compiler.evaluate.evaluator import Grid
from ..bundles import recording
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


def split_rule(compiled: CompiledKernel) -> SplitRule | None:
    """The back end states it in the metadata of the binary that does not split, so that one is compiled first."""
    if not compiled.target.splits_sums or recording.DEFERRED:
        return None
    compiled.complete()
    metadata = compiled.build.artifact.metadata
    return SplitRule(metadata["workload"], *metadata["split_when"]) if metadata.get("split_when") else None
