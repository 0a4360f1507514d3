"""Source locations, and the errors that point at them."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from typing import Any

_LONGEST_QUOTE = 60  # characters


def quoted(source: str, otherwise: str) -> str:
    """A piece of the user's source in backticks, if it is short enough for a sentence."""
    return f"`{source}`" if 0 < len(source) <= _LONGEST_QUOTE else otherwise


@dataclass(frozen=True)
class Location:
    """A span of one line of the user's source. Columns count UTF-8 bytes, as Python's parser does."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: Location | None = None
    in_library: bool = False

    @staticmethod
    def from_dict(fields: dict[str, Any] | None) -> Location | None:
        """The inverse of `dataclasses.asdict`."""
        if not fields:
            return None
        own = {name: value for name, value in fields.items() if name != "caller"}
        return Location(**own, caller=Location.from_dict(fields["caller"]))

    def chain(self) -> list[Location]:
        """The calls that led here, outermost first, without the frames of Tilewright's own library."""
        frames, frame = [], self
        while frame.caller is not None:
            frames.append(frame)
            frame = frame.caller
        return [frame, *(inner for inner in reversed(frames) if not inner.in_library)]

    @property
    def user(self) -> Location:
        """The innermost line that the user wrote."""
        return self.chain()[-1]

    def quoted(self, otherwise: str) -> str:
        """The user's own expression in backticks, if it is short and its file can be read."""
        user = self.user
        raw = linecache.getline(user.file, user.line).encode()[user.column : user.end_column]
        return quoted(raw.decode(errors="ignore"), otherwise)

    def excerpt(self) -> str:
        head = f'  File "{self.file}", line {self.line}, in {self.function}'
        raw = linecache.getline(self.file, self.line).rstrip().encode()
        if not raw:
            return head
        before = raw[: self.column].decode(errors="ignore").lstrip()
        marked = raw[self.column : self.end_column or None].decode(errors="ignore")
        return f"{head}\n    {raw.decode().lstrip()}\n    {' ' * len(before)}{'^' * max(1, len(marked))}"

    def __str__(self) -> str:
        return f"{self.user.file}:{self.user.line}"


class TilewrightError(Exception):
    """The base of the errors about a kernel, as against those about a launch's arguments."""


class LocatedError(TilewrightError):
    """An error whose message shows the user's line, with a caret and the chain of calls."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message, self.location = message, location

    def __str__(self) -> str:
        frames = [frame.excerpt() for frame in self.location.chain()] if self.location else []
        if len(frames) > 10:
            frames[5:-5] = [f"  ... {len(frames) - 10} more calls ..."]
        return "\n".join([self.message, *frames])


class CompilationError(LocatedError):
    """A mistake in a kernel's source."""


class CompileTimeAssertionFailure(CompilationError):
    """A `static_assert` is false. An autotuner takes it to mean that one configuration does not suit."""


class ExecutionError(LocatedError, RuntimeError):
    """A fault that the interpreter or the simulator found while running a kernel."""


# The unit and the remedy, for the resources that are not counted for each thread.
_RESOURCES = {
    "shared memory": (" bytes", "smaller tiles: they do not fit at any num_stages"),
    "threads": ("", "a lower num_warps"),
}


class OutOfResources(TilewrightError):
    """A kernel needs more of something than its target has."""

    def __init__(self, required: int, limit: int, name: str) -> None:
        super().__init__(required, limit, name)
        self.required, self.limit, self.name = required, limit, name

    def __str__(self) -> str:
        unit, remedy = _RESOURCES.get(self.name, ("", "smaller tiles, or a higher num_warps"))
        return (
            f"the kernel is over this target's limit on {self.name}: "
            f"it needs {self.required}{unit}, and may have {self.limit}. Use {remedy}"
        )


class InvalidIR(Exception):
    """The compiler built IR that breaks its own rules. This is never the user's mistake."""
