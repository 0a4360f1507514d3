"""Calls a vendor's Python bindings of the kind whose functions return a status and then their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def checked(api: Callable[[], Any]) -> Callable[..., Any]:
    """`call(name, *args)`, which gives the first result or raises. `api` imports the bindings, on the first call."""

    def call(name: str, *args: Any) -> Any:
        status, *results = getattr(api(), name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None

    return call
