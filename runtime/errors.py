"""The errors that a launch can raise, under the names that code written for Triton imports."""

from ..backends.interface import MissingDriver
from ..compiler.ir import CompilationError, ExecutionError, OutOfResources

InterpreterError = ExecutionError


class AutotunerError(RuntimeError):
    """An autotuner has no configuration to choose."""


class PTXASError(RuntimeError):
    """Never raised: libraries name it among the failures that they catch."""


__all__ = ["AutotunerError", "CompilationError", "InterpreterError", "MissingDriver", "OutOfResources", "PTXASError"]
