"""Gives each launch a range in `torch.profiler`'s trace, under its kernel's Python name.

A CPU kernel would otherwise not be there at all, and a GPU kernel only as its symbol.
"""

from __future__ import annotations

from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from ...backends.interface import Launch


def named_in_traces(launch: Launch, name: str) -> Launch:
    """What to call for one launch that is made now."""
    if not profiler._is_profiler_enabled:
        return launch

    def in_a_range(*numbers: Any, **keywords: Any) -> None:
        with _RecordFunctionFast(name):
            launch(*numbers, **keywords)

    return in_a_range


def callee_source(launch: str, name: str) -> str:
    """The same as an expression in generated code, where it costs one attribute's read while nobody profiles."""
    return f"($named_in_traces({launch}, {name}) if $profiler._is_profiler_enabled else {launch})"


GENERATED_NAMES = {"named_in_traces": named_in_traces, "profiler": profiler}
