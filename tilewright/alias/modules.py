"""Which module stands at each of Triton's import paths.

Most paths lead to Tilewright's module of the same name. Where the two packages are laid out differently, a view
gathers the names that libraries expect there.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

TRITON_VERSION = "3.9.0"
_PACKAGE = __name__.partition(".")[0]
_GLUON = "triton.experimental.gluon"

_ERRORS = dict.fromkeys(["CompilationError", "CompileTimeAssertionFailure", "TritonError"], ".runtime.errors")
_COMPILER = {
    "ASTSource": ".runtime.launch.signatures",
    "CompiledKernel": ".runtime.launch.compiled",
    "LazyDict": ".runtime.launch.listeners",
    "compile": ".alias.compiler",
}
# For each view, its names and the module of ours that has each.
_VIEWS: dict[str, dict[str, str]] = {
    # And all of Tilewright's; it is a view so that Tilewright keeps its own __version__.
    "triton": {"compile": ".alias.compiler", "AsyncCompileMode": ".alias.compiler", "TritonError": ".runtime.errors"},
    "triton.errors": {"TritonError": ".runtime.errors"},
    "triton.compiler": _ERRORS | _COMPILER,
    "triton.compiler.compiler": _COMPILER,
    "triton.compiler.errors": _ERRORS,
    "triton.backends": {"backends": ".alias.backends", "Backend": ".alias.backends"},
    "triton.backends.compiler": {"GPUTarget": ".language.target_info"},
    "triton.backends.nvidia": {},
    "triton.backends.nvidia.compiler": dict.fromkeys(["get_ptxas", "ptx_get_version"], ".alias.backends"),
    "triton._C": {},
    "triton._C.libtriton": {"get_cache_invalidating_env_vars": ".alias.backends"},
    "triton.experimental": {},
    # Empty: libraries import these at the top of files that seldom use them.
    "triton.profiler": {},
    "triton.tools.mxfp": {},
}


def _empty_package(path: str, look_up: Callable[[str], Any]) -> ModuleType:
    module = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
    vars(module)["__getattr__"] = look_up
    return module


class Modules:
    def __init__(self) -> None:
        self.real_exists = False
        self._found: dict[str, ModuleType] = {}

    def resolve(self, path: str) -> ModuleType:
        """The module for a dotted name that starts with `triton`."""
        if path not in self._found:
            is_gluon = f"{path}.".startswith(f"{_GLUON}.")
            self._found[path] = (self._view if path in _VIEWS else self._gluon if is_gluon else self._ours)(path)
        return self._found[path]

    def _look_up(self, path: str, name: str) -> Any:
        if f"{path}.{name}" in (*_VIEWS, _GLUON):
            return self.resolve(f"{path}.{name}")
        if name in _VIEWS[path]:
            return getattr(importlib.import_module(_VIEWS[path][name], _PACKAGE), name)
        if path == "triton" and hasattr(package := importlib.import_module(_PACKAGE), name):
            return getattr(package, name)
        raise AttributeError(
            f"module {path!r} has no attribute {name!r}: Tilewright, which stands in for it, lacks that"
        )

    def _view(self, path: str) -> ModuleType:
        view = _empty_package(path, partial(self._look_up, path))
        vars(view).update(__all__=list(_VIEWS[path]))
        parent, _, name = path.rpartition(".")
        if not parent:
            package = importlib.import_module(_PACKAGE)
            vars(view).update(__version__=TRITON_VERSION, __path__=package.__path__, __dir__=partial(dir, package))
            vars(view)["__all__"] += package.__all__
        elif parent not in _VIEWS:
            setattr(self.resolve(parent), name, view)
        return view

    def _gluon(self, path: str) -> ModuleType:
        if not self.real_exists:
            from . import gluon_placeholder

            module = _empty_package(path, partial(gluon_placeholder.look_up, path))
            if path != _GLUON:
                parent, _, name = path.rpartition(".")
                setattr(self.resolve(parent), name, module)
            return module
        from .gluon_handover import Handover, import_real

        real = import_real(path)
        if path != _GLUON:
            return real
        view = _empty_package(path, partial(getattr, real))
        vars(view)["jit"] = Handover().jit
        return view

    def _ours(self, path: str) -> ModuleType:
        parent, ours = path.rpartition(".")[0], _PACKAGE + path.removeprefix("triton")
        self.resolve(parent)
        if parent == "triton" or parent not in _VIEWS:
            try:
                return importlib.import_module(ours)
            except ModuleNotFoundError as error:
                if error.name != ours:
                    raise
        raise ModuleNotFoundError(
            f"No module named {path!r}: Tilewright, which stands in for Triton, lacks it", name=path
        )


MODULES = Modules()
resolve = MODULES.resolve
