"""What the compiler tells a kernel's author of its decisions: words for people, and a cause for code."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from .errors import Location


class Cause(enum.StrEnum):
    """Why code is slower than it might be. The values are stored in bundles and in the disk cache."""

    NOT_ADJACENT = enum.auto()  # of an access: its elements are not known to be neighbours
    UNALIGNED_ROWS = enum.auto()
    RAGGED_MASK = enum.auto()
    ONE_STAGE = enum.auto()  # of a load that is not pipelined
    OVERWRITTEN = enum.auto()  # likewise: a store may change what it reads
    NO_REGISTERS = enum.auto()  # likewise
    NO_MATRIX_INSTRUCTION = enum.auto()
    OTHER = enum.auto()  # one that no code asks for


class Reason(str):
    """Words that carry their cause from where it is found to the remark. Formatting would drop it, so use `because`;
    the tests refuse any other way (tests/conftest.py)."""

    cause: Cause | None = None
    is_pipelined = False


def reason(cause: Cause, text: str) -> Reason:
    made = Reason(text)
    made.cause = cause
    return made


def because(outcome: str, why: str) -> Reason:
    """For an outcome that is slower than another."""
    return reason(isinstance(why, Reason) and why.cause or Cause.OTHER, f"{outcome}: {why!s}")


def pipelined(text: str) -> Reason:
    """For a load that is under way before the iteration that needs it."""
    made = Reason(text)
    made.is_pipelined = True
    return made


@dataclass(frozen=True)
class Remark:
    """A decision of the compiler. Its `text` may be reworded at any time, so code goes by the other fields."""

    topic: str
    text: str
    location: Location | None
    cause: Cause | None = None  # None where nothing stood in the compiler's way
    is_pipelined: bool = False  # of a load

    @classmethod
    def saying(cls, topic: str, text: str, location: Location | None) -> Remark:
        known = text if isinstance(text, Reason) else Reason(text)
        return cls(topic, str(text), location, known.cause, known.is_pipelined)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Remark:
        """An earlier release stored no cause, and a later one may store a cause that this one lacks."""
        stored = fields.get("cause")
        cause = next((each for each in Cause if each == stored), Cause.OTHER) if stored else None
        location = Location.from_dict(fields["location"])
        return cls(fields["topic"], fields["text"], location, cause, bool(fields.get("is_pipelined")))
