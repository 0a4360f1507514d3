"""A fingerprint of a kernel's source and all that it names, taken without tracing, and the same in any process."""

from __future__ import annotations

import dis
import enum
import inspect
import math
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...compiler.frontend import Dependency, Known
from ...compiler.frontend.dependencies import codes_in, is_ours, is_users_function, names_in
from ...compiler.ir import Parameter
from ...compiler.ir.types import Type
from ...language.semantics.aggregates import Aggregate
from ...language.semantics.source import SourceFunction
from ...language.semantics.values import Composite, constexpr
from .fingerprints import Place, digest, exact

_PLAIN = (types.NoneType, bool, int, float, str, Parameter, Known, torch.dtype, torch.device)
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
# With one of these a kernel can read what no fingerprint sees, or has something to say each time that it is traced.
_REFLECTION, CHATTER = {"getattr", "hasattr"}, "static_print"


def _stable_name(module: str) -> str:
    """Programs saved by `torch.export` hold fingerprints, so these must not change when a module of ours moves."""
    return module.replace(".language.semantics.", ".language.")


@lru_cache(maxsize=4096)
def _globals_in(outer: types.CodeType) -> tuple[str, ...]:
    """It may miss a global in a function with very many names, which `SourceFingerprint.explains` then notices."""
    names = []
    for code in codes_in(outer):
        raw = code.co_code  # `dis` would take longer than tracing does
        indices = {argument >> 1 for op, argument in zip(raw[::2], raw[1::2]) if op == _LOAD_GLOBAL}
        names += [code.co_names[index] for index in sorted(indices)]
    return tuple(names)


def captured(fn: types.FunctionType) -> Iterator[Dependency]:
    for name in _globals_in(fn.__code__):
        if name in fn.__globals__:
            yield Dependency(fn.__globals__, name, fn.__globals__[name])
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        if cell != types.CellType():
            yield Dependency(cell, name, cell.cell_contents)


def _patches(module: types.ModuleType, names: Sequence[str]) -> list[Dependency]:
    """The user's functions that `names` can reach in a module of ours."""
    found, modules = [], [module]
    for members in map(vars, modules):
        for name in filter(members.__contains__, names):
            if is_users_function(value := members[name]):
                found.append(Dependency(members, name, value))
            elif isinstance(value, types.ModuleType) and is_ours(value.__name__) and value not in modules:
                modules.append(value)
    return found


def _stable_source(function: SourceFunction) -> str:
    """Saved programs hold the fingerprints of our own functions, so the docstrings that they gain are left out."""
    is_marked = is_ours(function.fn.__module__) and "# not hashed" in function.src
    return re.sub(r'(?m)^ *""".*"""  # not hashed\n', "", function.src) if is_marked else function.src


class SourceFingerprint:
    """`text` is a hash of the values. Some, such as a class or plain Python code, cannot be pinned down by any text:
    they are opaque, and matter only if the kernel turns out to use them."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.pinned: dict[tuple[int, str], Dependency] = {}
        self.places: list[Place] = []  # of each function
        self._seen: dict[Any, int] = {}
        self._names: set[str] = set()
        self._has_foreign_module = False
        text, self._is_pinned = self._all(values)
        self.text = digest(text)

    def explains(self, traced: Iterable[Dependency]) -> bool:
        """Whether `text` fixes all that a trace read, so that any kernel with the same text traces alike."""
        if not self._is_pinned or CHATTER in self._names or (self._has_foreign_module and self._names & _REFLECTION):
            return False
        return all(
            (id(found.namespace), found.name) in self.pinned or found.namespace is vars(math) for found in traced
        )

    def _all(self, values: Iterable[Any], names: Sequence[str] = ()) -> tuple[Any, bool]:
        parts = [self._describe(value, names) for value in values]
        return [text for text, _ in parts], all(is_pinned for _, is_pinned in parts)

    def _describe(self, value: Any, names: Sequence[str]) -> tuple[Any, bool]:
        """Words for a value, and whether they pin it down. `names` are the attributes that may be asked of it."""
        if type(value) in _PLAIN or isinstance(value, Type | np.generic):
            return (type(value).__name__, exact(value)), True
        if isinstance(value, constexpr):
            return self._describe(value.value, names)
        if isinstance(value, tuple | list):
            text, is_pinned = self._all(value, names)
            return (type(value).__name__, text), is_pinned and type(value) in (tuple, list, torch.Size)
        if isinstance(value, Aggregate):
            return self._all([type(value), *value.__parts__()])
        if isinstance(value, type) and issubclass(value, Aggregate):
            methods = [m for cls in value.__mro__ for m in vars(cls).values() if isinstance(m, SourceFunction)]
            return (value.__name__, self._all(methods)[0]), False
        if isinstance(value, Composite):
            return self._all(value.__parts__())
        if isinstance(value, enum.Enum):
            return repr(value), is_ours(type(value).__module__)
        if isinstance(value, types.ModuleType):
            return self._module(value, names)
        if isinstance(value, SourceFunction) and not value.in_library:
            return self._function(value.fn, _stable_source(value))
        home, name = getattr(value, "__module__", None), getattr(value, "__name__", type(value).__name__)
        if isinstance(home, str) and (is_ours(home) or home == "math"):
            return (_stable_name(home), name), getattr(sys.modules.get(home), name, None) is value
        if isinstance(value, types.FunctionType):
            inner = inspect.unwrap(getattr(value, "fn", value))  # a constexpr_function may wrap any callable
            code = getattr(inner, "__code__", value.__code__)
            return (name, code.co_code, code.co_names, [c for c in code.co_consts if type(c) in _PLAIN]), False
        return str(name), False

    def _is_known_by_name(self, module: types.ModuleType, names: Sequence[str]) -> bool:
        return is_ours(module.__name__)

    def _module(self, module: types.ModuleType, names: Sequence[str]) -> tuple[Any, bool]:
        if self._is_known_by_name(module, names):
            patches = self._followed(_patches(module, names), names)
            return (module.__name__, patches) if patches else module.__name__, True
        self._has_foreign_module = True
        members, text = vars(module), []
        if (module, *names) not in self._seen:
            self._seen[module, *names] = len(self._seen)
            text = self._followed(
                [Dependency(members, name, members[name]) for name in names if name in members], names
            )
        return (module.__name__, text), "__getattr__" not in members and type(module) is types.ModuleType

    def _function(self, fn: types.FunctionType, source: str) -> tuple[Any, bool]:
        defaults, is_pinned = self._all([*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()])
        if fn in self._seen:
            return self._seen[fn], is_pinned
        self._seen[fn] = len(self._seen)
        names, dependencies = self._named_by(fn)
        self._names.update(names)
        first_line = fn.__code__.co_firstlineno
        self.places.append(Place(fn.__code__.co_filename, first_line, first_line + source.rstrip().count("\n")))
        return (fn.__name__, source, defaults, self._followed(dependencies, names)), is_pinned

    def _named_by(self, fn: types.FunctionType) -> tuple[Sequence[str], Iterable[Dependency]]:
        return names_in(fn.__code__), captured(fn)

    def _followed(self, dependencies: Iterable[Dependency], names: Sequence[str]) -> list[Any]:
        return [self._follow(dependency, names) for dependency in dependencies]

    def _follow(self, dependency: Dependency, names: Sequence[str]) -> Any:
        text, is_pinned = self._describe(dependency.value, names)
        if is_pinned:
            self.pinned[id(dependency.namespace), dependency.name] = dependency
        return dependency.name, text, is_pinned
