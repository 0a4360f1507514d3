"""The source of a kernel, and of each function that it calls."""

from __future__ import annotations

import inspect
import linecache
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.ir import Function, Location


class Line(NamedTuple):
    file: str
    number: int


@dataclass(frozen=True)
class Excerpt:
    """One function."""

    file: str
    function: str
    lines: dict[int, str]  # by number


def line_of(location: Location) -> Line:
    return Line(location.user.file, location.user.line)


def _excerpt(location: Location) -> Excerpt:
    lines = linecache.getlines(location.file)
    definition = re.compile(rf"\s*def {re.escape(location.function)}\b")
    starts = [index for index, text in enumerate(lines) if definition.match(text)]
    if not starts:
        only_line = linecache.getline(location.file, location.line)
        return Excerpt(location.file, location.function, {location.line: only_line})
    start = max((index for index in starts if index < location.line), default=starts[0])
    block = enumerate(inspect.getblock(lines[start:]), start + 1)
    return Excerpt(location.file, location.function, {number: text.rstrip() for number, text in block})


def excerpts_of(function: Function, kernel: Location) -> list[Excerpt]:
    """The kernel first, then its callees in the order of their first use."""
    frames = [frame for op in function.body.walk() if op.location for frame in op.location.chain()]
    excerpts: list[Excerpt] = []
    shown: set[Line] = set()
    for frame in (kernel, *frames):
        if Line(frame.file, frame.line) not in shown:
            excerpts.append(_excerpt(frame))
            shown.update(Line(frame.file, number) for number in (frame.line, *excerpts[-1].lines))
    return excerpts
