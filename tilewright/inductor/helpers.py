"""Inductor's `triton_helpers`, the `@jit` functions that generated kernels call, loaded once more as our kernels."""

from __future__ import annotations

import builtins
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import language as tl
from ..alias.modules import resolve
from ..language.extra import libdevice
from ..language.standard import _log2
from ..runtime import JITFunction
from ..runtime.pytorch import internals
from .online_softmax import online_softmax_combine

# It takes all that it needs of Triton from one module beside it.
_TRITON_COMPAT = types.SimpleNamespace(
    triton=resolve("triton"),
    tl=tl,
    math=tl.math,
    libdevice=libdevice,
    JITFunction=JITFunction,
    _log2=_log2,
    builtins_use_semantic_kwarg=False,
)
_FILE = internals.triton_helpers.__file__
SOURCE = Path(_FILE).read_text()


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0) -> Any:
    return _TRITON_COMPAT if name == "triton_compat" else builtins.__import__(name, globals, locals, fromlist, level)


def _load() -> types.ModuleType:
    module = types.ModuleType("inductor_helpers")
    vars(module).update(__package__=internals.triton_helpers.__package__)
    vars(module).update(__builtins__=vars(builtins) | {"__import__": _import})
    try:
        exec(compile(SOURCE, _FILE, "exec", dont_inherit=True), vars(module))
    except ImportError as error:
        raise internals.UnsupportedPyTorch(f"the triton_helpers that was expected ({error})") from error
    vars(module).update(set_driver_to_cpu=lambda: None, set_driver_to_gpu=lambda: None)
    if getattr(vars(module).get("online_softmax_combine"), "arg_names", None) == online_softmax_combine.arg_names:
        vars(module).update(online_softmax_combine=online_softmax_combine)
    return module


triton_helpers = _load()
