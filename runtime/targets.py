"""The target that the user has asked for, if any."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..backends import registry

_CHOSEN: ContextVar[str | None] = ContextVar("target", default=None)


@contextmanager
def target(name: str) -> Iterator[None]:
    """Inside, launches on CPU tensors run this target's code in the simulator."""
    registry.by_name(name)
    token = _CHOSEN.set(name)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def chosen_target() -> str | None:
    return _CHOSEN.get() or os.environ.get("TILEWRIGHT_TARGET")
