"""Atomic loads and stores, and waiting for a value, with which programs signal to each other."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from . import reductions
from .debugging import debug_barrier
from .memory import atomic_access
from .semantics.promotion import cast, convert, is_number, to_tensor
from .semantics.source import jit
from .semantics.tracing import tracer
from .semantics.values import method, one_of, show, tensor, unwrap


def _order(sem: Any, default: str) -> str:
    return one_of(sem, {None: default, default: default, "relaxed": "relaxed"}, "sem")


@method
def atomic_load(pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> tensor:
    """Read each element in one piece, by default with acquire order. A masked element is 0."""
    return atomic_access("load", pointer, 0, mask, _order(sem, "acquire"), scope)


@method
def atomic_store(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> None:
    """Write each element in one piece, by default with release order: after all of the program's earlier accesses."""
    order = _order(sem, "release")
    if order == "release" and to_tensor(pointer).numel > 1:  # before a single element, the compiler puts one itself
        debug_barrier()
    atomic_access("store", pointer, val, mask, order, scope)


def _now() -> tensor:
    target = tracer().target
    if target.vendor == "intel":
        raise ValueError(f"timeout_ns needs a clock, which kernels on {target.name} lack: give None or 0")
    return tensor(tracer().op("clock"))


@jit
def _poll(pointer: Any, expected: Any, waiting: Any, sem: Any, scope: Any, timeout: Any) -> Any:
    start, in_time = None if timeout is None else _now(), True
    while in_time & (reductions.max(waiting) if waiting.shape else waiting) != 0:
        waiting &= atomic_load(pointer, waiting, sem, scope) != expected
        if timeout is not None:
            in_time = _now() - start < timeout
    return ~waiting


@method
def atomic_poll(
    pointer: Any, expected_value: Any, sem: Any = None, scope: Any = None, timeout_ns: Any = None
) -> tensor:
    """Wait until each element has been seen to equal `expected_value`, or time is up. Returns which of them were."""
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr() or not pointer.dtype.element_ty.is_int():
        raise TypeError(f"atomic_poll takes pointers to integers, not {show(pointer)}")
    expected, timeout = convert(expected_value, pointer.dtype.element_ty), unwrap(timeout_ns)
    if timeout is not None:
        is_scalar_integer = to_tensor(timeout).type.is_int()
        if not is_scalar_integer or is_number(timeout) and timeout < 0:
            raise ValueError(f"timeout_ns must be one integer that is not negative, not {show(timeout)}")
        timeout = cast(timeout, t.uint64)
    found = atomic_load(pointer, None, sem, scope) == expected
    if timeout is not None and timeout.handle.constant == 0:
        return found
    return _poll(pointer, expected, ~found, sem, scope, timeout)
