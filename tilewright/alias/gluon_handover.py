"""Hands Gluon kernels to the real Triton.

A file that was imported under the alias has Tilewright's `tl`, constants and helpers among its globals, and the real
compiler knows none of them. So a Gluon kernel sees its globals and its arguments through `Handover.translate`.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

from ..compiler.frontend.dependencies import is_ours, names_in
from ..compiler.ir import types as t
from ..language.semantics.aggregates import Aggregate
from ..language.semantics.source import SourceFunction
from ..language.semantics.values import constexpr, like
from ..runtime.wrappers import TensorWrapper


def import_real(name: str) -> ModuleType:
    """The alias answers an import from this module with the real Triton."""
    return importlib.import_module(name)


class Handover:
    def __init__(self) -> None:
        self.triton, self.tl = import_real("triton"), import_real("triton.language")
        self._made: dict[Any, Any] = {}
        self._plain_function = self._with_translation(self.triton.JITFunction)
        self._gluon_function = self._with_translation(
            import_real("triton.experimental.gluon._runtime").GluonJITFunction
        )

    def jit(self, fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
        """`gluon.jit`."""
        return partial(self._gluon_function, **settings) if fn is None else self._gluon_function(fn, **settings)

    def _with_translation(self, base: Any) -> Any:
        translate = self.translate

        class Function(base):
            def __init__(self, fn: Callable[..., Any], **settings: Any) -> None:
                fn.__annotations__ = {name: translate(kind) for name, kind in fn.__annotations__.items()}
                super().__init__(fn, **settings)
                del self.__dict__["__globals__"]  # helpers may be defined further down the file

            @cached_property
            def __globals__(self) -> dict[str, Any]:
                namespace = self.fn.__globals__
                # The annotations of local variables are compiled too, though Python itself never evaluates them.
                names = {*names_in(self.fn.__code__), *(name for name, x in namespace.items() if inspect.ismodule(x))}
                return namespace | {name: translate(namespace[name]) for name in names if name in namespace}

            def get_capture_scope(self) -> dict[str, Any]:
                closure = inspect.getclosurevars(self.fn).nonlocals
                return self.__globals__ | {name: translate(value) for name, value in closure.items()}

            def run(self, *args: Any, **kwargs: Any) -> Any:
                return super().run(*map(translate, args), **{name: translate(value) for name, value in kwargs.items()})

        return Function

    def translate(self, value: Any) -> Any:
        """The real Triton's counterpart of one of Tilewright's objects. Anything else stays as it is."""
        match value:
            case tuple() | list():
                return like(value, [self.translate(item) for item in value])
            case constexpr():
                return self.tl.constexpr(self.translate(value.value))
            case t.PointerType():
                return self.tl.pointer_type(self.translate(value.element_ty), const=value.is_const())
            case t.DType():
                return self.tl.dtype(value.name)
            case TensorWrapper():
                return self.triton.reinterpret(value.base, self.translate(value.dtype))
            case ModuleType():
                return self._module(value)
            case SourceFunction() | type() if not is_ours(value.__module__):
                return self._definition(value)
        if inspect.isfunction(value) and not is_ours(value.__module__):
            is_constexpr_function = hasattr(value, "extends_language") and hasattr(value, "fn")
            return self._constexpr_function(vars(value)["fn"]) if is_constexpr_function else value
        if callable(value) and is_ours(getattr(value, "__module__", None)) and hasattr(value, "__name__"):
            return getattr(self.tl, value.__name__, None) or getattr(self.triton, value.__name__, value)
        return value

    def _module(self, module: ModuleType) -> ModuleType:
        package, dot, path = module.__name__.partition(".")
        if not is_ours(package) and package != "triton":
            return module
        try:
            return import_real(f"triton{dot}{path}")
        except ModuleNotFoundError:
            return module

    def _definition(self, value: Any) -> Any:
        """A user's `@jit` function or class."""
        if isinstance(value, type) and not issubclass(value, Aggregate):
            return value
        if value not in self._made:
            self._made[value] = self._aggregate(value) if isinstance(value, type) else self._plain_function(value.fn)
        return self._made[value]

    def _constexpr_function(self, fn: FunctionType) -> Any:
        if fn not in self._made:
            namespace = dict(fn.__globals__)
            copy = FunctionType(fn.__code__, namespace, fn.__name__, fn.__defaults__, fn.__closure__)
            copy.__kwdefaults__ = fn.__kwdefaults__
            self._made[fn] = self.triton.constexpr_function(copy)  # first, since it may name itself
            namespace |= {name: self.translate(namespace[name]) for name in names_in(fn.__code__) if name in namespace}
        return self._made[fn]

    def _aggregate(self, made: type[Aggregate]) -> Any:
        written = made.__bases__[0]
        members = {
            name: self.translate(x) for name, x in vars(written).items() if name not in ("__dict__", "__weakref__")
        }
        members["__annotations__"] = {name: self.translate(kind) for name, kind in made._annotations.items()}
        bases = tuple(self.translate(base) for base in written.__bases__)
        return self.tl.core._aggregate(type(written.__name__, bases, members))
