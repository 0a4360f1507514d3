"""Sorts and the top k, along any axis. The interpreter runs the same sorting network, so NumPy is their reference."""

import math

from .integers import range_of
from .kernel import along, is_float
from .references import Sorted


def _offsets(shape):
    lines = (along(f"tl.arange(0, {size})", axis, len(shape)) for axis, size in enumerate(shape))
    terms = [f"{line} * {math.prod(shape[axis + 1 :])}" for axis, line in enumerate(lines)]
    return " + ".join([f"pid * {math.prod(shape)}", *terms])


def _one_at_a_time(k, shape, axis, count):
    """The top `count` as a router finds them, of numbers that are all above -9."""
    kept = (*shape[:axis], count, *shape[axis + 1 :])
    k.say(f"y = tl.zeros({kept}, x.dtype)")
    with k.block(f"for n in {k.pick('tl.static_range', 'range')}({count}):"):
        k.say(f"best, place = tl.max(x, {axis}, return_indices=True, keep_dims=True)")
        k.say(f"y = tl.where({along(f'tl.arange(0, {count})', axis, len(shape))} == n, best.to(x.dtype), y)")
        k.say(f"x = tl.where({along(f'tl.arange(0, {shape[axis]})', axis, len(shape))} == place, -9, x)")


def sort(k):
    k.start((k.pick(1, 2, 5, 17),))
    odd = [] if k.portable else [3, 24, 100]
    size, others = k.pick(16, 32, 64, 8, 128, 256, 512, 2, 4, *odd), k.pick((), (), (4,), (16,), (2,), (2, 4))
    others = others if size * math.prod(others) <= min(256 * k.options["num_warps"], 1024) else ()
    axis = len(others) if k.portable else k.pick(len(others), len(others), *range(len(others)))
    shape, how = (
        (*others[:axis], size, *others[axis:]),
        k.pick("sort", "sort", "sort", "topk", "topk", "topk", "by maxima"),
    )
    dtype = k.pick("float32", "float32", "int32", "float16", "bfloat16", "int64", "int8", "float64", "uint32")
    dtype = "float32" if how == "by maxima" and dtype == "uint32" else dtype
    contents = {"data": "whole"}  # with many ties
    if how != "by maxima" and k.chance(75):
        floats = {"data": "real" if k.portable else k.pick("real", "real with holes", "extreme")}
        contents = floats if is_float(dtype) else {"data": "edges", "values": range_of(dtype)}
    x = k.buffer(dtype, 0, k.grid[0] * math.prod(shape) - 1, **contents).name
    length, other = k.pick(size, size, size - 1, size // 2 + 1), k.pick(0, 2)
    masked = f", mask={along(f'tl.arange(0, {size})', axis, len(shape))} < {k.number(length)}, other={other}"
    k.say(f"x = tl.load({x} + {_offsets(shape)}{masked * (length < size)})")
    count = size if how == "sort" else min(k.pick(2, 4, 8, 1, *[16, 32, *odd] * (how == "topk")), size)
    descending = k.chance(50) or how == "by maxima" or how == "topk" and k.portable
    if how == "by maxima":
        _one_at_a_time(k, shape, axis, count)
    else:
        order = f", descending={descending}" * (how == "sort" or not descending)
        k.say(f"y = tl.{how}(x{f', {count}' * (how == 'topk')}, dim={axis}{order})")
    kept = (*shape[:axis], count, *shape[axis + 1 :])
    out = k.buffer(dtype, 0, k.grid[0] * math.prod(kept) - 1, written=True).name
    k.say(f"tl.store({out} + {_offsets(kept)}, y)")
    k.references[out] = Sorted(x, (*k.grid, *shape), axis + 1, length, other, count, descending)
