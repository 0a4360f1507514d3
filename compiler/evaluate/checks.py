"""Which checks the interpreter and the simulators make: the switches of `tw.checking`, and the variable behind them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, fields

VARIABLE = "TILEWRIGHT_CHECK"


@dataclass(frozen=True)
class Checks:
    views: bool = True
    hints: bool = True
    overflow: bool = True
    collisions: bool = True
    races: bool = False


_SWITCHES: ContextVar[Mapping[str, bool] | None] = ContextVar("checks", default=None)


def _switches() -> Mapping[str, bool]:
    """Those that the user has set."""
    if (chosen := _SWITCHES.get()) is not None:
        return chosen
    names, words = [field.name for field in fields(Checks)], os.environ.get(VARIABLE, "").replace(",", " ").split()
    for word in words:
        if word.removeprefix("no-") not in names:
            raise ValueError(f"{VARIABLE} has {word!r}; it takes {', '.join(names)}, each with or without `no-`")
    return {word.removeprefix("no-"): not word.startswith("no-") for word in words}


def current_checks() -> Checks:
    return Checks(**_switches())


def checks_asked_for() -> list[str]:
    """Those that the user has switched on, as against those that are on by default."""
    return [name for name, is_on in _switches().items() if is_on]


@contextmanager
def switched(given: Mapping[str, bool]) -> Iterator[None]:
    """With none given, it asks for all that are on."""
    token = _SWITCHES.set({**_switches(), **(given or asdict(current_checks()))})
    try:
        yield
    finally:
        _SWITCHES.reset(token)
