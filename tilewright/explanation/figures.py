"""The head of an explanation: what a kernel is specialised on, and the resources that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import Parameter
from ..compiler.lane_program import LaneProgram
from ..runtime.launch.compiled import CompiledKernel

_GRIDS_SHOWN = 3


class Figure(NamedTuple):
    name: str
    text: str


def launches(grids: Sequence[Grid], judged: Grid | None) -> Figure:
    different = [str(grid) for grid in dict.fromkeys(grids)]
    if len(different) > _GRIDS_SHOWN:
        different[_GRIDS_SHOWN:] = ["others"]
    which = f"; the verdict is on the slowest, {judged}" if judged and len(different) > 1 else ""
    return Figure("launches", f"{len(grids)}, on a grid of {' or '.join(different)}{which}")


def _argument(parameter: Parameter) -> str:
    text = f"{parameter.name}: {parameter.type}"
    if parameter.type.scalar.is_ptr():
        return f"{text} (aligned to {parameter.divisor} B)"
    return f"{text} (a multiple of {parameter.divisor})" if parameter.divisor > 1 else text


def constants_of(compiled: CompiledKernel) -> dict[str, str]:
    return {name: f"{name}={getattr(value, '__name__', value)}" for name, value in compiled.constants.items()}


def _threads(compiled: CompiledKernel, code: LaneProgram) -> str:
    team, words, asked = code.team, compiled.target.words, compiled.metadata.num_warps
    if together := getattr(compiled.metadata, "packed", 0):
        each, most = team.subgroup_size // together, team.subgroups * together
        return f"{each} for each program, whatever num_warps says, and up to {most} programs share a {words.workgroup}"
    text = f"{team.size}, in {team.subgroups} {words.subgroup}{'s' * (team.subgroups > 1)} of {team.subgroup_size}"
    if team.subgroups != asked:
        why = "the compiler added the rest" if team.subgroups > asked else "more would have too little to do"
        text += f" (num_warps is {asked}; {why})"
    return text


def _registers(compiled: CompiledKernel) -> str:
    metadata = compiled.metadata
    if not hasattr(metadata, "n_regs"):
        if compiled.target.vendor == "nvidia":
            return "estimated, as are spills. For the real ones, `pip install cuda-bindings nvidia-cuda-nvrtc`"
        return "the driver's compiler allocates them, so they and any spills are known only on a device"
    return f"{metadata.n_regs} for each thread, and {metadata.n_spills} spills"


def figures_of(compiled: CompiledKernel, code: LaneProgram | None, conflicts: int) -> Iterator[Figure]:
    metadata = compiled.metadata
    yield Figure("arguments", ", ".join(map(_argument, compiled.function.parameters)) or "none")
    if compiled.constants:
        yield Figure("constants", ", ".join(constants_of(compiled).values()))
    if code is None:
        yield Figure("threads", "one for each program")
        if hasattr(metadata, "scratch"):
            yield Figure("scratch memory", f"{metadata.scratch:,} bytes for each thread")
        return
    yield Figure("threads", _threads(compiled, code))
    if getattr(metadata, "persistent", False):
        yield Figure("grid", "persistent: each block runs several of the grid's programs, one after another")
    yield Figure("shared memory", f"{code.shared_bytes:,} of {compiled.target.shared_memory_limit:,} bytes")
    yield Figure(
        "bank conflicts",
        f"in {conflicts} place{'s' * (conflicts > 1)}, marked `banks` in the notes" if conflicts else "none",
    )
    yield Figure("registers", _registers(compiled))
    yield from (Figure("warning", each.text) for each in compiled.remarks if each.topic in ("fit", "ptxas"))
