"""Imports a vendor's Python bindings, and calls those whose functions return a status and then their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .interface import MissingDriver


@contextmanager
def importing(vendor: str, package: str, module: str) -> Iterator[None]:
    """Around the import of `module`. Tells a package that is absent from one that is there and does not load."""
    try:
        yield
    except Exception as error:  # a binary that was built for other libraries fails in many ways
        need = f"launching on an {vendor} GPU needs {package}"
        remedy = f"pip install 'tilewright[{vendor.lower()}]'"
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise MissingDriver(f"{need}: {remedy}") from None
        raise MissingDriver(
            f"{need}, but importing it failed with {type(error).__name__}: {error}. "
            f"Its release must suit the GPU runtime that PyTorch uses ({remedy})"
        ) from error


def checked(api: Callable[[], Any]) -> Callable[..., Any]:
    """`call(name, *args)`, which gives the first result or raises. `api` imports the bindings, on the first call."""

    def call(name: str, *args: Any) -> Any:
        status, *results = getattr(api(), name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None

    return call
