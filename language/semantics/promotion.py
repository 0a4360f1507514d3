"""How Python numbers become tensors, and how two operands come to share a dtype and a shape."""

from __future__ import annotations

import math
import numbers
from typing import Any

from ...compiler.ir import types as t
from ...compiler.ir.types import DType, Shape
from .tracing import tracer
from .values import attach, known_dtype, known_shape, method, one_of, show, tensor, unwrap

POINTER_ADVICE = "A tensor arrives in a kernel as a pointer: read it with tl.load, or pass a number with .item()"


def is_number(value: object) -> bool:
    return value.__class__ is not tensor and isinstance(value, (int, float, numbers.Real))


def literal_dtype(number: Any) -> DType:
    if isinstance(number, bool):
        return t.int1
    if isinstance(number, (int, numbers.Integral)):
        for dtype in (t.int32, t.uint32, t.int64, t.uint64):
            if dtype.holds(int(number)):
                return dtype
        raise ValueError(f"the integer {number} does not fit in 64 bits")
    fits = number == 0 or not math.isfinite(number) or 2.0**-126 <= abs(number) <= (2 - 2.0**-23) * 2.0**127
    return t.float32 if fits else t.float64


def to_tensor(x: Any) -> tensor:
    """A Python number as a run-time scalar. A tensor is returned as it is."""
    value = unwrap(x)
    if isinstance(value, tensor):
        return value
    if not is_number(value):
        raise TypeError(f"expected a tensor or a number, not {show(value)}")
    return tensor(tracer().constant(value, literal_dtype(value)))


def common_dtype(a: DType, b: DType, division: bool = False) -> DType:
    if a.is_ptr() or b.is_ptr():
        raise TypeError(f"this operation is not defined between {a} and {b}. {POINTER_ADVICE}")
    if a is b and not division:
        return a
    for dtype in (t.float64, t.float32):
        if dtype in (a, b):
            return dtype
    if t.float16 in (a, b):
        return t.float32 if division else t.float16
    if t.bfloat16 in (a, b):
        return t.bfloat16 if a is b and not division else t.float32
    if a.is_fp8() and b.is_fp8():
        return a if a is b else t.float16
    if a.is_fp8() or b.is_fp8():
        raise TypeError(f"{a} and {b} have no common type: cast one of them with .to()")
    if division and a.kind != b.kind:
        raise TypeError(f"cannot divide {a} by {b}, as they differ in sign: cast one of them with .to()")
    return max(a, b, key=lambda dtype: (dtype.bits, dtype.kind == "uint"))


def _rank(dtype: DType) -> int:
    return 0 if dtype is t.int1 else 1 if dtype.is_int() else 2


def promote(left: Any, right: Any, weak: bool = True, division: bool = False) -> list[tensor]:
    """Both operands in one dtype and shape. A `weak` number takes the tensor's type unless its kind is higher."""
    left, right = unwrap(left), unwrap(right)
    if left.__class__ is right.__class__ is tensor:
        dtype = common_dtype(left.dtype, right.dtype, division)
        return broadcast_together(*(x if x.dtype is dtype else cast(x, dtype) for x in (left, right)))
    if weak and is_number(left) != is_number(right):
        number, other = (left, to_tensor(right)) if is_number(left) else (right, to_tensor(left))
        if _rank(literal_dtype(number)) <= _rank(other.dtype) and not other.dtype.is_ptr():
            dtype = common_dtype(other.dtype, other.dtype, division)
            if dtype.is_int() and not dtype.holds(number):
                raise ValueError(f"{number} does not fit in {dtype}: cast the tensor to a wider type with .to()")
            pair = [tensor(tracer().constant(number, dtype.with_shape(other.shape))), cast(other, dtype)]
            return pair if is_number(left) else pair[::-1]
    first, second = (literal_dtype(x) if is_number(x) else to_tensor(x).dtype for x in (left, right))
    dtype = common_dtype(first, second, division)
    return broadcast_together(convert(left, dtype), convert(right, dtype))


def convert(value: Any, dtype: Any) -> tensor:
    """A cast that the kernel did not spell out. A Python number is rounded only once, and an address is not cut."""
    value = unwrap(value)
    if isinstance(value, tensor) and value.dtype.is_ptr() and not (dtype.is_ptr() or dtype in (t.int64, t.uint64)):
        raise TypeError(f"expected {dtype}, not {value.type}. {POINTER_ADVICE}")
    if is_number(value) and dtype.is_floating():
        return tensor(tracer().constant(value, dtype))
    return cast(value, dtype)


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    common = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]):
                raise ValueError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast together")
    return tuple(common) if tuple(common) in shapes else known_shape(common)


def stretch(value: tensor, shape: Shape) -> tensor:
    """Broadcast by NumPy's rule."""
    b, handle, old = tracer(), value.handle, value.shape
    if old == shape:
        return value
    if old and common_shape(old, shape) != shape:
        raise ValueError(f"a tile of shape {list(old)} cannot be broadcast to {list(shape)}")
    if 0 < len(old) < len(shape):
        handle = b.reshape(handle, (1,) * (len(shape) - len(old)) + old)
    return tensor(b.broadcast(handle, shape))


def broadcast_together(*values: tensor) -> list[tensor]:
    shapes = {value.shape for value in values}
    shape = common_shape(*(value.shape for value in values)) if len(shapes) > 1 else shapes.pop()
    return [stretch(value, shape) for value in values]


@method
def cast(input: Any, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> tensor:
    """Convert to `dtype`, or with `bitcast` reinterpret the bits."""
    b, value, to = tracer(), to_tensor(input).handle, known_dtype(dtype)
    source = value.dtype
    toward_zero = one_of(fp_downcast_rounding, {None: False, "rtne": False, "rtz": True}, "fp_downcast_rounding")
    if source == to and source.is_const() == to.is_const():
        return tensor(value)
    if source.is_ptr() or to.is_ptr():
        if source.is_floating() or to.is_floating():
            raise TypeError(f"cannot cast {source} to {to}")
        address = b.bitcast(value, t.int64) if source.is_ptr() else b.cast(value, t.int64)
        result = b.bitcast(address, to) if to.is_ptr() else b.cast(address, to)
        if result.dtype.is_const() != to.is_const():  # folding sees no difference between the two
            result = b.emit("bitcast", result, to=to).result
        return tensor(result)
    if bitcast:
        if source.bits != to.bits:
            raise TypeError(f"cannot bitcast {source} to {to}: they have {source.bits} and {to.bits} bits")
        return tensor(b.bitcast(value, to))
    if fp_downcast_rounding is not None and not (source.is_floating() and to.is_floating() and to.bits < source.bits):
        raise ValueError(f"fp_downcast_rounding is for casts to a narrower float, not from {source} to {to}")
    # A narrow float is only ever converted to or from fp32, which keeps the table of casts that a target needs small.
    if any(side.is_floating() and side.bits < 32 for side in (source, to)) and t.float32 not in (source, to):
        truncates = toward_zero and source is t.float64
        value = b.op("cast", value, to=t.float32, toward_zero=True) if truncates else b.cast(value, t.float32)
    return tensor(b.op("cast", value, to=to, toward_zero=True) if toward_zero else b.cast(value, to))


attach("to", cast)


def widened(input: Any) -> tensor:
    """In at least 32 bits."""
    input = to_tensor(input)
    return input if input.dtype.bits >= 32 else cast(input, t.float32 if input.dtype.is_floating() else t.int32)


def without_bf16(input: Any) -> tensor:
    """bf16 as fp32, for the functions in which Triton widens that type and no other."""
    input = to_tensor(input)
    return cast(input, t.float32) if input.dtype is t.bfloat16 else input
