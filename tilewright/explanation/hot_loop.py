"""Finds the loop that a launch spends most on, and counts its instructions by kind and by line.

The cost model knows how often each loop of lane IR runs, but only the machine code has the real instructions, and it
may have several loops for one of the source: a producer's and a consumer's, or one for masked tiles. So the model
chooses, and the machine code's loop is the one that is most like its choice, in lines and in kinds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..compiler.cost.chip import Pipe
from ..compiler.cost.prediction import Model, Prediction
from ..compiler.ir import Block, Op
from . import machine_code as kinds
from .excerpts import Line, line_of
from .machine_code import Instruction, MachineCode

_KINDS = {
    Pipe.SPECIAL: kinds.SPECIAL,
    Pipe.SHUFFLE: kinds.SHUFFLES,
    Pipe.SHARED: kinds.SHARED,
    Pipe.ACCESS: kinds.GLOBAL,
    Pipe.BARRIER: kinds.WAITS,
}
_LEAST_LIKENESS = 0.3  # of lines; with less, the assembler has unrolled the loop away

Counts = Mapping[Instruction, float]


@dataclass(frozen=True)
class HotLoop:
    loop: Op | None  # of lane IR; None if most of the work is outside loops
    counts: Counts  # for one subgroup, each instruction once
    counted_in: str | None  # the name of the machine code, or None if these are the cost model's estimates
    is_whole_kernel: bool  # whether the counts are

    def by_kind(self) -> list[tuple[str, int]]:
        return [(kind, round(count)) for kind, count in _totals(self.counts, "kind").most_common() if round(count)]

    def share_by_line(self) -> Mapping[Line, float]:
        return _shares(self.counts, "line")


def _totals(counts: Counts, field: str) -> Counter[Any]:
    totals = defaultdict[Any, float](float)
    for instruction, count in counts.items():
        totals[getattr(instruction, field)] += count
    return Counter(totals)


def _shares(counts: Counts, field: str) -> dict[Any, float]:
    whole = sum(counts.values()) or 1
    return {key: count / whole for key, count in _totals(counts, field).items()}


def _likeness(first: Counts, second: Counts, field: str) -> float:
    theirs = _shares(second, field)
    return sum(min(share, theirs.get(key, 0)) for key, share in _shares(first, field).items())


def _main_kinds(counts: Counts) -> set[str]:
    """These tell a loop from one that only prepares it, or fetches for it."""
    return {instruction.kind for instruction in counts} & {kinds.MATRIX, kinds.FLOAT, kinds.GLOBAL}


def _with_loops(block: Block, loop: Op | None) -> Iterator[tuple[Op, Op | None]]:
    """Each operation, with the innermost loop around it that the user wrote."""
    for op in block.ops:
        yield op, loop
        is_users = op.is_loop and not (op.attrs.get("over_programs") or "rolled" in op.attrs)
        for region in op.regions:
            yield from _with_loops(region, op if is_users and op.location else loop)


def _hottest(model: Model, prediction: Prediction) -> Op | None:
    cycles = defaultdict[Op | None, float](float)
    for op, loop in _with_loops(model.launch.code.function.body, None):
        cycles[loop] += model.chip.cycles_for(prediction.work.get(op, {}))
    return max(cycles, key=cycles.__getitem__, default=None)


def _estimated(ops: Iterable[Op], model: Model, prediction: Prediction) -> Counts:
    counts = defaultdict[Instruction, float](float)
    moves_data = {op for profile in model.profiles for op in profile.transfers}
    for op in (op for op in ops if any(prediction.work.get(op, {}).values())):
        cost, line = model.costs[op], line_of(op.location) if op.location else None
        if Pipe.MATRIX in cost.work:
            counts[Instruction(kinds.MATRIX, line)] += cost.work.get(Pipe.ARITHMETIC, 1)
            continue
        usual = kinds.FLOAT if any(value.dtype.is_floating() for value in op.operands) else kinds.INTEGER
        usual = kinds.GLOBAL if op in moves_data or "atom" in op.attrs else kinds.WAITS if cost.is_fence else usual
        for pipe, count in cost.work.items():
            counts[Instruction(_KINDS.get(pipe, usual), line)] += count
    return counts


def hot_loop(model: Model, prediction: Prediction, code: MachineCode | None) -> HotLoop:
    loop = _hottest(model, prediction)
    estimate = _estimated((loop or model.launch.code.function.body).walk(), model, prediction)
    if code is None:
        return HotLoop(loop, estimate, None, is_whole_kernel=loop is None)
    candidates = [Counter(instructions) for instructions in code.loops if loop]
    wanted = _main_kinds(estimate)
    candidates = [each for each in candidates if kinds.MATRIX not in wanted - _main_kinds(each)]
    candidates = [each for each in candidates if _likeness(estimate, each, "line") >= _LEAST_LIKENESS]
    if not candidates:
        return HotLoop(loop, Counter(code.instructions), code.name, is_whole_kernel=True)

    def score(each: Counts) -> float:
        return len(wanted & _main_kinds(each)) + _likeness(estimate, each, "line") + _likeness(estimate, each, "kind")

    return HotLoop(loop, max(candidates, key=score), code.name, is_whole_kernel=False)
