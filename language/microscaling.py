"""`dot_scaled`: products in the OCP microscaling formats, by decoding to a 16-bit float type."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from .indexing import interleave
from .operators import maximum, where
from .products import dot
from .semantics.promotion import cast, stretch, to_tensor
from .semantics.values import known, known_dtype, one_of, tensor, unwrap
from .tiles import expand_dims, reshape, trans

_FORMATS = {"e2m1": t.uint8, "e4m3": t.float8e4nv, "e5m2": t.float8e5, "bf16": t.bfloat16, "fp16": t.float16}


def _from_e2m1(nibble: tensor) -> tensor:
    """The four bits, put where fp16 keeps its sign, its lowest exponent bits and its first fraction bit."""
    wide = cast(nibble, t.uint16)
    return cast(cast((wide & 7) << 9 | (wide & 8) << 12, t.float16, bitcast=True), t.float32) * 2.0**14


def _elements(x: Any, format: str, pack_last: bool, what: str) -> tensor:
    x, dtype = to_tensor(x), one_of(format, _FORMATS, f"{what}_format")
    if len(x.shape) < 2 or x.dtype not in (dtype, t.integer(dtype.bits, signed=False)):
        raise TypeError(f"a {what} in {format} must be a matrix of {dtype} or of its bits, not {x.type}")
    if dtype is not t.uint8:
        return cast(x, dtype, bitcast=True)
    packed = x if pack_last else trans(x)
    unpacked = _from_e2m1(interleave(packed & 15, packed >> 4))
    return unpacked if pack_last else trans(unpacked)


def _factors(scale: tensor, k: int, fast_math: bool) -> tensor:
    """A scale for each of the `k` elements of a row."""
    group = 16 if scale.dtype is t.float8e4nv else 32
    if scale.dtype not in (t.uint8, t.int8, t.float8e4nv) or len(scale.shape) < 2 or scale.shape[-1] * group != k:
        raise TypeError(f"a scale is a matrix of uint8 (e8m0) with a column for each 32 of K = {k}, not {scale.type}")
    if scale.dtype is t.float8e4nv:
        factor = cast(scale, t.float32)
    else:
        exponent = cast(cast(scale, t.uint8), t.int32)
        factor = cast(maximum(exponent << 23, 1 << 22), t.float32, bitcast=True)  # code 0 is the subnormal 2^-127
        factor = factor if fast_math else where(exponent == 255, float("nan"), factor)
    return reshape(stretch(expand_dims(factor, -1), (*scale.shape, group)), (*scale.shape[:-1], k))


def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: str,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = t.float32,
) -> tensor:
    """`(lhs * lhs_scale) @ (rhs * rhs_scale) + acc`. The scales are [M, K / 32] and [N, K / 32], or None."""
    if known_dtype(out_dtype) is not t.float32:
        raise TypeError(f"dot_scaled gives fp32, not {out_dtype}")
    a = _elements(lhs, lhs_format, known(lhs_k_pack, "lhs_k_pack"), "lhs")
    b = _elements(rhs, rhs_format, not known(rhs_k_pack, "rhs_k_pack"), "rhs")
    # bf16 has the range of the scales, but not the digits of an fp16 operand.
    common = t.float16 if t.float16 in (a.dtype, b.dtype) else t.bfloat16
    fast_math = known(fast_math, "fast_math")
    if unwrap(lhs_scale) is not None:
        a = cast(a, t.float32) * stretch(_factors(to_tensor(lhs_scale), a.shape[-1], fast_math), a.shape)
    if unwrap(rhs_scale) is not None:
        b = cast(b, t.float32) * stretch(trans(_factors(to_tensor(rhs_scale), b.shape[-2], fast_math)), b.shape)
    return dot(cast(a, common), cast(b, common), acc)
