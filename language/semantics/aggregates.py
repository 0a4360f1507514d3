"""`@aggregate`: a user's class whose instances hold tensors and constants, and so may cross loops and branches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from .promotion import is_number, to_tensor
from .source import SourceFunction
from .values import Composite, constexpr, known, show, tensor, unwrap

T = TypeVar("T")


@dataclass(frozen=True)
class aggregate_type:
    base_cls: type
    fields: tuple[tuple[str, Any], ...]


class Aggregate(Composite):
    """Each field is set once, by `__init__`."""

    __triton_aggregate__ = True
    _annotations: ClassVar[dict[str, Any]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind, missing = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        defaults = {name: getattr(type(self), name, missing) for name in self._annotations}
        given = inspect.Signature([inspect.Parameter(name, kind) for name in defaults]).bind_partial(*args, **kwargs)
        for name, value in (defaults | given.arguments).items():
            if value is not missing:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = type(self).__name__
        if name not in self._annotations:
            raise AttributeError(f"{owner} has no field `{name}`: declare it in the class, as in `{name}: tl.tensor`")
        if "_is_complete" in vars(self):
            raise AttributeError(f"a {owner} never changes: make another with tl.aggregate_replace")
        vars(self)[name] = _checked(unwrap(value), self._annotations[name], f"{owner}.{name}")

    def __parts__(self) -> list[Any]:
        return [vars(self)[name] for name in self._annotations]

    def __with_parts__(self, parts: list[Any]) -> Aggregate:
        copy = object.__new__(type(self))  # the class's own `__init__` may take anything
        vars(copy).update(zip(self._annotations, parts), _is_complete=True)
        return copy

    @property
    def type(self) -> aggregate_type:
        from ..dtypes import type_of

        return aggregate_type(self.__class__, tuple(zip(self._annotations, map(type_of, self.__parts__()))))

    def __repr__(self) -> str:
        fields = (f"{name}={show(unwrap(vars(self).get(name)))}" for name in self._annotations)
        return f"{self.__class__.__name__}({', '.join(fields)})"


def _checked(value: Any, annotation: Any, field: str) -> Any:
    """The annotation may still be text, in a module that postpones annotations."""
    kind = annotation.rpartition(".")[2] if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    if kind == "constexpr":
        return constexpr(known(value, field))
    if kind == "tensor" and is_number(value):
        return to_tensor(value)
    if kind == "tensor" and not isinstance(value, tensor):
        raise TypeError(f"{field} is declared as a tl.tensor, but was given {show(value)}")
    return value


def _as_method(function: SourceFunction) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def aggregate(cls: type[T]) -> type[T]:
    """Make a class usable in kernels. Its annotations are its fields, and its methods are `@jit` functions."""
    annotations = {name: kind for base in cls.__mro__[::-1] for name, kind in inspect.get_annotations(base).items()}
    annotations.pop("_annotations", None)
    construct: Any = Aggregate.__init__ if cls.__init__ is object.__init__ else inspect.unwrap(cls.__init__)
    if isinstance(cls.__init__, SourceFunction):
        raise TypeError(f"{cls.__name__}.__init__ cannot be a @jit function: leave it out, or make it plain Python")

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        compiler = dict.fromkeys(inspect.signature(construct).parameters.keys() & {"_semantic", "_generator"})
        construct(self, *args, **compiler | kwargs)
        if type(self) is made:  # and not a subclass, whose own `__init__` has called this one
            if unset := [name for name in annotations if name not in vars(self)]:
                raise TypeError(f"{cls.__name__} was given no value for its field `{unset[0]}`")
            vars(self)["_is_complete"] = True

    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    # Python itself looks up operators such as `__add__`, and binds only plain functions.
    members |= {n: _as_method(m) for n, m in vars(cls).items() if n.startswith("__") and isinstance(m, SourceFunction)}
    members |= {"__init__": __init__, "_annotations": annotations, "__aggregate_fields__": tuple(annotations)}
    made = type(cls.__name__, (cls,) if issubclass(cls, Aggregate) else (cls, Aggregate), members)
    vars(__init__)["__wrapped__"] = construct
    return made


def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an aggregate, with other values in the fields that are named."""
    if not isinstance(instance, Aggregate):
        raise TypeError(f"aggregate_replace takes an instance of an @aggregate class, not {show(instance)}")
    copy = instance.__with_parts__(instance.__parts__())
    del vars(copy)["_is_complete"]
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy.__with_parts__(copy.__parts__())
