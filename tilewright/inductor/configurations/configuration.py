"""One choice of block sizes and launch options, and the limits that Inductor's code puts on it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...compiler.ir import Target
from ...runtime.launch.options import is_option
from ...runtime.pytorch import internals
from ..description import Description, Kind

MOST_THREADS = 1024
MOST_SHARING_A_ROW = 64  # in a cooperative reduction, whose workspace has room for this many
# `XBLOCK`, `R0_BLOCK`, or `XBLOCK_2` for the third of the kernels that were combined into one.
_BLOCK = re.compile(r"(X|Y|Z|R\d_)BLOCK(?:_(\d+))?")

Proposal = Mapping[str, int]


@dataclass(frozen=True)
class Configuration:
    settings: tuple[tuple[str, int], ...]

    @staticmethod
    def of(settings: Mapping[str, int]) -> Configuration:
        return Configuration(tuple(sorted(settings.items())))

    @property
    def blocks(self) -> dict[str, int]:
        return {name: value for name, value in self.settings if not is_option(name)}

    @property
    def options(self) -> dict[str, int]:
        return {name: value for name, value in self.settings if is_option(name)}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings)


def power_of_two_below(number: float) -> int:
    """The largest that is not above it, and at least 1."""
    return 1 << max(0, int(number).bit_length() - 1)


def row_length(description: Description) -> int:
    """How many elements each result is reduced from."""
    return math.prod(size for axis, size in description.sizes.items() if axis.startswith("r"))


def across_rows(description: Description, rows: int) -> dict[str, int]:
    """Blocks that cover this many of a reduction's results, first along the axis that runs along memory."""
    scores = description.facts.get("tiling_scores") or {}
    first, second = "yx" if scores.get("y", 0) > scores.get("x", 0) else "xy"
    block = min(rows, description.sizes[first])
    return {f"{first.upper()}BLOCK": block, f"{second.upper()}BLOCK": rows // block}


def _smallest_block(description: Description, name: str) -> int:
    facts = description.facts
    bounds = [facts.get("tma_min_block_sizes", {}).get(name), facts.get(f"min_{name[0].lower()}block")]
    if description.kind is Kind.SPLIT_SCAN and name.startswith("R"):
        bounds.append(facts["min_split_scan_rblock"])  # the workspace has one entry for each block of this size
    return max(bound or 1 for bound in bounds)


def _block(description: Description, name: str, proposal: Proposal) -> int:
    """Inductor leaves out the mask of an axis whose size is 1, or a multiple of its largest block."""
    match = _BLOCK.fullmatch(name)
    if match is None:
        raise internals.UnsupportedPyTorch(f"only the block sizes that were expected: a kernel takes {name}")
    axis, part = match.groups()
    sizes = description.sizes if part is None else description.facts["combo_grid_meta"][f"size_hints_{part}"]
    wanted = proposal.get(name) or proposal.get(f"{axis}BLOCK", 1)
    largest = min(internals.LARGEST_BLOCKS[axis], sizes.get(axis.lower(), 1))
    if "combo_grid_meta" in description.facts and part is None:
        largest = internals.LARGEST_BLOCKS[axis]  # the sizes are those of one part only
    return max(min(wanted, largest), _smallest_block(description, name))


def legalised(description: Description, target: Target, proposal: Proposal) -> Configuration:
    """The nearest to `proposal` that the kernel's code allows, with a value for each of its constexprs."""
    facts, settings = description.facts, {}
    for name in description.block_names:
        if name == "RSPLIT":  # every program must be resident, or the barrier is never passed
            sharing = power_of_two_below(description.multiprocessors // description.sizes["x"])
            settings[name] = min(sharing, MOST_SHARING_A_ROW, row_length(description))
        elif name == "RSPLIT_SIZE":  # how many rows a program of a mix-order reduction loops over
            settings[name] = facts[name]
        elif name == "NUM_STAGES":
            settings[name] = proposal.get(name, 1)
        else:
            settings[name] = _block(description, name, proposal)
    if "RSPLIT_SIZE" in settings:
        settings["XBLOCK"] = math.gcd(settings["XBLOCK"], settings["RSPLIT_SIZE"])
    warps = min(proposal.get("num_warps", 4), MOST_THREADS // target.subgroup_size)
    if description.elements_per_thread > 1:
        elements = math.prod(settings.values())
        warps = min(warps, power_of_two_below(elements // (description.elements_per_thread * target.subgroup_size)))
    return Configuration.of(settings | {"num_warps": warps, "num_stages": 1})
