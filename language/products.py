"""Matrix products."""

from __future__ import annotations

from typing import Any

from ..compiler.ir import types as t
from .promotion import cast, to_tensor
from .tiles import zeros
from .tracing import tracer
from .values import known, known_dtype, one_of, tensor, unwrap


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
    out_dtype: Any = t.float32,
) -> tensor:
    """`input @ other + acc`, over the last two axes."""
    builder, a, b, acc = tracer(), to_tensor(input), to_tensor(other), unwrap(acc)
    if not (len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        raise ValueError(f"cannot multiply tiles of shapes {list(a.shape)} and {list(b.shape)}")
    dtype, shape = _result_dtype(a, b, known_dtype(out_dtype)), (*a.shape[:-1], b.shape[-1])
    acc = zeros(shape, dtype) if acc is None else to_tensor(acc)
    if acc.type != dtype.with_shape(shape):
        raise TypeError(f"dot's accumulator must be {dtype.with_shape(shape)}, not {acc.type}")
    default = "ieee" if known(allow_tf32, "allow_tf32") is False else builder.target.default_dot_precision
    precision = one_of(input_precision, {None: default, "ieee": "ieee", "tf32": "tf32"}, "input_precision")
    # Matrix instructions accumulate in 32 bits everywhere, so an fp16 result is rounded once at the end.
    wide = cast(acc, t.float32) if dtype is t.float16 else acc
    precision = precision if a.dtype is t.float32 else "ieee"
    return cast(tensor(builder.op("dot", a.handle, b.handle, wide.handle, precision=precision)), dtype)
