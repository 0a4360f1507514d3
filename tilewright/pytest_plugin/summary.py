"""The table of tests by target that ends a run, for the terminal and as Markdown."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..tables import aligned

if TYPE_CHECKING:
    from ..hardware import Placement

# Worst first: a test's outcome is the worst among its set-up, call and teardown.
_OUTCOMES = ("error", "failed", "xfailed", "skipped", "passed")
# With more tests than this, the terminal gets a row for each file, unless -v is given.
_TERMINAL_ROWS = 40


@dataclass(frozen=True)
class _Result:
    test: str  # without its parameters
    target: str
    mode: str
    outcome: str


def label(report: pytest.TestReport, item: pytest.Item, placement: Placement) -> None:
    """Say on a report where its test ran. xdist carries a report's plain attributes from the worker."""
    test = item.nodeid.removesuffix(item.name) + getattr(item, "originalname", item.name)
    vars(report)["tw_cell"] = (test, placement.name, "simulated" if placement.simulated else "hardware")


def _outcome(report: pytest.TestReport) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return "passed"


def _tally(outcomes: Counter[str]) -> str:
    return ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in _OUTCOMES if outcomes[outcome]) or "-"


def _table(results: list[_Result], row_of: Callable[[str], str]) -> list[list[str]]:
    """The targets, how each ran, the rows, and the totals."""
    modes = dict(sorted({(result.target, result.mode) for result in results}))
    rows: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in results:
        rows[row_of(result.test)][result.target][result.outcome] += 1
    totals = [Counter(result.outcome for result in results if result.target == target) for target in modes]
    return [
        ["test", *modes],
        ["ran on", *modes.values()],
        *([row, *(_tally(rows[row][target]) for target in modes)] for row in sorted(rows)),
        ["total", *map(_tally, totals)],
    ]


def _markdown(table: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    targets, modes, *rows = table
    head = ["test", *(f"{target} ({mode})" for target, mode in zip(targets[1:], modes[1:]))]
    lines = ["| " + " | ".join(map(escape, row)) + " |\n" for row in (head, ["---"] * len(head), *rows)]
    return "\n### Tests by target\n\n" + "".join(lines)


class Summary:
    def __init__(self, markdown_path: str | None) -> None:
        self._markdown_path = Path(markdown_path).absolute() if markdown_path else None
        self._results: dict[str, _Result] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Only a test's first report needs the label. When a worker dies, xdist writes the next one itself, with none.
        if earlier := self._results.get(report.nodeid):
            worst = min(_outcome(report), earlier.outcome, key=_OUTCOMES.index)
            self._results[report.nodeid] = replace(earlier, outcome=worst)
        elif cell := getattr(report, "tw_cell", None):
            test, target, mode = cell
            self._results[report.nodeid] = _Result(test, target, mode, _outcome(report))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        results = list(self._results.values())
        if not results:
            return
        table = by_test = _table(results, lambda test: test)
        if len(by_test) > _TERMINAL_ROWS and terminalreporter.verbosity < 1:
            table = _table(results, lambda test: test.partition("::")[0])
        terminalreporter.section("tests by target")
        terminalreporter.line(aligned(table))
        if self._markdown_path:
            try:
                self._markdown_path.parent.mkdir(parents=True, exist_ok=True)
                with self._markdown_path.open("a", encoding="utf-8") as file:
                    file.write(_markdown(by_test))
            except OSError as error:
                terminalreporter.line(f"--tw-summary: the table was not written: {error}", red=True)
