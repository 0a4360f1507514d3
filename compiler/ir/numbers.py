"""The numbers and roundings that NumPy lacks: bf16 and fp8, held as their raw bits, and a fused multiply-add."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from .types import DType, Type, bfloat16, int1

Array = Any  # a NumPy array or scalar

_BELOW_A_TIE = np.uint64((1 << 28) - 1)  # the bits of an fp64 that are 0 in every tie between two fp32
_MODERATE = 2.0**450  # no product of two numbers within this factor of 1 overflows, nor does its error underflow


@cache
def storage(scalar: Type) -> np.dtype:
    if scalar is int1:
        return np.dtype(bool)
    letter = "u" if held_as_bits(scalar) else {"float": "f", "int": "i"}.get(scalar.kind, "u")
    return np.dtype(f"{letter}{scalar.itemsize}")


def held_as_bits(scalar: Type) -> bool:
    return scalar is bfloat16 or scalar.is_fp8()


@cache
def _magnitudes(dtype: DType) -> Array:
    """The value of every code without its sign, reading the special codes as ordinary numbers."""
    exponent, fraction = np.divmod(np.arange(1 << dtype.bits - 1), 1 << dtype.fp_mantissa_width)
    significand = fraction + (exponent > 0) * (1 << dtype.fp_mantissa_width)
    return np.ldexp(significand.astype("f8"), np.maximum(exponent, 1) - dtype.exponent_bias - dtype.fp_mantissa_width)


def largest_code(dtype: DType) -> int:
    """The bits of a float type's largest finite value."""
    reserved = {"ieee": 1 << dtype.fp_mantissa_width, "fn": 1}.get(dtype.specials, 0)
    return (1 << dtype.bits - 1) - 1 - reserved


def nan_code(dtype: DType) -> int:
    return (1 << dtype.bits - 1) - (dtype.specials != "fnuz")


@cache
def _values(dtype: DType) -> Array:
    magnitudes = _magnitudes(dtype).copy()
    magnitudes[largest_code(dtype) + 1 :] = np.nan
    if dtype.specials == "ieee":
        magnitudes[largest_code(dtype) + 1] = np.inf
    values = np.concatenate([magnitudes, -magnitudes]).astype("f4")
    if dtype.specials == "fnuz":
        values[nan_code(dtype)] = np.nan
    return values


def decode(array: Array, dtype: DType) -> Array:
    """The numbers that `array` stands for, in a type that NumPy can compute with."""
    return _values(dtype).take(array) if held_as_bits(dtype) else array


def encode(numbers: Array, dtype: DType, toward_zero: bool = False) -> Array:
    """Round floats to a float type: to nearest even unless told otherwise. The fp8 types saturate."""
    numbers = np.asarray(numbers)
    if not held_as_bits(dtype):
        rounded = numbers.astype(storage(dtype))
        if toward_zero:
            return np.where(np.abs(rounded) > np.abs(numbers), np.nextafter(rounded, rounded.dtype.type(0)), rounded)
        return rounded
    if dtype is bfloat16 and numbers.dtype == "f4" and not toward_zero:  # the common case, many times sooner
        bits = numbers.view("u4").astype("u8")
        return np.where(np.isnan(numbers), nan_code(dtype), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
    top = largest_code(dtype) + (dtype is bfloat16)  # only bf16 overflows, to the code after its largest
    grid, size = _magnitudes(dtype)[: top + 1], np.abs(numbers.astype("f8"))
    code = np.searchsorted(grid, size, side="right") - 1
    if toward_zero:
        code = np.where(np.isinf(size), code, np.minimum(code, largest_code(dtype)))
    else:
        above = np.minimum(code + 1, top)
        middle = (grid[code] + grid[above]) / 2
        code = np.where((size > middle) | (size == middle) & (code % 2 == 1), above, code)
    negative = np.signbit(numbers) & ((code > 0) | (dtype.specials != "fnuz"))
    return np.where(np.isnan(size), nan_code(dtype), code + negative * (1 << dtype.bits - 1)).astype(storage(dtype))


def from_python(value: Any, scalar: Type) -> Array:
    """A Python number as an element of type `scalar`. Integers wrap."""
    if isinstance(scalar, DType) and scalar.is_floating():
        with np.errstate(all="ignore"):
            return encode(np.float64(value), scalar)
    if scalar is int1:
        return np.asarray(bool(value))
    return np.asarray(int(value) % (1 << 64), "u8").astype(storage(scalar))


def to_python(element: Array, scalar: Type) -> Any:
    return (decode(element, scalar) if isinstance(scalar, DType) else element).item()


def bits_of(value: Any, scalar: Type) -> int:
    """The bit pattern of a Python number in type `scalar`."""
    return int(from_python(value, scalar).view(f"u{scalar.itemsize}"))


def _sum_and_error(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    seen = total - x
    return total, (x - (total - seen)) + (y - seen)


def _product_and_error(x: Array, y: Array) -> tuple[Array, Array]:
    xh, yh = ((v.view("u8") + np.uint64(1 << 26) & ~np.uint64((1 << 27) - 1)).view("f8") for v in (x, y))
    product, xl, yl = x * y, x - xh, y - yh
    return product, xh * yh - product + xh * yl + xl * yh + xl * yl


def _sum_to_odd(x: Array, y: Array) -> Array:
    """An inexact sum takes whichever neighbour has a last bit of 1. It then lies on no tie of a coarser rounding, so
    rounding it again is the same as rounding the exact sum."""
    total, error = _sum_and_error(x, y)
    moves = (np.abs(error) > 0) & (total.view("u8") & np.uint64(1) == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def _exact_fma(x: float, y: float, z: float) -> float:
    """For finite factors that are not 0."""
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma_in_fp64(x: Array, y: Array, z: Array) -> Array:
    product, product_error = _product_and_error(x, y)
    total, sum_error = _sum_and_error(product, z)
    error = _sum_to_odd(product_error, sum_error)
    is_plain = ~(np.isfinite(x) & np.isfinite(y)) | (x == 0) | (y == 0)  # the product is exact
    result = np.where(is_plain | (error == 0), total, total + error)
    larger, smaller = np.maximum(np.abs(x), np.abs(y)), np.minimum(np.abs(x), np.abs(y))
    is_moderate = (larger < _MODERATE) & (smaller > 1 / _MODERATE) & (np.abs(z) < _MODERATE**2)
    if (extreme := ~(is_plain | is_moderate)).any():
        operands = (np.broadcast_to(each, result.shape)[extreme].tolist() for each in (x, y, z))
        result[extreme] = list(map(_exact_fma, *operands))
    return result


def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """It rounds once, for operands of any size."""
    if x.itemsize == 8:
        with np.errstate(all="ignore"):
            return _fma_in_fp64(x, y, z)
    product = x.astype("f8") * y  # exact
    total = product + z
    if not (total.view("u8") & _BELOW_A_TIE).all():
        with np.errstate(invalid="ignore"):
            total = _sum_to_odd(product, z)
    return total.astype(x.dtype)
