"""The hooks that libraries set in `triton.knobs`, to hear of each compilation, each load and each launch."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .. import hooks

if TYPE_CHECKING:
    from .compiled import CompiledKernel

Listener = Callable[..., Any]


class HookChain:
    """Functions that are called in turn: last first, if it is `reversed`."""

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Listener] = []
        self.reversed = reversed

    def add(self, func: Listener) -> None:
        if func not in self.calls:
            self.calls.append(func)
            _watch_launches_if_needed()

    def remove(self, func: Listener) -> None:
        if func in self.calls:
            self.calls.remove(func)
            _watch_launches_if_needed()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for call in self.calls[:: -1 if self.reversed else 1]:
            call(*args, **kwargs)


LISTENERS: dict[str, Listener | None] = {
    **{name: HookChain() for name in ("launch_enter_hook", "kernel_load_start_hook", "kernel_load_end_hook")},
    "launch_exit_hook": HookChain(reversed=True),
    **dict.fromkeys(("jit_cache_hook", "jit_post_compile_hook", "listener")),
}


def set_listener(name: str, listener: Listener | None) -> None:
    LISTENERS[name] = listener
    _watch_launches_if_needed()


def _is_set(name: str) -> bool:
    listener = LISTENERS[name]
    return bool(listener.calls) if isinstance(listener, HookChain) else listener is not None


def _tell(name: str, /, *args: Any, **kwargs: Any) -> Any:
    listener = LISTENERS[name]
    return None if listener is None else listener(*args, **kwargs)


class LazyDict:
    """What a launch's hooks receive. The kernel's own `launch_metadata` may be slow, so it runs only in `get`."""

    def __init__(self, data: dict[str, Any], extra: Callable[[], Mapping[str, Any]] = dict) -> None:
        self.data, self._extra = data, extra

    def get(self) -> dict[str, Any]:
        self.data, self._extra = {**self.data, **self._extra()}, dict
        return self.data


def _announce_launch(launch: hooks.PendingLaunch, proceed: Callable[[], None]) -> None:
    metadata = launch.compiled.launch_metadata(launch.grid, None, *launch.arguments.values())
    _tell("launch_enter_hook", metadata)
    proceed()
    _tell("launch_exit_hook", metadata)


def _watch_launches_if_needed() -> None:
    """Only while somebody listens, since a watched launch leaves the fast path."""
    if _announce_launch in hooks.HOOKS:
        hooks.HOOKS.remove(_announce_launch)
    if _is_set("launch_enter_hook") or _is_set("launch_exit_hook"):
        hooks.HOOKS.append(_announce_launch)


@contextmanager
def loading(compiled: CompiledKernel) -> Iterator[None]:
    _tell("kernel_load_start_hook", None, None, compiled.name, {}, compiled.hash)
    yield
    _tell("kernel_load_end_hook", None, None, compiled.name, {}, compiled.hash)


def serialize_specialization_data(
    name: str, signature: Any, constants: Any, attrs: Any, options: Any, key: Any, target: Any = None
) -> str:
    """A specialisation as JSON, for logs. A value that JSON lacks appears as its `repr`."""
    fields = {"name": name, "signature": signature, "options": options, "key": key, "target": target}
    for label, table in ("constant", constants), ("attrs", attrs):
        fields |= {f"{label}_keys": list(table), f"{label}_vals": list(table.values())}
    return json.dumps(fields, default=repr)


def _jit_hook_arguments(compiled: CompiledKernel, is_warmup: bool) -> dict[str, Any]:
    kernel, source, options = compiled.kernel, compiled.src, vars(compiled.build.options)
    data = serialize_specialization_data(
        compiled.name, source.signature, source.constants, source.attrs, options, compiled.hash, compiled.target.name
    )
    details = {"key": compiled.hash, "signature": source.signature, "constants": source.constants, **options}
    return {
        "key": compiled.hash,
        "repr": f"{compiled.name}({', '.join(f'{name}: {kind}' for name, kind in source.signature.items())})",
        "fn": SimpleNamespace(module=kernel.__module__, name=kernel.fn.__qualname__, jit_function=kernel),
        "compile": details | {"configs": [source.attrs], "specialization_data": data, "is_warmup": is_warmup},
        "is_manual_warmup": is_warmup,
        "already_compiled": False,
    }


@contextmanager
def compiling(compiled: CompiledKernel, is_warmup: bool) -> Iterator[None]:
    """Around the first time that a specialisation's binary is needed, whether it is compiled or read from the disk."""
    if _is_set("jit_cache_hook") and _tell("jit_cache_hook", **_jit_hook_arguments(compiled, is_warmup)):
        raise NotImplementedError(f"jit_cache_hook asked to skip {compiled.name}, but a hook here can only watch")
    start, cache_hit = time.perf_counter(), compiled.build.is_done()
    yield
    if _is_set("listener"):
        total = round((time.perf_counter() - start) * 1e6)
        times = SimpleNamespace(total=total, total_lowering=total, ir_initialization=0, store_results=0)
        metadata = compiled.metadata._asdict()
        _tell("listener", src=compiled.src, metadata=metadata, metadata_group={}, times=times, cache_hit=cache_hit)
    if _is_set("jit_post_compile_hook"):
        _tell("jit_post_compile_hook", **_jit_hook_arguments(compiled, is_warmup))
