"""Kernels in which each program reduces and rewrites a row, or a few: short or long, and of any width and pitch."""

import math
from dataclasses import replace

from . import accesses
from .kernel import DATA_BOUND, LIMITS, Tile, cast, finite, is_float, result, tamed

_SMALL = 1000  # so that the sum of the longest row is exact


class _Rows:
    """A program's part of any matrix of this kernel's size. The kernel has the names `row` and `column`."""

    def __init__(self, k, block, height, trips):
        self.k, self.block, self.trips = k, block, trips
        self.shape, self.axis = ((height, block), 1) if height > 1 else ((block,), 0)
        self.across, self.down = ("[:, None]", "[None, :]") if height > 1 else ("", "")
        self.width = block * trips - k.pick(0, 0, 0, 1, 3, block // 4, k.between(0, block - 1)) % block
        self.width = block * trips if k.is_tidy and k.chance(50) else self.width
        self.pitch = self.width + k.pick(0, 0, 0, 1, 3, -self.width % 16)
        programs = math.prod(k.grid)
        self.count = max(programs * height - k.pick(0, 0, 0, 1, 3), 1)
        number = k.pick("pid", "pid", "pid", f"(tl.num_programs(0) * {math.prod(k.grid[1:])} - 1 - pid)")
        k.say(f"row = {number} * {height} + tl.arange(0, {height}){self.across}" if height > 1 else f"row = {number}")
        self.live = [f"(row < {k.number(self.count)})"] * (self.count < programs * height)
        if self.live and height == 1 and k.chance(60):
            with k.block(f"if not {self.live.pop()}:"):
                k.say("return")
        self.size, self.stride = k.number(self.width, 0), k.number(self.pitch, 0)
        self.inside = [f"(column < {self.size})"] * (self.width % block != 0 or k.chance(50))
        if k.chance(15):
            lengths = k.assign("n", self.scalars("int32", values=(0, self.width)))
            self.inside = [f"(column < {lengths})"]

    def access(self, base, offsets, masks, other=None):
        filled = "" if other is None else f", other={other}"
        return f"{base.name} + {offsets}", f", mask={' & '.join(masks)}{filled}" if masks else ""

    def matrix(self, dtype, **contents):
        return self.k.buffer(dtype, 0, (self.count - 1) * self.pitch + self.width - 1, **contents)

    def elements(self, buffer, other=None, row="row"):
        return self.access(buffer, f"{row} * {self.stride} + column", self.live + self.inside, other)

    def each_row(self, buffer, other=None):
        return self.access(buffer, "row", self.live, other)

    def each_column(self, buffer, other=None):
        return self.access(buffer, "column", self.inside, other)

    def scalars(self, dtype, **contents):
        return "tl.load({}{})".format(*self.each_row(self.k.buffer(dtype, 0, self.count - 1, **contents), 0))

    def load(self, buffer, dtype, row="row"):
        text = "tl.load({}{})".format(*self.elements(buffer, self.k.pick(0, 0, 1), row))
        return _named(self.k, cast(Tile(text, self.shape, buffer.dtype, DATA_BOUND), dtype))

    def reduced(self, x, kind):
        """It broadcasts against a tile."""
        x = tamed(x, _SMALL)
        text = f"tl.{kind}({x}, {self.axis}).to(tl.{x.dtype}){self.across}"
        return _named(
            self.k, result(text, (), x.dtype, x.bound * self.block if kind == "sum" else max(x.bound, self.block))
        )


def _named(k, x):
    return replace(x, text=k.assign("v", x))


def _plus(k, x, y):
    x, y = tamed(x, 2**20), tamed(y, 2**20)
    return _named(k, result(f"{x} {k.pick('-', '+')} {y}", x.shape, x.dtype, x.bound + y.bound))


def _centred(k, matrix, x):
    return _plus(k, x, matrix.reduced(x, k.pick("sum", "sum", "max", "max", "min", "argmax")))


def _weighted(k, matrix, x):
    weights = "tl.load({}{})".format(*matrix.each_column(k.buffer(x.dtype, 0, matrix.width - 1), 0))
    x = tamed(x, _SMALL)
    return _named(
        k, result(f"{x} * {k.pick(weights, matrix.scalars(x.dtype))}", x.shape, x.dtype, x.bound * DATA_BOUND)
    )


def _with_another(k, matrix, x):
    row = k.assign("i", matrix.scalars("int32", values=(0, matrix.count - 1))) if k.chance(40) else "row"
    return _plus(k, x, matrix.load(matrix.matrix(k.dtype()), x.dtype, row))


def _reordered(k, matrix, x):
    x = tamed(x, _SMALL)
    ways = [f"tl.cumsum({x}, {matrix.axis})", f"tl.flip({x}, {matrix.axis})"]
    ways += [f"tl.sort({finite(x)})"] * (matrix.block <= 32)
    return _named(k, result(k.pick(*ways), x.shape, x.dtype, x.bound * matrix.block))


def _in_some_programs(k, matrix, x):
    """Neighbours take different ways."""
    x = _named(k, replace(tamed(x, _SMALL), bound=_SMALL))
    with k.block(f"if {k.pick('pid % 3 == 1', 'pid > 2', f'tl.sum({finite(x)}.to(tl.int32)) % 2 == 0')}:"):
        k.say(f"{x} = {tamed(k.pick(_centred, _weighted, _with_another, _summarised)(k, matrix, x), _SMALL)}")
    return x


def _summarised(k, matrix, x):
    total = matrix.reduced(x, k.pick("sum", "max"))
    pointers, masked = matrix.each_row(k.buffer(x.dtype, 0, matrix.count - 1, written=True))
    k.say(f"tl.store({pointers}, {total}{masked})")
    return x


def _added_up(k, matrix, x):
    """All programs add to one row, or to one number."""
    dtype = k.pick("float32", "int32", "float16", "bfloat16") if matrix.count < 80 else k.pick("float32", "int32")
    most = (min(LIMITS[dtype], 2**22) - DATA_BOUND) // (math.prod(k.grid) * math.prod(x.shape[:-1]))
    if k.chance(35):
        y, where = matrix.reduced(x, "sum"), ("row * 0", matrix.live)
    else:
        y, where = x, ("row * 0 + column", matrix.live + matrix.inside)
    pointers, masked = matrix.access(k.buffer(dtype, 0, matrix.width - 1, written=True), *where)
    k.say(f'tl.atomic_add({pointers}, {cast(tamed(y, most), dtype)}{masked}, sem="relaxed")')
    return x


_STEPS = (*[_centred] * 5, *[_weighted, _added_up] * 2, _with_another, _reordered, _in_some_programs, _summarised)


def _finish(k, matrix, x, source):
    dtype = k.pick(source.dtype, source.dtype, "float32", k.dtype())
    if k.chance(30) and is_float(dtype):  # a quotient rounds, but in only one way
        divisor = f"tl.abs({matrix.reduced(x, 'sum')}.to(tl.float32)) + {k.pick(1.0, 3.0)}"
        x = Tile(f"tl.div_rn({x}.to(tl.float32), {divisor}).to(tl.{dtype})", x.shape, dtype, 0)
    in_place = k.chance(25) and dtype == source.dtype
    pointers, masked = matrix.elements(k.twin(source) if in_place else matrix.matrix(dtype, written=True))
    accesses.order_lanes(k)
    k.say(f"tl.store({pointers}, {cast(x, dtype)}{masked})")


def _in_pieces(k, matrix, source, dtype):
    """One loop reduces the row, in a tile or in a number, and another rewrites it."""
    kind, in_a_tile = k.pick("sum", "sum", "max"), k.chance(60)
    combined = "{} + {}" if kind == "sum" else "tl.maximum({}, {})"
    shape = matrix.shape if in_a_tile else (*matrix.shape[:-1], 1)[: 2 * matrix.axis]
    total = Tile(k.assign("s", f"tl.zeros({shape}, tl.{dtype})"), shape, dtype, DATA_BOUND * matrix.trips)
    header = f"for start in range(0, {matrix.size}, {matrix.block}):"
    columns = f"column = start + tl.arange(0, {matrix.block}){matrix.down}"
    with k.block(header, matrix.trips):
        k.say(columns)
        x = matrix.load(source, dtype)
        update = combined.format(total, x if in_a_tile else matrix.reduced(x, kind))
        if k.chance(40) and in_a_tile and matrix.inside:
            update = f"tl.where({matrix.inside[0]}, {update}, {total})"
        k.say(f"{total} = {update}")
    total = matrix.reduced(total, kind) if in_a_tile else replace(total, bound=total.bound * matrix.block)
    with k.block(header, matrix.trips):
        k.say(columns)
        _finish(k, matrix, _plus(k, matrix.load(source, dtype), total), source)


def rows(k, crowded=False):
    """If `crowded`, it has so many programs that a real launch packs them too, which only a GPU is quick to check."""
    is_long = k.chance(25) and not crowded
    block = k.pick(1024, 2048, 4096) if is_long else k.pick(64, 64, 32, 128, 128, 16, 8, 256, 4, 512)
    grid = k.pick((2,), (3,), (5,)) if is_long else k.pick((9,), (3,), (16,), (21,), (37,), (1,), (5, 3))
    k.start((k.between(2100, 9000),) if crowded else grid)
    height, trips = 1 if is_long else k.pick(1, 1, 1, 1, 1, 2, 4), k.pick(1, 1, 1, 1, 1, 1, 2, 3)
    matrix, dtype = _Rows(k, block, height, 1 if crowded else trips), k.pick("float32", "float32", "int32")
    source = matrix.matrix(k.pick("float32", "float16", "bfloat16", k.dtype()))
    if matrix.trips > 1:
        return _in_pieces(k, matrix, source, dtype)
    k.say(f"column = tl.arange(0, {block}){matrix.down}")
    x = matrix.load(source, dtype)
    for percent in (90, 60, 35, 20):
        with k.choices.scope():
            x = k.pick(*_STEPS)(k, matrix, x) if k.chance(percent) else x
    with k.choices.scope():
        if k.chance(15):
            _summarised(k, matrix, x)
        else:
            _finish(k, matrix, x, source)
