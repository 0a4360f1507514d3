"""Statements that compute a new tile from those in scope."""

import math
from dataclasses import replace

from . import accesses, integers
from .kernel import DATA_BOUND, LIMITS, Tile, along, cast, is_float, result, tamed


def some(k, ranks=(1, 1, 1, 2, 2, 2, 2, 2, 3, 0)):
    """Any tile of one of these ranks; a new one is loaded if need be."""
    with k.choices.scope():
        candidates = [x for x in k.tiles if len(x.shape) in ranks]
        if not k.chance(90) or not candidates:
            k.unused.discard(x := accesses.load(k, k.shape(k.pick(*ranks)), k.dtype()))
            return x
        k.unused.discard(x := k.choices.among(candidates))
        return x


def _fitted(x, shape):
    """The ways to make a tile of `shape` from x."""
    if x.shape == shape:
        return [x.text] * 2
    ways = [f"tl.trans({x})"] if len(shape) == 2 and x.shape == shape[::-1] else []
    if x.shape and math.prod(x.shape) == math.prod(shape) and shape:
        ways.append(f"tl.reshape({x}, {shape})")
    if not x.shape:
        ways.append(f"tl.broadcast_to({x}, {shape})")
    for axis in range(len(shape) if len(shape) > 1 else 0):
        if x.shape == (shape[axis],):
            ways.append(f"tl.broadcast_to({along(x.text, axis, len(shape))}, {shape})")
        if x.shape == shape[:axis] + shape[axis + 1 :]:
            ways.append(f"tl.broadcast_to(tl.expand_dims({x}, {axis}), {shape})")
    return ways


def operand(k, shape, dtype):
    """A tile of just this shape and type."""
    with k.choices.scope():
        candidates = [x for x in k.tiles if _fitted(x, shape)]
        source = k.pick("indices", "load", "load", *["scope"] * 7, "scrambled")
        if source == "scrambled" and shape:
            if dtype == "int1":
                return Tile(f"tl.broadcast_to({integers.mask(k, shape)}, {shape})", shape, dtype, 1)
            axis = k.between(0, len(shape) - 1)
            x = integers.scrambled(k, shape[axis])
            text = f"tl.broadcast_to({along(x.text, axis, len(shape))}, {shape})"
            return cast(replace(x, text=text, shape=shape), dtype)
        if source == "indices":
            lines = [f"{along(f'tl.arange(0, {n})', axis, len(shape))} * {axis + 1}" for axis, n in enumerate(shape)]
            text = f"(({' + '.join([k.pick(*k.indices).text + ' + pid', *lines])}) % 7 - 2)"
            return cast(Tile(text, shape, "int32", 8), dtype)
        x = accesses.load(k, shape, dtype) if source == "load" or not candidates else k.choices.among(candidates)
        k.unused.discard(x)
        return cast(replace(x, text=k.pick(*_fitted(x, shape)), shape=shape), dtype)


def _numeric(k, x):
    return cast(x, k.dtype()) if k.chance(20) or x.dtype == "int1" else x


def _room(x, bound):
    """Integers may wrap, but floats must stay exact."""
    return tamed(x, bound) if is_float(x.dtype) else x


def arithmetic(k):
    x = _numeric(k, some(k))
    y, dtype, limit = operand(k, x.shape, x.dtype), x.dtype, LIMITS[x.dtype]
    kinds = ["+", "+", "-", "*", "maximum", "minimum", "where", "abs", "compare", "multiply-add"]
    kind = k.pick(*kinds, *([] if is_float(dtype) else ["&", "|", "^", "<<", ">>", "//", "%"]))
    if kind in ("+", "-"):
        x, y = _room(x, limit // 2), _room(y, limit // 2)
        text, bound = f"{x} {kind} {y}", limit if kind == "-" and dtype[0] == "u" else x.bound + y.bound
    elif kind in ("*", "multiply-add"):
        x, y = (_room(v, math.isqrt(limit) - 1) for v in (x, y))
        text, bound = f"{x} * {y}" + (f" + {x}" if kind != "*" else ""), x.bound * (y.bound + 1)
    elif kind in ("maximum", "minimum"):
        text, bound = f"tl.{kind}({x}, {y}).to(tl.{dtype})", max(x.bound, y.bound)
    elif kind == "where":
        text, bound = f"tl.where({operand(k, x.shape, 'int1')}, {x}, {y})", max(x.bound, y.bound)
    elif kind == "abs":
        text, bound = f"tl.abs({x})", x.bound
    elif kind == "compare":
        text, bound, dtype = f"{x} {k.pick('<', '<=', '==', '!=', '>')} {y}", 1, "int1"
    elif kind in ("&", "|", "^"):
        text, bound = f"{x} {kind} {y}", 2 * max(x.bound, y.bound)
    else:
        text, bound = f"{x} {kind} {k.pick('3', '4', f'(({y} & 3) + 1)')}", x.bound << 4 * (kind == "<<")
    k.let(result(text, x.shape, dtype, bound))


def scramble(k):
    k.let(integers.scrambled(k, k.pick(*k.sizes)))


def convert(k):
    x = some(k)
    if k.chance(15):
        x = Tile(f"{cast(x, k.pick('float8e4nv', 'float8e5'))}.to(tl.float32)", x.shape, "float32", 16)
    k.let(cast(x, k.dtype()))


def broadcast(k):
    x = some(k, (0, 1, 2))
    axis, size = k.between(0, len(x.shape)), k.pick(*k.sizes)
    shape = (*x.shape[:axis], size, *x.shape[axis:])
    if k.fits(shape):
        x = tamed(_numeric(k, x), 60)
        y = tamed(operand(k, (size,), x.dtype), 60)
        text = f"tl.expand_dims({x}, {axis})" if x.shape else x.text
        k.let(result(f"{text} + {along(y.text, axis, len(shape))}", shape, x.dtype, x.bound + y.bound))


def _summable(x, count):
    if x.dtype == "int1" or is_float(x.dtype) and LIMITS[x.dtype] < 2 * count:
        x = cast(x, "float32")
    return _room(x, LIMITS[x.dtype] // count)


def reduce(k):
    x = _numeric(k, some(k, (1, 2, 2, 3)))
    axis, keep = k.between(0, len(x.shape) - 1), k.chance(25)
    kind = k.pick("sum", "sum", "sum", "max", "max", "min", "argmax", "argmin", "xor_sum", "pair")
    everything = k.chance(15) and kind in ("sum", "max", "min")
    gone = range(len(x.shape)) if everything else [axis]
    count = math.prod(x.shape[n] for n in gone)
    shape = tuple(1 if n in gone else size for n, size in enumerate(x.shape) if keep or n not in gone)
    rest = f"{None if everything else axis}{', keep_dims=True' * keep}"
    if kind == "pair":
        pair = f"({cast(x, 'int32')}, tl.full({x.shape}, 1, tl.int32))"
        both = k.assign("t", f"tl.reduce({pair}, {axis}, count_largest{', keep_dims=True' * keep})")
        k.let(result(f"{both}[0] + {both}[1]", shape, "int32", x.bound + count))
    elif kind.startswith("arg"):
        k.let(Tile(f"tl.{kind}({x}, {rest})", shape, "int32", count))
    else:
        x = {"sum": _summable(x, count), "xor_sum": cast(x, "int32")}.get(kind, x)
        bound = x.bound * {"sum": count, "xor_sum": 2}.get(kind, 1)
        k.let(result(f"tl.{kind}({x}, {rest}).to(tl.{x.dtype})", shape, x.dtype, bound))


def scan(k):
    x = _numeric(k, some(k, (1, 2, 2, 3)))
    axis, reverse = k.between(0, len(x.shape) - 1), ", reverse=True" * k.chance(35)
    if k.chance(35):
        pair = f"({cast(x, 'int32')} | 1, {operand(k, x.shape, 'int32')})"
        k.let(Tile(f"tl.associative_scan({pair}, {axis}, compose{reverse})[1]", x.shape, "int32", LIMITS["int32"]))
    else:
        x = _summable(x, x.shape[axis])
        k.let(result(f"tl.cumsum({x}, {axis}{reverse}).to(tl.{x.dtype})", x.shape, x.dtype, x.bound * x.shape[axis]))


def _resized(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def rearrange(k):
    x = _numeric(k, some(k, (1, 2, 2, 3)))
    shape, last, axis = x.shape, len(x.shape) - 1, k.between(0, len(x.shape) - 1)
    kinds = ["permute"] * 3 + ["merge", "divide", "split", "join", "interleave", "flip", "gather", "sort", "histogram"]
    kind, size = k.pick(*kinds, *([] if k.portable else ["slice", "slice", "element", "cat"])), shape[axis]
    if kind == "permute":
        order = tuple(reversed(k.choices.order(len(shape))))
        text, shape = f"tl.permute({x}, {order})", tuple(shape[n] for n in order)
    elif kind == "merge" and axis < last:
        shape = (*shape[:axis], size * shape[axis + 1], *shape[axis + 2 :])
        text = f"tl.reshape({x}, {shape})"
    elif kind == "divide":
        factor = k.pick(*(n for n in range(1, size + 1) if size % n == 0))
        shape = _resized(shape, axis, factor, size // factor)
        text = f"tl.reshape({x}, {shape})"
    elif kind == "split" and shape[last] % 2 == 0:
        shape = _resized(shape, last, shape[last] // 2)
        text = f"tl.split(tl.reshape({x}, {(*shape, 2)}))[{k.pick(0, 1)}]"
    elif kind in ("join", "interleave", "cat"):
        y = operand(k, shape, x.dtype)
        text, x = f"tl.{kind}({x}, {y}{f', dim={axis}' * (kind == 'cat')})", replace(x, bound=max(x.bound, y.bound))
        axis = axis if kind == "cat" else last
        shape = (*shape, 2) if kind == "join" else _resized(shape, axis, 2 * shape[axis])
    elif kind == "flip" and size > 1:
        text = f"tl.flip({x}, {axis})"
    elif kind == "gather" and k.fits(shape := _resized(shape, axis, k.pick(size, *k.sizes))):
        text = f"tl.gather({x}, ({operand(k, shape, 'int32')} * 5 & 1023) % {size}, {axis})"
    elif kind == "sort" and 1 < shape[last] <= 64:
        text = f"tl.sort({x}, descending={k.chance(50)})"
    elif kind == "histogram" and last == 0:
        text, x, shape = f"tl.histogram({cast(x, 'int32')} & 31, 32)", Tile("", (), "int32", size), (32,)
    elif kind in ("slice", "element"):
        start = k.pick(0, size // 2, k.between(0, size - 1))
        stop = k.pick(size, min(size, start + max(size // 2, 1)), k.between(start + 1, size))
        text = f"{x}[{':, ' * axis}{start}{f':{stop}' * (kind == 'slice')}]"
        shape = _resized(shape, axis, *[stop - start] * (kind == "slice"))
    else:
        text, shape = x.text, x.shape
    if k.fits(shape):
        k.let(Tile(text, shape, x.dtype, x.bound))


def dot_dtype(k):
    return k.pick(*["float16"] * 6, *["bfloat16"] * 3, "float32", "float32", "int8", "float8e4nv", "float8e5")


def product(k, a, b, acc=None, total=None):
    """The text of a dot of tiles of one type. `total` is the type of the result, if that is not the usual one."""
    precision = k.pick("", ', input_precision="tf32"', "" if k.is_regular else ', input_precision="ieee"')
    precision = ', input_precision="tf32x3"' if "tf32x3" in k.habits else precision
    precision *= a.dtype == "float32"
    out_dtype = ", out_dtype=tl.int32" * (a.dtype == "int8") + ", out_dtype=tl.float16" * (total == "float16")
    return f"tl.dot({a}, {b}{f', {acc}' * bool(acc)}{precision}{out_dtype})"


def dot(k):
    a, dtype = some(k, (2, 2, 2, 2, 2, 3)[: k.pick(1, 6)]), dot_dtype(k)
    *batch, rows, depth = a.shape
    other = (*batch, depth, k.pick(*k.sizes)) if not (swap := k.chance(30)) else (*batch, k.pick(*k.sizes), rows)
    left, right = (other, a.shape) if swap else (a.shape, other)
    shape, shallow = (*left[:-1], right[-1]), left[-1] < (16 if "16" in dtype or dtype == "float32" else 32)
    if not (k.fits(other) and k.fits(shape)) or left[-1] > 256 or k.portable and shallow:
        return
    factors = [tamed(x, 4) for x in (a, operand(k, other, "float16" if "float8" in dtype else dtype))]
    a, b = (cast(x, dtype) for x in (factors[::-1] if swap else factors))
    total = "int32" if dtype == "int8" else "float32"
    total = "float16" if k.chance(30) and dtype == "float16" and left[-1] <= 64 else total
    acc = tamed(operand(k, shape, total), 1000) if k.chance(40) else None
    k.let(Tile(product(k, a, b, acc, total), shape, total, 16 * left[-1] + 1000 * bool(acc)))


def overwrite(k):
    """Loads a tile through one argument, moves its elements about, and stores over it through another."""
    shape, dtype = k.shape(2), k.pick("float16", "float16", "float16", "float32", "bfloat16", "int8", "int32")
    source = accesses.view(k, shape, dtype, distinct=True, written=True)
    accesses.order_lanes(k)
    x = k.let(accesses.load_from(k, source, shape))
    ways = [
        f"tl.reshape(tl.trans({x}), {shape})",
        f"tl.max({x}, 0)[None, :] - {x}",
        f"tl.cumsum({cast(x, 'int32')}, 1)",
    ]
    ways += [f"tl.flip({x}, {axis})" for axis in (0, 1) if shape[axis] > 1]
    if k.chance(65) and dtype != "int32" and 32 <= shape[1] <= 128 and k.fits(square := (shape[1], shape[1])):
        ways = [product(k, x, accesses.load(k, square, dtype))]
    y = Tile(k.assign("v", f"({k.pick(*ways)}).to(tl.float32)"), shape, "float32", LIMITS["float32"])
    target = source.through(k.twin(source.buffer))
    accesses.order_lanes(k)
    k.say(f"tl.store({target.pointers}, {cast(tamed(y, DATA_BOUND), dtype)}{target.masked})")
