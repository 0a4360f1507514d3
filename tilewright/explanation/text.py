"""An explanation for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from .excerpts import Line
from .report import KernelReport

NOTHING = "No kernel was launched."
_WIDTH = 120


def _lines(report: KernelReport) -> Iterator[str]:
    yield f"{report.title}\n{'=' * len(report.title)}"
    for name, value in report.head():
        yield textwrap.fill(value, _WIDTH, initial_indent=f"{name:16}", subsequent_indent=" " * 16)
    for excerpt in report.excerpts:
        yield f"\n{excerpt.file}, in {excerpt.function}"
        for number, source in excerpt.lines.items():
            yield f"{number:5}  {source}".rstrip()
            margin = " " * (7 + min(24, len(source) - len(source.lstrip())))
            for note in report.notes.get(Line(excerpt.file, number), ()):
                first, rest = f"{margin}| {note.topic + ':':12}", f"{margin}| {'':12}"
                yield textwrap.fill(note.text, _WIDTH, initial_indent=first, subsequent_indent=rest)


def render(reports: Sequence[KernelReport]) -> str:
    text = "\n\n".join("\n".join(_lines(report)) for report in reports) or NOTHING
    # A control character in the source must not steer the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
