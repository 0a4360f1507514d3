"""Tilewright: a block-program compiler for Triton-style kernels.

Names are imported on first use, because pytest loads this package's plugin into every run, with or without kernels.
PYTEST_DONT_REWRITE keeps pytest from warning, when a script imports this package and then calls `pytest.main`.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import inductor as inductor
    from . import knobs as knobs
    from . import language as language
    from . import ops as ops
    from . import runtime as runtime
    from . import testing as testing
    from . import tools as tools
    from .alias import alias_triton as alias_triton
    from .compiler.ir import CompilationError as CompilationError
    from .compiler.ir import ExecutionError as ExecutionError
    from .compiler.ir import OutOfResources as OutOfResources
    from .explanation import explain as explain
    from .language.semantics.aggregates import aggregate as aggregate
    from .language.semantics.source import constexpr_function as constexpr_function
    from .language.semantics.source import must_use_result as must_use_result
    from .runtime import Config as Config
    from .runtime import InterpreterError as InterpreterError
    from .runtime import JITFunction as JITFunction
    from .runtime import KernelInterface as KernelInterface
    from .runtime import MockTensor as MockTensor
    from .runtime import TensorWrapper as TensorWrapper
    from .runtime import autotune as autotune
    from .runtime import heuristics as heuristics
    from .runtime import reinterpret as reinterpret
    from .runtime.bundles.building import compile_only as compile_only
    from .runtime.bundles.serving import load_bundle as load_bundle
    from .runtime.checking import checking as checking
    from .runtime.driver import set_allocator as set_allocator
    from .runtime.errors import BundleError as BundleError
    from .runtime.errors import NotCompiled as NotCompiled
    from .runtime.jit import jit as jit
    from .runtime.sizes import cdiv as cdiv
    from .runtime.sizes import next_power_of_2 as next_power_of_2
    from .runtime.targets import target as target

__version__ = "0.1.0"

if not os.path.isdir(os.path.join(__path__[0], "runtime")):  # a checkout without the links to the folders at the top
    __path__.append(os.path.dirname(__path__[0]))

_SUBMODULES = ("backends", "compiler", "inductor", "knobs", "language", "ops", "runtime", "testing", "tools")
_NAMES_BY_MODULE = {
    ".alias": "alias_triton",
    ".compiler.ir": "CompilationError ExecutionError OutOfResources",
    ".explanation": "explain",
    ".language.semantics.aggregates": "aggregate",
    ".language.semantics.source": "constexpr_function must_use_result",
    ".runtime": "Config InterpreterError JITFunction KernelInterface MockTensor TensorWrapper",
    ".runtime.autotuner": "autotune heuristics",
    ".runtime.bundles.building": "compile_only",
    ".runtime.bundles.serving": "load_bundle",
    ".runtime.checking": "checking",
    ".runtime.driver": "set_allocator",
    ".runtime.errors": "BundleError NotCompiled",
    ".runtime.jit": "jit reinterpret",
    ".runtime.sizes": "cdiv next_power_of_2",
    ".runtime.targets": "target",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def _import_on_first_use(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


if not TYPE_CHECKING:  # or a type checker would accept any name, however it was spelt
    __getattr__ = _import_on_first_use
    __all__ = sorted([*_HOMES, "language", "runtime", "testing", "tools"])

if "torch" in sys.modules:
    _import_on_first_use("runtime")  # `torch.export.load` looks for the operator that this registers
