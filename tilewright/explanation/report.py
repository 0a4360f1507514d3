"""Gathers what is known of one compiled kernel: its figures, and its notes by line of source."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..backends.interface import Stages
from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import Function, Location, Parameter, Remark
from ..compiler.layout.registers import Layout
from ..runtime.build import COMPILING
from ..runtime.compiled import CompiledKernel
from .banks import bank_remarks
from .listings import Line, Listing, line_of, listings_of

_TOPICS = ("dot", "tma", "block copy", "access", "pipeline", "conversion", "banks")  # in the order shown


@dataclass(frozen=True)
class Note:
    topic: str
    text: str


@dataclass(frozen=True)
class Excerpt:
    """The source of the kernel, or of a function that it calls."""

    file: str
    function: str
    lines: dict[int, str]


@dataclass(frozen=True)
class KernelReport:
    compiled: CompiledKernel
    figures: dict[str, str]
    excerpts: list[Excerpt]
    notes: dict[Line, list[Note]]
    layouts: dict[Layout, dict[Line, list[str]]]  # with what each is the layout of
    listings: dict[str, Listing]
    grids: list[Grid] = field(default_factory=list)  # one for each launch

    @property
    def title(self) -> str:
        return f"{self.compiled.name} for {self.compiled.target.name}"

    def summary(self) -> dict[str, str]:
        grids = [str(grid) for grid in dict.fromkeys(self.grids)]
        launches = f"{len(self.grids)}, on a grid of {' or '.join(grids[:3])}{' or others' * (len(grids) > 3)}"
        return ({"launches": launches} if grids else {}) | self.figures


def _promised(parameter: Parameter) -> str:
    """With what the kernel is specialised on."""
    return f"{parameter.name}: {parameter.type}" + f" (x{parameter.divisor})" * (parameter.divisor > 1)


def _figures(compiled: CompiledKernel, stages: Stages, conflicts: int) -> Iterator[tuple[str, str]]:
    known, target = compiled.metadata._asdict(), compiled.target
    yield "arguments", ", ".join(map(_promised, compiled.function.parameters)) or "none"
    if compiled.constants:
        named = ((name, getattr(value, "__name__", value)) for name, value in compiled.constants.items())
        yield "constants", ", ".join(f"{name}={value}" for name, value in named)
    if stages.code is None:
        yield "threads", "one for each program: this target has no lanes, layouts or shared memory"
        if "scratch" in known:
            yield "scratch memory", f"{known['scratch']:,} bytes for each thread"
        return
    team, asked = stages.code.team, known["num_warps"]
    threads = f"{team.size}, in {team.subgroups} subgroups of {team.subgroup_size} lanes"
    yield "threads", threads + f" (num_warps is {asked}; the compiler added the rest)" * (team.subgroups > asked)
    if known.get("persistent"):
        yield "grid", "persistent: each resident program works through several of the grid's"
    yield "shared memory", f"{stages.code.shared_bytes:,} of {target.shared_memory_limit:,} bytes"
    yield "bank conflicts", f"at {conflicts} places, marked `banks` below" if conflicts else "none"
    if "n_regs" in known:
        advice = "; smaller tiles or more warps would leave each lane less to hold" * bool(known["n_spills"])
        yield "registers", f"{known['n_regs']} for each lane, and {known['n_spills']} spills{advice}"
    else:
        yield "registers", "the driver's compiler allocates them, so they and any spills are known only on a device"


def _without_tma(remarks: Sequence[Remark]) -> Iterator[Remark]:
    """For the accesses that were never candidates."""
    judged = {remark.location for remark in remarks if remark.topic == "tma"}
    for remark in remarks:
        if remark.topic == "access" and remark.location not in judged and not remark.text.startswith("atomic"):
            text = "not TMA, which serves only the operands and results of wgmma dots in a pipelined loop"
            yield Remark("tma", text, remark.location)


def _notes(remarks: Sequence[Remark], kernel: Location) -> dict[Line, list[Note]]:
    """A function's line may be reached by several calls. A note that holds for only some of them says which."""
    calls: dict[Line, dict[Note, set[int]]] = {}
    for remark in sorted(remarks, key=lambda remark: (*_TOPICS, remark.topic).index(remark.topic)):
        chain = (location := remark.location or kernel).chain()
        by_note = calls.setdefault(line_of(location), {})
        by_note.setdefault(Note(remark.topic, remark.text), set()).add(chain[0].line)

    def qualified(note: Note, own: set[int], all_calls: set[int]) -> Note:
        lines = ", ".join(map(str, sorted(own)))
        return note if own == all_calls else Note(note.topic, f"{note.text} (when called from line {lines})")

    return {
        line: [qualified(note, own, set().union(*by_note.values())) for note, own in by_note.items()]
        for line, by_note in calls.items()
    }


def _excerpt(location: Location) -> Excerpt:
    lines, definition = linecache.getlines(location.file), re.compile(rf"\s*def {re.escape(location.function)}\b")
    starts = [n for n, text in enumerate(lines) if definition.match(text)]
    first = max((n for n in starts if n < location.line), default=min(starts, default=None))
    if first is None:
        return Excerpt(location.file, location.function, {location.line: "".join(lines[location.line - 1 :][:1])})
    block = inspect.getblock(lines[first:])
    return Excerpt(location.file, location.function, {n: text.rstrip() for n, text in enumerate(block, first + 1)})


def _excerpts(function: Function, kernel: Location) -> list[Excerpt]:
    excerpts, shown = list[Excerpt](), set[Line]()
    for location in (kernel, *(frame for op in function.body.walk() if op.location for frame in op.location.chain())):
        if (location.file, location.line) not in shown:
            excerpts.append(_excerpt(location))
            shown |= {(location.file, line) for line in (location.line, *excerpts[-1].lines)}
    return excerpts


def _layouts(planned: Function) -> dict[Layout, dict[Line, list[str]]]:
    found: dict[Layout, dict[Line, list[str]]] = {}
    for op in planned.body.walk():
        if op.name == "dot":
            named = zip(("dot's A", "dot's B", "dot's result"), op.operands)
        elif op.name == "convert":
            named = zip(("before conversion", "after conversion"), (*op.operands, *op.results))
        else:
            named = zip(
                [op.name.removeprefix("row.").replace("ring.fill", "load")] * ("width" in op.attrs), op.operands
            )
        for role, value in named:
            if isinstance(value.layout, Layout) and op.location:
                roles = found.setdefault(value.layout, {}).setdefault(line_of(op.location), [])
                roles += [role] * (role not in roles)
    return found


def report_on(compiled: CompiledKernel) -> KernelReport:
    build, remarks, function = compiled.build, list(compiled.remarks), compiled.function
    with COMPILING:
        stages = build.backend.stages(function, build.target, build.options)
    conflicts = bank_remarks(stages)
    remarks += [*conflicts, *(_without_tma(remarks) if "tma" in build.target.capabilities else ())]
    assert function.location
    figures, excerpts = dict(_figures(compiled, stages, len(conflicts))), _excerpts(function, function.location)
    layouts = _layouts(stages.functions["layouts"]) if "layouts" in stages.functions else {}
    listings = listings_of(compiled.asm, stages.functions, {excerpt.file for excerpt in excerpts})
    return KernelReport(compiled, figures, excerpts, _notes(remarks, function.location), layouts, listings)
