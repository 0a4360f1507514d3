"""Finds how often a launch runs each block of lane IR, and what its accesses touch, from a sample of its subgroups.

Each sample is one subgroup of one program, in one iteration of each loop, which stands for all of that loop's. The
samples run side by side, so any launch takes one pass over the code, and only over what steers control flow, addresses
and masks. Integers in the tensors are read where they are known. Whatever else is loaded gets a typical value, and
what follows from it is *guessed*.

A scalar is an array over the lanes of all samples, and a vector has an axis of registers before that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..analysis.sources import inputs_first
from ..evaluate.evaluator import Grid
from ..evaluate.simulator import Simulator, as_registers
from ..ir import Block, Op, Value
from ..ir.effects import CONTROL_FLOW, carried_groups, inflows
from ..ir.lanes import GLOBAL_ACCESSES
from ..ir.numbers import Array, from_python, storage
from ..lane_program import LaneProgram
from .chip import Chip

SAMPLES = 64
_LONGEST_WHILE = 24  # bits of its trip count
_RUN_UP = 2  # iterations, which is as far as a chain of loads goes ahead in registers
_FEWEST_RIVALS = 4  # samples that must update an address, for it to be no chance that they met there


@dataclass(frozen=True, eq=False)
class Allocation:
    """The memory that one or more of a launch's tensors lie in."""

    address: int
    size: int
    contents: Array | None = None  # its bytes, if it holds integers that may steer the kernel


@dataclass(frozen=True)
class Pattern:
    """Where the lanes of a subgroup point, in an access whose addresses are known."""

    width: int  # bytes that a lane moves at a time
    spacing: int  # the usual number of bytes from one address to the next higher
    live: float  # the share of the addresses that the mask lets through
    distinct: float  # the share of those that differ
    used: float  # the share of the touched sectors' bytes that is asked for
    sectors: float  # that it touches each time


@dataclass(frozen=True)
class Transfer:
    """What one operation does to global memory. The amounts are for each sample's subgroup, over its whole program."""

    kind: str  # "load", "store", "atomic" or "prefetch"; or "copy", which is a load into shared memory
    allocation: Allocation | None
    runs: Array
    size: Array  # bytes, in whole sectors
    lines: Array  # of the cache, counted again for each instruction
    pattern: Pattern | None = None
    contended: float = 0  # how often an average subgroup's atomics update the address that is updated most


@dataclass
class Profile:
    """Of the subgroups of one partition."""

    subgroups: int
    runs: dict[Block, Array] = field(default_factory=dict)  # how often, for each sample
    transfers: dict[Op, Transfer] = field(default_factory=dict)
    guesses: list[Op] = field(default_factory=list)  # the loops and branches that data unknown here steers


class _Carried(NamedTuple):
    """A value that a loop carries."""

    names: list[Value]  # the arguments of the loop's regions, and its result
    first: Array
    step: Array | None  # what each iteration adds, or None if it moves in any other way


def _distinct(numbers: Array, live: Array) -> Array:
    """How many different ones are live along the last axis."""
    ordered = np.sort(np.where(live, numbers + np.uint64(1), np.uint64(0)))
    return (ordered[..., 0] > 0) + (ordered[..., 1:] != ordered[..., :-1]).sum(-1)


def _pattern(addresses: Array, live: Array, runs: Array, width: int, sectors: Array, sector: int) -> Pattern | None:
    """The arrays have a row for each sample."""
    if not live.any():
        return None
    distinct, active = _distinct(addresses, live), live.sum(-1)
    steps = np.diff(np.unique(addresses[active.argmax()][live[active.argmax()]]))
    return Pattern(
        width,
        spacing=int(np.sort(steps)[len(steps) // 2]) if len(steps) else 0,
        live=float(runs @ active / runs.sum() / live.shape[-1]),
        distinct=float(runs @ distinct / (runs @ active)),
        used=min(1, float(runs @ distinct * width / (runs @ sectors * sector))),
        sectors=float(sectors[active > 0].mean()),
    )


def _contended(addresses: Array, live: Array, runs: Array) -> float:
    if not live.any():
        return 0
    values, counts = np.unique(addresses[live], return_counts=True)
    updates = (live & (addresses == values[counts.argmax()])).sum(-1)
    return float((updates * runs).mean()) if np.count_nonzero(updates) >= _FEWEST_RIVALS else 0


class Sampler:
    """For one partition. A back end's subclass adds `do_<name>` for an operation that gives a value, and for one that
    moves data `touch_<name>` and an entry in `addressing`."""

    # For each operation that reaches global memory, the operands that say where.
    addressing: dict[str, tuple[str, ...]] = dict.fromkeys(GLOBAL_ACCESSES, ("pointer", "mask"))

    def __init__(self, code: LaneProgram, grid: Grid, allocations: Sequence[Allocation], chip: Chip) -> None:
        self.code, self.grid, self.allocations, self.chip = code, grid, allocations, chip
        self.lanes, self.random = code.team.subgroup_size, np.random.default_rng(0)
        self.values: dict[Value, Array] = {}
        self.guessed: set[Value] = set()
        self.needed = self._needed()
        self.programs = [self.for_lanes(self._drawn(np.full(SAMPLES, size))) for size in grid]

    def profiles(self, numbers: Sequence[Any]) -> list[Profile]:
        """One for each partition. `numbers` are the kernel's arguments."""
        function, profiles, first = self.code.function, [], 0
        split = next((op for op in function.body.ops if op.name == "partitions"), None)
        arguments = [from_python(number, arg.type).reshape(1) for number, arg in zip(numbers, function.body.args)]
        for number, count in enumerate(split.attrs["subgroups"] if split else [self.code.team.subgroups]):
            self.partition, self.profile = number, Profile(count)
            self.subgroup = self.for_lanes(first + np.arange(SAMPLES) % count)
            with np.errstate(all="ignore"):
                self._run(function.body, arguments, np.ones(SAMPLES))
            profiles.append(self.profile)
            first += count
        return profiles

    def _needed(self) -> set[Value]:
        steering, flows = list[Value](), inflows(self.code.function.body)
        for op in self.code.function.body.walk():
            steering += [op.operand(name) for name in self.addressing.get(op.name, ())]
            if op.name in CONTROL_FLOW:
                steering += op.test.yields if op.name == "while" else op.operands[:1]

        def inputs(value: Value) -> Sequence[Value]:
            return value.op.operands if value.op and self._meaning(value.op) else flows.get(value, ())

        return set(inputs_first(steering, inputs))

    def _meaning(self, op: Op) -> Any:
        own = getattr(self, f"do_{op.name.replace('.', '_')}", None)
        return own or op.definition.evaluate

    def _drawn(self, counts: Array) -> Array:
        """For each sample a number below its count. Together they cover the range evenly."""
        shares = (self.random.permutation(SAMPLES) + self.random.random(SAMPLES)) / SAMPLES
        return (shares * counts).astype("i8")

    def for_lanes(self, of_samples: Array) -> Array:
        return of_samples.repeat(self.lanes)

    def by_sample(self, array: Array) -> Array:
        """With one axis for the samples and one for their lanes."""
        full = np.broadcast_to(array, (*array.shape[:-1], SAMPLES * self.lanes))
        return full.reshape(*array.shape[:-1], SAMPLES, self.lanes)

    def _run(self, block: Block, args: Sequence[Array], runs: Array | None) -> None:
        """Without `runs`, it is only to learn the block's values, and is not counted."""
        self.values.update(zip(block.args, args))
        if runs is not None:
            self.profile.runs[block] = runs
        for op in block.ops:
            if op.name == "partitions":
                self._run(op.regions[self.partition], (), runs)
            elif op.regions:
                getattr(self, f"_run_{op.name}")(op, runs)
            elif self.needed.intersection(op.results):
                self._evaluate(op)
            if op.name in self.addressing and runs is not None and runs.any():
                operands = [self.values[op.operand(name)] for name in self.addressing[op.name]]
                self.profile.transfers[op] = getattr(self, f"touch_{op.name.replace('.', '_')}")(op, runs, *operands)

    def _evaluate(self, op: Op) -> None:
        meaning = self._meaning(op)
        if meaning:
            self.values[op.result] = meaning(op, *(self.values[value] for value in op.operands))
        else:
            self.values.update({value: self._typical(value) for value in op.results})
        if not meaning or self.guessed.intersection(op.operands):
            self.guessed.update(op.results)

    @staticmethod
    def _typical(value: Value) -> Array:
        return np.full((*value.shape, 1), from_python(1.0 if value.dtype.is_floating() else 0, value.dtype))

    def _steering(self, op: Op, value: Value) -> Array:
        if value in self.guessed and op not in self.profile.guesses and not op.attrs.get("divergent"):
            self.profile.guesses.append(op)
        return self.by_sample(self.values[value])[:, 0]

    def _run_if(self, op: Op, runs: Array | None) -> None:
        taken = self._steering(op, op.condition)
        for region, chosen in zip(op.regions, (taken, ~taken)):
            self._run(region, (), None if runs is None else runs * chosen)
        for (then, otherwise), (result,) in carried_groups(op):
            if result in self.needed:
                self.values[result] = np.where(self.for_lanes(taken), self.values[then], self.values[otherwise])
                self.guessed.update([result] if self.guessed & {then, otherwise, op.condition} else ())

    def _steps(self, loop: Op) -> list[_Carried]:
        """Of the needed values. One without a step has what the first iteration gives it, until `_run_up_to`."""
        groups = [group for group in carried_groups(loop) if self.needed.intersection(group[1])]
        states = [[self.values[initial] for (initial, _), _ in groups]]
        for index in range(2 if groups else 0):
            for ((initial, following), names), state in zip(groups, states[-1]):
                self.values.update(dict.fromkeys(names, state))
                self.guessed.update(names if self.guessed & {initial, following} else ())
            self._run(loop.body, self._index(loop, np.array([index])), None)
            states.append([self.values[following] for (_, following), _ in groups])
        steps: list[_Carried] = []
        for (_, names), first, second, third in zip(groups, *states):
            is_linear = not names[0].dtype.is_floating() and first.dtype != bool
            is_linear = is_linear and bool((third - second == second - first).all())
            steps.append(_Carried(names, first, second - first) if is_linear else _Carried(names, second, None))
        return steps

    @staticmethod
    def _index(loop: Op, index: Array) -> list[Array]:
        return [index.astype(storage(loop.iterations.dtype))] if loop.name == "for" else []

    def _go_to(self, steps: Sequence[_Carried], index: Array) -> None:
        for names, first, step in steps:
            value = first if step is None else first + step * self.for_lanes(index).astype(step.dtype)
            self.values.update(dict.fromkeys(names, value))

    def _run_up_to(self, loop: Op, steps: Sequence[_Carried], index: Array) -> None:
        """Goes there through the last few iterations. What was loaded ahead in those is then right, though it does not
        move in steps."""
        linear = [each for each in steps if each.step is not None]
        others = [each.names for each in steps if each.step is None]
        groups = [(flows, names) for flows, names in carried_groups(loop) if names in others]
        self._go_to(steps, index)
        for back in range(_RUN_UP if groups else 0, 0, -1):
            earlier, has_run = np.maximum(index - back, 0), self.for_lanes(index >= back)
            self._go_to(linear, earlier)
            self._run(loop.body, self._index(loop, self.for_lanes(earlier)), None)
            states = [np.where(has_run, self.values[last], self.values[first]) for (first, last), _ in groups]
            self.values.update({name: state for (_, names), state in zip(groups, states) for name in names})
        self._go_to(linear, index)

    def _run_for(self, loop: Op, runs: Array | None) -> None:
        steps = self._steps(loop)
        if loop.name == "for":
            trips = np.maximum(self._steering(loop, loop.iterations), int(loop.iterations in self.guessed))
        else:
            trips = self._search(loop, steps)
        if runs is not None:
            index = self._drawn(trips)
            self._run_up_to(loop, steps, index)
            for region in loop.regions:
                self._run(region, self._index(loop, self.for_lanes(index)), runs * trips)
        self._go_to(steps, trips)

    _run_while = _run_for

    def _search(self, loop: Op, steps: Sequence[_Carried]) -> Array:
        """The first iteration of a `while` loop whose test fails. One whose end cannot be foreseen runs once."""

        def goes_on(index: Array) -> Array:
            self._go_to(steps, index)
            self._run(loop.test, (), None)
            return self._steering(loop, loop.test.yields[0])

        trips, most = np.zeros(SAMPLES, "i8"), np.ones(SAMPLES, "i8")
        for _ in range(_LONGEST_WHILE):  # upwards first, since a value that has wrapped may pass the test again
            most = np.where(goes_on(most - 1), 2 * most, most)
        is_endless = most >> _LONGEST_WHILE > 0
        while (most := most // 2).any():
            trips += most * goes_on(trips + most - 1)
        if is_endless.any() and loop not in self.profile.guesses:
            self.profile.guesses.append(loop)
        return np.where(is_endless, 1, np.maximum(trips, int(loop in self.profile.guesses)))

    # These do not depend on how many lanes there are.
    do_constant, do_literal = Simulator.do_constant, Simulator.do_literal
    do_broadcast, do_repack = Simulator.do_broadcast, Simulator.do_repack

    def do_take(self, op: Op, *operands: Array) -> Array:
        width = max(part.shape[-1] for part in operands)
        rows = [row for part in operands for row in np.atleast_2d(part)]
        taken = np.array([np.broadcast_to(rows[index], width) for index in np.atleast_1d(op.attrs["indices"])])
        return taken if op.result.shape else taken[0]

    def do_program_id(self, op: Op) -> Array:
        return self.programs[op.attrs["axis"]].astype("i4")

    def do_num_programs(self, op: Op) -> Array:
        return np.array([self.grid[op.attrs["axis"]]], "i4")

    def do_subgroup_id(self, op: Op) -> Array:
        return self.subgroup.astype("i4")

    def do_thread_id(self, op: Op) -> Array:
        return (self.subgroup * self.lanes + np.arange(self.subgroup.size) % self.lanes).astype("i4")

    def _from_lanes(self, values: Array, lanes: Array) -> Array:
        firsts = np.arange(SAMPLES * self.lanes) // self.lanes * self.lanes
        return values if values.shape[-1] == 1 else values[..., firsts + lanes % self.lanes]

    def do_shuffle(self, op: Op, values: Array, lane: Array) -> Array:
        return self._from_lanes(values, lane)

    def do_shuffle_xor(self, op: Op, values: Array) -> Array:
        return self._from_lanes(values, np.arange(SAMPLES * self.lanes) ^ op.attrs["mask"])

    def do_global_load(self, op: Op, pointers: Array, masks: Array, other: Array) -> Array:
        allocation, dtype = self.allocation_at(*np.broadcast_arrays(pointers, masks)), storage(op.result.dtype)
        count = len(other) // len(pointers)
        loaded = self._typical(op.result)
        if allocation and allocation.contents is not None:
            starts = (pointers - np.uint64(allocation.address)).astype("i8")
            places = np.clip(starts[..., None] + np.arange(count * dtype.itemsize), 0, allocation.size - 1)
            loaded = as_registers(allocation.contents[places], dtype)
        elif masks.any():
            self.guessed.add(op.result)
        return np.where(masks.repeat(count, 0), loaded, other)

    def allocation_at(self, pointers: Array, live: Array) -> Allocation | None:
        """The one that most of them point into."""
        used = pointers[live] if live.any() else pointers.ravel()
        middle = int(np.partition(used, used.size // 2)[used.size // 2])
        return next((each for each in self.allocations if 0 <= middle - each.address < each.size), None)

    def _allocation_before(self, address: int) -> Allocation | None:
        """A guessed index may lie beyond the end of its tensor."""
        before = (each for each in self.allocations if each.address <= address)
        return max(before, key=lambda each: each.address, default=None)

    def transfer(
        self, op: Op, kind: str, runs: Array, pointers: Array, masks: Array, size: int, where: Value | None = None
    ) -> Transfer:
        """Of an access in which each pointer serves `size` bytes. A guessed mask counts as true, and guessed
        addresses as coalesced. `where` is the operand that stands for both, if it has no pointer and mask."""
        has_mask, has_addresses = (value not in self.guessed for value in (where or op.mask, where or op.pointer))
        masks = masks if has_mask else np.ones(1, bool)
        pointers, live = np.broadcast_arrays(self.by_sample(pointers), self.by_sample(masks) & (runs > 0)[:, None])
        allocation, sector, line = self.allocation_at(pointers, live), self.chip.sector, self.chip.cache_line
        if not has_addresses:
            allocation = allocation or self._allocation_before(int(pointers.min()))
            pointers = (np.arange(len(pointers) * self.lanes, dtype="u8") * size).reshape(-1, 1, self.lanes)
            pointers = np.broadcast_to(pointers, live.shape)
        lines = _distinct(pointers // line, live).sum(0)
        pointers, live = (np.moveaxis(each, 1, 0).reshape(SAMPLES, -1) for each in (pointers, live))
        sectors = _distinct(pointers // sector, live) * math.ceil(size / sector)
        pattern = _pattern(pointers, live, runs, size, sectors, sector) if has_addresses else None
        contended = _contended(pointers, live, runs) if kind == "atomic" and has_addresses and has_mask else 0
        if kind == "atomic" and has_mask and allocation and not has_addresses:  # at best they spread evenly
            contended = float((live.sum(-1) * runs).mean()) * size / allocation.size
        return Transfer(kind, allocation, runs, runs * sectors * sector, runs * lines, pattern, contended)

    def touch_global_load(self, op: Op, runs: Array, pointers: Array, masks: Array) -> Transfer:
        data = op.operands[-1]
        size = data.type.numel // len(pointers) * data.dtype.itemsize
        return self.transfer(op, op.name.removeprefix("global."), runs, pointers, masks, size)

    touch_global_store = touch_global_atomic = touch_global_prefetch = touch_global_load
