"""Predicts how long a launch takes, and what bounds it.

Each resource gives a time that the launch cannot beat. So does waiting: the programs that fit go through their chains
of latencies a wave at a time. Where two of these times are close, neither hides the other fully, so the prediction is
a smooth maximum of them all.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..evaluate.simulator import LaneProgram
from ..ir import Location, Op
from ..ir.numbers import Array
from .chip import LOAD_STORE_UNIT, Chip, Pipe, Work
from .instructions import Cost
from .latency import cycles_alone
from .residency import Residency, residency
from .sampling import SAMPLES, Profile
from .traffic import traffic

_SHARPNESS = 4  # of the smooth maximum, which is a norm: two equal times take a fifth longer than one


class Bound(enum.Enum):
    MEMORY = "memory"
    MATRIX_UNITS = "matrix units"
    INSTRUCTIONS = "other instructions"
    WAITING = "waiting"


@dataclass(frozen=True)
class Launch:
    """As the hardware gets it, once the grid has been shaped and the registers allocated."""

    code: LaneProgram
    workgroups: int  # at least one
    registers: int  # of each thread
    spills: int  # those that it keeps in memory


@dataclass(frozen=True)
class Prediction:
    microseconds: float
    bounds: Mapping[Bound, float]  # the microseconds that each would take by itself
    residency: Residency
    workgroups: int  # that the launch starts
    memory_bytes: float
    cache_bytes: float
    work: Mapping[Op, Work]  # of each lane operation in the whole launch, counted for each subgroup
    guesses: Sequence[Location | None]  # of the loops and branches that depend on data which was not at hand

    @property
    def bound(self) -> Bound:
        return max(self.bounds, key=self.bounds.__getitem__)

    def total(self, pipe: Pipe) -> float:
        return sum(work.get(pipe, 0) for work in self.work.values())


def _work(profiles: Sequence[Profile], costs: Mapping[Op, Cost], chip: Chip) -> dict[Op, dict[Pipe, Array]]:
    """For each sample, in its whole program."""
    work = defaultdict[Op, dict[Pipe, Array]](lambda: defaultdict(lambda: np.zeros(SAMPLES)))
    for profile in profiles:
        for block, runs in profile.runs.items():
            for op in block.ops:
                for pipe, count in costs[op].work.items():
                    work[op][pipe] += profile.subgroups * count * runs
        for op, transfer in profile.transfers.items():
            work[op][Pipe.SECTOR] += profile.subgroups * transfer.lines * (chip.cache_line // chip.sector)
    return work


def predict(launch: Launch, profiles: Sequence[Profile], costs: Mapping[Op, Cost], chip: Chip) -> Prediction:
    code, workgroups = launch.code, launch.workgroups
    fit = residency(chip, code.team, launch.registers, code.shared_bytes)
    work, slots = _work(profiles, costs, chip), max(1, fit.programs) * chip.multiprocessors
    totals = {pipe: sum((each[pipe] for each in work.values() if pipe in each), np.zeros(SAMPLES)) for pipe in Pipe}
    cycles = {pipe: total * chip.cycles[pipe] for pipe, total in totals.items()}
    issued = sum(total for pipe, total in totals.items() if pipe not in (Pipe.MATRIX, Pipe.SECTOR))
    effort = sum(cycles.values(), np.ones(SAMPLES))
    longest = float(effort.max() / effort.mean())  # a program's length, of the average one's
    moved = traffic(profiles, workgroups, min(workgroups, slots), 4 * launch.spills * code.team.size, chip)

    def on_busiest(each_program: Array) -> float:
        """Microseconds, from the cycles of each sample's program."""
        return float(each_program.mean()) * max(math.ceil(workgroups / chip.multiprocessors), longest) / chip.clock

    alone = max(cycles_alone(code.function, profile, costs, moved, chip) for profile in profiles) / chip.clock
    alone += 8 * launch.spills * code.team.size / chip.port_width / chip.clock
    if len(profiles) > 1:  # a producer has at most a ring's worth on its way, and its consumers wait for the first
        alone = chip.memory_latency + max(alone, moved.copied_bytes / max(1, code.shared_bytes) * chip.memory_latency)
    cache_bytes = float(moved.cache_bytes.mean()) * workgroups
    pipes = issued * chip.cycles[Pipe.ARITHMETIC], cycles[Pipe.LOGIC], cycles[Pipe.SPECIAL]
    bounds = {
        Bound.MEMORY: max(
            moved.memory_bytes / chip.memory_rate,
            cache_bytes / chip.cache_rate,
            on_busiest(moved.cache_bytes / chip.port_width),
        ),
        Bound.MATRIX_UNITS: on_busiest(cycles[Pipe.MATRIX]),
        Bound.INSTRUCTIONS: max(map(on_busiest, (*pipes, sum(cycles[pipe] for pipe in LOAD_STORE_UNIT)))),
        Bound.WAITING: max(
            (chip.start_latency + alone) * max(math.ceil(workgroups / slots), longest), workgroups / chip.start_rate
        ),
    }
    return Prediction(
        chip.launch_latency + sum(time**_SHARPNESS for time in bounds.values()) ** (1 / _SHARPNESS),
        bounds,
        fit,
        workgroups,
        moved.memory_bytes,
        cache_bytes,
        {op: {pipe: float(count.mean()) * workgroups for pipe, count in each.items()} for op, each in work.items()},
        list(dict.fromkeys(op.location for profile in profiles for op in profile.guesses)),
    )
