"""Stands in for Triton at each place where Inductor reaches for it, but only during one of our compiles.

The stand-ins are installed once and stay. Each asks a context variable whether the compile is ours, and otherwise calls
what it replaced, so other compiles, on this thread or another, run as they always did.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ..alias.modules import resolve
from ..runtime import Config
from ..runtime.autotuning.timing import do_bench
from ..runtime.pytorch import internals
from .choices import mark_reuse
from .corrections import CORRECTIONS

_IS_OURS: ContextVar[bool] = ContextVar("compiling for Tilewright", default=False)
_KERNEL_IMPORTS = f"\nfrom {__package__}.prelude import *\n"  # a template may indent the first line
_WRAPPER_IMPORTS = f"from {__package__}.prelude import AsyncCompile, tl, triton"


@contextlib.contextmanager
def active() -> Iterator[None]:
    _install()
    token = _IS_OURS.set(True)
    try:
        yield
    finally:
        _IS_OURS.reset(token)


def _override(name: str, ours: Callable[..., Any]) -> None:
    def make(member: Any) -> Any:
        is_decorated = isinstance(member, classmethod | staticmethod)
        theirs = member.__func__ if is_decorated else member

        def either(*args: Any, **kwargs: Any) -> Any:
            return (ours if _IS_OURS.get() else theirs)(*args, **kwargs)

        for attribute in ("cache_clear", "cache_info", "clear_cache"):
            if hasattr(theirs, attribute):
                setattr(either, attribute, getattr(theirs, attribute))
        return type(member)(either) if is_decorated else either

    internals.replace(name, make)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    if level == 0 and name.partition(".")[0] == "triton":
        module = resolve(name)
        return module if fromlist else resolve("triton")
    return builtins.__import__(name, globals, locals, fromlist, level)


def _copy(function: Any, code: types.CodeType, **changed_globals: Any) -> Callable[..., Any]:
    scope = function.__globals__ | changed_globals
    copy = types.FunctionType(code, scope, argdefs=function.__defaults__, closure=function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _importing_tilewright(function: Any) -> Callable[..., Any]:
    """A copy in whose body `import triton` gives Tilewright."""
    return _copy(function, function.__code__, __builtins__=vars(builtins) | {"__import__": _import})


def _flex_attention_by_template() -> Callable[..., Any]:
    """Inductor's lowering begins by sending CPU tensors to C++. In this copy no device is taken for the CPU."""
    lowering = inspect.unwrap(internals.lower_flex_attention)
    if "cpu" not in lowering.__code__.co_consts:
        raise internals.UnsupportedPyTorch("the lowering of flex_attention that was expected")
    constants = tuple("no device" if constant == "cpu" else constant for constant in lowering.__code__.co_consts)
    return _copy(lowering, lowering.__code__.replace(co_consts=constants))


def _split_flex_decoding(on_a_gpu: Callable[..., int], batch: int, heads: int, keys: int) -> int:
    """Among how many programs the keys of one head are shared. Inductor asks a GPU, whatever the device is."""
    if set(internals.V.graph.device_types) - {"cpu"}:
        return on_a_gpu(batch, heads, keys)
    return max(1, 2 * torch.get_num_threads() // max(1, batch * heads))


def _write_wrapper_imports(wrapper: Any) -> None:
    for line in _WRAPPER_IMPORTS, internals.V.graph.device_ops.import_get_raw_stream_as("get_raw_stream"):
        if not wrapper.imports.contains(line):
            wrapper.imports.writeline(line)


@functools.cache
def _install() -> None:
    for name in internals.FOR_INDUCTOR:  # fail before anything is replaced
        getattr(internals, name)
    _flex_attention_by_template()
    for name, correction in CORRECTIONS.items():
        _override(name, functools.partial(correction, getattr(internals, name)))
    flex_attention = _flex_attention_by_template()  # a copy, with the globals as they are by now
    _override("kernel_imports", lambda cls: _KERNEL_IMPORTS)
    _override("write_wrapper_imports", _write_wrapper_imports)
    _override("compiler_hash", lambda: "tilewright")
    _override("scheduler_has_triton", lambda: True)
    _override("padding_has_triton", lambda: True)
    _override("TemplateConfig", Config)
    _override("default_stages", lambda: 2 if torch.version.hip else 3)
    _override("lower_flex_attention_to_cpp", flex_attention)
    _override("split_flex_decoding", functools.partial(_split_flex_decoding, internals.split_flex_decoding))
    _override("mark_reuse", functools.partial(mark_reuse, internals.mark_reuse))
    for name in "write_split_scan", "time_fusion", "time_combination":
        _override(name, _importing_tilewright(getattr(internals, name)))
    internals.replace("gpu_timer", lambda timer: property(lambda own: do_bench if _IS_OURS.get() else timer.func(own)))
