"""How NumPy holds each dtype. bf16 and the fp8 types, which NumPy lacks, are held as their raw bits."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from .types import DType, Type, bfloat16, int1

Array = Any  # a NumPy array or scalar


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
