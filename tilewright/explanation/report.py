"""Gathers all that is known of one compiled kernel, for `text` and `page` to show."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..backends.interface import Stages
from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import Function, Op, Value
from ..compiler.layout.registers import Layout
from ..runtime.launch.compiled import CompiledKernel
from ..runtime.launch.prediction import numbers_of
from .banks import bank_remarks
from .excerpts import Excerpt, Line, excerpts_of, line_of
from .figures import Figure, figures_of, launches
from .findings import Evidence, Finding, findings_in
from .hot_loop import HotLoop, hot_loop
from .listings import Listing, listings_of, paths_in_binaries
from .machine_code import machine_code, sass_of
from .notes import Note, notes_by_line
from .scenarios import Scenario, assumed, seen
from .verdict import Verdict, verdict_on, without_a_model

_LONGEST_STATEMENT = 100  # characters
_MOST_SIZES = 8  # of one kernel's launches that are modelled; after those, only a larger grid is


@dataclass(frozen=True)
class LayoutUses:
    layout: Layout
    roles: dict[Line, list[str]]  # what it is the layout of, such as "dot's A"


@dataclass
class _Launches:
    """Those of one specialisation that have been put to the cost model."""

    sizes: set[Hashable] = field(default_factory=set)
    slowest: Scenario | None = None
    numbers: Sequence[Any] = ()  # that it was compiled for, if it was only compiled
    failure: str | None = None


class _Judgement(NamedTuple):
    verdict: Verdict
    findings: list[Finding]
    hot: HotLoop | None


@dataclass(frozen=True)
class KernelReport:
    compiled: CompiledKernel
    figures: list[Figure]
    excerpts: list[Excerpt]
    notes: dict[Line, list[Note]]
    layouts: list[LayoutUses]
    listings: dict[str, Listing]  # by stage
    grids: list[Grid] = field(default_factory=list)  # one for each launch
    _stages: Stages = field(default_factory=lambda: Stages({}), repr=False)
    _launches: _Launches = field(default_factory=_Launches, repr=False)

    @property
    def title(self) -> str:
        return f"{self.compiled.name} for {self.compiled.target.name}"

    @property
    def verdict(self) -> Verdict:
        """Of the launch that is predicted to take longest."""
        return self._judgement.verdict

    @property
    def findings(self) -> list[Finding]:
        """At most five, the dearest first."""
        return self._judgement.findings

    @property
    def hot_loop(self) -> HotLoop | None:
        return self._judgement.hot

    def head(self) -> list[Figure]:
        if not self.grids:
            return self.figures
        slowest = self._launches.slowest
        return [launches(self.grids, slowest.grid if slowest else None), *self.figures]

    def source(self, line: Line) -> str:
        found = (excerpt.lines.get(line.number) for excerpt in self.excerpts if excerpt.file == line.file)
        return next(filter(None, found), "")

    def statement(self, line: Line) -> str:
        """The line, with those that a bracket carries it on to, as far as they fit one line."""
        text, number = self.source(line).strip(), line.number
        while _is_open(text) and (following := self.source(Line(line.file, number := number + 1)).strip()):
            text, following = text.partition("  #")[0], following.partition("  #")[0]
            if len(text) + len(following) > _LONGEST_STATEMENT:
                return f"{text} ..."
            text = f"{text} {following}".replace("( ", "(").replace(", )", ")").replace(" )", ")")
        return text

    def note_arguments(self, find: Callable[[], Mapping[str, Any]]) -> None:
        with self._surviving():
            self._launches.numbers = numbers_of(self.compiled.kernel, find())

    def note_launch(self, grid: Grid, arguments: Mapping[str, Any], device: torch.device) -> None:
        """Before it runs, since it may change the tables that steer it. The tensors are not kept."""
        known, modeller = self._launches, self._stages.model
        is_largest = not known.slowest or math.prod(grid) > math.prod(known.slowest.grid or ())
        size = grid, tuple(value for value in arguments.values() if isinstance(value, int))
        self.grids.append(grid)
        if modeller and all(grid) and size not in known.sizes and (is_largest or len(known.sizes) < _MOST_SIZES):
            known.sizes.add(size)
            vars(self).pop("_judgement", None)
            with self._surviving():
                scenario = seen(self.compiled, modeller, grid, arguments, device)
                if scenario.prediction.microseconds > (known.slowest.prediction.microseconds if known.slowest else 0):
                    known.slowest = scenario

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A fault in an estimate must not stop the user's script, or hide the rest. The verdict then names it."""
        try:
            yield
        except Exception as error:
            self._launches.failure = f"{type(error).__name__}: {error}"

    @cached_property
    def _judgement(self) -> _Judgement:
        compiled, known, stages = self.compiled, self._launches, self._stages
        if stages.model and (known.slowest or not known.failure):
            with self._surviving():
                scenario = known.slowest or assumed(compiled, stages.model, known.numbers)
                hot = hot_loop(scenario.model, scenario.prediction, machine_code(self.listings))
                findings = findings_in(Evidence(compiled, scenario, hot, bool(stages.timed_on)))
                is_empty = bool(self.grids) and all(0 in grid for grid in self.grids)
                verdict = verdict_on(compiled, scenario, hot, stages.timed_on, is_empty)
                return _Judgement(verdict, findings, hot)
        return _Judgement(without_a_model(compiled, known.failure), [], None)


def _is_open(source: str) -> bool:
    code = source.partition("#")[0]
    return sum(map(code.count, "([")) > sum(map(code.count, ")]"))


def _worth_drawing(op: Op) -> Iterable[tuple[str, Value]]:
    if op.name == "dot":
        return zip(("dot's A", "dot's B", "dot's result"), op.operands)
    if op.name == "convert":
        return zip(("before conversion", "after conversion"), (*op.operands, *op.results))
    if "width" in op.attrs:  # an access to global memory
        return zip(["load" if op.name == "ring.async_copy" else op.name.removeprefix("row.")], op.operands)
    return ()


def _layouts(planned: Function) -> list[LayoutUses]:
    found: dict[Layout, LayoutUses] = {}
    for op in planned.body.walk():
        for role, value in _worth_drawing(op):
            if isinstance(value.layout, Layout) and op.location:
                uses = found.setdefault(value.layout, LayoutUses(value.layout, {}))
                roles = uses.roles.setdefault(line_of(op.location), [])
                if role not in roles:
                    roles.append(role)
    return list(found.values())


def report_on(compiled: CompiledKernel) -> KernelReport:
    stages, function = compiled.build.stages(), compiled.function
    assert function.location
    conflicts = bank_remarks(stages)
    excerpts = excerpts_of(function, function.location)
    paths = paths_in_binaries({excerpt.file for excerpt in excerpts})
    listings = listings_of(compiled.asm, stages.functions, paths)
    if "ptx" in listings and (sass := sass_of(compiled.binary, compiled.metadata.symbol, paths)):
        listings["sass"] = sass
    return KernelReport(
        compiled,
        figures=list(figures_of(compiled, stages.code, len(conflicts))),
        excerpts=excerpts,
        notes=notes_by_line([*compiled.remarks, *conflicts], function.location),
        layouts=_layouts(stages.functions["layouts"]) if "layouts" in stages.functions else [],
        listings=listings,
        _stages=stages,
    )
