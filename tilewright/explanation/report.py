"""Gathers all that is known of one compiled kernel, for `text` and `page` to show."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..compiler.evaluate.evaluator import Grid
from ..compiler.ir import Function, Op, Value
from ..compiler.layout.registers import Layout
from ..runtime.build import COMPILING
from ..runtime.launch.compiled import CompiledKernel
from .banks import bank_remarks
from .excerpts import Excerpt, Line, excerpts_of, line_of
from .figures import Figure, figures_of, launches
from .listings import Listing, listings_of
from .notes import Note, never_tma, notes_by_line


@dataclass(frozen=True)
class LayoutUses:
    layout: Layout
    roles: dict[Line, list[str]]  # what it is the layout of, such as "dot's A"


@dataclass(frozen=True)
class KernelReport:
    compiled: CompiledKernel
    figures: list[Figure]
    excerpts: list[Excerpt]
    notes: dict[Line, list[Note]]
    layouts: list[LayoutUses]
    listings: dict[str, Listing]  # by stage
    grids: list[Grid] = field(default_factory=list)  # one for each launch

    @property
    def title(self) -> str:
        return f"{self.compiled.name} for {self.compiled.target.name}"

    def head(self) -> list[Figure]:
        return [launches(self.grids), *self.figures] if self.grids else self.figures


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
    build, function = compiled.build, compiled.function
    assert function.location
    with COMPILING:
        stages = build.backend.stages(function, build.target, build.options)
    conflicts = bank_remarks(stages)
    remarks = [*compiled.remarks, *conflicts]
    if "tma" in build.target.capabilities:
        remarks += never_tma(compiled.remarks)
    excerpts = excerpts_of(function, function.location)
    return KernelReport(
        compiled,
        figures=list(figures_of(compiled, stages.code, len(conflicts))),
        excerpts=excerpts,
        notes=notes_by_line(remarks, function.location),
        layouts=_layouts(stages.functions["layouts"]) if "layouts" in stages.functions else [],
        listings=listings_of(compiled.asm, stages.functions, {excerpt.file for excerpt in excerpts}),
    )
