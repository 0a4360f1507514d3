"""The values of a kernel: run-time tensors, compile-time constants, and structures of both."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from ...compiler.ir import Value
from ...compiler.ir.types import Shape, Type

F = TypeVar("F", bound=Callable[..., Any])


class tensor:
    """A run-time scalar or tile. Its operators and methods are attached by the modules that define them."""

    __slots__ = ("handle",)
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    def __init__(self, handle: Value, type: Type | None = None) -> None:
        if not isinstance(handle, Value):
            raise TypeError("tl.tensor is the type of a kernel's values: make one with tl.full, tl.arange or tl.load")
        self.handle = handle

    @property
    def type(self) -> Type:
        """Its dtype and shape together."""
        return self.handle.type

    @property
    def dtype(self) -> Any:
        """The type of one element."""
        return self.handle.type.scalar

    @property
    def shape(self) -> Shape:
        """Its size along each axis, known at compile time; () for a scalar."""
        return self.handle.type.shape

    @property
    def numel(self) -> int:
        """How many elements it has."""
        return self.handle.type.numel

    def __bool__(self) -> bool:
        raise TypeError(f"a run-time {self.type} has no truth value at compile time")

    def __index__(self) -> int:
        return operator.index(known(self, "a number that Python computes with"))

    def __float__(self) -> float:
        return float(known(self, "a number that Python computes with"))

    def __iter__(self) -> Any:
        raise TypeError(f"a run-time {self.type} cannot be iterated over or unpacked")

    def __repr__(self) -> str:
        return f"<run-time {self.type}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> tensor: ...
        def __add__(self, other: Any) -> Any: ...
        def __invert__(self) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lshift__ = __rlshift__ = __add__
        __rshift__ = __rrshift__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __add__
        __neg__ = __invert__


def attach(name: str, attribute: object, owner: type = tensor) -> None:
    """Give tensors an attribute whose code is in a module that imports this one."""
    setattr(owner, name, attribute)


def method(function: F) -> F:
    """Make `function(x, ...)` available as `x.function(...)` too."""
    attach(function.__name__, function)
    return function


class Composite:
    """The base of frozen dataclasses whose fields hold tensors, so that they can cross loops and branches.

    Users' aggregates derive from it, so its methods have names that no field of theirs would.
    """

    def __parts__(self) -> list[Any]:
        """Its fields, in the order in which its class takes them."""
        return list(vars(self).values())

    def __with_parts__(self, parts: list[Any]) -> Composite:
        return type(self)(*parts)


class constexpr:
    """Marks a parameter or a global as known at compile time. Inside a kernel it is just its Python value."""

    def __init__(self, value: Any) -> None:
        self.value = unwrap(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def logical_and(self, other: Any) -> constexpr:
        """`self and other`, as a constexpr."""
        return constexpr(self.value and unwrap(other))

    def logical_or(self, other: Any) -> constexpr:
        """`self or other`, as a constexpr."""
        return constexpr(self.value or unwrap(other))

    def __class_getitem__(cls, item: Any) -> type:
        return cls


def unwrap(value: Any) -> Any:
    """A value without `constexpr` wrappers, and with tuples for lists."""
    if not isinstance(value, (constexpr, tuple, list)):
        return value
    if isinstance(value, constexpr):
        return value.value
    return getattr(value, "_make", tuple)([unwrap(item) for item in value])


def show(value: Any) -> str:
    """A value, for an error message."""
    if isinstance(value, tensor):
        return f"a run-time {value.type}"
    if isinstance(value, types.ModuleType):
        return f"the module {value.__name__}"
    if callable(value) and hasattr(value, "__name__"):
        return f"the {'class' if isinstance(value, type) else 'function'} {value.__name__.lstrip('_')}"
    if isinstance(value, tuple | list):
        ending = ", ..." if len(value) > 8 else "," if len(value) == 1 else ""
        return f"({', '.join(map(show, value[:8]))}{ending})"
    return f"a {type(value).__name__}" if type(value).__repr__ is object.__repr__ else repr(value)


def sequence(value: Any) -> tuple[Any, ...]:
    """An argument that is a tuple, a list or a single item, as a tuple."""
    value = unwrap(value)
    return value if isinstance(value, tuple) else (value,)


def like(sequence: Any, items: list[Any]) -> Any:
    """`items` in the same kind of tuple or list as `sequence`, named tuples included."""
    return getattr(sequence, "_make", type(sequence))(items)


def _give_constexpr_its_operators() -> None:
    def forward(apply: Callable[..., Any], wrap: Callable[[Any], Any], reflected: bool = False) -> Any:
        return lambda *operands: wrap(apply(*unwrap(operands[::-1] if reflected else operands)))

    for name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
        setattr(constexpr, f"__{name}__", forward(getattr(operator, f"__{name}__"), constexpr))
        setattr(constexpr, f"__r{name}__", forward(getattr(operator, f"__{name}__"), constexpr, reflected=True))
    for name in "neg pos invert lt le gt ge eq ne getitem".split():
        setattr(constexpr, f"__{name}__", forward(getattr(operator, name), constexpr))
    conversions: list[Any] = [bool, int, float, operator.index, iter]
    for convert in conversions:
        setattr(constexpr, f"__{convert.__name__}__", forward(convert, unwrap))


_give_constexpr_its_operators()


def known(value: Any, what: str) -> Any:
    """The Python value of something that must be known at compile time."""
    value = unwrap(value)
    if not isinstance(value, tensor):
        return value
    if value.shape or value.handle.constant is None:
        raise TypeError(f"{what} must be known at compile time (a tl.constexpr), but is a run-time {value.type}")
    return value.handle.constant


def known_int(value: Any, what: str) -> int:
    if value.__class__ is int:
        return value
    value = known(value, what)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {show(value)}")
    return operator.index(value)


def known_axis(axis: Any, rank: int) -> int:
    axis = known_int(axis, "the axis")
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not exist in a tile with {rank} axes")
    return axis % rank


def known_dtype(dtype: Any) -> Any:
    dtype = unwrap(dtype)
    if not isinstance(dtype, Type):
        raise TypeError(f"expected a dtype such as tl.float32, not {show(dtype)}")
    return dtype.scalar


def one_of(value: Any, choices: dict[Any, Any], what: str) -> Any:
    """What `choices` maps a keyword argument's value to."""
    value = known(value, what)
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {show(value)}")
    return choices[value]


def is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 0


MAX_TILE_ELEMENTS = 1 << 20  # with each size rounded up to a power of two


def known_shape(shape: Any) -> Shape:
    """A tile's shape from a sequence of sizes, or from the arguments of a call such as `reshape(x, 4, 8)`."""
    shape = sequence(shape)
    while len(shape) == 1 and isinstance(shape[0], tuple):
        shape = shape[0]
    sizes = tuple(known_int(size, "a tile's size") for size in shape)
    count = 1
    for size in sizes:
        if size < 1:
            raise ValueError(f"a tile's sizes must be positive, but the shape is {list(sizes)}")
        count *= next_power_of_2(size)
    if count > MAX_TILE_ELEMENTS:
        raise ValueError(f"a tile of shape {list(sizes)} takes {count} elements; the limit is {MAX_TILE_ELEMENTS}")
    return sizes
