"""Puts the compiler's remarks under the lines of source that they are about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..compiler.ir import Location, Remark
from ..compiler.ir.remarks import Cause
from .excerpts import Line, line_of

_TOPICS = ("dot", "tma", "block copy", "access", "pipeline", "conversion", "banks")  # in this order; others follow


@dataclass(frozen=True)
class Note:
    topic: str
    text: str
    cause: Cause | None = None


def _rank(remark: Remark) -> int:
    return _TOPICS.index(remark.topic) if remark.topic in _TOPICS else len(_TOPICS)


def _qualified(callers: dict[Note, set[int]]) -> Iterator[Note]:
    """A function's line may be reached by several calls. A note that holds for only some of them says which."""
    every_caller = set().union(*callers.values())
    for note, lines in callers.items():
        if lines == every_caller:
            yield note
        else:
            yield replace(note, text=f"{note.text} (when called from line {', '.join(map(str, sorted(lines)))})")


def notes_by_line(remarks: Sequence[Remark], kernel: Location) -> dict[Line, list[Note]]:
    callers: dict[Line, dict[Note, set[int]]] = defaultdict(lambda: defaultdict(set))
    for remark in sorted(remarks, key=_rank):
        location = remark.location or kernel
        callers[line_of(location)][Note(remark.topic, remark.text, remark.cause)].add(location.chain()[0].line)
    return {line: list(_qualified(by_note)) for line, by_note in callers.items()}
