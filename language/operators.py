"""Python's operators on tensors, and the elementwise functions that follow the same rules."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from ..compiler.ir import Value
from ..compiler.ir import types as t
from .semantics.promotion import broadcast_together, cast, is_number, promote, to_tensor, without_bf16
from .semantics.tracing import tracer
from .semantics.values import attach, known, method, tensor, unwrap


class PropagateNan(enum.Enum):
    """What `minimum`, `maximum` and `clamp` give when one operand is NaN: NaN with `ALL`, the other with `NONE`."""

    NONE = 0
    ALL = 0xFFFF


def primitive(name: str, *operands: tensor, **attrs: Any) -> tensor:
    """An elementwise operation on operands that already agree. Bools compute as one-bit unsigned integers."""
    b, handles = tracer(), [operand.handle for operand in operands]
    if handles[0].dtype is not t.int1 or name in ("and", "or", "xor", "eq", "ne", "select"):
        return tensor(b.op(name, *handles, **attrs))
    wide = b.op(name, *(b.cast(handle, t.uint8) for handle in handles))
    return tensor(wide if wide.dtype is t.int1 else b.ne(b.and_(wide, 1), 0))


def _is_pointer(value: Any) -> bool:
    return isinstance(value, tensor) and value.dtype.is_ptr()


def _integers(symbol: str, operands: list[tensor]) -> list[tensor]:
    if not operands[0].dtype.is_int():
        raise TypeError(f"{symbol} needs integers, not {operands[0].dtype}")
    return operands


def _move(pointer: tensor, offset: tensor) -> tensor:
    if not offset.dtype.is_int():
        raise TypeError(f"a pointer moves by an integer, not by {offset.dtype}")
    if offset.dtype.bits < 32:
        offset = cast(offset, t.int32)
    elif offset.dtype.is_int_unsigned():
        offset = cast(offset, t.int64)
    return primitive("offset", *broadcast_together(pointer, offset))


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """x + y."""
    if _is_pointer(x) or _is_pointer(y):
        return _move(*map(to_tensor, (x, y) if _is_pointer(x) else (y, x)))
    return primitive("add", *promote(x, y))


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """x - y."""
    if _is_pointer(x) and not _is_pointer(y):
        offset = to_tensor(y)
        return _move(x, negate(cast(offset, t.int64) if offset.dtype.is_int_unsigned() else offset))
    return primitive("sub", *promote(x, y))


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """x * y."""
    return primitive("mul", *promote(x, y))


def negate(x: tensor) -> tensor:
    return sub(False if x.dtype is t.int1 else 0, x)


def divide(x: Any, y: Any) -> tensor:
    operands = promote(x, y, division=True)
    if operands[0].dtype is not t.float64:
        operands = [cast(operand, t.float32) for operand in operands]
    return primitive("div", *operands)


def remainder(x: Any, y: Any) -> tensor:
    x, y = promote(x, y, division=True)
    if x.dtype.is_int():
        return primitive("rem", x, y)
    from .math import fmod  # the maths library is written with these operators

    return fmod(x, y)


def _shift_right(x: Any, y: Any) -> tensor:
    signed = to_tensor(y if is_number(unwrap(x)) else x).dtype.is_int_signed()
    x, y = _integers(">>", promote(x, y))
    same_bits = t.integer(x.dtype.bits, signed)
    return cast(primitive("shr", cast(x, same_bits), cast(y, same_bits)), x.dtype)


def _invert(x: tensor) -> tensor:
    _integers("~", [x])
    return tensor(tracer().xor(x.handle, -1))


def _comparison(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def compare(x: Any, y: Any) -> Any:
        if name in ("eq", "ne") and not (isinstance(y, tensor) or is_number(unwrap(y))):
            return name == "ne"
        # A pointer compares with a pointer, or for equality with 0. Anything else is a tensor passed for a number.
        is_null_test = name in ("eq", "ne") and is_number(unwrap(y)) and unwrap(y) == 0
        if _is_pointer(x) and (_is_pointer(y) or is_null_test):
            x, y = cast(x, t.uint64), cast(y, t.uint64)
        operands = promote(x, y, weak=False)
        return primitive(name, *(operands[::-1] if swapped else operands))

    return compare


def _integer_operator(name: str, symbol: str, division: bool = False) -> Callable[[Any, Any], tensor]:
    return lambda x, y: primitive(name, *_integers(symbol, promote(x, y, division=division)))


def _power(x: Any, y: Any) -> tensor:
    raise TypeError("** is not defined on run-time values: multiply, or use libdevice.pow")


_ARITHMETIC: dict[str, Callable[[Any, Any], tensor]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": divide,
    "floordiv": _integer_operator("quot", "//", division=True),
    "mod": remainder,
    "pow": _power,
    "and": _integer_operator("and", "&"),
    "or": _integer_operator("or", "|"),
    "xor": _integer_operator("xor", "^"),
    "lshift": _integer_operator("shl", "<<"),
    "rshift": _shift_right,
}


def _attach_operators() -> None:
    for name, function in _ARITHMETIC.items():
        attach(f"__{name}__", function)
        attach(f"__r{name}__", lambda y, x, function=function: function(x, y))
    for name in ("lt", "le", "eq", "ne"):
        attach(f"__{name}__", _comparison(name))
    attach("__gt__", _comparison("lt", swapped=True))
    attach("__ge__", _comparison("le", swapped=True))
    attach("__neg__", negate)
    attach("__pos__", to_tensor)
    attach("__invert__", _invert)


_attach_operators()


def truth(value: Any) -> tensor:
    return cast(value, t.int1)


@method
def logical_and(x: Any, y: Any) -> tensor:
    """Whether both are true, for each pair of elements."""
    return primitive("and", *broadcast_together(truth(x), truth(y)))


@method
def logical_or(x: Any, y: Any) -> tensor:
    """Whether either is true, for each pair of elements."""
    return primitive("or", *broadcast_together(truth(x), truth(y)))


def anywhere(mask: Value) -> Value:
    """Whether any element holds: a scalar, which can steer a branch or a loop."""
    b = tracer()
    if not mask.shape:
        return mask
    if mask.constant is not None:
        return b.constant(mask.constant, t.int1)
    flags = b.cast(mask, t.int32)
    while flags.shape:
        either = b.region([t.int32] * 2, lambda x, y: [b.max(x, y)])
        flags = b.emit("reduce", flags, regions=[either], axis=len(flags.shape) - 1).result
    return b.ne(flags, 0)


def where(condition: Any, x: Any, y: Any) -> tensor:
    """`x` where the condition holds, else `y`. Both are always computed."""
    if _is_pointer(x) and _is_pointer(y):
        if x.dtype != y.dtype:
            raise TypeError(f"cannot choose between {x.dtype} and {y.dtype}")
    else:
        x, y = promote(x, y)
    return primitive("select", *broadcast_together(truth(condition), x, y))


def _extreme(name: str, x: Any, y: Any, propagate_nan: PropagateNan) -> tensor:
    x, y = promote(without_bf16(x), without_bf16(y))
    result = primitive(name, x, y)
    if PropagateNan(known(propagate_nan, "propagate_nan")) is PropagateNan.ALL and x.dtype.is_floating():
        return where(x != x, x, where(y != y, y, result))
    return result


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The lesser of each pair of elements. A NaN is ignored, unless `propagate_nan` is `ALL`."""
    return _extreme("min", x, y, propagate_nan)


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The greater of each pair of elements. A NaN is ignored, unless `propagate_nan` is `ALL`."""
    return _extreme("max", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """x limited to the range from `min` to `max`."""
    x = to_tensor(x)
    if x.dtype.is_floating():
        min, max = (cast(bound, x.dtype) if is_number(bound) and x.dtype.bits > 16 else bound for bound in (min, max))
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


@method
def cdiv(x: Any, div: Any) -> Any:
    """x / div rounded up, for positive integers."""
    x, div = (value if is_number(value) else to_tensor(value) for value in unwrap((x, div)))
    return (x + (div - 1)) // div


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[tensor, tensor]:
    """Where the element numbered like (i, j) in row order lands when bands of `size_g` rows go column by column."""
    number, band_size = to_tensor(i) * size_j + j, size_g * size_j
    first_row, within = number // band_size * size_g, number % band_size
    rows = minimum(size_i - first_row, size_g)
    return first_row + within % rows, within // rows
