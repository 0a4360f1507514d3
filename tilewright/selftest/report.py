"""Runs every check, and prints the report as it goes."""

from __future__ import annotations

import os
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from functools import partial

from ..compiler.optimisations import OPTIMISATIONS, VARIABLE, parse_names
from .child import Child, Outcome
from .diagnosis import fewest_to_disable

WORKER = [sys.executable, "-m", f"{__package__}.worker"]
_ROW = "{:<23}{:<31}{:<8}{:>10}{:>12}{:>9}"
_WIDTH = 93


def _say(text: str = "") -> None:
    print(text.rstrip(), flush=True)


def _row(check: str, outcome: Outcome) -> str:
    if outcome.failure:
        return f"{_ROW.format(check, outcome.problem, 'FAILED', '', '', '').rstrip()}\n    {outcome.failure}"
    ours, theirs = outcome.milliseconds, outcome.pytorch_milliseconds
    times = [f"{time:.3f}" if time else "" for time in (ours, theirs)]
    return _ROW.format(check, outcome.problem, "ok", *times, f"{theirs / ours:.2f}" if ours and theirs else "")


def _failures(child: Child, checks: Sequence[str], disabled: Sequence[str]) -> list[str]:
    """Prints a table of the checks, and returns those that fail."""
    speeds = ("", "", "") if child.machine.is_simulated else ("ms", "PyTorch ms", "speed-up")
    _say("\n" + _ROW.format("check", "problem", "result", *speeds))
    failed = []
    for check in checks:
        outcome = child.run(check, disabled)
        _say(_row(check, outcome))
        if outcome.failure:
            failed.append(check)
    return failed


def _remedy(child: Child, failed: Sequence[str], already: Sequence[str]) -> list[str]:
    """The optimisations to switch off besides those that `already` are."""
    disabled: list[str] = []

    def passes_without(check: str, more: Sequence[str]) -> bool:
        return not child.run(check, [*already, *disabled, *more]).failure

    for check in failed:
        if not passes_without(check, ()):
            others = [name for name in OPTIMISATIONS if name not in (*already, *disabled)]
            disabled += fewest_to_disable(others, partial(passes_without, check)) or ()
        elif not disabled:  # or else an earlier check's remedy did it
            _say(f"`{check}` passed when it was run again, so its fault comes and goes.")
    return disabled


def _report(child: Child, already: Sequence[str]) -> bool:
    machine = child.machine
    _say(f"{machine.software}\n{machine.target} on {machine.device}")
    if already:
        _say(f"{VARIABLE}={','.join(already)}")
    failed = _failures(child, machine.checks, already)
    if not failed:
        caveat = " The simulator ran them, so this says nothing of a card or of speed." * machine.is_simulated
        _say(f"\nAll {len(machine.checks)} checks passed.{caveat}")
        return True
    _say(f"\n{len(failed)} of {len(machine.checks)} checks failed. Looking for an older path, which may take minutes.")
    if not (remedy := _remedy(child, failed, already)):
        _say(f"No value of {VARIABLE} was found that avoids this. Please report it, with all of the above.")
        return False
    setting = f"{VARIABLE}={','.join(parse_names([*already, *remedy], VARIABLE))}"
    _say(f"\nWith {setting}:")
    left = _failures(child, machine.checks, [*already, *remedy])
    verdict = (
        f"These still fail: {'; '.join(left)}. For the others"
        if left
        else "Every check passes on the older path. To use it"
    )
    _say("\n" + textwrap.fill(f"{verdict}, set", _WIDTH) + f"\n\n    {setting}\n")
    for name in remedy:
        _say(f"`{name}` {OPTIMISATIONS[name]}.")
    _say("Please report this, with all of the above.")
    return False


def selftest(target: str | None, time_limit: float) -> bool:
    """Whether every check passed. `time_limit` is in seconds, for one check."""
    already = parse_names(os.environ.get(VARIABLE, ""), VARIABLE)
    with tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True) as cache:
        environment = os.environ | {"TILEWRIGHT_CACHE_DIR": cache, "TILEWRIGHT_NO_COMPILE": "0"}
        child = Child([*WORKER, *filter(None, [target])], environment, time_limit)
        try:
            return _report(child, already)
        finally:
            child.stop()
