"""The globals that a kernel read while it was traced. Its binary is stale once one of them is rebound."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...language.semantics.source import SourceFunction
from ...language.semantics.values import Composite

_PACKAGE = __name__.partition(".")[0]
_OUR_IMPORTS = sys.stdlib_module_names | {_PACKAGE, "torch"}  # where the functions in our modules come from


def is_ours(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == _PACKAGE


def is_users_function(value: Any) -> bool:
    """Libraries assign such functions into our modules, as in `tl.math.tanh = their_tanh`."""
    if not isinstance(value, SourceFunction | types.FunctionType):
        return False
    return (value.__module__ or "").partition(".")[0] not in _OUR_IMPORTS


@dataclass(frozen=True, eq=False)
class Dependency:
    """A global, an attribute or a closure's variable, with the value that it had."""

    namespace: Mapping[str, Any] | types.CellType | _Attributes
    name: str
    value: Any


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions, each once."""
    return tuple(dict.fromkeys(name for inner in codes_in(code) for name in inner.co_names))


class _Attributes:
    """An object's attributes as a namespace, for those that its own dictionary lacks: slots, and its class's values."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> object:
        return getattr(self.owner, name, self)


class Dependencies:
    def __init__(self) -> None:
        self.found: dict[tuple[int, str], Dependency] = {}
        self._functions: set[Any] = set()
        self._asked: dict[tuple[int, str], Any] = {}  # holds each owner, so that its id stays its own

    def read(self, namespace: Mapping[str, Any] | types.CellType, name: str) -> Any:
        if isinstance(namespace, types.CellType):
            if namespace == types.CellType():
                raise NameError(f"`{name}` has no value yet in the enclosing function")
            value = namespace.cell_contents
        else:
            value = namespace[name]
        self.found[id(namespace), name] = Dependency(namespace, name, value)
        return value

    def note_attribute(self, owner: Any, name: str) -> None:
        if is_ours(owner.__name__ if isinstance(owner, types.ModuleType) else type(owner).__module__):
            members = getattr(owner, "__dict__", {})
            if name in members and (is_users_function(owner) or is_users_function(members[name])):
                self.read(members, name)
            return
        if isinstance(owner, Composite) and name in vars(owner):  # a field never changes
            return
        holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
        holder = next((holder for holder in holders if name in getattr(holder, "__dict__", ())), None)
        if holder is None or getattr(holder, "__module__", "") == "builtins":
            return
        if (id(owner), name) in self._asked:
            return
        self._asked[id(owner), name], member = owner, vars(holder)[name]
        is_data = isinstance(member, types.MemberDescriptorType) or not hasattr(member, "__get__")
        if is_data and holder is not owner and not isinstance(owner, tuple):
            attributes = _Attributes(owner)
            self.found[id(attributes), name] = Dependency(attributes, name, attributes[name])
            return
        self.found.setdefault((id(holder), name), Dependency(vars(holder), name, member))
        # A property or a method is not traced, and may read any attribute that it names.
        code = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(code) and not isinstance(owner, types.ModuleType):
            self.note_call(code)
            for other in names_in(code.__code__):
                self.note_attribute(owner, other)

    def note_call(self, callee: Any) -> None:
        """Python that runs at compile time is not traced, so every global that it names counts as read."""
        function = inspect.unwrap(getattr(callee, "__func__", callee))
        if not inspect.isfunction(function) or is_ours(function.__module__) or function in self._functions:
            return
        self._functions.add(function)
        names, cells = names_in(function.__code__), function.__closure__ or ()
        values = [self.read(function.__globals__, name) for name in names if name in function.__globals__]
        values += [self.read(c, name) for c, name in zip(cells, function.__code__.co_freevars) if c != types.CellType()]
        for owner in [value for value in values if isinstance(value, types.ModuleType | type)]:
            for name in vars(owner).keys() & names:
                self.note_attribute(owner, name)
                values.append(vars(owner)[name])
        for value in values:
            if inspect.isfunction(value) and (value.__module__ == function.__module__ or hasattr(value, "fn")):
                self.note_call(value)
