"""The errors that a launch can raise, under the names that code written for Triton imports."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from ..backends.interface import MissingDriver
from ..compiler.ir import CompilationError, ExecutionError, OutOfResources
from ..compiler.ir.errors import CompileTimeAssertionFailure, TilewrightError  # noqa: F401

InterpreterError, TritonError = ExecutionError, TilewrightError


class AutotunerError(TilewrightError, RuntimeError):
    """An autotuner has no configuration to choose."""


class BundleError(ValueError):
    """A file is not a bundle that this release can read: it is damaged, or of a later version."""


class NotCompiled(RuntimeError):
    """A launch would have to compile or to tune, and TILEWRIGHT_NO_COMPILE=1 forbids it."""


class PTXASError(TilewrightError, RuntimeError):
    """Never raised: libraries name it among the failures that they catch."""


__all__ = [
    "AutotunerError",
    "BundleError",
    "NotCompiled",
    "CompilationError",
    "InterpreterError",
    "MissingDriver",
    "OutOfResources",
    "PTXASError",
]


def advice(name: str, choices: Iterable[str]) -> str:
    """What to write in place of a name that is not among `choices`."""
    by_spelling = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), by_spelling, n=1)
    return f"did you mean `{by_spelling[close[0]]}`?" if close else f"the choices are {', '.join(by_spelling.values())}"


def warn(message: str) -> None:
    """A warning at the user's own line, however many of our frames lie between."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "tilewright.").startswith("tilewright."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
