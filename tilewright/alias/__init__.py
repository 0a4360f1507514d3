"""`alias_triton`: `import triton` gives Tilewright to everyone but PyTorch and Triton itself.

`sys.modules` cannot serve two packages under one name, so the alias stands in front of it, at each of Python's ways
to a module, and answers by who is asking.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch._C._dynamo import eval_frame

from .importers import asking_package
from .modules import MODULES, resolve

# Inductor's generated modules are named under `torch` too.
_OWNERS = frozenset({"torch", "functorch", "triton"})
# These import a name and then take it from sys.modules, so they can only have what stands there.
_READERS = frozenset({"pickle", "dill", "cloudpickle", "_pytest"})


def _is_triton(name: object) -> bool:
    return isinstance(name, str) and (name == "triton" or name.startswith("triton."))


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        version = resolve("triton").__version__
        return f"Metadata-Version: 2.1\nName: triton\nVersion: {version}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[2] / path


class _Alias:
    def __init__(self) -> None:
        self._real_exists = bool(sys.modules.get("triton") or importlib.util.find_spec("triton"))
        self._python_import = builtins.__import__
        self._python_find_spec = importlib.util.find_spec
        self._python_import_by_name = vars(importlib)["_bootstrap"]._gcd_import

    def install(self) -> None:
        # After a graph break, torch.compile would set about tracing these as if they were part of the user's model.
        skip = eval_frame._FrameAction.SKIP
        for hook in self._import, self._import_by_name, self._find_spec, self.find_distributions:
            eval_frame.set_code_exec_strategy(hook.__code__, eval_frame._FrameExecStrategy(skip, skip))
        MODULES.real_exists = self._real_exists
        self._ours("triton")
        vars(builtins)["__import__"] = self._import
        vars(importlib.util)["find_spec"] = self._find_spec
        # Beneath `import_module`, so as to reach the modules that have already imported that function by name.
        vars(importlib)["_bootstrap"]._gcd_import = self._import_by_name
        sys.meta_path.insert(0, self)

    def _wants_ours(self, reads_sys_modules: bool = False) -> bool:
        package = asking_package()
        if package in _OWNERS:
            return False
        return not (self._real_exists and (reads_sys_modules or package in _READERS))

    def _ours(self, name: str) -> ModuleType:
        module = resolve(name)
        if not self._real_exists:
            sys.modules[name] = module
        return module

    def _require_real(self) -> None:
        if not self._real_exists:
            raise ModuleNotFoundError("No module named 'triton'", name="triton")

    def _import_child(self, name: str, child: str) -> None:
        """Left to itself, Python would look last in sys.modules, where the real Triton's submodule may stand."""
        try:
            self._ours(f"{name}.{child}")
        except ModuleNotFoundError:
            message = f"cannot import name {child!r} from {name!r}, for which Tilewright stands in"
            raise ImportError(message, name=name) from None

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level == 0 and _is_triton(name):
            # An empty list, where a statement passes None or a tuple, is the mark of C code's PyImport_Import.
            if self._wants_ours(reads_sys_modules=fromlist == [] and globals is not None):
                module = self._ours(name)
                for child in fromlist or ():
                    if child != "*" and not hasattr(module, child):
                        self._import_child(name, child)
                return module if fromlist else resolve("triton")
            self._require_real()
        return self._python_import(name, globals, locals, fromlist, level)

    def _import_by_name(self, name: str, package: str | None = None, level: int = 0) -> ModuleType:
        absolute = importlib.util.resolve_name("." * level + name, package) if level else name
        if _is_triton(absolute):
            if self._wants_ours():
                return self._ours(absolute)
            self._require_real()
        return self._python_import_by_name(name, package, level)

    def _find_spec(self, name: str, package: str | None = None) -> ModuleSpec | None:
        if _is_triton(name):
            if self._wants_ours():
                with suppress(ModuleNotFoundError):
                    return self._ours(name).__spec__
                return None
            if not self._real_exists:
                return None
        return self._python_find_spec(name, package)

    # As an entry of sys.meta_path it finds no modules, only the distribution whose version libraries look up.

    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def invalidate_caches(self) -> None:
        pass

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == "triton" and self._wants_ours():
            yield _Distribution()


@lru_cache(maxsize=1)
def alias_triton(version: str | None = None) -> None:
    """From now on `import triton` gives Tilewright, so that libraries written for Triton run unedited.

    Call it before importing them. PyTorch, the code that it generates and Triton itself still get the real Triton,
    or none if none is installed. Libraries choose their code by `triton.__version__`, which is 3.9.0 until a call gives
    another `version`. The language is the same for all.
    """
    if version is not None:
        if not isinstance(version, str) or not re.fullmatch(r"\d+\.\d+(\.\d+)?[\w.+]*", version):
            raise ValueError(f"version must be a string such as '3.6.0', not {version!r}")
        vars(resolve("triton"))["__version__"] = version
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        _Alias().install()
