"""Which module stands at each of Triton's import paths.

Most paths lead to Tilewright's module of the same name. Where the two packages are laid out differently, a view
gathers the names that libraries expect there.
"""

from __future__ import annotations

import importlib
import importlib.util
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

TRITON_VERSION = "3.6.0"
_PACKAGE = __name__.partition(".")[0]

_ERROR = {"CompilationError": ".compiler.ir"}
_KERNEL = {"CompiledKernel": ".runtime.launch.compiled"}
# For each view, its names and the module of ours that has each.
_VIEWS: dict[str, dict[str, str]] = {
    "triton": {},  # and all of Tilewright's; it is a view so that Tilewright keeps its own __version__
    "triton.compiler": _ERROR | _KERNEL,
    "triton.compiler.compiler": _KERNEL,
    "triton.compiler.errors": _ERROR,
    "triton.backends": {},
    "triton.backends.compiler": {"GPUTarget": ".language.target_info"},
    # Empty: libraries import these at the top of files that seldom use them. Gluon is left out on purpose, because
    # libraries take its presence as leave to define Gluon kernels, and do without it otherwise.
    "triton.experimental": {},
    "triton.profiler": {},
    "triton.tools.mxfp": {},
    "triton._C": {},
}


def _look_up(path: str, name: str) -> Any:
    if f"{path}.{name}" in _VIEWS:
        return resolve(f"{path}.{name}")
    if name in _VIEWS[path]:
        return getattr(importlib.import_module(_VIEWS[path][name], _PACKAGE), name)
    if path == "triton" and hasattr(package := importlib.import_module(_PACKAGE), name):
        return getattr(package, name)
    raise AttributeError(f"module {path!r} has no attribute {name!r}: Tilewright, which stands in for it, lacks that")


def _make_view(path: str) -> ModuleType:
    view = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
    vars(view).update(__getattr__=partial(_look_up, path), __all__=list(_VIEWS[path]))
    parent, _, name = path.rpartition(".")
    if not parent:
        package = importlib.import_module(_PACKAGE)
        vars(view).update(__version__=TRITON_VERSION, __path__=package.__path__, __all__=package.__all__)
        vars(view).update(__dir__=partial(dir, package))
    elif parent not in _VIEWS:
        setattr(resolve(parent), name, view)
    return view


@cache
def resolve(path: str) -> ModuleType:
    """The module for a dotted name that starts with `triton`."""
    if path in _VIEWS:
        return _make_view(path)
    parent, ours = path.rpartition(".")[0], _PACKAGE + path.removeprefix("triton")
    resolve(parent)
    if parent == "triton" or parent not in _VIEWS:
        try:
            return importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
    raise ModuleNotFoundError(f"No module named {path!r}: Tilewright, which stands in for Triton, lacks it", name=path)
