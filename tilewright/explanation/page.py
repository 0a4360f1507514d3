"""An explanation as HTML, with no script and nothing to fetch. Every text from outside this file is escaped here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import groupby

from . import pictures
from .excerpts import Line
from .report import KernelReport
from .text import NOTHING, headline, no_findings
from .titles import titles_of
from .verdict import EACH_ALONE, PREDICTED, predicted, roughly

_STYLE = """
.tw { font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1240px; padding: 8px 20px; }
.tw h2 { margin: 28px 0 8px; border-bottom: 2px solid #1c2330; }
.tw h3 { margin: 20px 0 6px; font-size: 16px; }
.tw a { color: #1558b0; text-decoration: none; }
.tw dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 18px; }
.tw dt, .tw .file, .tw .hint { color: #5b6575; }
.tw dd { margin: 0; }
.tw .file { margin: 14px 0 2px; overflow-wrap: anywhere; }
.tw .row { display: flex; gap: 12px; scroll-margin: 30vh; }
.tw .row:hover { background: #f3f5f9; }
.tw .row:target, .tw figure:target { background: #fff3bf; }
.tw .at { flex: 0 0 44px; text-align: right; color: #7a8494; font: 12px/19px monospace; }
.tw a.at { color: #1558b0; }
.tw .row pre { flex: 1; min-width: 0; margin: 0; padding: 0; font: 12.5px/19px monospace; white-space: pre-wrap;
  overflow-wrap: anywhere; background: none; color: inherit; }
.tw .links { font-size: 11px; line-height: 19px; opacity: .45; }
.tw .row:hover .links, .tw .row:target .links { opacity: 1; }
.tw .notes { margin: 2px 0 8px 130px; padding: 4px 10px; background: #eef4fc; border-left: 3px solid #1558b0;
  gap: 1px 12px; grid-template-columns: 84px 1fr; font-size: 13px; }
.tw .notes dt { font-weight: 600; color: #1558b0; }
.tw figure { margin: 0 0 18px; }
.tw .pictures { display: flex; gap: 20px; align-items: flex-start; overflow-x: auto; margin-top: 4px; }
.tw svg { flex: none; }
.tw svg:first-child { margin-top: 15px; }
.tw rect { stroke: #fff; stroke-width: 1; }
.tw svg text { font: 10px sans-serif; text-anchor: middle; dominant-baseline: central; pointer-events: none; }
.tw svg .axis { fill: #7a8494; }
.tw code { font: 12.5px monospace; background: #eef0f4; color: inherit; padding: 0 3px; border-radius: 3px; }
.tw .verdict { padding: 10px 14px; background: #f3f5f9; border-radius: 6px; gap: 4px 18px; }
.tw .verdict dd:first-of-type { font-weight: 600; }
.tw .bars { display: grid; grid-template-columns: max-content minmax(60px, 360px) max-content; gap: 2px 10px;
  align-items: center; margin-top: 4px; font-size: 13px; }
.tw .bar { height: 10px; min-width: 1px; background: #a9b6c9; }
.tw .bar.largest { background: #1558b0; }
.tw .finding { margin: 10px 0; padding: 6px 14px; background: #fff8ee; border-left: 4px solid #c9610a; }
.tw .finding p { margin: 4px 0; max-width: 900px; }
.tw .finding pre { margin: 4px 0; padding: 4px 8px; font: 12.5px/19px monospace; white-space: pre-wrap;
  overflow-wrap: anywhere; background: #fff; color: inherit; }
.tw .row.blamed { background: #fff0dc; }
.tw .share { flex: 0 0 30px; text-align: right; color: #8a4a0b; font: 12px/19px monospace; }
.tw summary { cursor: pointer; padding: 3px 0; }
.tw details .row { border-top: 1px solid #eef0f4; }
"""


def _definitions(pairs: Iterable[tuple[str, str]]) -> str:
    return "".join(f"<dt>{term}</dt><dd>{meaning}</dd>" for term, meaning in pairs)


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _bars(times: Mapping[str, float]) -> str:
    longest = max(times.values())
    rows = (
        f'<span>{escape(name)}</span><span class="bar{" largest" * (time == longest)}" '
        f'style="width: {time / longest:.1%}"></span><span>{roughly(time)} µs</span>'
        for name, time in times.items()
        if time
    )
    return f'<div class="bars">{"".join(rows)}</div>'


def _link(anchor: str, text: str) -> str:
    return f'<a href="#{anchor}">{escape(text)}</a>'


class _Section:
    """One kernel's part of the page."""

    def __init__(self, report: KernelReport, title: str) -> None:
        self.report, self.title, self.id = report, title, f"k{report.compiled.hash[:10]}"
        self.anchors = {
            Line(excerpt.file, number): f"{self.id}-source{n}-{number}"
            for n, excerpt in enumerate(report.excerpts)
            for number in excerpt.lines
        }
        self.first: dict[Line | None, dict[str, str]] = {}  # the anchor of a line's first appearance in each stage

    def _margin(self, line: Line | None) -> str:
        if line not in self.anchors:
            return '<span class="at"></span>'
        return f'<a class="at" href="#{self.anchors[line]}">{line.number}</a>'

    def _mention(self, line: Line) -> str:
        text = f"line {line.number}"
        return _link(self.anchors[line], text) if line in self.anchors else text

    def _verdict(self) -> str:
        verdict = self.report.verdict
        rows = {escape(name): _prose(text) for name, text in verdict.figures}
        if verdict.microseconds is not None and verdict.card:
            rows[PREDICTED] = escape(predicted(verdict.microseconds, verdict.card, "µs"))
            rows[EACH_ALONE] = _bars(verdict.bounds)
        return f'<dl class="verdict">{_definitions(rows.items())}</dl>'

    def _findings(self) -> Iterator[str]:
        if self.report.findings:
            yield "<h3>Findings</h3>"
        elif text := no_findings(self.report):
            yield f"<p>{text}</p>"
        for number, finding in enumerate(self.report.findings, 1):
            where = ", and likewise ".join(map(self._mention, (finding.line, *finding.also)))
            yield f'<div class="finding" id="{self.id}-finding{number}">'
            yield f"<p><b>{number}. {escape(headline(finding, self.report))}</b> · {where}</p>"
            yield f"<pre>{escape(self.report.statement(finding.line))}</pre><p>{_prose(finding.problem)}</p>"
            yield f"<p><b>To do:</b> {_prose(finding.advice)}</p></div>"

    def _stages(self) -> Iterator[str]:
        yield '<h3>Stages</h3><p class="hint">A number in the margin leads to that line of the source.</p>'
        for n, (stage, listing) in enumerate(self.report.listings.items()):
            yield f"<details><summary>{escape(stage)} ({len(listing):,} lines)</summary>"
            for position, (line, run) in enumerate(groupby(listing, key=lambda pair: pair[1])):
                anchor, text = f"{self.id}-stage{n}-{position}", escape("\n".join(text for text, _ in run))
                self.first.setdefault(line, {}).setdefault(stage, anchor)
                yield f'<div class="row" id="{anchor}">{self._margin(line)}<pre>{text}</pre></div>'
            yield "</details>"

    def _notes(self, line: Line) -> Iterator[tuple[str, str]]:
        for number, finding in enumerate(self.report.findings, 1):
            if line in (finding.line, *finding.also):
                yield "finding", _link(f"{self.id}-finding{number}", f"{number}. {finding.kind}")
        for note in self.report.notes.get(line, ()):
            yield escape(note.topic), _prose(note.text)
        drawn = [
            _link(f"{self.id}-layout{n}", ", ".join(uses.roles[line]))
            for n, uses in enumerate(self.report.layouts)
            if line in uses.roles
        ]
        if drawn:
            yield "pictures", " · ".join(drawn)

    def _source(self) -> Iterator[str]:
        hot, findings = self.report.hot_loop, self.report.findings
        shares = hot.share_by_line() if hot else {}
        blamed = {line for finding in findings for line in (finding.line, *finding.also)}
        yield "<h3>Source and decisions</h3>"
        if hot:
            what = "kernel" if hot.is_whole_kernel else "hot loop"
            yield f"<p class=\"hint\">A percentage is the line's share of the {what}'s instructions.</p>"
        for excerpt in self.report.excerpts:
            yield f'<p class="file"><b>{escape(excerpt.function)}</b> in {escape(excerpt.file)}</p>'
            for number, source in excerpt.lines.items():
                line = Line(excerpt.file, number)
                links = " ".join(_link(anchor, stage) for stage, anchor in self.first.get(line, {}).items())
                share = f"{shares[line]:.0%}" if shares.get(line, 0) >= 0.005 else ""
                yield f'<div class="row{" blamed" * (line in blamed)}" id="{self.anchors[line]}">'
                yield f'<span class="at">{number}</span><span class="share">{share}</span>'
                yield f'<pre>{escape(source)}</pre><span class="links">{links}</span></div>'
                if notes := _definitions(self._notes(line)):
                    yield f'<dl class="notes">{notes}</dl>'

    def _layouts(self) -> Iterator[str]:
        word = self.report.compiled.target.words.subgroup
        if self.report.layouts:
            yield f'<h3>Layouts</h3><p class="hint">Left: the whole tile, numbered and coloured by {word}. Right: the '
            yield "lane that holds each element, with lane 0 darker. Point at a cell for its register.</p>"
        for n, uses in enumerate(self.report.layouts):
            named = [f"{escape(', '.join(roles))} on {self._mention(line)}" for line, roles in uses.roles.items()]
            yield f'<figure id="{self.id}-layout{n}"><figcaption><b>{"; ".join(named)}</b><br>'
            yield f'{pictures.caption(uses.layout)}</figcaption><div class="pictures">'
            yield pictures.subgroups_picture(uses.layout, word) + pictures.lanes_picture(uses.layout, word)
            yield "</div></figure>"

    def entry(self) -> str:
        """Its line in the page's contents."""
        microseconds, findings = self.report.verdict.microseconds, self.report.findings
        facts = [f"about {roughly(microseconds)} µs"] if microseconds is not None else []
        facts += dict.fromkeys(finding.kind for finding in findings)
        return f'<li>{_link(self.id, self.title)} <span class="hint">{escape(" · ".join(facts))}</span></li>'

    def html(self) -> str:
        stages = list(self._stages())  # first, since the source links to what they anchor
        figures = _definitions((escape(name), _prose(text)) for name, text in self.report.head())
        head = f'<h2 id="{self.id}">{escape(self.title)}</h2>{self._verdict()}'
        resources = f"<h3>Resources</h3><dl>{figures}</dl>"
        return "\n".join([head, *self._findings(), resources, *self._source(), *self._layouts(), *stages])


def fragment(reports: Sequence[KernelReport]) -> str:
    sections = [_Section(report, title) for report, title in zip(reports, titles_of(reports))]
    body = "\n".join(section.html() for section in sections)
    if len(sections) > 1:
        body = f"<nav><ol>{''.join(section.entry() for section in sections)}</ol></nav>{body}"
    return f'<style>{_STYLE}</style><div class="tw tex2jax_ignore mathjax_ignore">{body or NOTHING}</div>'


def document(reports: Sequence[KernelReport]) -> str:
    title = escape(", ".join(dict.fromkeys(report.title for report in reports)) or "Tilewright")
    viewport = '<meta name="viewport" content="width=device-width">'
    head = f'<head><meta charset="utf-8">{viewport}<title>{title}</title></head>'
    return f'<!DOCTYPE html>\n<html lang="en">{head}<body>{fragment(reports)}</body></html>\n'
