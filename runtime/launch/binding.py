"""`kernel.device_caches`, with which a library works out, ahead of any launch, which arguments share a binary."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .arguments import constant_key


class DeviceCache(NamedTuple):
    kernels: dict[Any, Any]  # the specialisations so far
    keys: dict[Any, str]  # for `compute_cache_key`
    target: Any
    backend: None
    # (*args, **kwargs) -> the arguments by name, what each is specialised on, and the options
    binder: Callable[..., tuple[dict[str, Any], list[Any], dict[str, Any]]]


def compute_cache_key(keys: dict[Any, str], specialization: Sequence[Any], options: Mapping[str, Any]) -> str:
    """Text that is the same for two of a binder's answers only if they compile alike."""
    given = tuple(specialization), constant_key(sorted(options.items()))
    return keys.setdefault(given, f"{len(keys)}: {specialization} {dict(options)}")
