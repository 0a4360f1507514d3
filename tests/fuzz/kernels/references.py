"""What kernels compute, in NumPy and fp64, and how far rounding can take a right answer from it.

A reference is called with the launch's inputs and whether products may be fused into sums. It gives a list of answers,
each of values and bounds, and every element must fit one of them. Only NaN fits NaN, and only an infinity fits itself.
"""

from dataclasses import dataclass

import numpy as np

_ROUNDING = 2.0**-23  # of one operation in fp32, even if it truncates
_LARGEST, _SMALLEST = float(np.finfo("f4").max), float(np.finfo("f4").tiny)
_FP8_SUM_ROUNDING = 2.0**-13  # Hopper adds fp8 products in about 14 bits
# The error of one product at each `input_precision`: twice that of an operand with the bits that docs/language.md gives
# it, and as much again where the product of the last pieces is left out.
_PRODUCT_ROUNDING = {"ieee": 0, "tf32": 2.0**-9, "tf32x3": 2.0**-20, "bf16x3": 2.0**-14, "bf16x6": 2.0**-22}
_LOG_OF_BASE = {"exp": 1.0, "exp2": np.log(2)}
_EXP_ERROR = 256 * _ROUNDING  # docs/maths.md, and the rounding of the argument, wherever the result is a normal float


def _matrix(flat, rows, columns):
    return flat[: rows * columns].reshape(rows, columns)


def _in_fp32_range(x):
    return np.where(abs(x) > _LARGEST, x * np.inf, np.where(abs(x) < _SMALLEST, 0, x))


@dataclass(frozen=True)
class _RunningTotal:
    x: str
    shape: tuple
    block: int
    exp: str
    first: float

    def tiles(self, inputs):
        return np.split(_matrix(inputs[self.x], *self.shape), range(self.block, self.shape[1], self.block), axis=1)

    def power(self, x):
        return _in_fp32_range(np.exp(x * _LOG_OF_BASE[self.exp]))

    @property
    def relative_error(self):
        return self.shape[1] * _ROUNDING + (self.shape[1] // self.block + 2) * _EXP_ERROR


@dataclass(frozen=True)
class GatedSum(_RunningTotal):
    """`total = total * gate + sum(tile)`. A product that overflows is infinite if it is rounded and finite if it is
    fused, so added to the opposite infinity it gives NaN or that infinity. Each iteration may go either way.

    An outcome is a value, and the sum of its terms' sizes, which bounds its error.
    """

    gates: str | bool

    def _rounded(self, value, magnitude):
        if not np.isfinite(value):
            return [(value, 0.0)]
        error = magnitude * self.relative_error
        overflows = [(sign * np.inf, 0.0) for sign in (1, -1) if sign * value + error > _LARGEST]
        return [(value, magnitude)] * bool(abs(value) - error <= _LARGEST) + overflows

    def _scaled(self, value, magnitude, gate):
        if not np.isinf(gate):
            return [(value * gate, magnitude * gate)]
        error = magnitude * self.relative_error  # terms that cancel leave the sign open
        return [(end * gate, 0.0) for end in (value - error, value + error, *[0.0] * bool(abs(value) <= error))]

    def _outcomes(self, tiles, gates, may_fuse):
        totals = [(self.first, abs(self.first))]
        for tile, gate in zip(tiles, gates):
            exact = [product for total in totals for product in self._scaled(*total, gate)]
            products = [rounded for product in exact for rounded in self._rounded(*product)] + exact * may_fuse
            sums = [(value + tile.sum(), magnitude + abs(tile).sum()) for value, magnitude in products]
            totals = list({repr(total): total for exact in sums for total in self._rounded(*exact)}.values())
        return totals

    def __call__(self, inputs, may_fuse):
        tiles, shape = self.tiles(inputs), (self.shape[0], -(-self.shape[1] // self.block))
        gates = self.power(_matrix(inputs[self.gates], *shape) if self.gates else np.zeros(shape))
        rows = [self._outcomes([tile[row] for tile in tiles], gates[row], may_fuse) for row in range(shape[0])]
        answers = [np.array([row[n % len(row)] for row in rows]).T for n in range(max(map(len, rows)))]
        return [(values, magnitudes * self.relative_error) for values, magnitudes in answers]


@dataclass(frozen=True)
class OnlineSoftmax(_RunningTotal):
    top: float

    def __call__(self, inputs, may_fuse):
        total, top = np.full(self.shape[0], self.first), np.full(self.shape[0], float(np.float32(self.top)))
        for tile in self.tiles(inputs):
            new_top = np.fmax(top, np.fmax.reduce(tile, 1))
            total, top = total * self.power(top - new_top) + self.power(tile - new_top[:, None]).sum(1), new_top
        return [(total, np.nan_to_num(total * self.relative_error))]


@dataclass(frozen=True)
class Attention:
    queries: str
    keys: str
    values: str
    sizes: tuple
    scale: float
    exp: str
    causal: bool
    dtype: str

    def __call__(self, inputs, may_fuse):
        rows, length, head = self.sizes
        q, scale = _matrix(inputs[self.queries], rows, head), float(np.float32(self.scale)) * _LOG_OF_BASE[self.exp]
        k, v = (_matrix(inputs[name], length, head) for name in (self.keys, self.values))
        scores = np.where(np.tri(rows, length, dtype=bool) | (not self.causal), q @ k.T * scale, -np.inf)
        scores -= scores.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
        out = np.exp(scores) @ v
        # If every score of a row is within `slack`, every weight is within a factor of exp(2 * slack).
        slack = (abs(q) @ abs(k).T).max(1, keepdims=True) * abs(scale) * (head + 4) * _ROUNDING + _EXP_ERROR
        most, least = np.exp(np.minimum(scores + 2 * slack, 0)), np.exp(scores - 2 * slack)
        moved = np.einsum("ij,ijd->id", most - least, abs(v[None] - out[:, None]))
        narrowed = {"float16": 2.0**-10, "bfloat16": 2.0**-7}[self.dtype] * (most @ abs(v))
        return [(out, moved + narrowed + length * _ROUNDING * abs(v).max())]


@dataclass(frozen=True)
class Product:
    a: str
    b: str
    sizes: tuple
    imprecise_terms: int  # how many products in a row may be added with fewer bits than fp32 has
    precision: str = "ieee"

    def __call__(self, inputs, may_fuse):
        rows, columns, depth = self.sizes
        a, b = _matrix(inputs[self.a], rows, depth), _matrix(inputs[self.b], columns, depth)
        out, magnitude = np.einsum("ik,jk->ij", a, b), np.einsum("ik,jk->ij", abs(a), abs(b))
        relative = depth * _ROUNDING + self.imprecise_terms * _FP8_SUM_ROUNDING + _PRODUCT_ROUNDING[self.precision]
        return [(out, np.where(np.isfinite(out), magnitude * relative, 0))]


@dataclass(frozen=True)
class RescaledProduct:
    """The sum of `part * r * c` over the blocks of a product. The first multiplication overflows and underflows just as
    the source has it. The last may be fused, and the terms added in any order, so those overflows may or may not be."""

    a: str
    b: str
    r: str
    c: str
    sizes: tuple
    block: int
    group: int  # of columns that share a scale
    last: str  # the factor that is multiplied last
    sign: int

    def _terms(self, inputs):
        (rows, columns, depth), starts = self.sizes, range(0, self.sizes[2], self.block)
        a, b = _matrix(inputs[self.a], rows, depth), _matrix(inputs[self.b], columns, depth)
        r, c = (
            _matrix(inputs[self.r], rows, len(starts)),
            _matrix(inputs[self.c], -(-columns // self.group), len(starts)),
        )
        for trip, start in enumerate(starts):
            part = a[:, start : start + self.block] @ b[:, start : start + self.block].T
            factors = {"part": part, "r": r[:, trip, None], "c": c[np.arange(columns) // self.group, trip]}
            last = factors.pop(self.last)
            yield self.sign * np.multiply(*factors.values()).astype("f4").astype(float) * last

    def __call__(self, inputs, may_fuse):
        terms = np.array(list(self._terms(inputs)))
        total, relative = terms.sum(0), (len(terms) + 3) * _ROUNDING
        bounds = np.where(np.isfinite(total), abs(terms).sum(0) * relative + len(terms) * _SMALLEST * _ROUNDING, 0)
        rises, falls = (np.maximum(sign * terms, 0).sum(0) * (1 + relative) > _LARGEST for sign in (1, -1))
        overflows = (rises, total + np.inf), (falls, total - np.inf), (rises & falls, np.nan)
        return [(total, bounds), *((np.where(may, value, total), bounds) for may, value in overflows)]


@dataclass(frozen=True)
class Sorted:
    x: str
    shape: tuple  # the programs, and then a tile's
    axis: int
    length: int  # along the axis; beyond it, the kernel loads `other`
    other: float
    count: int
    descending: bool

    def __call__(self, inputs, may_fuse):
        lines = np.moveaxis(inputs[self.x][: np.prod(self.shape)].reshape(self.shape), self.axis, -1).copy()
        lines[..., self.length :] = self.other
        ordered = np.sort(lines)[..., :: -1 if self.descending else 1]  # NaN is the largest, here too
        values = np.moveaxis(ordered[..., : self.count], -1, self.axis)
        return [(values, np.zeros(values.shape))]


@dataclass(frozen=True)
class Listed:
    values: tuple

    def __call__(self, inputs, may_fuse):
        return [(np.array(self.values, float), np.zeros(len(self.values)))]
