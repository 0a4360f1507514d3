"""`dot_scaled`: products in the OCP microscaling formats."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from ..compiler.ir.microscaling import E8M0_ONE, FORMATS, unpacked_shape
from ..compiler.ir.types import Shape
from .semantics.promotion import cast, stretch, to_tensor
from .semantics.tracing import tracer
from .semantics.values import known, known_dtype, one_of, tensor, unwrap
from .tiles import zeros

_NAMES = {name: name for name in FORMATS}
_BLOCKS = {t.uint8: 32, t.int8: 32, t.float8e4nv: 16}  # the elements that share a scale of each type


def _operand(x: Any, format: str, what: str) -> tensor:
    x, dtype = to_tensor(x), FORMATS[format]
    if len(x.shape) < 2 or x.dtype not in (dtype, t.integer(dtype.bits, signed=False)):
        raise TypeError(f"a {what} in {format} must be a matrix of {dtype} or of its bits, not {x.type}")
    return x


def _scale(given: Any, rows: Shape, k: int) -> tensor | None:
    if unwrap(given) is None:
        return None
    scale = to_tensor(given)
    if scale.dtype not in _BLOCKS or len(scale.shape) < 2 or scale.shape[-1] * _BLOCKS[scale.dtype] != k:
        raise TypeError(f"a scale is a matrix of uint8 (e8m0) with a column for each 32 of K = {k}, not {scale.type}")
    return stretch(cast(scale, t.uint8) if scale.dtype is t.int8 else scale, (*rows, scale.shape[-1]))


def _ones(rows: Shape, k: int, other: tensor | None) -> tensor:
    """The scale that stands for None. It is of the other operand's kind, since an instruction takes two alike."""
    dtype = t.uint8 if other is None else other.dtype
    blocks = 1 if k % _BLOCKS[dtype] else k // _BLOCKS[dtype]
    return tensor(tracer().constant(E8M0_ONE if dtype is t.uint8 else 1.0, dtype.with_shape((*rows, blocks))))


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
    formats = one_of(lhs_format, _NAMES, "lhs_format"), one_of(rhs_format, _NAMES, "rhs_format")
    a, b = _operand(lhs, formats[0], "lhs"), _operand(rhs, formats[1], "rhs")
    packed_axes = -1 if known(lhs_k_pack, "lhs_k_pack") else -2, -2 if known(rhs_k_pack, "rhs_k_pack") else -1
    left, right = map(unpacked_shape, (a.shape, b.shape), formats, packed_axes)
    if right != (*left[:-2], left[-1], right[-1]):
        raise ValueError(f"cannot multiply tiles of shapes {list(left)} and {list(right)}")
    (*batch, m, k), n = left, right[-1]
    given = _scale(lhs_scale, (*batch, m), k), _scale(rhs_scale, (*batch, n), k)
    a_scale = _ones((*batch, m), k, given[1]) if given[0] is None else given[0]
    b_scale = _ones((*batch, n), k, given[0]) if given[1] is None else given[1]
    acc = zeros((*batch, m, n), t.float32) if unwrap(acc) is None else to_tensor(acc)
    # As `dot` does, it adds to an fp16 accumulator in fp32, and rounds once.
    dtype = t.float16 if acc.dtype is t.float16 and "fp16" in formats else t.float32
    if acc.type != (wanted := dtype.with_shape((*batch, m, n))):
        raise TypeError(f"dot_scaled's accumulator must be {wanted}, not {acc.type}")
    operands = (value.handle for value in (a, b, cast(acc, t.float32), a_scale, b_scale))
    fast_math = bool(known(fast_math, "fast_math"))
    product = tracer().op("dot_scaled", *operands, formats=formats, packed_axes=packed_axes, fast_math=fast_math)
    return cast(tensor(product), dtype)
