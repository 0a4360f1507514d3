"""The maths library in the places where kernels call it, held to the bounds in docs/maths.md."""

from dataclasses import dataclass

import numpy as np
import torch

from ...language.test_math import BINARY, BOUNDS, REFERENCES

_NAMES = [name for name in BOUNDS if name.removeprefix("tl.") not in (*BINARY, "lgamma")]
_NUMPY_ULPS = 4  # how far its own fp64 functions may be off


@dataclass(frozen=True)
class Arguments:
    """A matrix whose rows repeat every `depth` elements of `left`, or else the product of two, rounded once."""

    left: str
    right: str | None
    sizes: tuple

    def __call__(self, inputs, dtype):
        rows, columns, depth = self.sizes
        if not self.right:
            return np.tile(inputs[self.left][: rows * depth].reshape(rows, depth), columns // depth).ravel()
        left, right = inputs[self.left][: rows * depth], inputs[self.right][: depth * columns]
        product = np.outer(left, right) if depth == 1 else left.reshape(rows, depth) @ right.reshape(depth, columns) / 8
        return torch.from_numpy(product.ravel()).to(getattr(torch, dtype)).double().numpy()


@dataclass(frozen=True)
class Function:
    name: str
    dtype: str
    arguments: Arguments

    def _answers(self, x):
        facts, (ulps, growth, wide_ulps, _) = torch.finfo(getattr(torch, self.dtype)), BOUNDS[self.name]
        ulps = float(ulps) + float(growth or 0) * np.minimum(np.nan_to_num(abs(x)), 200)
        ulps = {16: 1, 32: ulps, 64: float(wide_ulps) + _NUMPY_ULPS}[facts.bits]
        exact = REFERENCES[self.name.removeprefix("tl.")][0](x)
        bounds = np.nan_to_num(ulps * facts.eps * np.exp2(np.floor(np.log2(np.maximum(abs(exact), facts.tiny)))))
        yield exact, bounds
        yield np.where(abs(exact) + bounds > facts.max, exact * np.inf, exact), bounds
        if self._may_flush:
            yield np.where(abs(exact) - bounds < facts.tiny, 0, exact), bounds

    @property
    def _may_flush(self):
        return self.dtype != "float16" and (self.name.startswith("tl.") or "flush" in BOUNDS[self.name][-1])

    def __call__(self, inputs, may_fuse):
        x = self.arguments(inputs, self.dtype)
        flushed = self._answers(np.where(abs(x) < np.finfo("f4").tiny, x * 0, x))
        return [*self._answers(x), *(flushed if self._may_flush and self.dtype != "float64" else ())]


def _arguments(k, source, dtype, contents, sizes):
    """Sets `x` to the tile at `row` and `column`."""
    rows, columns = sizes
    if source == "loaded":
        x = k.buffer(dtype, 0, rows * columns - 1, **contents).name
        k.say(f"x = tl.load({x} + at, mask=inside{k.pick('', ', other=1e30' * (dtype != 'float16'))})")
        return Arguments(x, None, (rows, columns, columns))
    if source == "angles":  # as in a rotary embedding; fused into the function, the product would be another number
        left = k.buffer(dtype, 0, rows - 1, **contents).name
        right = k.buffer(dtype, 0, columns - 1, values=(0, 1), data="real").name
        k.say(f"position = tl.load({left} + row, mask=row < {rows})")
        k.say(f"x = position * tl.load({right} + column, mask=column < {columns})")
        return Arguments(left, right, (rows, columns, 1))
    left, right = (k.buffer("float16", 0, 16 * count - 1, data="whole").name for count in sizes)
    k.say(f"a = tl.load({left} + row * 16 + tl.arange(0, 16)[None, :], mask=row < {rows}, other=0.0)")
    k.say(f"b = tl.load({right} + tl.arange(0, 16)[:, None] * {columns} + column, mask=column < {columns}, other=0.0)")
    k.say(f"x = (tl.dot(a, b) * 0.125).to(tl.{dtype})")
    return Arguments(left, right, (rows, columns, 16))


def _apply(k, names, dtype, arguments):
    """To `x`, for the places `at` that are `inside`."""
    for name in names:
        out = k.buffer(dtype, 0, arguments.sizes[0] * arguments.sizes[1] - 1, written=True).name
        k.say(f"tl.store({out} + at, {'' if '.' in name else 'tl.extra.cuda.libdevice.'}{name}(x), mask=inside)")
        k.references[out] = Function(name, dtype, arguments)


def _over_a_matrix(k, names, dtype, contents):
    source = k.pick("loaded", "loaded", "loaded", "angles", "angles", "dot")
    height, width = (16, k.pick(16, 32)) if source == "dot" else k.pick((1, 128), (4, 32), (1, 16), (2, 256), (8, 8))
    k.options["num_warps"] = max(k.options["num_warps"], height * width // 128)
    rows, trips = height * k.grid[0] - k.pick(0, 0, height // 2), k.pick(1, 1, 2, 3)
    columns = width * trips - k.pick(0, 0, 1, width // 2)
    k.say(f"row = pid * {height} + tl.arange(0, {height})[:, None]")
    with k.block(f"for start in {'tl.static_range(1)' if trips == 1 else f'range(0, {k.number(columns)}, {width})'}:"):
        k.say(f"column = start + tl.arange(0, {width})[None, :]")
        k.say(f"at, inside = row * {columns} + column, (row < {k.number(rows)}) & (column < {k.number(columns)})")
        _apply(k, names, dtype, _arguments(k, source, dtype, contents, (rows, columns)))


def _over_repeats(k, names, dtype, contents):
    """As Inductor spreads a position's angles over its heads."""
    size, period = 64 * k.options["num_warps"] * k.pick(1, 2), k.pick(16, 8, 32)
    table = k.buffer(dtype, 0, k.grid[0] * period - 1, **contents).name
    k.say(f"at, inside = pid * {size} + tl.arange(0, {size}), tl.full(({size},), True, tl.int1)")
    k.say(f"x = tl.load({table} + at // {size} * {period} + at % {period})")
    _apply(k, names, dtype, Arguments(table, None, (k.grid[0], size, period)))


def maths(k):
    """A few arguments are huge, so that some programs or lanes take a slow path and their neighbours do not."""
    names = k.pick(("sin", "cos"), ("sin",), ("cos",), ("tan",), *[(k.pick(*_NAMES),)] * 5)
    function, _, size = REFERENCES[names[0].removeprefix("tl.")]
    dtype = k.pick(*["float32"] * 6, "float16", "bfloat16", "float64" if isinstance(function, np.ufunc) else "float32")
    dtype = "float32" if k.portable else dtype
    size = min(k.pick(size, size / 7, 1, 10), 6e4 if "16" in dtype else np.inf)
    data = k.pick("real", "real with outliers", "real with outliers", "extreme")
    k.start((k.pick(3, 1, 9, 20),))
    where = k.pick(_over_a_matrix, _over_a_matrix, _over_a_matrix, _over_repeats)
    where(k, names, dtype, {"values": (k.pick(-size, -size, 0), size), "data": data})
