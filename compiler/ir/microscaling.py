"""`dot_scaled`: a product of tiles in the OCP microscaling formats, whose elements share a scale by blocks along K."""

from __future__ import annotations

import numpy as np

from .core import Op, Value, define, require
from .numbers import Array, decode, encode, storage
from .schema import takes
from .types import DType, Shape, Type, bfloat16, float8e4nv, float8e5, float16, float32, uint8

# The type that holds each format's elements. A byte of "e2m1" holds two, the earlier in its low bits.
FORMATS: dict[str, DType] = {"e2m1": uint8, "e4m3": float8e4nv, "e5m2": float8e5, "bf16": bfloat16, "fp16": float16}
E8M0_ONE, E8M0_NAN = 127, 255  # a scale in uint8 is a biased exponent
ALONG_K = (-1, -2)  # the axes along which matrix instructions want A and B packed
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


def packing(format: str) -> int:
    """How many elements one stored value holds."""
    return 2 if format == "e2m1" else 1


def unpacked_shape(stored: Shape, format: str, axis: int) -> Shape:
    return tuple(size * packing(format) if n == axis % len(stored) else size for n, size in enumerate(stored))


def product_dtype(formats: tuple[str, ...]) -> DType:
    """What scaled elements may be rounded to. bf16 has the range of the scales, but not the digits of fp16."""
    return float16 if "fp16" in formats else bfloat16


def is_unit_scale(scale: Value) -> bool:
    """Whether it changes nothing, as the one that stands for `None`."""
    return scale.constant == (E8M0_ONE if scale.dtype is uint8 else 1)


def scaled_product_type(op: Op, packed_axes: tuple[int, ...]) -> list[Type]:
    """The typing of an operation with the operands of `dot_scaled`, and its `formats`."""
    (*stored, c, a_scale, b_scale), formats = op.operands, op.attrs["formats"]
    holds = all(value.dtype.bits == FORMATS[format].bits for value, format in zip(stored, formats, strict=True))
    require(holds and c.dtype is float32, op, "the operands' types must suit their formats, and the sum is fp32")
    a, b = map(unpacked_shape, (value.shape for value in stored), formats, packed_axes)
    require(len(a) >= 2 and b == (*a[:-2], a[-1], b[-1]) and c.shape == (*a[:-1], b[-1]), op, "mismatched shapes")
    for scale, rows in ((a_scale, a[-2]), (b_scale, b[-1])):
        fits = scale.shape[:-1] == (*a[:-2], rows) and a[-1] % scale.shape[-1] == 0
        require(fits and scale.dtype in (uint8, float8e4nv), op, "a scale is uint8 or e4m3, [M or N, blocks of K]")
    return [c.type]


def _elements(stored: Array, format: str, axis: int) -> Array:
    if format != "e2m1":
        return decode(np.asarray(stored).view(storage(FORMATS[format])), FORMATS[format]).astype("f4")
    pairs = np.stack([_E2M1[stored & 15], _E2M1[stored >> 4]], axis)
    return pairs.reshape(unpacked_shape(stored.shape, format, axis))


def _factors(scale: Array, dtype: DType, depth: int) -> Array:
    if dtype is uint8:
        factors = np.where(scale == E8M0_NAN, np.nan, np.exp2(scale.astype("f8") - E8M0_ONE))
    else:
        factors = decode(scale, dtype)
    return factors.astype("f4").repeat(depth // scale.shape[-1], -1)


def _dot_scaled(op: Op, a: Array, b: Array, c: Array, a_scale: Array, b_scale: Array) -> Array:
    a, b = map(_elements, (a, b), op.attrs["formats"], op.attrs["packed_axes"])
    a = a * _factors(a_scale, op.operand("a_scale").dtype, a.shape[-1])
    b = b * _factors(b_scale, op.operand("b_scale").dtype, b.shape[-2]).swapaxes(-1, -2)
    narrow = product_dtype(op.attrs["formats"])
    a, b = (decode(encode(scaled, narrow), narrow).astype("f8") for scaled in (a, b))
    return encode(a @ b + c, float32)


# (a * a_scale) @ (b * b_scale) + c. The operands hold the bits of `formats`, and one in "e2m1" has its pairs along its
# entry of `packed_axes`, which is -1 or -2. Each row of a scale is for a row of A or a column of B. A target may round
# the scaled elements to `product_dtype`, and with `fast_math` need not take a scale of 255 for NaN, nor heed the sign
# of one in e4m3.
define(
    "dot_scaled",
    lambda op: scaled_product_type(op, op.attrs["packed_axes"]),
    takes("a b c a_scale b_scale", formats=tuple[str, ...], packed_axes=tuple[int, ...], fast_math=bool),
    evaluate=_dot_scaled,
)
