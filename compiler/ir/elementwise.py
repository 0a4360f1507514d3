"""Operations on each element alone. They mean the same on scalars, on tiles and on a lane's registers.

Operands have one shape, and signedness is in the type. Nothing traps: division by zero and a cast of a float that
is out of range give an unspecified value. Float `add`, `sub` and `mul` may contract to FMA unless marked `exact`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .core import Op, Value, broken, define, require
from .numbers import Array, decode, encode, fused_multiply_add, held_as_bits, storage
from .schema import Schema, optional, takes
from .types import Type, int1

if TYPE_CHECKING:
    from .builder import Builder

COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "min", "max", "eq", "ne", "mulhi"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_INTEGER, _FLOAT = ("int", "uint"), ("float",)
_UNARY, _BINARY = takes("source"), takes("left right")
_FUSABLE = takes("left right", exact=optional(bool))


def _arithmetic(
    name: str, schema: Schema, kinds: tuple[str, ...], meaning: Callable[..., Array], fold: Any = None
) -> None:
    def infer(op: Op) -> list[Type]:
        type = op.operands[0].type
        for value in op.operands[1:]:
            if value.type is not type and value.type != type:
                raise broken(op, "operands must have one type")
        if type.scalar.kind not in kinds:
            raise broken(op, f"operands must be {' or '.join(kinds)}")
        if type.scalar is int1 and name not in ("and", "or", "xor", "eq", "ne"):
            raise broken(op, "bools have only logic")
        return [type.with_element_ty(int1) if name in COMPARISONS else type]

    def evaluate(op: Op, *arrays: Array) -> Array:
        dtype = op.operands[0].dtype
        if not held_as_bits(dtype):
            return meaning(*arrays)
        result = meaning(*(decode(array, dtype) for array in arrays))
        return result if name in COMPARISONS else encode(result, dtype)

    define(name, infer, schema, evaluate=evaluate, fold=fold, elementwise=True)


def _rules(neutral: int | None = None, absorbing: int | None = None, idempotent: bool = False) -> Any:
    """Folding from an integer operator's neutral and absorbing right operands, where -1 stands for all ones."""

    def fold(b: Builder, op: Op) -> Value | None:
        left, right = op.operands
        if op.name in COMMUTATIVE and left.constant is not None:
            left, right = right, left
        if idempotent and left is right:
            return left
        if right.constant is None:
            return None
        if left.dtype.is_floating():
            return left if neutral == 1 == right.constant else None
        modulus = 1 << left.dtype.bits
        if neutral is not None and (right.constant - neutral) % modulus == 0:
            return left
        return right if absorbing is not None and (right.constant - absorbing) % modulus == 0 else None

    return fold


def _remainder(x: Array, y: Array) -> Array:
    return np.fmod(x, np.where((y == 0) | (y == -1), y.dtype.type(1), y))


def _quotient(x: Array, y: Array) -> Array:
    return (x - _remainder(x, y)) // np.where(y == 0, y.dtype.type(1), y)


def _high_product(x: Array, y: Array) -> Array:
    product = np.asarray(x).astype(object) * np.asarray(y).astype(object)
    return np.asarray(product >> 8 * x.itemsize, object).astype(x.dtype)


def _in_double(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """NumPy's own fp32 functions round differently from one processor to the next."""
    return lambda x: function(x.astype("f8")).astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    smeared = x.view(f"u{x.itemsize}")
    for step in range(int(math.log2(8 * x.itemsize))):
        smeared = smeared | smeared >> (1 << step)
    return np.bitwise_count(~smeared).astype(x.dtype)


_arithmetic("add", _FUSABLE, _INTEGER + _FLOAT, np.add, _rules(neutral=0))
_arithmetic("sub", _FUSABLE, _INTEGER + _FLOAT, np.subtract, _rules(neutral=0))
_arithmetic("mul", _FUSABLE, _INTEGER + _FLOAT, np.multiply, _rules(neutral=1, absorbing=0))
_arithmetic("min", _BINARY, _INTEGER + _FLOAT, np.fmin, _rules(idempotent=True))  # a NaN loses to a number
_arithmetic("max", _BINARY, _INTEGER + _FLOAT, np.fmax, _rules(idempotent=True))
_arithmetic("quot", _BINARY, _INTEGER, _quotient, _rules(neutral=1))  # truncates toward zero
# It takes the dividend's sign. A `masked` one matters only where the dividend is below the divisor: see unwrap.py.
_arithmetic("rem", takes("left right", masked=optional(bool)), _INTEGER, _remainder)
_arithmetic("mulhi", _BINARY, ("uint",), _high_product)
_arithmetic("and", _BINARY, _INTEGER, np.bitwise_and, _rules(neutral=-1, absorbing=0, idempotent=True))
_arithmetic("or", _BINARY, _INTEGER, np.bitwise_or, _rules(neutral=0, absorbing=-1, idempotent=True))
_arithmetic("xor", _BINARY, _INTEGER, np.bitwise_xor, _rules(neutral=0))
_arithmetic("shl", _BINARY, _INTEGER, np.left_shift, _rules(neutral=0))  # an oversized shift moves every bit out
_arithmetic("shr", _BINARY, _INTEGER, np.right_shift, _rules(neutral=0))
_arithmetic("clz", _UNARY, _INTEGER, _leading_zeros)
_arithmetic("popcount", _UNARY, _INTEGER, lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype))
_arithmetic("fma", takes("a b c"), _FLOAT, fused_multiply_add)
# `div` and `sqrt` may be a couple of units in the last place off; the `_rn` forms round correctly.
for _name, _meaning in {
    **{"div": np.divide, "div_rn": np.divide, "sqrt": np.sqrt, "sqrt_rn": np.sqrt, "abs": np.abs},
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint},
}.items():
    _arithmetic(_name, _BINARY if _meaning is np.divide else _UNARY, _FLOAT, _meaning)
# These appear only on fp32, and only where the target lists them in `native_math`.
for _name, _meaning in {"exp2": np.exp2, "log2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}.items():
    _arithmetic(_name, _UNARY, _FLOAT, _in_double(_meaning))
_arithmetic("rsqrt", _UNARY, _FLOAT, lambda x: np.reciprocal(np.sqrt(x)))
for _name, _meaning in {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}.items():
    _arithmetic(_name, _BINARY, _INTEGER + _FLOAT, _meaning)


def _infer_select(op: Op) -> list[Type]:
    condition, chosen, other = op.operands
    require(chosen.type == other.type and condition.type == int1.with_shape(chosen.shape), op, "mismatched types")
    return [chosen.type]


def _fold_select(b: Builder, op: Op) -> Value | None:
    condition, chosen, other = op.operands
    if condition.constant is not None:
        return chosen if condition.constant else other
    if chosen.dtype is int1 and chosen.constant is not None and other.constant is not None:
        if chosen.constant == other.constant:
            return chosen
        return condition if chosen.constant else b.logical_not(condition)
    return chosen if chosen is other else None


define(
    "select",
    _infer_select,
    takes("condition chosen other"),
    evaluate=lambda op, *xs: np.where(*xs),
    fold=_fold_select,
    elementwise=True,
)


def _fold_bounded(b: Builder, op: Op) -> Value | None:
    return None if op.operands[0].constant is None else op.operands[0]


# The integer `source`, with the compiler's own promise that it lies between the other two, which may be of
# any integer type. It says what intervals alone cannot find, such as that a loop's variable stays inside its range.
define(
    "bounded",
    lambda op: [op.operands[0].type],
    takes("source low high"),
    evaluate=lambda op, x, *_: x,
    fold=_fold_bounded,
    elementwise=True,
)


def _infer_cast(op: Op) -> list[Type]:
    source, to = op.operands[0].dtype, op.attrs["to"]
    if op.name == "bitcast":
        require(source.bits == to.bits, op, "sizes must agree")
    else:
        require(not source.is_ptr() and not to.is_ptr() and to is not int1, op, "use bitcast, or ne for a bool")
    return [op.operands[0].type.with_element_ty(to)]


def _cast(op: Op, array: Array) -> Array:
    source, to = op.operands[0].dtype, op.attrs["to"]
    numbers = decode(array, source)
    if to.is_floating():
        return encode(numbers, to, op.attrs.get("toward_zero", False))
    if source.is_floating():
        highest = np.nextafter(float(to.get_int_max_value() + 1), 0)
        numbers = np.clip(np.nan_to_num(numbers.astype("f8")), float(to.get_int_min_value()), highest)
    return numbers.astype(storage(to))


def _fold_cast(b: Builder, op: Op) -> Value | None:
    (value,), to = op.operands, op.attrs["to"]
    if value.dtype == to:
        return value
    if op.name == "bitcast" and (inner := value.made_by("bitcast")):
        return b.bitcast(inner.operands[0], to)
    return None


def _bitcast(op: Op, array: Array) -> Array:
    return array.view(storage(op.attrs["to"]))


define(
    "cast",
    _infer_cast,
    takes("source", to=Type, toward_zero=optional(bool)),
    evaluate=_cast,
    fold=_fold_cast,
    elementwise=True,
)
define("bitcast", _infer_cast, takes("source", to=Type), evaluate=_bitcast, fold=_fold_cast, elementwise=True)


def _infer_offset(op: Op) -> list[Type]:
    pointer, offset = op.operands
    require(pointer.dtype.is_ptr() and offset.dtype.is_int() and pointer.shape == offset.shape, op, "mismatched types")
    return [pointer.type]


def _offset(op: Op, pointer: Array, offset: Array) -> Array:
    return pointer + offset.astype("u8") * np.uint64(op.result.dtype.element_ty.itemsize)


def _fold_offset(b: Builder, op: Op) -> Value | None:
    return op.operands[0] if op.operands[1].constant == 0 else None


# Moves a pointer by a number of elements, which is extended to 64 bits according to its own sign.
define("offset", _infer_offset, takes("pointer offset"), evaluate=_offset, fold=_fold_offset, elementwise=True)
