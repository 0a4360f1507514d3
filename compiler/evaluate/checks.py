"""Which checks the interpreter and the simulators make: `tw.checking`, and the variable behind it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace

VARIABLE = "TILEWRIGHT_CHECK"


@dataclass(frozen=True)
class Checks:
    views: bool = True
    hints: bool = True
    overflow: bool = True
    races: bool = False


_CHOSEN: ContextVar[Checks | None] = ContextVar("checks", default=None)


def current_checks() -> Checks:
    if chosen := _CHOSEN.get():
        return chosen
    names, words = [field.name for field in fields(Checks)], os.environ.get(VARIABLE, "").replace(",", " ").split()
    for word in words:
        if word.removeprefix("no-") not in names:
            raise ValueError(f"{VARIABLE} has {word!r}; it takes {', '.join(names)}, each with or without `no-`")
    return Checks(**{word.removeprefix("no-"): not word.startswith("no-") for word in words})


@contextmanager
def checking(
    *, races: bool | None = None, views: bool | None = None, hints: bool | None = None, overflow: bool | None = None
) -> Iterator[None]:
    """Turn checks on or off for the interpreted and simulated launches inside. Only `races` is off by default.
    Without `views`, a pointer may reach the whole storage of its tensor."""
    given = {"races": races, "views": views, "hints": hints, "overflow": overflow}
    token = _CHOSEN.set(replace(current_checks(), **{name: on for name, on in given.items() if on is not None}))
    try:
        yield
    finally:
        _CHOSEN.reset(token)
