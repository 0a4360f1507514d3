"""Predicts how long a launch takes, and what bounds it.

Each resource gives a time that the launch cannot beat. So does waiting: the programs that fit go through their chains
of latencies a wave at a time. Where two of these times are close, neither hides the other fully, so the prediction is
a smooth maximum of them all.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..evaluate.evaluator import Grid
from ..ir import Block, Location, Op, Value
from ..ir.numbers import Array
from ..lane_program import LaneProgram
from ..layout.registers import REGISTER_BYTES
from .chip import LOAD_STORE_UNIT, Chip, Pipe, Work
from .instructions import Cost, Instructions
from .latency import cycles_alone
from .residency import Residency, residency
from .sampling import SAMPLES, Allocation, Profile, Sampler
from .traffic import traffic

_SHARPNESS = 4  # of the smooth maximum, which is a norm: two equal times take a fifth longer than one
_SHORTEST_PROGRAM = 3  # trips to memory, however little a program has to do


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
class Model:
    """All that a prediction follows from. To learn what a fault costs, predict again from a copy that lacks it."""

    launch: Launch
    profiles: Sequence[Profile]
    costs: Mapping[Op, Cost]
    chip: Chip
    fetched_ahead: frozenset[Op] = frozenset()  # suppose that nothing waited for these loads
    spread: int = 1  # and that each workgroup's work were shared among so many


@dataclass(frozen=True)
class Subject:
    """What a back end makes a `Model` of: a launch, as the kernel's author sees it."""

    grid: Grid
    numbers: Sequence[Any]  # the kernel's arguments
    allocations: Sequence[Allocation]
    metadata: Mapping[str, Any]  # the binary's, with what the assembler has said of its registers
    figures: Mapping[str, Any]  # that replace those of the back end's `Chip`


def plain_model(code: LaneProgram, chip: Chip, subject: Subject, sampler: type[Sampler] = Sampler) -> Model:
    """For a back end that starts one workgroup for each program."""
    chip, metadata = replace(chip, **subject.figures), subject.metadata
    launch = Launch(code, math.prod(subject.grid), metadata.get("n_regs", 0), metadata.get("n_spills", 0))
    profiles = sampler(code, subject.grid, subject.allocations, chip).profiles(subject.numbers)
    return Model(launch, profiles, Instructions(code.function, chip, code.team.subgroup_size).costs, chip)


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
    contention: float = 0  # the microseconds that the atomics on one address take, which is part of memory's bound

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


def _steered_by_iterations(block: Block, varying: set[Value]) -> Iterator[tuple[Op, Block]]:
    """The outermost branches and loops whose course differs between the iterations of a loop around them, each with
    the block that it is in. `varying` gathers the values that differ so."""
    for op in block.ops:
        steering = op.operands if op.name == "while" else op.operands[:1]
        if op.regions and not varying.isdisjoint(steering):
            yield op, block
        else:
            for region in op.regions:
                varying.update(region.args)
                yield from _steered_by_iterations(region, varying)
        yields = [value for region in op.regions for value in region.yields] if op.name == "if" else []
        varying.update(() if varying.isdisjoint((*op.operands, *yields)) else op.results)


def _longest_program(model: Model, work: Mapping[Op, Mapping[Pipe, Array]]) -> float:
    """Its length, of the average one's. A sample sees one iteration of each loop, so what differs between iterations
    says nothing of its program, and counts with the mean."""
    cycles = model.chip.cycles
    effort = {op: sum(count * cycles[pipe] for pipe, count in each.items()) for op, each in work.items()}
    for steered, block in _steered_by_iterations(model.launch.code.function.body, set()):
        runs = sum((profile.runs.get(block, 0) for profile in model.profiles), np.zeros(SAMPLES))
        if runs.any():
            effort |= {op: np.mean(effort[op]) * runs / runs.mean() for op in steered.walk() if op in effort}
    total: Array = sum(effort.values(), np.ones(SAMPLES))
    return float(total.max() / total.mean())


def predict(model: Model) -> Prediction:
    launch, profiles, costs, chip = model.launch, model.profiles, model.costs, model.chip
    code, workgroups, started = launch.code, launch.workgroups, launch.workgroups * model.spread
    fit = residency(chip, code.team, launch.registers, code.shared_bytes)
    work, slots = _work(profiles, costs, chip), max(1, fit.programs) * chip.multiprocessors
    totals = {pipe: sum((each[pipe] for each in work.values() if pipe in each), np.zeros(SAMPLES)) for pipe in Pipe}
    cycles = {pipe: total * chip.cycles[pipe] for pipe, total in totals.items()}
    issued = sum(total for pipe, total in totals.items() if pipe not in (Pipe.MATRIX, Pipe.SECTOR))
    longest = _longest_program(model, work)
    spilled = REGISTER_BYTES * launch.spills * code.team.size
    moved = traffic(profiles, workgroups, min(workgroups, slots), spilled, chip)
    unseen = dict.fromkeys(model.fetched_ahead, 0.0)
    moved = replace(moved, latencies={**moved.latencies, **unseen}, durations={**moved.durations, **unseen})
    contended = max((each.subgroups * t.contended for each in profiles for t in each.transfers.values()), default=0)

    def on_busiest(each_program: Array) -> float:
        """Microseconds, from the cycles of each sample's program."""
        in_turn = max(math.ceil(started / chip.multiprocessors), longest)
        return float(each_program.mean()) / model.spread * in_turn / chip.clock

    alone = max(cycles_alone(code.function, profile, costs, moved, chip) for profile in profiles) / chip.clock
    alone += 2 * spilled / chip.port_width / chip.clock  # out, and back in
    if len(profiles) > 1:  # a producer has at most a ring's worth on its way, and its consumers wait for the first
        alone = chip.memory_latency + max(alone, moved.copied_bytes / max(1, code.shared_bytes) * chip.memory_latency)
    alone = min(alone, alone / model.spread + _SHORTEST_PROGRAM * chip.memory_latency)
    contention = contended * workgroups * chip.atomic_interval
    cache_bytes = float(moved.cache_bytes.mean()) * workgroups
    pipes = issued * chip.cycles[Pipe.ARITHMETIC], cycles[Pipe.LOGIC], cycles[Pipe.SPECIAL]
    bounds = {
        Bound.MEMORY: max(
            moved.memory_bytes / chip.memory_rate,
            cache_bytes / chip.cache_rate,
            on_busiest(moved.cache_bytes / chip.port_width),
            contention,
        ),
        Bound.MATRIX_UNITS: on_busiest(cycles[Pipe.MATRIX]),
        Bound.INSTRUCTIONS: max(map(on_busiest, (*pipes, sum(cycles[pipe] for pipe in LOAD_STORE_UNIT)))),
        Bound.WAITING: max(
            (chip.start_latency + alone) * max(math.ceil(started / slots), longest), started / chip.start_rate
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
        contention,
    )
