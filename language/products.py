"""Matrix products."""

from __future__ import annotations

import os
from typing import Any

from ..compiler.ir import types as t
from .operators import primitive, where
from .semantics.promotion import cast, to_tensor
from .semantics.tracing import tracer
from .semantics.values import known, known_dtype, known_int, one_of, tensor, unwrap
from .tiles import zeros

# fp32 as a sum of narrower numbers: their type, and how many.
_SPLITS = {"tf32x3": ("tf32", 2), "bf16x3": ("bf16", 2), "bf16x6": ("bf16", 3)}
_LARGEST_ROUNDED = {"tf32": 2.0**128 - 2.0**116, "bf16": 2.0**128 - 2.0**119}  # from here on, rounding gives infinity
_NO_LIMIT = 1 << 30  # the default of `max_num_imprecise_acc`, as in Triton
_PRECISIONS = {name: name for name in ("ieee", "tf32", *_SPLITS)}


def _precision(input_precision: Any, allow_tf32: Any) -> str:
    target, chosen = tracer().target, known(input_precision, "input_precision")
    allow_tf32 = known(allow_tf32, "allow_tf32")
    if chosen is not None and allow_tf32 is not None:
        raise ValueError("give dot either input_precision or allow_tf32, not both")
    what = "input_precision"
    if chosen is None:
        what = "TRITON_F32_DEFAULT"
        default = target.default_dot_precision if allow_tf32 is None or allow_tf32 else "ieee"
        chosen = os.environ.get(what) or default
    precision = one_of(chosen.lower() if isinstance(chosen, str) else chosen, _PRECISIONS, what)
    # Where the narrow products are no faster than fp32, one exact product beats three.
    lacks_units = target.default_dot_precision == "ieee" if precision == "tf32x3" else target.subgroup_size == 1
    return "ieee" if precision in _SPLITS and lacks_units else precision


def _product(a: tensor, b: tensor, acc: tensor, precision: str) -> tensor:
    precision = precision if a.dtype is t.float32 else "ieee"
    return tensor(tracer().op("dot", a.handle, b.handle, acc.handle, precision=precision))


def _most_imprecise(max_num_imprecise_acc: Any) -> int:
    if known(max_num_imprecise_acc, "max_num_imprecise_acc") is None:
        return _NO_LIMIT
    count = known_int(max_num_imprecise_acc, "max_num_imprecise_acc")
    if count < 0:
        raise ValueError(f"max_num_imprecise_acc cannot be negative, but it is {count}")
    return count


def _imprecise_product(a: tensor, b: tensor, acc: tensor, most: int) -> tensor:
    """Where the matrix unit has a narrow accumulator. Under a limit, `acc` stays out of it."""
    start = acc if most >= _NO_LIMIT else zeros(acc.shape, acc.dtype)
    product = tensor(tracer().op("dot", a.handle, b.handle, start.handle, precision="ieee", imprecise_terms=most))
    return product if start is acc or acc.handle.constant == 0 else acc + product


def _pieces(x: tensor, narrow: str, count: int) -> list[tensor]:
    """Narrow numbers, largest first, that add up to nearly `x`. The first is finite, or NaN, just where `x` is."""
    pieces: list[tensor] = []
    rounds_safely = primitive("abs", x) < _LARGEST_ROUNDED[narrow]
    for _ in range(count):
        if narrow == "bf16":
            piece = cast(x if pieces else where(rounds_safely, x, x * (1 - 2.0**-8)), t.bfloat16)
        else:
            bits = cast(x, t.int32, bitcast=True) + 0x1000
            if not pieces:  # the largest are truncated; adding 0 sets a high bit in a NaN, so that it stays one
                bits = where(rounds_safely, bits, cast(x + 0.0, t.int32, bitcast=True))
            piece = cast(bits & -0x2000, t.float32, bitcast=True)
        pieces.append(piece)
        x = x - cast(piece, t.float32)
    return pieces


def _split_product(a: tensor, b: tensor, narrow: str, count: int) -> tensor:
    left, right = _pieces(a, narrow, count), _pieces(b, narrow, count)
    total = zeros((*a.shape[:-1], b.shape[-1]), t.float32)
    for order in range(count - 1, 0, -1):
        for n in range(order + 1):
            total = _product(left[n], right[order - n], total, "tf32")
    # An infinite operand leaves NaN or either infinity in the corrections; the leading product alone is right then.
    return _product(left[0], right[0], where(primitive("abs", total) < float("inf"), total, 0), "tf32")


def _result_dtype(a: tensor, b: tensor, out_dtype: Any) -> t.DType:
    if a.dtype != b.dtype and not (a.dtype.is_fp8() and b.dtype.is_fp8()):
        raise TypeError(f"dot's operands must have one dtype, not {a.dtype} and {b.dtype}: cast one with .to()")
    if not a.dtype.is_floating():
        if a.dtype not in (t.int8, t.uint8):
            raise TypeError(f"dot takes floats and 8-bit integers, not {a.dtype}")
        return t.int32
    if out_dtype is t.bfloat16:
        raise TypeError("dot cannot accumulate in bf16: use out_dtype=tl.float32 and cast the result")
    if a.dtype is t.float64:
        return t.float64
    return t.float16 if out_dtype is t.float16 and a.dtype not in (t.float32, t.bfloat16) else t.float32


def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> tensor:
    """`input @ other + acc`, over the last two axes. `out_dtype` is by default that of `acc`, or else fp32."""
    a, b, acc = to_tensor(input), to_tensor(other), unwrap(acc)
    if not (len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        raise ValueError(f"cannot multiply tiles of shapes {list(a.shape)} and {list(b.shape)}")
    if unwrap(out_dtype) is None:
        out_dtype = t.float32 if acc is None else to_tensor(acc).dtype
    dtype, shape = _result_dtype(a, b, known_dtype(out_dtype)), (*a.shape[:-1], b.shape[-1])
    acc = zeros(shape, dtype) if acc is None else to_tensor(acc)
    if acc.type != dtype.with_shape(shape):
        raise TypeError(f"dot's accumulator must be {dtype.with_shape(shape)}, not {acc.type}")
    precision = _precision(input_precision, allow_tf32)
    most_imprecise = _most_imprecise(max_num_imprecise_acc)
    if a.dtype is t.float32 and precision in _SPLITS:
        return _split_product(a, b, *_SPLITS[precision]) + acc
    if t.float8e4b15 in (a.dtype, b.dtype):  # no matrix instruction reads it
        a, b = cast(a, t.float16), cast(b, t.float16)
    # Most matrix instructions accumulate in 32 bits, so an fp16 result is rounded once at the end.
    wide = cast(acc, t.float32) if dtype is t.float16 else acc
    if a.dtype.is_fp8() and tracer().target.imprecise_fp8_sums:
        return cast(_imprecise_product(a, b, wide, most_imprecise), dtype)
    if a.dtype is dtype is t.float16:
        return cast(
            tensor(tracer().op("dot", a.handle, b.handle, wide.handle, precision="ieee", half_sums=True)), dtype
        )
    return cast(_product(a, b, wide, precision), dtype)
