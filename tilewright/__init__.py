"""Tilewright: a block-program compiler for Triton-style kernels.

Names are imported on first use, because pytest loads this package's plugin into every run, with or without kernels.
PYTEST_DONT_REWRITE keeps pytest from warning, when a script imports this package and then calls `pytest.main`.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import inductor, knobs, language, ops, runtime, testing, tools  # noqa: F401
    from .alias import alias_triton  # noqa: F401
    from .compiler.evaluate.checks import checking  # noqa: F401
    from .compiler.ir import CompilationError, ExecutionError, OutOfResources  # noqa: F401
    from .explanation import explain  # noqa: F401
    from .language.semantics.aggregates import aggregate  # noqa: F401
    from .language.semantics.source import constexpr_function, must_use_result  # noqa: F401
    from .runtime import Config, JITFunction, KernelInterface, autotune, heuristics, reinterpret  # noqa: F401
    from .runtime.bundles.building import compile_only  # noqa: F401
    from .runtime.bundles.serving import load_bundle  # noqa: F401
    from .runtime.driver import set_allocator  # noqa: F401
    from .runtime.errors import BundleError, NotCompiled  # noqa: F401
    from .runtime.jit import jit  # noqa: F401
    from .runtime.sizes import cdiv, next_power_of_2  # noqa: F401
    from .runtime.targets import target  # noqa: F401

__version__ = "0.1.0"

if not os.path.isdir(os.path.join(__path__[0], "runtime")):  # a checkout without the links to the folders at the top
    __path__.append(os.path.dirname(__path__[0]))

_SUBMODULES = ("backends", "compiler", "inductor", "knobs", "language", "ops", "runtime", "testing", "tools")
_NAMES_BY_MODULE = {
    ".alias": "alias_triton",
    ".compiler.evaluate.checks": "checking",
    ".compiler.ir": "CompilationError ExecutionError OutOfResources",
    ".explanation": "explain",
    ".language.semantics.aggregates": "aggregate",
    ".language.semantics.source": "constexpr_function must_use_result",
    ".runtime": "Config InterpreterError JITFunction KernelInterface MockTensor TensorWrapper",
    ".runtime.autotuner": "autotune heuristics",
    ".runtime.bundles.building": "compile_only",
    ".runtime.bundles.serving": "load_bundle",
    ".runtime.driver": "set_allocator",
    ".runtime.errors": "BundleError NotCompiled",
    ".runtime.jit": "jit reinterpret",
    ".runtime.sizes": "cdiv next_power_of_2",
    ".runtime.targets": "target",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = sorted([*_HOMES, "language", "runtime", "testing", "tools"])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


if "torch" in sys.modules:
    __getattr__("runtime")  # `torch.export.load` looks for the operator that this registers
