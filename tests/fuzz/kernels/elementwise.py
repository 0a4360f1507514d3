"""Kernels in which each of many programs takes the next stretch of a row, and those on huge, tiny and zero floats."""

from . import accesses, integers
from .kernel import DATA_BOUND, LIMITS, Index, Tile, cast, is_float, result, tamed


def _combined(k, x, y):
    limit = LIMITS[x.dtype]
    if is_float(x.dtype):
        x, y = tamed(x, limit // 2), tamed(cast(y, x.dtype), limit // 2)
        return result(f"({x} {k.pick('+', '-')} {y})", x.shape, x.dtype, x.bound + y.bound)
    return result(f"({x} {k.pick('+', '-', '*', '^')} {cast(y, x.dtype)})", x.shape, x.dtype, limit)


def stream(k):
    """With no loop and no reduction, so that a target may run several programs as one."""
    block, programs = k.pick(128, 64, 256, 16, 1024, 32), k.pick(8, 4, 17, 3, 32)
    programs = min(programs, 4096 // block)
    k.start((programs,))
    length = block * programs - k.pick(0, 0, 16, 3, block // 2) % block
    start = Index(f"pid * {block}", 0, block * (programs - 1))
    start = k.pick(start, start, Index(f"pid.to(tl.int64) * {block}", start.low, start.high))
    at = k.assign("i", f"{start} + tl.arange(0, {block})")
    inside = [f"({at} < {k.number(length, 0)})"] * (length % block != 0 or k.chance(50))
    narrow_start = Index(f"pid * {block}", start.low, start.high)

    def masked():
        masks = inside + ([integers.predicate(k, block, narrow_start)] if k.chance(35) else [])
        return f", mask={' & '.join(masks)}" if masks else ""

    def pointers(name):
        return integers.moved_back(k, name, at, length) if k.leans("strides", 0) else f"{name} + {at}"

    x, inputs = None, []
    for percent in (100, 50, 25):
        with k.choices.scope():
            if not k.chance(percent):
                continue
            if k.chance(55):
                y = integers.scrambled(k, block, narrow_start)
            else:
                inputs.append(source := k.buffer(k.dtype(), 0, length - 1))
                where, mask = pointers(source.name), masked()
                text = f"tl.load({where}{mask}{', other=1' * bool(mask)})"
                y = Tile(k.assign("v", text), (block,), source.dtype, DATA_BOUND)
            x = _combined(k, x, y) if x else y
            if k.chance(20):
                chosen = f"tl.where({integers.predicate(k, block, narrow_start)}, {x}, 2)"
                x = Tile(chosen, x.shape, x.dtype, max(x.bound, 2))
    for percent in (100, 20):
        with k.choices.scope():
            if k.chance(percent):
                in_place = k.chance(30) and inputs
                target = k.twin(inputs.pop()) if in_place else k.buffer(x.dtype, 0, length - 1, written=True)
                accesses.order_lanes(k)
                k.say(f"tl.store({pointers(target.name)}, {cast(x, target.dtype)}{masked()})")


# Each has one right answer for any floats. No product reaches a sum, since the two might be fused.
_SUMS = ("{x} + {y}", "{x} - {y}", "{x} - {x}", "{x} + 0.0", "({x} + {y}) - {y}", "({x} + 1.0) - 1.0")
_PRODUCTS = ("{x} * {y}", "{x} * 0.0", "{x} * 1.0", "({x} * 4.0) * 0.25", "({x} * {y}) * {x}")
_CHOICES = (
    *("tl.maximum({x}, {y})", "tl.minimum({x}, {y})", "tl.abs({x})", "-{x}", "tl.clamp({x}, -1.0, 2.0)"),
    *("tl.where({x} < {y}, {x}, {y})", "tl.where({x} >= {y}, 0.0, {y})", "tl.where({x} != {x}, {y}, {x})"),
    *("tl.where(~({x} > {y}), {x}, 1.0)", "tl.maximum({x}, {y}, propagate_nan=tl.PropagateNan.ALL)"),
    *("{x}.to(tl.float32).to(tl.float16)", "{x}.to(tl.float32).to(tl.bfloat16)", "{x}.to(tl.float32)"),
)
_REDUCTIONS = ("tl.max({x}, {axis}, keep_dims=True)", "tl.min({x}, {axis}, keep_dims=True)")


def extremes(k):
    """Infinities, NaN, subnormals and the largest floats, through operations whose order is fixed."""
    shape, dtype = k.shape(k.pick(1, 2)), k.pick("float32", "float32", "float16", "bfloat16", "float64")

    def loaded():
        source = accesses.view(k, shape, dtype)
        source.buffer.data = "extreme"
        return k.assign("x", accesses.load_from(k, source, shape))

    x, y = loaded(), loaded()
    for steps in (_CHOICES, _SUMS, _CHOICES, _PRODUCTS, _CHOICES + _REDUCTIONS * 3 * (not k.portable)):
        with k.choices.scope():
            if k.chance(50):
                text = k.pick(*steps).format(x=x, y=y, axis=k.between(0, len(shape) - 1))
                x = k.assign("x", f"tl.broadcast_to(({text}).to(tl.{dtype}), {shape})")
    target = accesses.view(k, shape, dtype, distinct=True, written=True)
    accesses.order_lanes(k)
    k.say(f"tl.store({target.pointers}, {x}{target.masked})")


def cancellation(k):
    """A product that rounds, less its own maximum or minimum. Since they read it too it may not be fused, however many
    times the compiler computes it, and so there is one right answer."""
    k.start((k.pick(1, 2),))
    k.sizes, dtype = (64, 32, 16, 128), k.pick("float32", "float32", "float32", "float64")
    shape = k.shape(2)

    def factor(*shapes):
        own = k.pick(*shapes)
        source = accesses.view(k, tuple(size for size in own if size > 1), dtype)
        source.buffer.data, source.buffer.values = "real", (-1e6, 1e6)
        return k.assign("x", f"tl.reshape({accesses.load_from(k, source, own)}, {own})")

    column, row = (shape[0], 1), (1, shape[1])
    x = k.assign("x", f"{factor(column, column, shape)} * {factor(row, row, row, shape)}")
    peak = k.pick(*_REDUCTIONS).format(x=x, axis=k.pick(1, 0))
    target = accesses.view(k, shape, dtype, distinct=True, written=True)
    difference = k.pick(f"{x} - {peak}", f"{x} - {peak}", f"{peak} - {x}")
    k.say(f"tl.store({target.pointers}, {difference if not k.portable else x}{target.masked})")  # Triton does fuse it


# IEEE 754 fixes the sign of each zero that these give, fused or not. It leaves open that of a maximum or a minimum.
_SIGNED = (
    *("-{x}", "-{x}", "0.0 - {x}", "{x} + 0.0", "{x} - 0.0", "{x} * 0.0", "{x} * -1.0", "{x} * 1.0", "{x} - {x}"),
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "-{x} * {y}", "-({x} - {y})", "-({x} * {y})", "-{x} - {y}", "-(-{x})"),
    *("{x} * {y} + {z}", "{z} - {x} * {y}", "{x} * {y} - {z}", "tl.fma({x}, {y}, 0.0)", "tl.fma({x}, -1.0, {z})"),
    *("tl.abs({x})", "-tl.abs({x})", "tl.where({x} == 0, 0.0, {x})", "tl.where({x} < 0, -{x}, {x})"),
    *("tl.where({x} == {y}, {x}, {y})", "tl.where({x} > {y}, {x}, {y})", "tl.where({y} > 0, {x}, 0.0) + {z}"),
    *("{x} * ({y} > 0)", "{x}.to(tl.int32)", "{x}.to(tl.float32).to(tl.float16)", "{x}.to(tl.float32).to(tl.float8e5)"),
    *("tl.ceil({x}.to(tl.float32) * 0.25)", "tl.floor({x}.to(tl.float32) * 0.25)", "tl.flip({x}, 0)"),
)


def signed_zeros(k):
    """Zeros of both signs among a few small numbers, through steps that are exact."""
    k.start((k.pick(1, 2, 5),))
    k.sizes, dtype = (16, 64, 32, 256, 2), k.pick("float32", "float32", "float32", "float16", "bfloat16", "float64")
    shape = k.shape(k.pick(1, 1, 2))

    def loaded():
        source = accesses.view(k, shape, dtype)
        source.buffer.data, source.buffer.values = "listed", (0.0, -0.0, 0.0, -0.0, 1.0, -1.0)
        return k.assign("x", accesses.load_from(k, source, shape))

    def step(x):
        return f"({k.pick(*_SIGNED).format(x=x, y=y, z=z)}).to(tl.{dtype})"

    first, y, z = loaded(), loaded(), loaded()
    for _ in range(4):
        with k.choices.scope():
            x = k.assign("x", step(first))
            if k.chance(50):
                k.say(f"{x} = {step(x)}")
            if k.chance(20):
                with k.block(f"for _ in range({k.number(k.pick(2, 1, 0))}):"):
                    k.say(f"{x} = {step(x)}")
            target = accesses.view(k, shape, dtype, distinct=True, written=True)
            target.buffer.has_signed_zeros = True
            shown = k.pick(x, x, x, f"tl.div_rn(1.0, {x}.to(tl.float32))")  # as an infinity of that sign
            k.say(f"tl.store({target.pointers}, {shown}{target.masked})")
