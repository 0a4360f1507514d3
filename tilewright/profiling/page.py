"""A profile as one page of HTML, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from . import text
from .report import DeviceReport, Report
from .roofline import WIDTH, left_out, roofline

_STYLE = f"""
:root {{ color-scheme: light dark }}
:root {{ --ink: #1d2330; --faint: #5d6675; --rule: #dde1e8; --mark: #1f6feb; --roof: #b4461d }}
@media (prefers-color-scheme: dark) {{
  :root {{ --ink: #e4e8ef; --faint: #a0a8b6; --rule: #363c48; --mark: #6cb0ff; --roof: #f2996e }}
}}
body {{ font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 76rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.5rem; overflow-wrap: anywhere }}
h2 {{ font-size: 1.15rem; margin-top: 2rem }}
p {{ color: var(--faint); margin: .3rem 0 }}
.table {{ overflow-x: auto; margin-bottom: 1rem }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .55rem; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--rule) }}
th:last-child, td:last-child {{ text-align: left }}
th:nth-child(2), td:nth-child(2) {{ text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 12rem }}
tr.case {{ color: var(--faint) }}
tr.case td:nth-child(2) {{ padding-left: 1.5rem }}
svg {{ display: block; width: 100%; max-width: {WIDTH}px; margin-top: 1.5rem; font-size: 13px; fill: var(--faint) }}
.grid {{ stroke: var(--rule) }}
.roof {{ stroke: var(--roof); stroke-width: 2; stroke-linecap: round }}
.limit {{ fill: var(--roof) }}
.point, .estimate {{ fill: var(--mark); fill-opacity: .6; stroke: var(--mark); stroke-width: 1.5 }}
.estimate {{ fill-opacity: 0; stroke-dasharray: 3 2 }}
.number {{ fill: var(--ink); font-weight: 600; pointer-events: none }}
"""
_HOW_TO_READ = (
    "Each circle is a row of the table, and grows with its time; a dashed one is an estimate. Under the slope, memory "
    "is the limit, and under a level line, arithmetic. The gap to the line above is the speed that is left to gain."
)


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    return (f"<p>{escape(line)}</p>" for line in lines)


def _section(device: DeviceReport) -> Iterator[str]:
    yield f"<h2>{escape(text.title(device))}</h2>"
    yield f'<div class="table"><table><tr>{"".join(f"<th>{heading}</th>" for heading in text.HEADINGS)}</tr>'
    for row in text.rows(device):
        cells = "".join(f"<td>{escape(cell.strip())}</td>" for cell in row)
        yield f'<tr class="{"kernel" if row[0].isdecimal() else "case"}">{cells}</tr>'
    yield "</table></div>"
    yield from _paragraphs(text.notes(device))
    if plot := roofline(device):
        yield plot
        yield from _paragraphs([_HOW_TO_READ])
    if names := left_out(device):
        yield from _paragraphs([f"Not on a roofline, for want of FLOPs, bytes or a time: {', '.join(names)}."])


def document(report: Report, script: str) -> str:
    title = escape(f"Profile of {script}")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    sections = [part for device in report.devices for part in _section(device)]
    body = "\n".join([*sections, *_paragraphs([*report.notes, *(text.LEGEND if report.devices else ())])])
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<title>{title}</title><style>{_STYLE}</style></head>\n'
        f"<body><h1>{title}</h1>\n{body}\n</body></html>\n"
    )
