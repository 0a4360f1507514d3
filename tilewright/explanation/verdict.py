"""Says what bounds a launch, how many of its programs fit a multiprocessor, and what its hot loop is made of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..compiler.cost.chip import LOAD_STORE_UNIT, Pipe
from ..compiler.cost.prediction import Bound
from ..compiler.ir.effects import CONTROL_FLOW
from ..runtime.launch.compiled import CompiledKernel
from .excerpts import line_of
from .figures import Figure
from .hot_loop import HotLoop
from .scenarios import Scenario

PREDICTED, EACH_ALONE = "predicted", "each alone"  # the names of two figures
_SHORTEST_MICROSECONDS = 5  # a launch from Python takes about as long
_LIMITS = {"programs": "the hardware's count of programs"}
_IN_THE_LOAD_STORE_UNIT = {Pipe.SHUFFLE: "shuffles", Pipe.SHARED: "accesses to shared memory"}


@dataclass(frozen=True)
class Verdict:
    """The times are None, or empty, unless a grid is known and the target's rates have been measured."""

    figures: list[Figure]  # all of it in words
    microseconds: float | None = None
    bound: str | None = None  # "memory", "matrix units", "other instructions" or "waiting"
    bounds: dict[str, float] = field(default_factory=dict)  # the microseconds that each would take by itself
    programs: int | None = None  # that fit a multiprocessor
    limit: str | None = None  # what keeps one more out: "registers", "shared memory", "threads" or "programs"
    instructions: dict[str, int] = field(default_factory=dict)  # of the hot loop, by kind
    card: str | None = None  # that the times are for


def roughly(number: float) -> str:
    """To two digits, which is more than the model knows."""
    return f"{float(f'{number:.2g}'):,.10g}"


def _size(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{roughly(count / unit)} {name}"


def _busiest_pipe(scenario: Scenario) -> str:
    cycles = {pipe: scenario.prediction.total(pipe) * scenario.model.chip.cycles[pipe] for pipe in Pipe}
    moving = _IN_THE_LOAD_STORE_UNIT.get(max(LOAD_STORE_UNIT, key=cycles.__getitem__), "accesses to global memory")
    units = {
        "arithmetic": max(cycles[Pipe.ARITHMETIC] + cycles[Pipe.LOGIC] / 2, cycles[Pipe.LOGIC]),
        "special functions and conversions": cycles[Pipe.SPECIAL],
        moving: sum(cycles[pipe] for pipe in LOAD_STORE_UNIT),
    }
    return max(units, key=units.__getitem__)


def _bound(scenario: Scenario) -> str:
    prediction, chip = scenario.prediction, scenario.model.chip
    memory = f"it moves {_size(prediction.memory_bytes)} to and from memory"
    if prediction.bounds[Bound.MEMORY] == prediction.contention:
        memory = "atomics on one address take turns"
    elif prediction.bounds[Bound.MEMORY] > 1.01 * prediction.memory_bytes / chip.memory_rate:
        memory = f"the limit is the L2 cache, which serves {_size(prediction.cache_bytes)}; {memory}"
    return {
        Bound.MEMORY: f"memory: {memory}",
        Bound.MATRIX_UNITS: "the matrix units",
        Bound.INSTRUCTIONS: f"other instructions, mostly {_busiest_pipe(scenario)}",
        Bound.WAITING: "waiting: too little runs at once to hide the latency of loads, barriers and arithmetic",
    }[prediction.bound]


def predicted(microseconds: float, card: str, unit: str) -> str:
    text = f"about {roughly(microseconds)} {unit} on {card}"
    if microseconds < _SHORTEST_MICROSECONDS:
        text += ". Launching it takes as long, so explain it at its real size"
    return text


def _times(compiled: CompiledKernel, scenario: Scenario, card: str) -> Iterator[Figure]:
    prediction = scenario.prediction
    yield Figure("bound by", _bound(scenario))
    yield Figure(PREDICTED, predicted(prediction.microseconds, card, "us"))
    each = (f"{bound.value} {roughly(time)} us" for bound, time in prediction.bounds.items() if time)
    yield Figure(EACH_ALONE, ", ".join(each))
    written = {op.location for op in compiled.function.body.walk() if op.name in CONTROL_FLOW}
    if lines := sorted({line_of(at).number for at in prediction.guesses if at and at in written}):
        where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"
        yield Figure("guessed", f"the data decides how often the code on {where} runs, so the time may be far off")


def has_estimated_registers(compiled: CompiledKernel) -> bool:
    return not hasattr(compiled.metadata, "n_regs")


def _residency(compiled: CompiledKernel, scenario: Scenario) -> Figure:
    (programs, limit), launch = scenario.prediction.residency, scenario.model.launch
    is_packed, words = getattr(compiled.metadata, "packed", 0), compiled.target.words
    text = f"{programs} {words.workgroup if is_packed else 'program'}{'s' * (programs != 1)}"
    text += " of tiny programs" if is_packed else ""
    text += f" per {words.multiprocessor}, limited by {_LIMITS.get(limit, limit)}"
    if not launch.registers:
        return Figure("occupancy", f"at most {text}; registers are not known here, and may allow fewer")
    threads = programs * launch.code.team.size
    text += f" ({threads:,} of {scenario.model.chip.most_threads:,} threads)"
    if has_estimated_registers(compiled):
        text += f". Without ptxas, this and the findings rest on an estimate of {launch.registers} registers a thread"
    return Figure("occupancy", text)


def _instructions(compiled: CompiledKernel, hot: HotLoop) -> Figure:
    counts, line = hot.by_kind(), hot.loop and hot.loop.location and line_of(hot.loop.location).number
    has_loops = any(op.is_loop for op in compiled.function.body.walk())
    where = f"line {line}" if line else "none, since most of the work is outside loops" if has_loops else "none"
    if hot.is_whole_kernel:
        where += ", which is unrolled; the kernel has" if line else "; the kernel has"
    else:
        where += ", with"
    total, each = sum(count for _, count in counts), ", ".join(f"{kind} {count:,}" for kind, count in counts)
    if hot.counted_in:
        return Figure("hot loop", f"{where} {total:,} instructions in {hot.counted_in}: {each}")
    why = "the driver makes the machine code"
    if compiled.target.vendor == "nvidia":
        why = "the real ones need ptxas and an nvdisasm that knows this target: `pip install nvidia-cuda-nvdisasm`"
    return Figure("hot loop", f"{where} about {total:,} instructions: {each}. These are estimates; {why}")


def without_a_model(compiled: CompiledKernel, failure: str | None) -> Verdict:
    if failure:
        return Verdict([Figure("bound by", f"not known: the cost model failed on this kernel ({failure})")])
    text = f"not known: there is no cost model for {compiled.target.name}, so it gets no prediction and no findings. "
    return Verdict([Figure("bound by", text + "To get them for a GPU, name a target such as sm_90a; you need no card")])


def verdict_on(
    compiled: CompiledKernel, scenario: Scenario, hot: HotLoop, timed_on: str | None, is_empty: bool
) -> Verdict:
    """`timed_on` is the card whose rates the model has, if it has any. `is_empty` says that no launch had a program."""
    prediction = scenario.prediction
    static = [_residency(compiled, scenario), _instructions(compiled, hot)]
    programs, limit = prediction.residency
    if timed_on and scenario.grid:
        bounds = {bound.value: float(time) for bound, time in prediction.bounds.items()}
        card, bound = "this card" if scenario.is_own_card else timed_on, prediction.bound.value
        figures, instructions = [*_times(compiled, scenario, card), *static], dict(hot.by_kind())
        return Verdict(figures, float(prediction.microseconds), bound, bounds, programs, limit, instructions, card)
    if timed_on and is_empty:
        why = "the grid is empty, so no program runs. Findings assume a large grid"
    elif timed_on:
        why = "no grid is known. Explain a launch, or pass tensors and `grid=`. Findings assume a large grid"
    else:
        why = f"no speed has been measured on {compiled.target.name}. Findings are ranked by a typical GPU's rates"
    figures = [Figure("bound by", f"not predicted: {why}"), *static]
    return Verdict(figures, programs=programs, limit=limit, instructions=dict(hot.by_kind()))
