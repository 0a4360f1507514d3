"""`tw.checking`, and the error for a launch that is asked for a check which its target cannot make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..compiler.evaluate.checks import VARIABLE, checks_asked_for, switched
from ..compiler.ir import CompilationError
from . import hooks


@contextmanager
def checking(
    *,
    races: bool | None = None,
    views: bool | None = None,
    hints: bool | None = None,
    overflow: bool | None = None,
    collisions: bool | None = None,
) -> Iterator[None]:
    """Turn checks on or off for the interpreted and simulated launches inside. Only `races` is off by default.
    Without `views`, a pointer may reach the whole storage of its tensor.

    Turning one on, or giving no switch, asks for checks. A launch on `cpu` or on a real GPU is then an error.
    """
    given = {"races": races, "views": views, "hints": hints, "overflow": overflow, "collisions": collisions}
    asked_outside = checks_asked_for()
    with switched({name: is_on for name, is_on in given.items() if is_on is not None}):
        # A fast path would not ask. While there is any hook, launches neither take one nor leave one behind.
        with hooks.intercept(lambda _, proceed: proceed()) if asked_outside or checks_asked_for() else nullcontext():
            yield


def refuse_unchecked_launch(kernel: str, device: object) -> None:
    """For a launch that is about to run as machine code."""
    if asked := checks_asked_for():
        raise CompilationError(
            f"tw.checking or {VARIABLE} asks to check {', '.join(asked)}, but {kernel} would run on {device} as "
            'machine code, which checks nothing: launch it on CPU tensors, under tw.target("interpreter") or a '
            "simulated target"
        )
