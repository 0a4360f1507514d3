"""An explanation for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from ..tables import printable
from .excerpts import Line, line_of
from .findings import Finding
from .notes import Note
from .report import KernelReport
from .titles import titles_of

NOTHING = "No kernel was launched."
_MORE = "For every decision of the compiler, pass --decisions, or call `.text(decisions=True)`."
_WIDTH = 120
_MOST_HOT_LINES = 12
_LEAST_SHARE = 0.05  # of the instructions, for a line to be shown for that alone


def headline(finding: Finding, report: KernelReport) -> str:
    """A share is given only where the target's rates are known, and no finer than the model can tell."""
    if report.verdict.microseconds is None:
        return finding.kind
    return f"{finding.kind}: about {min(95, 5 * round(20 * finding.share))}% of the time"


def no_findings(report: KernelReport) -> str | None:
    return "No findings: none of the faults that explain looks for costs much here." if report.hot_loop else None


def _filled(text: str, first: str, rest: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _findings(report: KernelReport) -> Iterator[str]:
    if not report.findings and (text := no_findings(report)):
        yield f"\n{text}"
    for number, finding in enumerate(report.findings, 1):
        yield f"\n{number}. {headline(finding, report)}"
        also = ", ".join(str(line.number) for line in finding.also)
        also = f" (likewise line{'s' * (len(finding.also) > 1)} {also})" if also else ""
        yield f"   {finding.line.file}:{finding.line.number}{also}\n       {report.statement(finding.line)}"
        yield from _notes(filter(_is_complaint, report.notes.get(finding.line, ())), "", 7)
        yield _filled(finding.problem, "   ", "   ")
        yield _filled(finding.advice, "   To do: ", "   ")


def _notes(notes: Iterable[Note], source: str, margin: int) -> Iterator[str]:
    indent = " " * (margin + min(24, len(source) - len(source.lstrip())))
    for note in notes:
        yield _filled(note.text, f"{indent}| {note.topic + ':':12}", f"{indent}| {'':12}")


def _whole_source(report: KernelReport) -> Iterator[str]:
    for excerpt in report.excerpts:
        yield f"\n{excerpt.file}, in {excerpt.function}"
        for number, source in excerpt.lines.items():
            yield f"{number:5}  {source}".rstrip()
            yield from _notes(report.notes.get(Line(excerpt.file, number), ()), source, 7)


def _is_complaint(note: Note) -> bool:
    """It gives a reason why an access is slower than it might be."""
    return note.topic in ("access", "tma", "block copy") and note.cause is not None


def _is_essential(note: Note) -> bool:
    """How a tile arrives, and how it is multiplied."""
    return note.topic in ("dot", "pipeline", "banks") or note.topic == "tma" and note.cause is None


def _hot_lines(report: KernelReport) -> Iterator[str]:
    """The hot loop's lines that have most instructions or move data."""
    if not (hot := report.hot_loop):
        return
    shares = hot.share_by_line()
    blamed = {line for finding in report.findings for line in (finding.line, *finding.also)}
    inside = {line_of(op.location) for op in hot.loop.walk() if op.location} if hot.loop else set(shares)
    if hot.loop and hot.loop.location:  # the loads may be in a producer's copy of the loop
        site, ops = hot.loop.location, report.compiled.function.body.walk()
        written = (op for loop in ops if loop.regions and loop.location == site for op in loop.walk())
        inside |= {line_of(op.location) for op in written if op.location}
    noted = {line for line in inside if line in blamed or any(map(_is_essential, report.notes.get(line, ())))}
    chosen = sorted(noted | {line for line in inside if line and shares.get(line, 0) >= _LEAST_SHARE})
    chosen = sorted(chosen, key=lambda line: (line not in blamed, -shares.get(line, 0)))[:_MOST_HOT_LINES]
    what = "kernel" if hot.is_whole_kernel else "hot loop"
    for excerpt in report.excerpts:
        if lines := sorted(line for line in chosen if line.file == excerpt.file and line.number in excerpt.lines):
            yield f"\nIn {excerpt.function}, with each line's share of the {what}'s instructions:"
        for line in lines:
            yield f"{line.number:5} {shares.get(line, 0):4.0%}  {report.statement(line)}"
            yield from _notes(filter(_is_essential, report.notes.get(line, ())), "", 12)


def _lines(report: KernelReport, title: str, decisions: bool) -> Iterator[str]:
    yield f"{title}\n{'=' * min(len(title), _WIDTH)}"
    for name, value in (*report.verdict.figures, *report.head()):
        if decisions or name != "arguments" and value != "none":
            yield _filled(value, f"{name:16}", " " * 16)
    yield from _findings(report)
    yield from _whole_source(report) if decisions else _hot_lines(report)


def render(reports: Sequence[KernelReport], decisions: bool = False) -> str:
    parts = ["\n".join(_lines(report, title, decisions)) for report, title in zip(reports, titles_of(reports))]
    text = "\n\n".join(parts + [_MORE] * (not decisions)) if parts else NOTHING
    return printable(text)
