"""Block operations that make tiles, move their elements about, and combine them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from .core import Op, Value, declared_types, define, require
from .microscaling import ALONG_K, scaled_product_type
from .numbers import Array, decode, encode, from_python, storage
from .schema import InstanceOf, Integers, optional, takes
from .types import Type, float32, future, int1, int32, is_future, view_of

if TYPE_CHECKING:
    from .builder import Builder


def _constant(op: Op) -> Array:
    return np.broadcast_to(from_python(op.attrs["value"], op.result.dtype), op.result.shape)


# Every element is `value`.
define("constant", declared_types, takes(value=bool | int | float, type=Type), evaluate=_constant)
# 0, 1, ..., size - 1.
define(
    "arange",
    lambda op: [int32.with_shape((op.attrs["size"],))],
    takes(size=int),
    evaluate=lambda op: np.arange(op.attrs["size"], dtype="i4"),
)


def _infer_broadcast(op: Op) -> list[Type]:
    (value,), shape = op.operands, op.attrs["shape"]
    fits = len(value.shape) == len(shape) and all(old in (1, new) for old, new in zip(value.shape, shape))
    require(fits or not value.shape, op, f"cannot broadcast to {shape}")
    return [value.type.with_shape(shape)]


def _infer_reshape(op: Op) -> list[Type]:
    require(op.operands[0].type.numel == math.prod(op.attrs["shape"]), op, "sizes must agree")
    return [op.operands[0].type.with_shape(op.attrs["shape"])]


def _fold_shape_change(b: Builder, op: Op) -> Value | None:
    (value,), shape = op.operands, op.result.shape
    order = op.attrs.get("order", ())
    if value.shape == shape and list(order) == sorted(order):
        return value
    if value.constant is not None:
        return b.constant(value.constant, op.result.type)
    inner = value.made_by("broadcast", op.name)
    if inner is None:
        return b.broadcast(value, shape) if op.name == "reshape" and not value.shape else None
    (source,) = inner.operands
    if not source.shape:
        return b.broadcast(source, shape)
    if inner.name != op.name:
        return None
    if op.name == "permute":
        return b.op("permute", source, order=tuple(inner.attrs["order"][axis] for axis in order))
    return b.op(op.name, source, shape=shape)


def _infer_permute(op: Op) -> list[Type]:
    (value,), order = op.operands, op.attrs["order"]
    require(sorted(order) == list(range(len(value.shape))), op, "order must name each axis once")
    return [view_of(value.type, tuple(value.shape[axis] for axis in order))]


# Repeats a scalar, or the axes of size 1 of a tile of the same rank.
define(
    "broadcast",
    _infer_broadcast,
    takes("source", shape=Integers),
    evaluate=lambda op, x: np.broadcast_to(x, op.result.shape),
    fold=_fold_shape_change,
)
define(
    "reshape",
    _infer_reshape,
    takes("source", shape=Integers),
    evaluate=lambda op, x: np.reshape(x, op.result.shape),
    fold=_fold_shape_change,
)
define(
    "permute",
    _infer_permute,
    takes("source:registers|shared", order=Integers),
    evaluate=lambda op, x: np.transpose(x, op.attrs["order"]),
    fold=_fold_shape_change,
)


def _infer_join(op: Op) -> list[Type]:
    first, second = op.operands
    require(first.type == second.type, op, "operands must have one type")
    return [first.type.with_shape((*first.shape, 2))]


def _infer_split(op: Op) -> list[Type]:
    (value,) = op.operands
    require(value.shape[-1:] == (2,), op, "the last axis must have size 2")
    return [value.type.with_shape(value.shape[:-1])] * 2


define("join", _infer_join, takes("left right"), evaluate=lambda op, x, y: np.stack([x, y], -1))
define("split", _infer_split, takes("source"), evaluate=lambda op, x: (x[..., 0], x[..., 1]))


def _butterfly(op: Op, x: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take(x, np.arange(x.shape[axis]) ^ op.attrs["mask"], axis)


# Element i along `axis` is the operand's element i ^ mask. Sorting networks and `flip` are made of it.
define("butterfly", lambda op: [op.operands[0].type], takes("source", axis=int, mask=int), evaluate=_butterfly)


def _infer_gather(op: Op) -> list[Type]:
    (source, index), axis = op.operands, op.attrs["axis"]
    same = source.shape[:axis] == index.shape[:axis] and source.shape[axis + 1 :] == index.shape[axis + 1 :]
    require(same and index.dtype is int32, op, "the index is int32, and may differ in size only along the axis")
    return [source.type.with_shape(index.shape)]


def _gather(op: Op, source: Array, index: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take_along_axis(source, index % source.shape[axis], axis)


# An index out of range gives some element of the source.
define("gather", _infer_gather, takes("source:registers|shared index", axis=int), evaluate=_gather)


def _histogram(op: Op, x: Array) -> Array:
    bins = op.attrs["bins"]
    return np.bincount(x[(x >= 0) & (x < bins)], minlength=bins).astype("i4")


# Counts the int32 elements equal to each of 0 ... bins - 1, and drops the rest.
define("histogram", lambda op: [int32.with_shape((op.attrs["bins"],))], takes("source", bins=int), evaluate=_histogram)


def _infer_combination(op: Op) -> list[Type]:
    (combiner,), axis, shape = op.regions, op.attrs["axis"], op.operands[0].shape
    dtypes = [value.dtype for value in op.operands]
    require(all(value.shape == shape for value in op.operands) and 0 <= axis < len(shape), op, "mismatched shapes")
    require([value.type for value in combiner.args] == dtypes * 2, op, "the combiner takes two of each element")
    require([value.type for value in combiner.yields] == dtypes, op, "the combiner yields one of each element")
    return [dtype.with_shape(shape if op.name == "scan" else shape[:axis] + shape[axis + 1 :]) for dtype in dtypes]


# The region is the combiner: (*earlier, *later) -> combined. It holds only constants and elementwise operations on
# scalars, and uses nothing from outside. A reduction combines in any order; a scan (inclusive, from the last element
# if `reverse`) only in any grouping.
define("reduce", _infer_combination, takes("source *more", "combiner", axis=int))
define("scan", _infer_combination, takes("source *more", "combiner", axis=int, reverse=bool))


# A scalar that is true at least for the threads that hold a true element, and so may differ between subgroups. It may
# only steer an `if` of elementwise operations on tiles of its shape, whose arms agree, but for rounding, on the
# elements that are false.
define("anywhere", lambda op: [int1], takes("source"), evaluate=lambda op, x: np.asarray(x.any()))


def _infer_dot(op: Op) -> list[Type]:
    if "formats" in op.attrs:
        return scaled_product_type(op, ALONG_K)
    require(op.attrs.get("asynchronous") or not is_future(op.c.type), op, "uses `c` before its wait")
    require(len(op.operands) == 3, op, "scales need `formats`")
    a, b, c = (value.shape for value in op.operands)
    require(len(a) == len(b) == len(c) >= 2 and a[:-2] == b[:-2] == c[:-2], op, "batch axes must agree")
    require(a[-1] == b[-2] and c[-2:] == (a[-2], b[-1] * op.attrs.get("b_parts", 1)), op, "mismatched shapes")
    return [future(op.c.type) if op.attrs.get("asynchronous") else op.c.type]


def _dot(op: Op, a: Array, b: Array, c: Array) -> Array:
    a_type, b_type, c_type = (value.dtype for value in op.operands)
    if a_type is float32 and op.attrs["precision"] == "tf32":
        a, b = ((np.asarray(x).view("u4") & np.uint32(0xFFFFE000)).view("f4") for x in (a, b))
    total = decode(a, a_type).astype("f8") @ decode(b, b_type).astype("f8") + c
    return encode(total, c_type) if c_type.is_floating() else total.astype("i8").astype(storage(c_type))


_NARROW_SUMS = {"imprecise_terms": optional(int), "half_sums": optional(bool)}
_DOT_OPERANDS = "a:registers|shared b:registers|shared c:registers|future *scales:registers|shared"
_PLANNED_DOT = {
    "mma": optional(InstanceOf("TiledMma NoneType")),  # its instruction and its tiling, or None for FMA
    "a_in_registers": optional(bool | None),  # a back end's wish; with None, layout assignment decides
    "b_in_registers": optional(bool | None),
    "asynchronous": optional(bool),  # it only starts: its result is a future, for `dot.wait` or the next dot's C
    # It is a `dot_scaled` that the target has an instruction for: A's and B's scales follow C, and pairs lie along K.
    "formats": optional(tuple[str, ...]),
    "b_parts": optional(int),  # so many workgroups do it together, each with a share of B's columns and its own A and C
}
# a @ b + c, summed in any order in at least c's precision. With `precision` "tf32" rather than "ieee", a target may
# drop the low 13 bits of fp32 operands. With `imprecise_terms`, it may instead add c and that many products at a time
# in its matrix unit's narrower accumulator. With `half_sums`, c holds only fp16's values, and so may the sums.
define(
    "dot",
    _infer_dot,
    takes(_DOT_OPERANDS, precision=("ieee", "tf32"), **_NARROW_SUMS, **_PLANNED_DOT),
    evaluate=_dot,
)


def _if_constant(value: Value) -> Value | None:
    return None if value.constant is None else value


def _infer_hint(op: Op) -> list[Type]:
    require(len(op.attrs["values"]) == max(1, len(op.operands[0].shape)), op, "one value per axis")
    return [op.operands[0].type]


_FACTS = ("divisibility", "contiguity", "constancy", "non_negative")
# Its operand, with the author's promise of a `fact`, which holds for `values[n]` along axis n.
define(
    "hint",
    _infer_hint,
    takes("source", fact=_FACTS, values=Integers),
    evaluate=lambda op, x: x,
    fold=lambda b, op: _if_constant(op.operands[0]),
)
